"""One module per family of ops. Importing a module declares its ops, and its `__all__` lists the public ones."""

from comfy_kitchen.ops.attention import *  # noqa: F403
from comfy_kitchen.ops.decoding import *  # noqa: F403
from comfy_kitchen.ops.gemm.float_gemm import *  # noqa: F403
from comfy_kitchen.ops.gemm.merge import *  # noqa: F403
from comfy_kitchen.ops.gemm.mm_int8 import *  # noqa: F403
from comfy_kitchen.ops.gemm.prologue import *  # noqa: F403
from comfy_kitchen.ops.geometry import *  # noqa: F403
from comfy_kitchen.ops.probes import *  # noqa: F403
from comfy_kitchen.ops.quant.amax import *  # noqa: F403
from comfy_kitchen.ops.quant.awq import *  # noqa: F403
from comfy_kitchen.ops.quant.fp8 import *  # noqa: F403
from comfy_kitchen.ops.quant.fp8_gemm import *  # noqa: F403
from comfy_kitchen.ops.quant.int8.convrot import *  # noqa: F403
from comfy_kitchen.ops.quant.int8.embedding import *  # noqa: F403
from comfy_kitchen.ops.quant.int8.linear import *  # noqa: F403
from comfy_kitchen.ops.quant.int8.quantize import *  # noqa: F403
from comfy_kitchen.ops.quant.mxfp8 import *  # noqa: F403
from comfy_kitchen.ops.quant.nvfp4 import *  # noqa: F403
from comfy_kitchen.ops.quant.prequantized import *  # noqa: F403
from comfy_kitchen.ops.quant.svdquant.linear import *  # noqa: F403
from comfy_kitchen.ops.quant.svdquant.ops import *  # noqa: F403
from comfy_kitchen.ops.quant.w4a4 import *  # noqa: F403
from comfy_kitchen.ops.quant.w4a8.linear import *  # noqa: F403
from comfy_kitchen.ops.quant.w4a8.ops import *  # noqa: F403
from comfy_kitchen.ops.quant.weight_only import *  # noqa: F403
from comfy_kitchen.ops.rowwise import fused as _fused  # noqa: F401
from comfy_kitchen.ops.rowwise import norm_rope as _norm_rope  # noqa: F401
from comfy_kitchen.ops.rowwise.memmove import *  # noqa: F403
from comfy_kitchen.ops.rowwise.norm import *  # noqa: F403
from comfy_kitchen.ops.rowwise.rope import *  # noqa: F403
from comfy_kitchen.ops.vae import *  # noqa: F403

# Functions only: the names of the modules must not reach the package.
globals()["__all__"] = [name for name, value in globals().items() if callable(value) and name[0] != "_"]
