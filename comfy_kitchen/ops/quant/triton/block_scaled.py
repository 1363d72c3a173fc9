"""NVFP4 and MXFP8, with the bits of their PyTorch versions. A program has some blocks of a few rows."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.strides import with_aligned_rows
from comfy_kitchen.ops.common.swizzle import blocked_shape
from comfy_kitchen.ops.common.triton.formats import (
    INFINITY_BITS,
    decode_float8,
    divide,
    encode_float8,
    from_bits,
    is_finite,
    is_moderate,
    is_normal,
    magnitude_bits,
    round_to,
    saturating_product,
    to_bits,
    widen,
)

_ROWS = 8
_COLUMNS = 512
_WARPS = 4


@triton.jit
def _locate(width, size: tl.constexpr, run: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr):
    """For each `run` of columns: its row, its number in the row, and the place of its block's swizzled scale.

    The rows of a program are 32 apart in fours, since their scales then lie together.
    """
    runs: tl.constexpr = tile_columns // run
    across = tl.cdiv(width, tile_columns)
    index = tl.arange(0, tile_rows * runs)[:, None]
    order = tl.program_id(0) // across * tile_rows + index // runs
    number = tl.program_id(0) % across * runs + index % runs
    row = (order & -128 | (order & 3) << 5 | order >> 2 & 31).to(tl.int64)
    block = number // (size // run)
    tile = (order >> 7).to(tl.int64) * tl.cdiv(width, 4 * size) + (block >> 2)
    return row, number, tile * 512 + ((order & 127) * 4 + (block & 3))


@triton.jit
def _load_runs(x, row, number, rows, columns, row_stride, run: tl.constexpr):
    at = number * run + tl.arange(0, run)[None, :]
    values = widen(tl.load(x + row * row_stride + at, (row < rows) & (at < columns), 0.0))
    return values, tl.max(magnitude_bits(values), 1, keep_dims=True)


@triton.jit
def _nibble_shifts(hi_first):
    return (tl.arange(0, 8) ^ hi_first) * 4


@triton.jit
def _pack_e2m1(magnitudes, signs, hi_first: tl.constexpr):
    """Eight nearest codes to a word. NaN saturates."""
    # The code is a concave function of the value, in three straight pieces. Adding 2^23 rounds each to even.
    codes = tl.minimum(magnitudes * 2.0 + 2.0**23, magnitudes + (2.0**23 + 2))
    codes = to_bits(tl.minimum(tl.minimum(codes, magnitudes * 0.5 + (2.0**23 + 4)), 2.0**23 + 7))
    return tl.sum((codes & 7 | to_bits(signs) >> 28 & 8) << _nibble_shifts(hi_first)[None, :], 1)


@triton.jit(do_not_specialize=["rows", "height"])
def quantize_nvfp4_kernel(
    x,
    codes,
    scales,
    tensor_scale,
    rows,
    columns,
    row_stride,
    height,
    width,
    hi_first: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
):
    row, block, place = _locate(width, 16, 16, tile_rows, tile_columns)
    # In halves, so that a thread has a whole block and no other repeats the work on its scale.
    left, left_amax = _load_runs(x, row, block * 2, rows, columns, row_stride, 8)
    right, right_amax = _load_runs(x, row, block * 2 + 1, rows, columns, row_stride, 8)
    amax = tl.maximum(left_amax, right_amax)
    scale, sixth = tl.load(tensor_scale), tl.div_rn(from_bits(amax), 6.0)
    wanted = tl.where(amax < INFINITY_BITS, tl.where(sixth == 0, 0.0, tl.div_rn(sixth, scale)), float("nan"))
    relative = encode_float8(wanted, False)
    tl.store(scales + place, relative, block < tl.cdiv(width, 64) * 4)
    step = scale * decode_float8(relative, False)
    if is_moderate(scale):
        left_steps, right_steps = divide(tl.abs(left), step), divide(tl.abs(right), step)
    else:
        left_steps, right_steps = tl.div_rn(tl.abs(left), step), tl.div_rn(tl.abs(right), step)
    words = tl.join(_pack_e2m1(left_steps, left, hi_first), _pack_e2m1(right_steps, right, hi_first))
    target = codes.to(tl.pointer_type(tl.int32)) + (row * (width // 16) + block) * 2 + tl.arange(0, 2)[None, :]
    tl.store(target, tl.where(step > 0, words, 0), (row < height) & (block < width // 16))


@triton.jit(do_not_specialize=["rows"])
def dequantize_nvfp4_kernel(
    codes,
    scales,
    out,
    tensor_scale,
    rows,
    width,
    row_stride,
    hi_first: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
):
    dtype: tl.constexpr = out.dtype.element_ty
    row, octet, place = _locate(width, 16, 8, tile_rows, tile_columns)
    mask = (row < rows) & (octet < width // 8)
    words = tl.load((codes + row * row_stride).to(tl.pointer_type(tl.int32)) + octet, mask)
    scale, relative = tl.load(tensor_scale), decode_float8(tl.load(scales + place, mask), False)
    # Upstream rounds both scales to the output's dtype. Where that would lose them, they stay in float32.
    rounded = round_to(round_to(scale, dtype) * relative, dtype)
    fits = is_normal(scale, dtype) & is_normal(rounded, dtype)
    step = tl.where(fits, rounded, saturating_product(relative, scale, tl.float32))
    nibbles = words >> _nibble_shifts(hi_first)[None, :]
    # Placed in a float16, the fields of E2M1 read as the value over 2^14.
    halves = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
    values = saturating_product(halves.to(tl.float32) * 2.0**14, step, dtype)
    tl.store(out + row * width + octet * 8 + tl.arange(0, 8)[None, :], values, mask)


@triton.jit(do_not_specialize=["rows", "height"])
def quantize_mxfp8_kernel(
    x, codes, scales, rows, columns, row_stride, height, width, tile_rows: tl.constexpr, tile_columns: tl.constexpr
):
    row, block, place = _locate(width, 32, 32, tile_rows, tile_columns)
    values, amax = _load_runs(x, row, block, rows, columns, row_stride, 32)
    # 448 is 1.75 * 2^8, and the addend carries into the exponent just where the significand is above 1.75.
    exponent = tl.maximum((amax + 0x1FFFFF >> 23) - 8, 1)
    exponent = tl.where(amax == 0, 0, tl.where(is_finite(from_bits(amax)), exponent, 255))
    tl.store(scales + place, exponent.to(tl.uint8), block < tl.cdiv(width, 128) * 4)
    # Adding zero clears the signs in a block of zeros, and adding its negative changes nothing.
    zero = from_bits((amax != 0).to(tl.int32) << 31)
    data = encode_float8(values * from_bits(tl.maximum(254 - exponent, 0) << 23) + zero, False)
    target = codes + row * width + block * 32 + tl.arange(0, 32)[None, :]
    tl.store(target, data, (row < height) & (block < width // 32))


@triton.jit(do_not_specialize=["rows"])
def dequantize_mxfp8_kernel(
    codes, scales, out, rows, width, row_stride, tile_rows: tl.constexpr, tile_columns: tl.constexpr
):
    row, octet, place = _locate(width, 32, 8, tile_rows, tile_columns)
    at, mask = octet * 8 + tl.arange(0, 8)[None, :], (row < rows) & (octet < width // 8)
    values = decode_float8(tl.load(codes + row * row_stride + at, mask), False)
    step = from_bits(tl.load(scales + place, mask).to(tl.int32) << 23)
    tl.store(out + row * width + at, saturating_product(values, step, out.dtype.element_ty), mask)


def _launch(kernel: Any, height: int, width: int, *arguments: object) -> None:
    """Over the padding of the scales too."""
    if programs := blocked_shape(height, 0)[0] // _ROWS * -(-width // _COLUMNS):
        kernel[(programs,)](*arguments, _ROWS, _COLUMNS, num_warps=_WARPS)


def quantize_nvfp4(x: Tensor, codes: Tensor, scales: Tensor, scale: Tensor, hi_first: bool, *noise: int) -> None:
    shape, scales = (codes.shape[0], codes.shape[1] * 2), scales.view(torch.uint8)
    _launch(quantize_nvfp4_kernel, *shape, x, codes, scales, scale, *x.shape, x.stride(0), *shape, int(hi_first))


def dequantize_nvfp4(codes: Tensor, scales: Tensor, out: Tensor, scale: Tensor, hi_first: bool) -> None:
    (rows, width), scales = out.shape, scales.view(torch.uint8)
    codes = with_aligned_rows(codes)
    _launch(
        dequantize_nvfp4_kernel, rows, width, codes, scales, out, scale, rows, width, codes.stride(0), int(hi_first)
    )


def quantize_mxfp8(x: Tensor, codes: Tensor, scales: Tensor, *noise: int) -> None:
    height, width = codes.shape
    _launch(
        quantize_mxfp8_kernel, height, width, x, codes.view(torch.uint8), scales, *x.shape, x.stride(0), height, width
    )


def dequantize_mxfp8(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    _launch(dequantize_mxfp8_kernel, rows, width, codes.view(torch.uint8), scales, out, rows, width, codes.stride(0))
