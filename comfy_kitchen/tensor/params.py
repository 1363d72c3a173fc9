"""What a quantized tensor holds besides its codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from comfy_kitchen.tensor.transfer import copy_into, copy_of

Params = TypeVar("Params", bound="BaseLayoutParams")


@dataclasses.dataclass(frozen=True)
class BaseLayoutParams:
    """Constructors never read a tensor's values: clients build these over buffers that they fill afterwards."""

    scale: Tensor
    orig_dtype: torch.dtype
    orig_shape: tuple[int, ...]

    def __post_init__(self) -> None:
        # torch.compile builds the object a second time, from placeholders that have no shape or dtype.
        if not isinstance(self.scale, torch.fx.Proxy):
            self._validate_tensor_fields()

    def _tensor_fields(self) -> list[str]:
        return ["scale"]

    def _validate_tensor_fields(self) -> None:
        """Runs after construction."""

    def to_device(self: Params, device: torch.device | str | int) -> Params:
        target = torch.empty(0, device=device).device  # with its index
        return map_tensors(self, lambda tensor: tensor if tensor.device == target else copy_of(tensor, device=target))

    def clone(self: Params) -> Params:
        return map_tensors(self, copy_of)

    def copy_from(self, src: BaseLayoutParams, non_blocking: bool = False) -> None:
        """Copies into the existing tensors, and takes over the other fields. A tensor that cannot fit is replaced."""
        replaced, copied = plan_copy(self, src)
        for name in copied:
            copy_into(getattr(self, name), getattr(src, name), non_blocking)
        for name, value in replaced.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True)
class BuiltinParams(BaseLayoutParams):
    def _tensor_fields(self) -> list[str]:
        return [name for name, value in field_values(self).items() if isinstance(value, Tensor)]

    def _keep_scale_in_float32(self) -> None:
        if not isinstance(self.scale, Tensor) or self.scale.dtype != torch.float32:
            object.__setattr__(self, "scale", torch.as_tensor(self.scale, dtype=torch.float32))


def field_values(params: BaseLayoutParams) -> dict[str, Any]:
    return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}


def tensors_of(params: BaseLayoutParams) -> dict[str, Tensor]:
    return {name: value for name in params._tensor_fields() if isinstance(value := getattr(params, name), Tensor)}


def map_tensors(params: Params, change: Callable[[Tensor], Tensor], **other_changes: Any) -> Params:
    changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors_of(params).items()}
    return dataclasses.replace(params, **changed, **other_changes)


def _can_hold(target: Any, source: Tensor) -> bool:
    """Without rounding it, or reading bytes as numbers."""
    if not isinstance(target, Tensor):
        return False
    widens = target.dtype == torch.float32 and source.is_floating_point()
    spreads = source.numel() == 1 and source.ndim <= target.ndim
    return (target.dtype == source.dtype or widens) and (target.shape == source.shape or spreads)


def plan_copy(target: BaseLayoutParams, source: BaseLayoutParams) -> tuple[dict[str, Any], list[str]]:
    """The fields that get a new value, and those whose tensor is written over."""
    replaced, copied, tensors = {}, [], tensors_of(source)
    for name, value in field_values(source).items():
        if name not in tensors:
            replaced[name] = value
        elif _can_hold(getattr(target, name), value):
            copied.append(name)
        else:
            replaced[name] = copy_of(value, device=getattr(target.scale, "device", value.device))
    return replaced, copied
