"""RoPE, alone or after a norm. A tile is (positions, heads, channels), and its heads share one read of the table."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.strides import with_contiguous_rows
from comfy_kitchen.ops.rowwise.fused import NORMS
from comfy_kitchen.ops.rowwise.triton import layout
from comfy_kitchen.ops.rowwise.triton.normalize import normalized, plainly_normalized

_OPERANDS = ("out", "x", "table", "weight", "bias")
_TABLE = _OPERANDS.index("table")
_STRIDES = [f"{name}_{axis}" for axis in ("outer", "inner", "head") for name in _OPERANDS]

# Elements of a program at least, and of a warp at most. On an H100, 2048 on four warps lose a tenth at the barriers.
_TILE, _WARP_TILE = 1024, 1024
_MAX_HEADS = 8


@triton.jit
def _rows_of(base, outer, inner, head, outer_stride, inner_stride, head_stride, align: tl.constexpr):
    return base + (outer * outer_stride + inner * inner_stride + head * head_stride) * align


@triton.jit
def _even_and_odd(values):
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 2, 2)))


@triton.jit
def _load_pairs(rows, mask, at_a, at_b, in_a, in_b, width: tl.constexpr, split_half: tl.constexpr):
    """The first and the second channel of each pair."""
    if split_half:
        a, b = tl.load(rows + at_a, mask & in_a, 0.0), tl.load(rows + at_b, mask & in_b, 0.0)
    else:
        # Two loads with a stride of 2 would not be vectors.
        column = tl.arange(0, 2 * at_a.shape[2])[None, None, :]
        a, b = _even_and_odd(tl.load(rows + column, mask & (column < width), 0.0))
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit(do_not_specialize=["positions", "inner_positions", "heads", *_STRIDES])
def _rope_kernel(
    out, x, table, weight, bias, eps, positions, inner_positions, heads,
    out_outer, x_outer, table_outer, weight_outer, bias_outer,
    out_inner, x_inner, table_inner, weight_inner, bias_inner,
    out_head, x_head, table_head, weight_head, bias_head,
    width: tl.constexpr, pairs: tl.constexpr, count: tl.constexpr, align: tl.constexpr,
    block_positions: tl.constexpr, block_heads: tl.constexpr, block_pairs: tl.constexpr,
    shared_table: tl.constexpr, shared_terms: tl.constexpr,
    split_half: tl.constexpr, norm: tl.constexpr, guarded: tl.constexpr,
):  # fmt: skip
    """The norm is over `count` values: a head's or a position's."""
    groups = tl.cdiv(heads, block_heads)
    position = tl.program_id(0) // groups * block_positions + tl.arange(0, block_positions)[:, None, None]
    head = (tl.program_id(0) % groups * block_heads + tl.arange(0, block_heads)[None, :, None]).to(tl.int64)
    outer, inner = (position // inner_positions).to(tl.int64), (position % inner_positions).to(tl.int64)
    in_positions = position < positions
    mask = in_positions & (head < heads)

    pair = tl.arange(0, block_pairs)[None, None, :]
    half: tl.constexpr = (width + 1) // 2
    at_a, at_b = pair, pair + pairs
    if pairs < half:
        # The channels past the rotated ones make up further pairs, which are left as they are.
        at_a, at_b = pair + tl.where(pair < pairs, 0, pairs), pair + tl.where(pair < pairs, pairs, half)
        if (pairs | half) % 8 == 0:
            at_a = tl.max_contiguous(tl.multiple_of(at_a, [1, 1, 8]), [1, 1, 8])
            at_b = tl.max_contiguous(tl.multiple_of(at_b, [1, 1, 8]), [1, 1, 8])
    in_a, in_b = pair < half, pair < width // 2

    if table is not None:
        # Before x, so that the compiler gives the table the layout of x and not the reverse.
        entry = tl.arange(0, 4 * block_pairs)[None, None, :]
        if shared_table:
            first = _rows_of(table, outer, inner, 0, table_outer, table_inner, 0, align)
            matrices = tl.load(first + entry, in_positions & (entry < 4 * pairs), 0.0)
        else:
            first = _rows_of(table, outer, inner, head, table_outer, table_inner, table_head, align)
            matrices = tl.load(first + entry, mask & (entry < 4 * pairs), 0.0)
    rows = _rows_of(x, outer, inner, head, x_outer, x_inner, x_head, align)
    a, b = _load_pairs(rows, mask, at_a, at_b, in_a, in_b, width, split_half)
    if guarded:
        a, b = normalized(a, b, in_a, in_b, eps, width, norm)
    elif norm:
        a, b = plainly_normalized(a, b, mask & in_a, mask & in_b, eps, count, norm, count > width)
    if weight is not None:
        if shared_terms:
            term_a, term_b = _load_pairs(weight, True, at_a, at_b, in_a, in_b, width, split_half)
        else:
            term = _rows_of(weight, outer, inner, head, weight_outer, weight_inner, weight_head, align)
            term_a, term_b = _load_pairs(term, mask, at_a, at_b, in_a, in_b, width, split_half)
        a, b = a * term_a, b * term_b
    if bias is not None:
        term = _rows_of(bias, outer, inner, head, bias_outer, bias_inner, bias_head, align)
        bias_a, bias_b = _load_pairs(term, mask, at_a, at_b, in_a, in_b, width, split_half)
        a, b = a + bias_a, b + bias_b
    if table is not None:
        from_a, from_b = _even_and_odd(matrices.to(tl.float32))
        a_from_a, b_from_a = _even_and_odd(from_a)
        a_from_b, b_from_b = _even_and_odd(from_b)
        new_a, new_b = a_from_a * a + a_from_b * b, b_from_a * a + b_from_b * b
        if pairs < half:
            new_a, new_b = tl.where(pair < pairs, new_a, a), tl.where(pair < pairs, new_b, b)
        a, b = new_a, new_b

    target = _rows_of(out, outer, inner, head, out_outer, out_inner, out_head, align)
    a, b = a.to(out.dtype.element_ty), b.to(out.dtype.element_ty)
    if split_half:
        tl.store(target + at_a, a, mask & in_a)
        tl.store(target + at_b, b, mask & in_b)
    else:
        column = tl.arange(0, 2 * block_pairs)[None, None, :]
        both = tl.reshape(tl.join(a, b), (block_positions, block_heads, 2 * block_pairs))
        tl.store(target + column, both, mask & (column < width))


class _Plan(NamedTuple):
    grid: tuple[int]
    walked: list[layout.Axis]
    sizes: tuple[int, ...]
    warps: int


@functools.lru_cache(maxsize=256)
def _plan(geometry: Any, across_heads: bool) -> _Plan:
    width, table_shape = geometry[0][0][-1], geometry[_TABLE][0]
    axes = layout.leading_axes(geometry)
    align = layout.alignment(axes)
    shared_terms = not any(stride for axis in axes for stride in axis.strides[_TABLE + 1 :])
    # Heads are the last axis over which the table is broadcast, wherever it lies.
    sharing = [place for place, axis in enumerate(axes) if axis.extent > 1 and not axis.strides[_TABLE]]
    heads = axes.pop(-1 if across_heads else sharing[-1]) if across_heads or sharing else None
    heads = heads or layout.Axis(1, (0,) * len(geometry))
    outer, inner, walked = layout.longest_two(layout.merged(axes), len(geometry))

    block_pairs = layout.power_of_two((width + 1) // 2)
    block_rows = max(_TILE // (2 * block_pairs), 1)
    block_heads = layout.power_of_two(heads.extent)
    block_heads = block_heads if across_heads else min(block_heads, block_rows, _MAX_HEADS)
    block_positions = max(block_rows // block_heads, 1)
    warps = min(max(block_positions * block_heads * 2 * block_pairs // _WARP_TILE, 2), 16)
    positions = outer.extent * inner.extent
    sizes = (
        positions, inner.extent, heads.extent,
        *(stride // align for axis in (outer, inner, heads) for stride in axis.strides),
        width, table_shape[-1] // 4 if table_shape else width // 2, width * heads.extent if across_heads else width,
        align, block_positions, block_heads, block_pairs, not heads.strides[_TABLE], shared_terms,
    )  # fmt: skip
    return _Plan((-(-positions // block_positions) * -(-heads.extent // block_heads),), walked, sizes, warps)


def _launch(
    operands: layout.Operands,
    norm: int,
    eps: float,
    *,
    split_half: bool = False,
    guarded: bool = False,
    across_heads: bool = False,
) -> None:
    """`operands` are in the order of `_OPERANDS`, with contiguous rows. The table's are 4 numbers for each pair."""
    grid, walked, sizes, warps = _plan(layout.geometry(operands), across_heads)
    for part in layout.walk(operands, walked):
        _rope_kernel[grid](*part, float(eps), *sizes, split_half, norm, guarded, num_warps=warps)


def _rope_one(split_half: bool, eps: float, x: Tensor, table: Tensor, weight: Tensor | None, out: Tensor) -> None:
    if not x.numel():
        return
    x, table = with_contiguous_rows(x), with_contiguous_rows(table.flatten(-3))
    # Only an `out` that was x has gaps between its channels, and then x is a copy now.
    target = out if out.stride(-1) == 1 else x
    operands = target, x, table, None if weight is None else with_contiguous_rows(weight), None
    _launch(operands, NORMS[None if weight is None else "rms"], eps, split_half=split_half, guarded=weight is not None)
    if target is not out:
        out.copy_(target)


def rope(split_half: bool, eps: float, *sides: Any) -> None:
    """`sides` are x, table, weight and out: of q, and then perhaps of k."""
    for start in range(0, len(sides), 4):
        _rope_one(split_half, eps, *sides[start : start + 4])


def norm_rope(
    x: Tensor,
    norm: int,
    across_heads: bool,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    table: Tensor | None,
    out: Tensor,
) -> None:
    _launch((out, x, table, weight, bias), norm, eps, across_heads=across_heads and bool(norm))
