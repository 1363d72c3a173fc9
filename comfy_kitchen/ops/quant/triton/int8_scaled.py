"""INT8 under scales that are known already, with the bits of ops/common/integer_rows.py."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.integer_rows import scale_for
from comfy_kitchen.ops.common.triton.formats import (
    is_finite,
    nearest_integer,
    round_if_normal,
    round_to,
    saturating_product,
    widen,
)
from comfy_kitchen.ops.common.triton.hadamard import gain, rotate_reduced

_TILE = 2048
_COLUMNS = 256


@triton.jit
def _locate(rows, columns, tile_rows: tl.constexpr, tile_columns: tl.constexpr):
    across = tl.cdiv(columns, tile_columns)
    row = (tl.program_id(0) // across).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    at = tl.program_id(0) % across * tile_columns + tl.arange(0, tile_columns)[None, :]
    return row, at, (row < rows) & (at < columns)


@triton.jit(do_not_specialize=["rows", "scale_stride"])
def quantize_kernel(
    x, scales, out, rows, columns, row_stride, scale_stride, tile_rows: tl.constexpr, tile_columns: tl.constexpr
):
    dtype: tl.constexpr = x.dtype.element_ty
    row, at, mask = _locate(rows, columns, tile_rows, tile_columns)
    values = widen(tl.load(x + row * row_stride + at, mask))
    scale = tl.load(scales + row * scale_stride, row < rows, 1.0)
    divisor = tl.where(scale == 0, 2.0**-14 if dtype == tl.float16 else 2.0**-126, round_if_normal(scale, dtype))
    steps = round_to(tl.div_rn(values, divisor), dtype)
    codes = nearest_integer(tl.where(steps > -128.0, tl.minimum(steps, 127.0), -128.0))
    tl.store(out + row * columns + at, tl.where(is_finite(scale), codes, 0).to(tl.int8), mask)


@triton.jit(do_not_specialize=["rows", "scale_stride"])
def dequantize_kernel(
    codes,
    scales,
    out,
    rows,
    columns,
    row_stride,
    scale_stride,
    group_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
):
    row, at, mask = _locate(rows, columns, tile_rows, tile_columns)
    values = tl.load(codes + row * row_stride + at, mask).to(tl.float32)
    if group_size > 1:
        rotated = rotate_reduced(tl.reshape(values, (tile_rows * tile_columns,)), group_size) * gain(group_size)
        values = tl.reshape(rotated, (tile_rows, tile_columns))
    scale = tl.load(scales + row * scale_stride, row < rows)
    tl.store(out + row * columns + at, saturating_product(values, scale, out.dtype.element_ty), mask)


def _launch(kernel: Any, x: Tensor, scales: Tensor, out: Tensor, *group_size: int) -> None:
    rows, columns = x.shape
    tile_columns = _TILE if rows == 1 else max((_COLUMNS, *group_size))
    tile_rows = _TILE // tile_columns
    if programs := -(-rows // tile_rows) * -(-columns // tile_columns):
        kernel[(programs,)](
            x, scales, out, rows, columns, x.stride(0), int(scales.numel() > 1), *group_size, tile_rows, tile_columns
        )


def int8_amax_scale(x: Tensor, scale: Tensor) -> None:
    if x.numel():
        scale.copy_(scale_for(torch.linalg.vector_norm(x, torch.inf)))


def quantize_int8_scaled(x: Tensor, scales: Tensor, out: Tensor, *noise: int) -> None:
    _launch(quantize_kernel, x, scales, out)


def dequantize_rows(
    codes: Tensor, nibbles: bool, unsigned: bool, scales: Tensor, indices: None, group_size: int, out: Tensor
) -> None:
    _launch(dequantize_kernel, codes, scales, out, group_size)
