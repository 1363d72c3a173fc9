"""The ConvRot rotation of a flat block of whole groups, with the bits of ops/common/hadamard.py."""

from __future__ import annotations

import triton
import triton.language as tl

from comfy_kitchen.ops.common.triton.formats import clamp, from_bits, is_finite, largest, to_bits


@triton.jit
def _partner(values, distance: tl.constexpr):
    """The value at `column ^ distance`. It compiles to one shuffle or to nothing, and keeps the block's layout."""
    size: tl.constexpr = values.shape[0]
    pairs = tl.reshape(to_bits(values), (size // (2 * distance), 2, distance))
    return from_bits(tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (size,)))


@triton.jit
def gain(group_size: tl.constexpr):
    return tl.full((), group_size**0.5, tl.float32)


@triton.jit
def rotate_reduced(values, group_size: tl.constexpr):
    """The rotation over its `gain`, which cannot overflow. A group size of 1 means no rotation."""
    if group_size > 1:
        values *= 1.0 / group_size
    for digit in tl.static_range(6):
        if 4**digit < group_size:
            neighbours = _partner(values, 4**digit)
            values = (values + neighbours) + _partner(values - neighbours, 2 * 4**digit)
    return values


@triton.jit
def restore(reduced, group_size: tl.constexpr, dtype: tl.constexpr):
    """The rotation itself, with finite values kept within the range of `dtype`."""
    limit = largest(dtype) * group_size**-0.5
    return tl.where(is_finite(reduced), clamp(reduced, limit), reduced) * gain(group_size)
