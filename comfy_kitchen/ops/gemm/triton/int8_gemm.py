"""The INT8 GEMM with its epilogue."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.chunking import ceil_div
from comfy_kitchen.ops.gemm.epilogue import EpilogueArguments
from comfy_kitchen.ops.gemm.triton.tiles import Tile

# So many rows of tiles run side by side, and share the weight's tiles in L2.
_GROUP_ROWS = tl.constexpr(8)


@triton.jit
def _load_vector(vector, step, columns, n):
    return tl.load(vector + columns * step, mask=columns < n, other=0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["m"])
def int8_gemm_kernel(
    a,
    weight,
    row_scales,
    weight_scale,
    bias,
    residual,
    gate,
    out,
    m,
    n,
    k,
    weight_stride,
    residual_stride,
    out_stride,
    scale_step,
    bias_step,
    gate_step,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_K: tl.constexpr,
):
    tiles_in_group = tl.cdiv(n, BLOCK_N) * _GROUP_ROWS
    group, within = tl.program_id(0) // tiles_in_group, tl.program_id(0) % tiles_in_group
    group_rows = tl.minimum(tl.cdiv(m, BLOCK_M) - group * _GROUP_ROWS, _GROUP_ROWS)
    first_row = (group * _GROUP_ROWS + within % group_rows) * BLOCK_M
    first_column = within // group_rows * BLOCK_N
    rows, columns = first_row + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)

    # Rows past the end repeat the last, so the loop needs no mask for them. Offsets within a tile fit 32 bits.
    a += first_row.to(tl.int64) * k
    weight += first_column.to(tl.int64) * weight_stride
    a_offsets = (tl.minimum(rows, m - 1) - first_row)[:, None] * k + depths[None, :]
    weight_offsets = (tl.minimum(columns, n - 1) - first_column)[None, :] * weight_stride + depths[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for depth in range(0, k, BLOCK_K):
        if WHOLE_K:
            left = tl.load(a + depth + a_offsets)
            right = tl.load(weight + depth + weight_offsets)
        else:
            left = tl.load(a + depth + a_offsets, mask=depths[None, :] < k - depth, other=0)
            right = tl.load(weight + depth + weight_offsets, mask=depths[:, None] < k - depth, other=0)
        acc = tl.dot(left, right, acc, out_dtype=tl.int32)

    is_inside = (rows < m)[:, None] & (columns < n)[None, :]
    long_rows = rows.to(tl.int64)[:, None]
    scales = tl.load(row_scales + rows, mask=rows < m, other=0)[:, None]
    y = acc.to(tl.float32) * (scales * _load_vector(weight_scale, scale_step, columns, n))
    if bias is not None:
        y += _load_vector(bias, bias_step, columns, n)
    if residual is not None:
        before = tl.load(residual + long_rows * residual_stride + columns[None, :], mask=is_inside)
        y = before.to(tl.float32) + _load_vector(gate, gate_step, columns, n) * y
    tl.store(out + long_rows * out_stride + columns[None, :], y.to(out.dtype.element_ty), mask=is_inside)


def _step(vector: Tensor | None) -> int:
    return int(vector is not None and vector.numel() > 1)


def _row_stride(rows: Tensor | None) -> int:
    if rows is None:
        return 0
    return rows.shape[-1] if rows.is_contiguous() else rows.view(-1, rows.shape[-1]).stride(0)


def int8_gemm(a: Tensor, weight: Tensor, epilogue: EpilogueArguments, tile: Tile) -> None:
    """`a` is contiguous, the weight is as `is_operand` demands, and the epilogue has both scales. None is empty."""
    _, weight_scale, bias, residual, gate, out = epilogue
    n, k = weight.shape
    m = a.numel() // k
    int8_gemm_kernel[(ceil_div(m, tile.m) * ceil_div(n, tile.n),)](
        a,
        weight,
        *epilogue,
        m,
        n,
        k,
        weight.stride(0),
        _row_stride(residual),
        _row_stride(out),
        _step(weight_scale),
        _step(bias),
        _step(gate),
        tile.m,
        tile.n,
        tile.k,
        k % tile.k == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
