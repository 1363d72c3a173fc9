"""Whether strided tensors share memory, exactly: views that interleave without touching do not."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

# shape, strides in elements, bytes per element
Layout = tuple[tuple[int, ...], tuple[int, ...], int]

# The general problem is NP-hard. Views made by slicing need a few steps; one that needs more counts as overlapping.
_MAX_WORK = 1_000_000


def _phantom(layout: Layout, address: int) -> np.ndarray[Any, Any]:
    """An array for NumPy's overlap solver, which never reads it."""
    shape, strides, size = layout
    interface = {
        "version": 3,
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
        "typestr": f"|V{size}",
        "data": (address + 4096, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _touch(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type,unused-ignore]
    except RuntimeError:  # NumPy's TooHardError
        return True


@functools.lru_cache(maxsize=1024)
def _span_bytes(layout: Layout) -> int:
    shape, strides, size = layout
    return (1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))) * size


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(layout: Layout) -> bool:
    # If two indices meet, they can be shifted so that one is 0 along the first axis where they differ.
    view = _phantom(layout, 0)
    for _ in range(view.ndim):
        if _touch(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


@functools.lru_cache(maxsize=1024)
def _overlap(first: Layout, second: Layout, distance: int) -> bool:
    return _touch(_phantom(first, max(0, -distance)), _phantom(second, max(0, distance)))


def require_separate_targets(names: Sequence[str], arguments: Sequence[Any], targets: Sequence[int]) -> None:
    """Raises ValueError if a write to one element of a target would change any other element of any argument."""
    placed = {}
    for i, value in enumerate(arguments):
        if isinstance(value, torch.Tensor) and value.numel() and not value.is_meta:
            layout, start = (value.shape, value.stride(), value.element_size()), value.data_ptr()
            placed[i] = layout, start, start + _span_bytes(layout)
    for target in targets:
        if target not in placed:
            continue
        layout, start, end = placed.pop(target)
        if _overlaps_itself(layout):
            raise ValueError(f"{names[target]}: is written in place, so its elements must not overlap one another")
        for other, (other_layout, other_start, other_end) in placed.items():
            if start < other_end and other_start < end and _overlap(layout, other_layout, other_start - start):
                raise ValueError(f"{names[target]}: is written in place, so it must not overlap {names[other]}")
