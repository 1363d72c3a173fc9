"""The ConvRot rotation: the regular Hadamard matrix on groups of 4^n columns. It is symmetric and its own inverse."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_kitchen.ops.common.shortcuts import surely_within
from comfy_kitchen.runtime.torch_compat import without_autocast

# Elsewhere one matmul is quicker than the passes of `rotate`, up to this size.
DEVICES_WITH_SLOW_MATMUL = frozenset({"cpu"})
_MAX_MATMUL_GROUP = 1024
# What a matmul reads exactly, also in TF32.
_NARROW = frozenset({torch.int8, torch.float16, torch.bfloat16})


def require_rotation_group(name: str, group_size: int, columns: int) -> None:
    if group_size < 4 or group_size != 4 ** ((int(group_size).bit_length() - 1) // 2):
        raise ValueError(f"{name}: must be a power of 4 (4, 16, 64, 256, ...), not {group_size}")
    if columns % group_size:
        raise ValueError(f"{name}: must divide the {columns} columns, which {group_size} does not")


def _signs(size: int, device: str | torch.device) -> Tensor:
    signs = smallest = 1 - 2 * torch.eye(4, device=device, dtype=torch.float32).flip(0)
    while len(signs) < size:
        signs = torch.kron(signs, smallest)
    return signs


def rotate(x: Tensor, group_size: int, *, any_order: bool = False) -> Tensor:
    """Float32, with the bits of csrc/core/hadamard.cuh. `any_order` lets the sums be rounded in another order."""
    return _rotate(x, group_size, group_size**-0.5, any_order)


def _rotate(x: Tensor, group_size: int, factor: float, any_order: bool) -> Tensor:
    # Scaled first, a partial sum overflows only if a result does.
    groups = x.float().reshape(-1, group_size)
    is_quicker = x.device.type not in DEVICES_WITH_SLOW_MATMUL and group_size <= _MAX_MATMUL_GROUP
    if any_order and is_quicker and x.dtype in _NARROW:
        with without_autocast():
            return (groups @ _signs(group_size, x.device).mul_(factor)).view(x.shape)
    groups = groups * factor
    size = 1
    while size < group_size:
        # Mixes the lowest base-4 digit of the column and makes it the highest, so the last stage restores the order.
        a, b, c, d = groups.unflatten(1, (group_size // 4, 4)).unbind(2)
        first_sum, first_gap, second_sum, second_gap = a + b, a - b, c + d, c - d
        quarters = first_sum + second_gap, first_sum - second_gap, second_sum + first_gap, second_sum - first_gap
        groups = torch.cat(quarters, 1)
        size *= 4
    return groups.view(x.shape)


def rotate_saturating(
    x: Tensor, group_size: int, dtype: torch.dtype = torch.float32, *, any_order: bool = False
) -> Tensor:
    """`rotate`, with the results of finite input kept within the range of `dtype`."""
    gain = group_size**0.5
    limit = torch.finfo(dtype).max / gain
    if torch.finfo(x.dtype).max <= limit:
        return rotate(x, group_size, any_order=any_order)
    reduced = _rotate(x, group_size, 1 / group_size, any_order)
    if not surely_within(reduced, limit):
        reduced = torch.where(reduced.isinf(), reduced, reduced.clamp(-limit, limit))
    return reduced.mul_(gain)


def hadamard(size: int, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """The regular Hadamard matrix of the ConvRot rotation, scaled to be orthogonal.

    Args:
        size: A power of 4, from 4 on.
        device: Where to put it.
        dtype: A float dtype.

    Returns:
        (size, size) in `dtype`.
    """
    require_rotation_group("size", size, size)
    return _signs(size, device).mul_(size**-0.5).to(dtype)
