"""The PyTorch versions of RoPE, under the import path that clients use."""

from comfy_kitchen.runtime.builtin import backend_functions

globals().update({name: function for name, function in backend_functions("eager").items() if "rope" in name})
