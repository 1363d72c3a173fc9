"""The ops of whichever CUDA variant is loaded. Without one, calling them raises BackendNotFoundError."""

from comfy_kitchen.runtime.builtin import backend_functions, loaded_for
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE as DTYPE_TO_CODE
from comfy_kitchen.runtime.selector import selection

_EXT_AVAILABLE = loaded_for("cuda", selection) is not None
# WanGP reaches for the original's private bindings unless this is true.
_DISABLE_CUTLASS_INT8 = True

globals().update(backend_functions(loaded_for("cuda", selection) or "cuda"))
