"""The format that a user names for a whole model, among those that the registered layouts declare."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from comfy_kitchen.tensor import Format, QuantizedTensor
from comfy_kitchen.tensor.registration import RegisteredFormat, registered_formats


def format_names() -> list[str]:
    """The short names of those that need no calibration."""
    formats = (found.format for found in registered_formats().values())
    return sorted(format.short_name for format in formats if not format.needs_calibration)


def find_format(name: str) -> RegisteredFormat:
    """By either of its names, in any letter case and with any separators."""
    if not isinstance(name, str):
        raise TypeError(f"format: must be a str, not {type(name).__name__}")
    spelling = Format.spelling(name)
    found = next((item for item in registered_formats().values() if spelling in item.format.spellings), None)
    if found is None or found.format.needs_calibration:
        why = "needs calibration on data" if found else "is unknown"
        raise ValueError(f"format: {name!r} {why}. There are {', '.join(format_names())}.")
    if found.format.unavailable_reason:
        raise ValueError(f"format: {found.format.short_name} {found.format.unavailable_reason}")
    return found


def unsupported_reason(format: Format, shape: tuple[int, ...]) -> str | None:
    """Why a weight of this shape cannot have the format."""
    for side, extent, multiple in zip(("outputs", "inputs"), shape, format.multiples, strict=True):
        if extent % multiple:
            return f"its {extent} {side} are no multiple of {multiple}"
    return None


def quantize_weight(weight: Tensor, target: RegisteredFormat) -> QuantizedTensor:
    """With the class that declares the format: a client may have registered a subclass that takes other options."""
    options = dict(target.format.options)
    if sizes := target.format.convrot_group_sizes:
        size = next((size for size in sizes if weight.shape[1] % size == 0), None)
        options |= {"convrot_groupsize": size} if size else {"convrot": False}
    qdata, params = target.layout.quantize(weight, **options)
    return QuantizedTensor(qdata, target.layout_name, params)


def outline(shape: tuple[int, ...], dtype: torch.dtype, target: RegisteredFormat) -> QuantizedTensor:
    """What `quantize_weight` gives, on the meta device."""
    return _outline(shape, dtype, target.format.name, target.layout)


@functools.lru_cache(maxsize=1024)
def _outline(shape: tuple[int, ...], dtype: torch.dtype, name: str, layout: type) -> QuantizedTensor:
    """A model has few shapes, and each takes milliseconds. `layout` keeps apart the classes that had this name."""
    return quantize_weight(torch.empty(shape, dtype=dtype, device="meta"), registered_formats()[name])
