"""The PyTorch version of every op, for any device."""

from comfy_kitchen.backends.eager import quantization as quantization
from comfy_kitchen.backends.eager import rope as rope
from comfy_kitchen.runtime.builtin import backend_functions

globals().update(backend_functions("eager"))
