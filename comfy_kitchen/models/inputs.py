"""What a file says of a layer's input: its scales, and whether it may be quantized. The layer keeps that, and obeys."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from comfy_kitchen.adapters.carrying import owners_of
from comfy_kitchen.models import stored
from comfy_kitchen.models.state import own_buffers
from comfy_kitchen.tensor import QuantizedTensor

_ATTRIBUTE = "_comfy_kitchen_inputs"


class InputRules(NamedTuple):
    """Pickles of modules name this class, `_blank_layer` and the attributes that `set_rules` sets, so all must stay."""

    format: str | None
    full_precision: bool
    # As they were in the file. The layer has a buffer of each, which a cast of the module rounds.
    scales: Mapping[str, Tensor]


def rules_of(layer: nn.Module) -> InputRules | None:
    return vars(layer).get(_ATTRIBUTE)


def _needs_dequantizing(layer: nn.Module, weight: Tensor, full_precision: bool) -> bool:
    has_matmul = isinstance(weight, QuantizedTensor) and weight.ndim <= 3 and not isinstance(layer, nn.Embedding)
    return full_precision and has_matmul and not weight.layout_cls.KEEPS_FLOAT_INPUT  # type: ignore[attr-defined]


def _original_class(layer: nn.Module) -> Any:
    return vars(type(layer)).get("_original_class", type(layer))


def _blank_layer(original: Any) -> nn.Module:
    return object.__new__(_obeying(original))


@functools.cache
def _obeying(original: Any) -> type[nn.Module]:
    """A class and not a hook, since torch.compile does not notice a hook that comes after its first call."""

    class Obeying(original):  # type: ignore[misc]
        _original_class = original

        def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self._smooths_input:
                input = input * self.pre_quant_scale.reshape(-1).to(input.device, input.dtype)
            if self._decodes_weight and isinstance(self.weight, QuantizedTensor):
                bias = None if self.bias is None else self.bias.to(input.dtype)
                return F.linear(input, self.weight.to(input.dtype).dequantize(), bias)
            return original.forward(self, input, *args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank_layer, (original,), self.__getstate__()

    # Some libraries choose layers by the name of their class.
    Obeying.__name__ = original.__name__
    return Obeying


def unsupported_reason(
    layer: nn.Module, parent: nn.Module | None, weight: Tensor, full_precision: bool, smooths: bool
) -> str:
    """Why `layer` could not obey, or nothing."""
    dequantizes, original = _needs_dequantizing(layer, weight, full_precision), _original_class(layer)
    is_replaced = "forward" in vars(layer) or parametrize.is_parametrized(layer) or owners_of(layer)
    if is_replaced and (smooths or dequantizes or "_smooths_input" in vars(layer)):
        return "its forward is wrapped. Load the file before wrapping the layer"
    if not (smooths or dequantizes):
        return ""
    if not isinstance(layer, nn.Linear):
        return f"{original.__name__} is not nn.Linear"
    if isinstance(parent, nn.MultiheadAttention) or (smooths and isinstance(parent, nn.TransformerEncoderLayer)):
        return f"{type(parent).__name__} uses its weight without calling it"
    if dequantizes and original.forward is not nn.Linear.forward:
        return f"{original.__name__} has a forward of its own"
    if dequantizes and getattr(getattr(weight, "params", None), "act_unsigned", False):
        return "its bias is made for quantized inputs"
    return ""


def set_rules(layer: nn.Module, full_precision: bool, scales: Mapping[str, Tensor]) -> None:
    """For the weight that the layer has now. All that an earlier file said is dropped."""
    weight: Any = layer.weight
    if old := vars(layer).pop(_ATTRIBUTE, None):
        for name in old.scales:
            if name in own_buffers(layer):
                delattr(layer, name)
    if (original := _original_class(layer)) is not type(layer):
        layer.__class__ = original
        del layer._smooths_input, layer._decodes_weight
    found = stored.format_of(weight) if isinstance(weight, QuantizedTensor) else None
    if found or scales:
        vars(layer)[_ATTRIBUTE] = InputRules(found.name if found else None, full_precision, scales)
    for name, scale in scales.items():
        layer.register_buffer(name, scale.to(weight.device, copy=True))
    smooths, dequantizes = stored.PRE_QUANT_SCALE in scales, _needs_dequantizing(layer, weight, full_precision)
    if smooths or dequantizes:
        vars(layer).update(_smooths_input=smooths, _decodes_weight=dequantizes)
        layer.__class__ = _obeying(original)


def unrounded(buffer: Tensor, original: Tensor) -> Tensor:
    """The file's own scale, unless more than a cast has changed the buffer."""
    casts = (original.to(dtype).to(buffer.dtype) for dtype in (original.dtype, torch.float16, torch.bfloat16))
    return original if any(torch.equal(buffer.cpu(), cast.cpu()) for cast in casts) else buffer
