"""INT8 with one scale per row, after an activation, a modulation and the ConvRot rotation, each optional.

Without the first two, the bits are those of ops/common/integer_rows.py. A kernel that has a row in flat float32 blocks
quantizes it with `rotate_reduced`, then `row_amax`, `row_scale` and `row_codes`.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.integer_rows import MIN_SCALE, Quantized, quantized_rows_like
from comfy_kitchen.ops.common.strides import as_matrix, with_contiguous_rows
from comfy_kitchen.ops.common.triton.formats import (
    FLOAT32_MAX,
    divide,
    from_bits,
    is_finite,
    magnitude_bits,
    nearest_integer,
    round_if_normal,
    round_to,
    scale_for,
    widen,
)
from comfy_kitchen.ops.common.triton.hadamard import gain, restore, rotate_reduced
from comfy_kitchen.ops.gemm.activations import INPUT_WIDTHS

# A row of up to twice this stays in registers. A longer one is read again for each pass.
_MAX_BLOCK = 8192
_MIN_BLOCK = 256
_ELEMENTS_PER_WARP = 1024


@triton.jit
def row_amax(values):
    """As bits, so that `tl.maximum` of those of several blocks keeps NaN."""
    return tl.max(magnitude_bits(values), 0)


@triton.jit
def row_scale(amax, group_size: tl.constexpr, dtype: tl.constexpr):
    """`amax` is that of the reduced row, which counts as rounded to `dtype` unless that would overflow."""
    exact = restore(from_bits(amax), group_size, tl.float32)
    rounded = round_to(exact, dtype)
    return scale_for(tl.where(is_finite(rounded), rounded, exact))


@triton.jit
def row_codes(reduced, amax, group_size: tl.constexpr, dtype: tl.constexpr, is_rounded: tl.constexpr = False):
    """A row with NaN or infinity says so in its scale, and its codes are zero. `is_rounded` saves a rounding."""
    scale = row_scale(amax, group_size, dtype)
    values, most = reduced * gain(group_size), from_bits(amax) * gain(group_size)
    if not is_rounded:
        values = tl.where(is_finite(round_to(most, dtype)), round_to(values, dtype), values)
    steps = to_steps(values, round_if_normal(scale, dtype), dtype)
    # What overflowed in the rotation counts as the largest float32, which is 127 steps.
    highest = tl.where(is_finite(scale), 127.0, 0.0)
    lowest = tl.where(is_finite(most), -128.0, -highest)
    return nearest_integer(tl.minimum(tl.maximum(steps, lowest), highest)).to(tl.int8)


@triton.jit
def to_steps(values, divisor, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        # No quotient of two bfloat16 lies close enough to a rounding boundary for the reciprocal's error to show.
        steps = values * tl.div_rn(1.0, divisor)
    elif dtype == tl.float16:
        steps = divide(values, divisor)
    else:
        steps = tl.div_rn(values, divisor)
    return round_to(steps, dtype)


@triton.jit
def _sigmoid(x):
    # These two are one instruction each, where `exp` and a division guard their ranges.
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _tanh(x):
    # The series where the exponential would cancel.
    square = x * x
    series = x + x * square * (square * (2.0 / 15.0) - 1.0 / 3.0)
    return tl.where(square < 0.01, series, 2.0 * _sigmoid(2.0 * x) - 1.0)


@triton.jit
def _load(row, at, columns):
    return widen(tl.load(row + at, at < columns, 0.0))


@triton.jit
def _norm_factors(x, columns, eps, block: tl.constexpr):
    """A power of two that keeps the squares in range, and the factor that then normalizes."""
    at = tl.arange(0, block)
    most = tl.zeros((block,), tl.int32)
    for start in range(0, columns, block):
        most = tl.maximum(most, magnitude_bits(_load(x, start + at, columns)))
    amax = from_bits(tl.max(most, 0))
    unit = tl.where(amax > 2.0**40, 2.0**-80, tl.where((amax < 2.0**-32) & (eps == 0), 2.0**80, 1.0))
    squares = tl.zeros((block,), tl.float32)
    for start in range(0, columns, block):
        values = _load(x, start + at, columns) * unit
        squares += values * values
    variance = tl.sum(squares, 0) / columns + tl.maximum(eps * unit * unit, 2.0**-126)
    return unit, tl.where(amax <= FLOAT32_MAX, tl.rsqrt(variance), float("nan"))


@triton.jit
def _reduced_block(x, weight, modulation, at, columns, unit, factor, act: tl.constexpr, group_size: tl.constexpr):
    values = _load(x, at, columns)
    if act == "gelu_tanh":
        values *= _sigmoid(values * (1.5957691216057308 + 0.07135481627260025 * values * values))
    elif act == "rms_norm":
        values = values * unit * factor * _load(weight, at, columns)
    elif act == "swiglu":
        values = values * _sigmoid(values) * _load(x + columns, at, columns)
    elif act == "situ":
        gate = _load(x + columns, at, columns)
        values = 100.0 * _tanh(values * 0.04) * _tanh(gate * 0.25) * _sigmoid(gate)
    if modulation is not None:
        values *= 1.0 + _load(modulation, at, columns)
    return rotate_reduced(values, group_size)


@triton.jit
def quantize_rows_kernel(
    x,
    weight,
    modulation,
    codes,
    scales,
    row_stride,
    columns,
    eps,
    act: tl.constexpr,
    group_size: tl.constexpr,
    block: tl.constexpr,
    tail: tl.constexpr,
):
    """A program holds its row as a block and a tail, since sizes are powers of two. Without a tail, it loops."""
    dtype: tl.constexpr = x.dtype.element_ty
    is_rounded: tl.constexpr = act == "none" and modulation is None and group_size == 1
    row = tl.program_id(0).to(tl.int64)
    x += row * row_stride
    codes += row * columns
    unit, factor = 1.0, 1.0
    if act == "rms_norm":
        unit, factor = _norm_factors(x, columns, eps, block)
    at = tl.arange(0, block)
    if tail:
        tail_at = block + tl.arange(0, tail)
        first = _reduced_block(x, weight, modulation, at, columns, unit, factor, act, group_size)
        last = _reduced_block(x, weight, modulation, tail_at, columns, unit, factor, act, group_size)
        amax = tl.maximum(row_amax(first), row_amax(last))
        tl.store(codes + at, row_codes(first, amax, group_size, dtype, is_rounded), at < columns)
        tl.store(codes + tail_at, row_codes(last, amax, group_size, dtype, is_rounded), tail_at < columns)
    else:
        amax = tl.zeros((), tl.int32)
        for start in range(0, columns, block):
            part = _reduced_block(x, weight, modulation, start + at, columns, unit, factor, act, group_size)
            amax = tl.maximum(amax, row_amax(part))
        for start in range(0, columns, block):
            part = _reduced_block(x, weight, modulation, start + at, columns, unit, factor, act, group_size)
            tl.store(codes + start + at, row_codes(part, amax, group_size, dtype, is_rounded), start + at < columns)
    tl.store(scales + row, row_scale(amax, group_size, dtype))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def row_blocks(columns: int, group_size: int) -> tuple[int, int, int]:
    """The block, the tail and the warps."""
    least = max(group_size, _MIN_BLOCK)
    block = min(max(_power_of_two(columns) // 2, least), _MAX_BLOCK)
    tail = _power_of_two(max(columns - block, block // 4, least)) if columns <= 2 * block else 0
    return block, tail, max((2 * block if tail == block else block) // _ELEMENTS_PER_WARP, 1)


def quantize_input(
    x: Tensor,
    group_size: int = 1,
    act: str | None = None,
    act_weight: Tensor | None = None,
    act_eps: float = 0.0,
    modulation: Tensor | None = None,
) -> Quantized:
    """The prologue of an integer GEMM. A group size is 1 for no rotation, and at most 4096. Checks nothing."""
    rows = with_contiguous_rows(as_matrix(x) if x.ndim else x.view(1, 1))
    columns = rows.shape[1] // INPUT_WIDTHS[act]
    codes, scales = quantized_rows_like(x, columns=columns)
    if not codes.numel():
        return codes, scales.fill_(MIN_SCALE)
    block, tail, warps = row_blocks(columns, group_size)
    quantize_rows_kernel[(rows.shape[0],)](
        rows,
        act_weight.to(x.device).contiguous() if act == "rms_norm" and act_weight is not None else None,
        None if modulation is None else modulation.to(x.device).contiguous(),
        codes,
        scales,
        rows.stride(0),
        columns,
        float(act_eps or 0.0),
        act or "none",
        int(group_size),
        block,
        tail,
        num_warps=warps,
    )
    return codes, scales
