"""diffusers' group offload, which takes only plain tensors to disk, and may keep CPU copies of the weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.tensor.quantized import QuantizedTensor, parts_of
from comfy_kitchen.tensor.transfer import copy_of, is_8_bit_float

_WEIGHTS, _FROM_DISK = "_comfy_kitchen_weights", "_comfy_kitchen_from_disk"
# By id, the codes that `replace_content` gave to a weight and that no group has copied yet.
_NEW_CODES: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def is_from_disk(weight: QuantizedTensor) -> bool:
    """Whether the next forward pass reads this weight from a file again, and so undoes any write."""
    return _FROM_DISK in vars(weight._qdata)


def replace_content(weight: QuantizedTensor, new: Tensor) -> None:
    """Not in place, since layers may share a scale. A group that keeps a CPU copy of the weight takes a new one."""
    weight.data = new.to(weight.device, weight.dtype)
    _NEW_CODES[id(weight._qdata)] = weight._qdata


def _with_current_copies(transfer: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(transfer)
    def renew_and_transfer(group: Any) -> None:
        for weight in group.cpu_param_dict if _NEW_CODES else ():
            if isinstance(weight, QuantizedTensor) and _NEW_CODES.pop(id(weight._qdata), None) is not None:
                copy = weight.detach().cpu()
                group.cpu_param_dict[weight] = copy if group.low_cpu_mem_usage else copy.pin_memory()
        transfer(group)

    return renew_and_transfer


class _Parts:
    """Stand-ins for the tensors of one weight. diffusers assigns to their `data`."""

    def __init__(self, weight: QuantizedTensor) -> None:
        self.weight, self.tensors, self.dtypes = weight, {}, {}
        for name, part in parts_of(weight).items():
            # safetensors refuses strided tensors, scales that layers share, and some 8-bit floats.
            own = part.detach() if part is weight._qdata else copy_of(part.detach())
            self.tensors[name] = (own.view(torch.uint8) if is_8_bit_float(own) else own).contiguous()
            self.dtypes[name] = part.dtype

    def give_to_weight(self) -> None:
        parts: dict[str, Tensor] = {name: part.view(self.dtypes[name]) for name, part in self.tensors.items()}
        vars(parts["_qdata"])[_FROM_DISK] = True
        weight = self.weight
        weight.data = weight.__tensor_unflatten__(parts, weight.__tensor_flatten__()[1], weight.shape, weight.stride())


def _take_weights_apart(group: Any) -> list[_Parts]:
    weights, buffers = [], getattr(group, "cpu_buffer_dict", {})
    for weight in [tensor for tensor in group.tensor_to_key if isinstance(tensor, QuantizedTensor)]:
        key, is_buffer = group.tensor_to_key.pop(weight), buffers.pop(weight, None) is not None
        del group.key_to_tensor[key]
        weights.append(parts := _Parts(weight))
        for name, part in parts.tensors.items():
            # diffusers reuses a file that exists. One of another format must not fit.
            part_key = f"{key}.{weight._layout_cls}.{name}.{parts.dtypes[name]}.{tuple(part.shape)}"
            group.tensor_to_key[part], group.key_to_tensor[part_key] = part_key, part
            if is_buffer:
                buffers[part] = part.detach().to(group.offload_device)
    return weights


def _on_parts(transfer: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(transfer)
    def transfer_parts(group: Any) -> None:
        if _WEIGHTS not in vars(group):
            vars(group)[_WEIGHTS] = _take_weights_apart(group)
        transfer(group)
        for parts in vars(group)[_WEIGHTS]:
            parts.give_to_weight()

    return transfer_parts


def adapt(group_offloading: Any) -> None:
    group = group_offloading.ModuleGroup
    if hasattr(group, "_offload_to_disk"):
        group._offload_to_disk = _on_parts(group._offload_to_disk)
        group._onload_from_disk = _on_parts(group._onload_from_disk)
        group._offload_to_memory = _with_current_copies(group._offload_to_memory)
        group._onload_from_memory = _with_current_copies(group._onload_from_memory)
