"""One kernel for rows that are normalized and modulated, or activated and gated. All arithmetic is float32."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.strides import with_contiguous_rows
from comfy_kitchen.ops.common.triton.formats import (
    encode_float8,
    from_bits,
    is_finite,
    magnitude_bits,
    nearest_integer,
    scale_for,
)
from comfy_kitchen.ops.common.triton.hadamard import gain, rotate_reduced
from comfy_kitchen.ops.rowwise.fused import ACTIVATIONS, NORMS
from comfy_kitchen.ops.rowwise.triton import layout
from comfy_kitchen.ops.rowwise.triton.normalize import normalized, plainly_normalized

_GELU_TANH = tl.constexpr(ACTIVATIONS["gelu_tanh"])
_SILU = tl.constexpr(ACTIVATIONS["silu"])
_GELU = tl.constexpr(ACTIVATIONS["gelu"])
_OPERANDS = ("out", "x", "prefix", "weight", "bias", "scale", "shift")
_STRIDES = [f"{name}_{axis}" for axis in ("outer", "inner") for name in _OPERANDS]

# Elements of a program at least, and of a warp roughly. On an H100, twice the warps slow the INT8 rows by a third.
_TILE, _WARP_TILE = 2048, 1024


@triton.jit
def _rows_of(base, outer, inner, outer_stride, inner_stride, align: tl.constexpr):
    return base + (outer * outer_stride + inner * inner_stride) * align


@triton.jit
def _activated(x, activation: tl.constexpr):
    if activation == _GELU_TANH:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        x = x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))
    elif activation == _SILU:
        x = x * tl.sigmoid(x)
    elif activation == _GELU:
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067812))
    return x


@triton.jit
def _load(rows, columns, mask):
    return tl.load(rows + columns, mask, 0.0).to(tl.float32)


@triton.jit
def _rotated(values, group_size: tl.constexpr):
    if group_size > 1:
        flat = tl.reshape(values, (values.shape[0] * values.shape[1],))
        values = tl.reshape(rotate_reduced(flat, group_size), values.shape)
    return values


@triton.jit(do_not_specialize=["rows", "inner_rows", *_STRIDES])
def _rows_kernel(
    out, x, prefix, weight, bias, scale, shift, row_scales, fp8_scale, eps, scale_offset, rows, inner_rows,
    out_outer, x_outer, prefix_outer, weight_outer, bias_outer, scale_outer, shift_outer,
    out_inner, x_inner, prefix_inner, weight_inner, bias_inner, scale_inner, shift_inner,
    width: tl.constexpr, prefix_width: tl.constexpr, align: tl.constexpr, block_rows: tl.constexpr,
    block_a: tl.constexpr, block_b: tl.constexpr, norm: tl.constexpr, guarded: tl.constexpr,
    activation: tl.constexpr, group_size: tl.constexpr,
):  # fmt: skip
    """A row is held in two pieces, a and b, so that a width such as 5120 = 4096 + 1024 leaves no lane idle."""
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[:, None]
    outer, inner = (row // inner_rows).to(tl.int64), (row % inner_rows).to(tl.int64)
    at_a, at_b = tl.arange(0, block_a)[None, :], block_a + tl.arange(0, block_b)[None, :]
    if width > block_a + block_b:
        at_a += tl.program_id(1) * (block_a + block_b)
        at_b += tl.program_id(1) * (block_a + block_b)
    in_a, in_b = at_a < width, at_b < width
    if block_rows > 1:
        in_a, in_b = in_a & (row < rows), in_b & (row < rows)
    own_a, own_b = in_a, in_b
    if prefix is not None:
        own_a, own_b = in_a & (at_a >= prefix_width), in_b & (at_b >= prefix_width)

    first = _rows_of(x, outer, inner, x_outer, x_inner, align) - prefix_width
    a, b = tl.load(first + at_a, own_a, 0.0), tl.load(first + at_b, own_b, 0.0)
    if guarded:
        a, b = normalized(a, b, in_a, in_b, eps, width, norm)
    elif norm:
        a, b = plainly_normalized(a.to(tl.float32), b.to(tl.float32), in_a, in_b, eps, width, norm, False)
    else:
        a, b = _activated(a.to(tl.float32), activation), _activated(b.to(tl.float32), activation)
    if weight is not None:
        term = _rows_of(weight, outer, inner, weight_outer, weight_inner, align) - prefix_width
        a, b = a * _load(term, at_a, own_a), b * _load(term, at_b, own_b)
    if bias is not None:
        term = _rows_of(bias, outer, inner, bias_outer, bias_inner, align)
        a, b = a + _load(term, at_a, in_a), b + _load(term, at_b, in_b)
    if scale is not None:
        term = _rows_of(scale, outer, inner, scale_outer, scale_inner, align)
        a, b = a * (scale_offset + _load(term, at_a, in_a)), b * (scale_offset + _load(term, at_b, in_b))
    if shift is not None:
        term = _rows_of(shift, outer, inner, shift_outer, shift_inner, align)
        a, b = a + _load(term, at_a, in_a), b + _load(term, at_b, in_b)
    if prefix is not None:
        term = _rows_of(prefix, outer, inner, prefix_outer, prefix_inner, align)
        a = tl.where(own_a, a, _load(term, at_a, in_a & (at_a < prefix_width)))
        b = tl.where(own_b, b, _load(term, at_b, in_b & (at_b < prefix_width)))

    if row_scales is not None:
        a, b = _rotated(a, group_size), _rotated(b, group_size)
        amax = tl.maximum(tl.max(magnitude_bits(a), 1, keep_dims=True), tl.max(magnitude_bits(b), 1, keep_dims=True))
        row_scale = scale_for(from_bits(amax) * gain(group_size))
        tl.store(row_scales + row, row_scale, row < rows)
        # No stored checkpoint pins these codes, so they are rounded once and from float32. A row with NaN or infinity
        # says so in its scale, and its codes are zero.
        to_code, kept = gain(group_size) / row_scale, tl.where(is_finite(row_scale), -1, 0)
        a, b = nearest_integer(a * to_code) & kept, nearest_integer(b * to_code) & kept
    elif fp8_scale is not None:
        reciprocal = 1.0 / tl.maximum(tl.load(fp8_scale), 2.0**-126)
        a, b = encode_float8(a * reciprocal, False), encode_float8(b * reciprocal, False)
    target = _rows_of(out, outer, inner, out_outer, out_inner, align)
    tl.store(target + at_a, a.to(out.dtype.element_ty), in_a)
    tl.store(target + at_b, b.to(out.dtype.element_ty), in_b)


class _Plan(NamedTuple):
    grid: tuple[int, int]
    walked: list[layout.Axis]
    sizes: tuple[int, ...]
    warps: int


@functools.lru_cache(maxsize=256)
def _plan(geometry: Any, whole_rows: bool, group_size: int) -> _Plan:
    width, prefix_width = geometry[0][0][-1], geometry[0][0][-1] - geometry[1][0][-1]
    axes = layout.merged(layout.leading_axes(geometry))
    outer, inner, walked = layout.longest_two(axes, len(geometry))
    span = width if whole_rows else min(width, _TILE)
    block_a = max(layout.power_of_two(span) // 2, group_size)
    block_rows = max(_TILE // (2 * block_a), 1)
    warps = min(max(layout.power_of_two(span * 3 // 4) // _WARP_TILE, 4), 16)
    # With less than a vector for each thread, b would be laid out unlike a, and both would go through shared memory.
    block_b = min(max(layout.power_of_two(span - block_a), warps * 32 * layout.VECTOR), block_a)
    rows, align = outer.extent * inner.extent, layout.alignment(axes)
    strides = (stride // align for stride in (*outer.strides, *inner.strides))
    sizes = rows, inner.extent, *strides, width, prefix_width, align, block_rows, block_a, block_b
    return _Plan((-(-rows // block_rows), -(-width // (block_a + block_b))), walked, sizes, warps)


def _launch(
    operands: layout.Operands,
    norm: int,
    eps: float,
    scale_offset: float,
    *,
    guarded: bool = False,
    activation: int = 0,
    group_size: int = 1,
    row_scales: Tensor | None = None,
    fp8_scale: Tensor | None = None,
) -> None:
    """`operands` are in the order of `_OPERANDS`, with contiguous rows."""
    grid, walked, sizes, warps = _plan(layout.geometry(operands), bool(norm) or row_scales is not None, group_size)
    for part in layout.walk(operands, walked):
        _rows_kernel[grid](
            *part, row_scales, fp8_scale, float(eps), float(scale_offset), *sizes, norm, guarded, activation,
            group_size, num_warps=warps,
        )  # fmt: skip


def _with_columns(term: Tensor, out: Tensor) -> Tensor:
    if term.shape[-1:] != out.shape[-1:]:
        term = term.expand(*term.shape[:-1], out.shape[-1])
    return with_contiguous_rows(term)


def adaln(x: Tensor, scale: Tensor, shift: Tensor, out: Tensor, eps: float, subtract_mean: bool) -> None:
    if out.numel():
        operands = out, x, None, None, None, _with_columns(scale, out), _with_columns(shift, out)
        _launch(operands, NORMS["layer" if subtract_mean else "rms"], eps, 1.0, guarded=True)


def rms_gated_residual(
    activation: Tensor, weight: Tensor, residual: Tensor, gate: Tensor, out: Tensor, eps: float
) -> None:
    if out.numel():
        x, weight, gate, residual = (_with_columns(term, out) for term in (activation, weight, gate, residual))
        _launch((out, x, None, weight, None, gate, residual), NORMS["rms"], eps, 0.0, guarded=True)


def fused_rowwise(
    x: Tensor,
    prefix: Tensor | None,
    activation: int,
    multiplier: Tensor | None,
    norm: int,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    scale_offset: float,
    shift: Tensor | None,
    group_size: int,
    fp8_scale: Tensor | None,
    out: Tensor,
    row_scales: Tensor | None,
) -> None:
    # Not every card's Triton has the type.
    out = out if fp8_scale is None else out.view(torch.uint8)
    _launch(
        (out, x, prefix, weight if multiplier is None else multiplier, bias, scale, shift),
        norm,
        eps,
        scale_offset,
        activation=activation,
        group_size=group_size,
        row_scales=row_scales,
        fp8_scale=fp8_scale,
    )
