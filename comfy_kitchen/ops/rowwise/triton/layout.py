"""The leading axes of tensors that broadcast together, as the few extents and strides that a kernel takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

# Elements: 16 bytes of a 16-bit type.
VECTOR = 8

Operands = Sequence[Tensor | None]


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # one for each operand, 0 where it is broadcast or absent


def power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def geometry(operands: Operands) -> tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]:
    """Shapes and strides, as a key for cached plans."""
    return tuple(((), ()) if tensor is None else (tensor.shape, tensor.stride()) for tensor in operands)


def leading_axes(described: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[Axis]:
    """All axes of the first operand but its last, from a `geometry`."""
    shape = described[0][0]

    def stride(extents: Sequence[int], strides: Sequence[int], axis: int) -> int:
        return strides[axis] if -axis <= len(extents) and extents[axis] != 1 else 0

    return [Axis(shape[axis], tuple(stride(*one, axis) for one in described)) for axis in range(-len(shape), -1)]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Without axes of extent 1, and with neighbours as one where every operand allows it."""
    result: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        if result and result[-1].strides == tuple(axis.extent * stride for stride in axis.strides):
            result[-1] = Axis(result[-1].extent * axis.extent, axis.strides)
        else:
            result.append(axis)
    return result


def longest_two(axes: Sequence[Axis], operands: int) -> tuple[Axis, Axis, list[Axis]]:
    """The outer and the inner axis for a kernel, and those that are left for the host to walk."""
    padded = [Axis(1, (0,) * operands)] * (2 - len(axes)) + list(axes)
    *others, first, second = sorted(range(len(padded)), key=lambda place: padded[place].extent)
    return padded[min(first, second)], padded[max(first, second)], [padded[place] for place in others]


def alignment(axes: Sequence[Axis]) -> int:
    """What every row's offset is a multiple of. Triton's own test, for 16, would vary with a sequence's length."""
    return math.gcd(VECTOR, *(stride for axis in axes for stride in axis.strides))


def walk(operands: Operands, axes: Sequence[Axis]) -> Iterator[Operands]:
    """For each index of `axes`, tensors that start where the operands' elements of that index do."""
    if not axes:
        yield operands
        return
    for index in itertools.product(*(range(axis.extent) for axis in axes)):
        offsets = [sum(i * axis.strides[n] for i, axis in zip(index, axes, strict=True)) for n in range(len(operands))]
        yield [
            None if tensor is None else tensor.as_strided((), (), int(tensor.storage_offset()) + offset)
            for tensor, offset in zip(operands, offsets, strict=True)
        ]
