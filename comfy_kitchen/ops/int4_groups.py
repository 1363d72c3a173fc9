"""Nibbles with one scale per group of columns, stored transposed: what SVDQuant and AWQ share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from comfy_kitchen.ops.matrices import aligned, row_slices
from comfy_kitchen.ops.nibbles import unpack_nibbles
from comfy_kitchen.ops.rounding import round_in_range, saturate

TILE_ROWS = 128


def untile(columns_first: Tensor) -> Tensor:
    """Tile-packed [N / 128, C, 128, ...] as [N, C, ...]."""
    return columns_first.transpose(1, 2).flatten(0, 1)


def decode_groups(
    kernels: Any,
    out: Tensor,
    group_size: int,
    codes: Tensor,
    scales: Tensor,
    *,
    signed: bool = False,
    zeros: Tensor | None = None,
    smooth: Tensor | None = None,
) -> Tensor:
    """Fills `out` [N, K] with `code * scale`, `code * scale / smooth` or `(code - 8) * scale + zero`.

    `codes` and `scales` are both plain or both tile-packed. `scales` and `zeros` have the dtype of `out`.
    """
    if kernels:
        zeros, smooth = None if zeros is None else zeros.contiguous(), None if smooth is None else aligned(smooth)
        kernels.decode_int4_groups(out, int(group_size), aligned(codes), scales.contiguous(), zeros, smooth, signed)
        return out
    if codes.ndim == 4:
        codes, scales = untile(codes.unflatten(3, (4, 32)).flatten(2, 3)).flatten(1), untile(scales).t()
    for rows in row_slices(out):
        levels = unpack_nibbles(codes[rows], signed).float().unflatten(1, (-1, group_size))
        scale = scales[:, rows].t().unsqueeze(-1)
        if zeros is None:
            values = levels.mul_(scale).flatten(1)
        else:
            products = round_in_range(levels.sub_(8).mul_(scale), out.dtype)
            values = products.add_(zeros[:, rows].t().unsqueeze(-1)).flatten(1)
        out[rows] = saturate(values if smooth is None else values * smooth.float().reciprocal(), out.dtype)
    return out
