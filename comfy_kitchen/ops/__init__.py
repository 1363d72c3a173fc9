"""One module per family of ops. Importing a module declares its ops, and its `__all__` lists the public ones."""

from comfy_kitchen.ops.attention import *  # noqa: F403
from comfy_kitchen.ops.awq import *  # noqa: F403
from comfy_kitchen.ops.convrot import *  # noqa: F403
from comfy_kitchen.ops.decoding import *  # noqa: F403
from comfy_kitchen.ops.float_linear import *  # noqa: F403
from comfy_kitchen.ops.fp8 import *  # noqa: F403
from comfy_kitchen.ops.fp8_product import *  # noqa: F403
from comfy_kitchen.ops.geometry import *  # noqa: F403
from comfy_kitchen.ops.int8 import *  # noqa: F403
from comfy_kitchen.ops.linear import *  # noqa: F403
from comfy_kitchen.ops.linear_input import *  # noqa: F403
from comfy_kitchen.ops.local import *  # noqa: F403
from comfy_kitchen.ops.matmul import *  # noqa: F403
from comfy_kitchen.ops.memory import *  # noqa: F403
from comfy_kitchen.ops.mxfp8 import *  # noqa: F403
from comfy_kitchen.ops.norm import *  # noqa: F403
from comfy_kitchen.ops.nvfp4 import *  # noqa: F403
from comfy_kitchen.ops.peak import *  # noqa: F403
from comfy_kitchen.ops.prequantized import *  # noqa: F403
from comfy_kitchen.ops.probes import *  # noqa: F403
from comfy_kitchen.ops.rope import *  # noqa: F403
from comfy_kitchen.ops.svdquant import *  # noqa: F403
from comfy_kitchen.ops.vae import *  # noqa: F403
from comfy_kitchen.ops.w4a4 import *  # noqa: F403
from comfy_kitchen.ops.w4a8 import *  # noqa: F403

# Functions only: the names of the modules must not reach the package.
globals()["__all__"] = [name for name, value in globals().items() if callable(value) and name[0] != "_"]
