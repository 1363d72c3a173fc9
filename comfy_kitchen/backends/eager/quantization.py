"""The PyTorch versions of the quantized formats' ops, under the import path that clients use."""

from comfy_kitchen.float_utils import from_blocked as from_blocked
from comfy_kitchen.float_utils import to_blocked as to_blocked
from comfy_kitchen.runtime.builtin import backend_functions
from comfy_kitchen.runtime.dtypes import CODE_TO_DTYPE
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE as DTYPE_TO_CODE

DTYPE_CODE_TO_DTYPE = CODE_TO_DTYPE
_WORDS = {"quantize", "dequantize", "linear", "mm", "gemv", "fp8", "convrot"}

globals().update({name: op for name, op in backend_functions("eager").items() if _WORDS & set(name.split("_"))})
