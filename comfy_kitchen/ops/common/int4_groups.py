"""Nibbles with one scale per group of columns, stored transposed: what SVDQuant and AWQ share."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_kitchen.ops.common.chunking import matrix_chunks
from comfy_kitchen.ops.common.nibbles import unpack_nibbles
from comfy_kitchen.ops.common.rounding import round_in_range, saturate
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.runtime.kernels import Kernels

TILE_ROWS = 128


def untile(columns_first: Tensor) -> Tensor:
    """Tile-packed [N / 128, C, 128, ...] as [N, C, ...]."""
    return columns_first.transpose(1, 2).flatten(0, 1)


def tiled(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Plain codes [N, K / 2] and scales [K / 64, N], tile-packed."""
    codes, scales = (
        part.unflatten(0, (-1, TILE_ROWS)).transpose(1, 2) for part in (codes.unflatten(1, (-1, 32)), scales.t())
    )
    return codes.unflatten(2, (32, 4)).flatten(3).contiguous(), scales.contiguous()


def _plain(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if codes.ndim == 2:
        return codes, scales
    return untile(codes.unflatten(3, (4, 32)).flatten(2, 3)).flatten(1), untile(scales).t()


def group_values(
    group_size: int, codes: Tensor, scales: Tensor, signed: bool = False, zeros: Tensor | None = None
) -> Tensor:
    """`code * scale`, or `(code - 8) * scale + zero`, in float32 and differentiable."""
    codes, scales = _plain(codes, scales)
    levels = torch.unflatten(unpack_nibbles(codes, signed).float(), 1, (scales.shape[0], group_size))
    factors = scales.t().unsqueeze(-1)
    if zeros is None:
        return (levels * factors).flatten(1)
    return (round_in_range((levels - 8) * factors, scales.dtype) + zeros.t().unsqueeze(-1)).flatten(1)


def dequantize_groups(
    kernels: Kernels | None,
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
        if scales.ndim != 2 or scales.stride(1) != 1 or (zeros is not None and zeros.stride() != scales.stride()):
            scales, zeros = scales.contiguous(), None if zeros is None else zeros.contiguous()
        smooth = None if smooth is None else aligned(smooth)
        kernels.dequantize_int4_groups(out, int(group_size), aligned(codes), scales, zeros, smooth, signed)
        return out
    codes, scales = _plain(codes, scales)
    for rows in matrix_chunks(out):
        values = group_values(
            group_size, codes[rows], scales[:, rows], signed, None if zeros is None else zeros[:, rows]
        )
        out[rows] = saturate(values if smooth is None else values * smooth.float().reciprocal(), out.dtype)
    return out
