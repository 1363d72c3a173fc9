"""Exact products of INT8 matrices, and the linear layer that all formats with INT8 products share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.convrot import INT8_MATRIX
from comfy_kitchen.ops.layer import add_residual, as_row, float_linear, layer_result
from comfy_kitchen.ops.matrices import aligned
from comfy_kitchen.ops.rows import with_packed_rows
from comfy_kitchen.runtime.op import Op

__all__ = ["mm_int8"]

# The longest sums of INT8 products that int32 and float32 always hold exactly. TF32 and bfloat16 hold the factors.
INT32_TERMS = 2**17 - 16
FLOAT32_TERMS = 2**10
# Elements of the sums, or of the input, that exist at one time.
CPU_SUMS = 1 << 22
GPU_SUMS = 1 << 25
# cuBLAS wants these multiples. It refuses 16 rows or fewer, and on Turing some other counts.
ROW_MULTIPLE, COLUMN_MULTIPLE = 32, 16


@functools.cache
def has_int_mm(device: torch.device) -> bool:
    """Not on the CPU, where it is a scalar loop or saturates on many processors."""
    if device.type != "cuda":
        return False
    if sys.platform == "win32" if torch.version.hip else torch.cuda.get_device_capability(device) < (7, 5):
        return False
    square = torch.zeros(ROW_MULTIPLE, ROW_MULTIPLE, dtype=torch.int8, device=device)
    try:
        torch._int_mm(square, square.t())
    except RuntimeError as error:
        # A lack of memory must not be remembered as a lack of support.
        if isinstance(error, torch.OutOfMemoryError) or "ALLOC_FAILED" in str(error):
            raise
        return False
    return True


def _padded(matrix: Tensor, row_multiple: int) -> Tensor:
    more_rows, more_columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % COLUMN_MULTIPLE
    if more_rows or more_columns:
        matrix = functional.pad(matrix, (0, more_columns, 0, more_rows))
    return aligned(matrix)


def _sums_by_floats(a: Tensor, weight: Tensor) -> Tensor:
    sums = a.new_zeros((a.shape[0], weight.shape[0]), dtype=torch.int32)
    outputs = max(1, (CPU_SUMS if a.is_cpu else GPU_SUMS) // max(FLOAT32_TERMS, a.shape[0]))
    for left, rights in zip(a.split(FLOAT32_TERMS, 1), weight.split(FLOAT32_TERMS, 1), strict=True):
        left = left.float()
        for right, target in zip(rights.split(outputs), sums.split(outputs, 1), strict=True):
            target += float_linear(left, right).int()
    return sums


def exact_sums(a: Tensor, weight: Tensor) -> Tensor:
    """`a @ weight.T`: int32, or int64 where the rows are long enough for that to wrap. It may be a view."""
    if a.shape[1] > INT32_TERMS:
        sums = a.new_zeros((a.shape[0], weight.shape[0]), dtype=torch.int64)
        for left, right in zip(a.split(INT32_TERMS, 1), weight.split(INT32_TERMS, 1), strict=True):
            sums += exact_sums(left, right)
        return sums
    if not (a.numel() and weight.numel() and has_int_mm(a.device)):
        return _sums_by_floats(a, weight)
    sums = torch._int_mm(_padded(a, ROW_MULTIPLE), _padded(weight, COLUMN_MULTIPLE).t())
    return sums if sums.shape == (a.shape[0], weight.shape[0]) else sums[: a.shape[0], : weight.shape[0]]


def _block_rows(a: Tensor, outputs: int) -> int:
    rows = (CPU_SUMS if a.is_cpu else GPU_SUMS) // max(1, outputs, a.shape[1])
    return max(ROW_MULTIPLE, rows - rows % (256 if rows > 256 else ROW_MULTIPLE))


def mm_int8(a: Tensor, b: Tensor, *, backend: str | None = None) -> Tensor:
    """The exact int32 product of int8 matrices (M, K) and (K, N). A sum beyond int32 needs K >= 2^17, and saturates."""
    return _MM(backend, a, b)


def _check_mm(a: Tensor, b: Tensor) -> None:
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"b: must have {a.shape[1]} rows, as a has columns, not shape {tuple(b.shape)}")


def _mm_eager(a: Tensor, b: Tensor) -> Tensor:
    weight, step, limits = with_packed_rows(b.t()), _block_rows(a, b.shape[1]), torch.iinfo(torch.int32)
    if a.shape[1] <= INT32_TERMS and (a.shape[0] <= step or has_int_mm(a.device)):
        return exact_sums(a, weight).contiguous()
    out = layer_result(a, b.shape[1], torch.int32)
    for rows, target in zip(a.split(step), out.split(step), strict=True):
        target.copy_(exact_sums(rows, weight).clamp_(limits.min, limits.max))
    return out


_MM = Op(
    mm_int8,
    schema="mm_int8(Tensor a, Tensor b) -> Tensor",
    params={"a": INT8_MATRIX, "b": INT8_MATRIX},
    check=_check_mm,
    eager=_mm_eager,
    fake=lambda a, b: layer_result(a, b.shape[1], torch.int32),
)


def integer_linear(
    kernels: Any,
    x: Tensor,
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]],
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """A layer on int8 weights, some rows at a time. `quantize` maps a matrix of x's rows to codes and scales."""
    outputs = weight.shape[0]
    out = layer_result(x, outputs, out_dtype)
    if out.numel() == 0 or out.is_meta:
        return out
    targets = out.view(-1, outputs)
    count = targets.shape[0]
    x, weight, weight_scale = x.reshape(count, x.shape[-1]), with_packed_rows(weight), as_row(weight_scale, x)
    bias = None if bias is None else as_row(bias, x)
    if residual is None or residual_scale is None:
        residual = residual_scale = None
    else:
        residual = with_packed_rows(residual.to(x.device).expand(out.shape).reshape(count, outputs))
        residual_scale = as_row(residual_scale, x)

    def run(rows: Tensor, target: Tensor, addend: Tensor | None) -> None:
        codes, scales = quantize(rows)
        sums = exact_sums(codes, weight)
        if kernels is not None and sums.dtype == torch.int32:
            kernels.scale_sums(sums, scales, weight_scale, bias, addend, residual_scale, target)
            return
        y = sums.float().mul_(scales * weight_scale.float()).to(out_dtype)
        target.copy_(add_residual(y if bias is None else y.add_(bias.to(out_dtype)), addend, residual_scale))

    step = _block_rows(x, outputs)
    if count <= step:
        run(x, targets, residual)
    else:
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            run(x[rows], targets[rows], None if residual is None else residual[rows])
    return out
