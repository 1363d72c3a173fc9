"""peft merges an adapter by writing floats into the base weight, and unmerges it by subtracting them.

It is given a float weight for that time, which is then quantized again. Subtracting would round a second time, so the
layer keeps the weight from before the merge, on the CPU, until it is unmerged or unloaded.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from comfy_kitchen.integrations.huggingface.group_offload import is_from_disk, replace_content
from comfy_kitchen.models.stored import PRE_QUANT_SCALE
from comfy_kitchen.runtime.torch_compat import module_tables
from comfy_kitchen.tensor.quantized import QuantizedTensor, dequantize_to, parts_of

_UNMERGED = "_comfy_kitchen_unmerged"
_MAX_LOST_SHARE = 0.03


class _Slot(NamedTuple):
    name: str
    owner: nn.Module
    weight: QuantizedTensor

    def put(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that was there."""
        parameters, key = module_tables(self.owner)[0], self.name.rpartition(".")[2]
        old, parameters[key] = parameters[key], tensor
        return old  # type: ignore[no-any-return]

    def smoothing(self) -> Tensor | float:
        """The layer multiplies its input by this, and the adapter does not."""
        scale = getattr(self.owner, PRE_QUANT_SCALE, None)
        return 1.0 if scale is None else scale.reshape(-1).to(self.weight.device, torch.float32)

    def float_weight(self) -> Tensor:
        return (dequantize_to(self.weight, torch.float32) * self.smoothing()).to(self.weight.dtype)


class _Unmerged(NamedTuple):
    weight: Tensor
    # Of the merged weight. If that has been written to since, restoring would undo the write.
    checksum: int


def _checksum(weight: QuantizedTensor) -> int:
    checksum = 0
    for part in parts_of(weight).values():
        checksum = zlib.crc32(part.detach().reshape(-1).view(torch.uint8).cpu().numpy().data, checksum)
    return checksum


def _slots(layer: Any) -> Iterator[_Slot]:
    base = layer.get_base_layer()
    for name, weight in base.named_parameters():
        if not isinstance(weight, QuantizedTensor):
            continue
        if weight.is_meta or is_from_disk(weight):
            raise RuntimeError(
                f"{name}: is offloaded, so a change to it would be lost. Merge and unmerge before offloading."
            )
        yield _Slot(name, base.get_submodule(name.rpartition(".")[0]), weight)


def _with_change(weight: QuantizedTensor, change: Tensor, seed: int) -> QuantizedTensor:
    """Rounding to nearest has the least error, but drops a change that is small beside a step."""
    before = dequantize_to(weight, torch.float32)
    nearest = weight.requantize_from_float(before + change, scale="recalculate")
    kept = (dequantize_to(nearest, torch.float32) - before).mul_(change).sum() / change.square().sum()
    if abs(kept - 1) < _MAX_LOST_SHARE:
        return nearest
    return weight.requantize_from_float(before + change, scale="recalculate", stochastic_rounding=seed)


@torch.no_grad()
def _take_over(layer: Any, slot: _Slot, values: Tensor, was_merged: bool) -> None:
    weight, kept = slot.weight, vars(layer).setdefault(_UNMERGED, {})
    change = values.float() - slot.float_weight()
    if was_merged == layer.merged and not change.any():
        return
    checksum, unmerged = _checksum(weight), kept.pop(slot.name, None)
    original = unmerged.weight if unmerged and unmerged.checksum == checksum else None
    if not was_merged:
        original = weight.detach().cpu()
    elif original is not None and not layer.merged:
        replace_content(weight, original)
        return
    if change.any():  # The checksum gives each weight and each merge noise of its own.
        replace_content(weight, _with_change(weight, change.div_(slot.smoothing()), seed=checksum % (2**31 - 1) + 1))
    if original is not None and layer.merged:
        kept[slot.name] = _Unmerged(original, _checksum(weight))


def _on_floats(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run_on_floats(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # There are none in a call from within another.
        if not (slots := list(_slots(layer))):
            return method(layer, *args, **kwargs)
        for slot in slots:
            slot.weight.layout_cls._check_requantizable(slot.weight)
        was_merged = layer.merged
        try:
            for slot in slots:
                with torch.no_grad():
                    slot.put(nn.Parameter(slot.float_weight(), requires_grad=False))
            return method(layer, *args, **kwargs)
        finally:  # peft may have merged one adapter before it refused the next
            for slot, values in [(slot, slot.put(slot.weight)) for slot in slots]:
                if values is not slot.weight:
                    _take_over(layer, slot, values, was_merged)

    return run_on_floats


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, cls.__subclasses__()))


def adapt(peft: Any) -> None:
    for cls in _with_subclasses(peft.tuners.tuners_utils.BaseTunerLayer):
        for name in {"merge", "unmerge"} & vars(cls).keys():
            setattr(cls, name, _on_floats(vars(cls)[name]))
