"""The PyTorch versions of the quantized formats' ops, under the import path that clients use."""

from comfy_kitchen.runtime.builtin import backend_functions
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE as DTYPE_TO_CODE

globals().update({name: function for name, function in backend_functions("eager").items() if "quantize" in name})
