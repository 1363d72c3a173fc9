"""accelerate counts and stores a weight as floats. These wrappers make it count and store codes and scales."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.tensor.quantized import QuantizedTensor, parts_of

# In accelerate's index.json, where plain tensors have a dtype of numpy's.
_QUANTIZED = "comfy_kitchen"


def _compute_module_sizes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    sizes = original(*args, **kwargs)
    model = inspect.signature(original).bind(*args, **kwargs).arguments["model"]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, QuantizedTensor) and name in sizes:
            excess = sizes[name] - sum(part.nbytes for part in parts_of(tensor).values())
            path = name.split(".")
            for depth in range(len(path) + 1):
                sizes[".".join(path[:depth])] -= excess
    return sizes


def _offload_weight(
    original: Callable[..., Any], weight: Tensor, weight_name: str, offload_folder: Any, index: Any = None
) -> Any:
    if not isinstance(weight, QuantizedTensor):
        return original(weight, weight_name, offload_folder, index)
    torch.save(weight.detach().cpu(), os.path.join(offload_folder, f"{weight_name}.dat"))
    if index is not None:
        index[weight_name] = {"dtype": _QUANTIZED, "shape": list(weight.shape)}
    return index


def _load_offloaded_weight(original: Callable[..., Any], weight_file: Any, weight_info: dict[str, Any]) -> Any:
    if weight_info["dtype"] != _QUANTIZED:
        return original(weight_file, weight_info)
    return torch.load(weight_file, weights_only=True)


def _wrap_everywhere(original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Also in the modules that have imported the function by name, as accelerate's own do."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for module in list(sys.modules.values()):
        # Plain modules only: looking into a lazy one would import it.
        if type(module) is ModuleType and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, wrapped)


def adapt(accelerate: Any) -> None:
    utils = accelerate.utils
    _wrap_everywhere(utils.compute_module_sizes, _compute_module_sizes)
    _wrap_everywhere(utils.load_offloaded_weight, _load_offloaded_weight)
    _wrap_everywhere(utils.offload_weight, _offload_weight)
