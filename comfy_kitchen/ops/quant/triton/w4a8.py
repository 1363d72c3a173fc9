"""Decoding W4A8 weights, with the bits of ops/quant/w4a8/format.py."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.triton.formats import (
    clamp,
    decode_float8,
    is_finite,
    largest,
    nearest_integer,
    rint,
    round_in_range,
    widen,
)
from comfy_kitchen.ops.common.triton.hadamard import restore, rotate_reduced
from comfy_kitchen.ops.quant.w4a8.format import Stored

_BLOCK = 1024


@triton.jit
def words_of(plane, width: tl.constexpr):
    """Eight fields make one word."""
    word: tl.constexpr = tl.uint32 if width == 4 else tl.uint16 if width == 2 else tl.uint8
    return plane.to(tl.pointer_type(word))


@triton.jit
def _fields(plane, octets, mask, width: tl.constexpr):
    words = tl.load(words_of(plane, width) + octets, mask, 0).to(tl.int32)
    return words >> tl.arange(0, 8)[None, :] * width & (1 << width) - 1


@triton.jit
def _groups(octets, group_size: tl.constexpr):
    return octets * 2 + tl.arange(0, 8)[None, :] // 4 if group_size == 4 else octets // (group_size // 8)


@triton.jit
def _unrounded_steps(qdata, s_rel, codebook, row, octets, columns, bits: tl.constexpr, group_size: tl.constexpr):
    """`octets` (n, 1) numbers runs of eight columns. Returns the steps (n, 8) and their scales."""
    low: tl.constexpr = 2 if bits == 3 else 4
    mask = octets < columns // 8
    qdata += row * (columns // 8) * bits
    codes = _fields(qdata, octets, mask, low)
    if bits > low:
        codes |= _fields(qdata + columns // 8 * low, octets, mask, bits - low) << low
    levels = (codes - (1 << bits - 1)).to(tl.float32) if codebook is None else tl.load(codebook + codes)
    scales = tl.load(s_rel + row * (columns // group_size) + _groups(octets, group_size), mask, 0)
    if scales.dtype == tl.uint8:
        scales = decode_float8(scales, False)
    return clamp(levels * scales, 127.0), scales


@triton.jit
def unpack_kernel(
    qdata,
    s_rel,
    s_channel,
    codebook,
    out,
    out_scales,
    columns,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    has_nan = tl.zeros((block // 8, 8 if group_size == 4 else 1), tl.int32)
    for start in range(0, columns // 8, block // 8):
        octets = start + tl.arange(0, block // 8)[:, None]
        steps, scales = _unrounded_steps(qdata, s_rel, codebook, row, octets, columns, bits, group_size)
        has_nan |= (scales != scales).to(tl.int32)
        codes = tl.where(steps == steps, nearest_integer(steps), 0).to(tl.int8)
        tl.store(out + row * columns + octets * 8 + tl.arange(0, 8)[None, :], codes, octets < columns // 8)
    tl.store(out_scales + row, tl.where(tl.max(has_nan) > 0, float("nan"), tl.load(s_channel + row)))


@triton.jit(do_not_specialize=["rows"])
def dequantize_kernel(
    qdata,
    s_rel,
    s_channel,
    codebook,
    correction,
    out,
    rows,
    columns,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    rotation: tl.constexpr,
    block: tl.constexpr,
):
    dtype: tl.constexpr = out.dtype.element_ty
    across = tl.cdiv(columns, block)
    row, start = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * block
    octets = start // 8 + tl.arange(0, block // 8)[:, None]
    steps, _ = _unrounded_steps(qdata, s_rel, codebook, row, octets, columns, bits, group_size)
    scale = tl.load(s_channel + row)
    values, can_saturate = rint(steps) * scale, is_finite(scale)
    if correction is not None:
        at = _groups(octets, group_size).to(tl.int64) * rows + row
        offsets = widen(tl.load(correction + at, octets < columns // 8))
        values, can_saturate = values + offsets, is_finite(offsets) & can_saturate
    values = tl.where(can_saturate, clamp(values, largest(tl.float32)), values)
    values = round_in_range(values, dtype)
    values = restore(rotate_reduced(tl.reshape(values, (block,)), rotation), rotation, dtype)
    column = start + tl.arange(0, block)
    tl.store(out + row * columns + column, values, column < columns)


def scale_operand(s_rel: Tensor) -> Tensor:
    return s_rel if s_rel.dtype == torch.float32 else s_rel.view(torch.uint8)


def to_int8(weight: Stored) -> tuple[Tensor, Tensor]:
    """As `Stored.to_int8`: the steps (N, K) and their scales (N,)."""
    rows, columns = weight.shape
    qdata, s_rel, s_channel, codebook, _, group_size, _ = weight.for_kernels()
    out = qdata.new_empty(rows, columns)
    if not out.numel():
        return out, s_channel.clone()
    scales = torch.empty_like(s_channel)
    unpack_kernel[(rows,)](
        qdata,
        scale_operand(s_rel),
        s_channel,
        codebook,
        out,
        scales,
        columns,
        weight.bits,
        group_size,
        _BLOCK,
        enable_fp_fusion=False,
    )
    return out, scales


def dequantize_w4a8(out: Tensor, *fields: Any) -> None:
    """`fields` are those of a `Stored`."""
    weight, (rows, columns) = Stored(*fields), out.shape
    qdata, s_rel, s_channel, codebook, correction, group_size, rotation = weight
    dequantize_kernel[(rows * -(-columns // _BLOCK),)](
        qdata,
        scale_operand(s_rel),
        s_channel,
        codebook,
        correction,
        out,
        rows,
        columns,
        weight.bits,
        group_size,
        rotation,
        _BLOCK,
        enable_fp_fusion=False,
    )
