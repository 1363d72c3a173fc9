"""Exact INT8 matmuls in PyTorch, for devices without our matrix kernels."""

from __future__ import annotations

import functools
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.gemm.layer import float_linear
from comfy_kitchen.runtime import fallback, scratch, torch_compat

# The longest sums of INT8 products that int32 and float32 always hold exactly. TF32 and bfloat16 hold the factors.
INT32_TERMS = 2**17 - 16
FLOAT32_TERMS = 2**10
# cuBLAS wants these multiples. It refuses 16 rows or fewer, and on Turing some other counts.
ROW_MULTIPLE, COLUMN_MULTIPLE = 32, 16


def _seconds(matmul: Callable[[], Tensor]) -> float:
    return min(timeit.repeat(lambda: matmul()[0, 0].item(), repeat=2, number=1))


def _is_right_and_quicker(device: torch.device) -> bool:
    """On many processors it is a scalar loop, or saturates its sums of two products."""
    m, n, k = (64, 128, 512) if device.type == "cpu" else (1024, 1024, 1024)
    codes = torch.randint(-128, 128, (m + n, k), generator=torch.Generator("cpu"), dtype=torch.int8, device="cpu")
    codes[0::4], codes[1::4] = 127, -128
    a, weight = codes.to(device).split([m, n])
    in_floats = functools.partial(_matmul_in_floats, a, weight)
    in_integers = functools.partial(torch_compat.int_mm, a, weight.t())
    try:
        sums = in_integers()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # each device's library has its own words for what it lacks
        return False
    return torch.equal(sums, in_floats()) and _seconds(in_integers) < _seconds(in_floats)


@functools.cache
def has_int_mm(device: torch.device) -> bool:
    """Whether to use torch's INT8 matmul. The sums are the same either way."""
    if device.type != "cuda":
        return device.type != "meta" and _is_right_and_quicker(device)
    if sys.platform == "win32" if torch.version.hip else torch.cuda.get_device_capability(device) < (7, 5):
        return False
    square = torch.zeros(ROW_MULTIPLE, ROW_MULTIPLE, dtype=torch.int8, device=device)
    try:
        torch_compat.int_mm(square, square.t())
    except RuntimeError as error:
        if not fallback.is_unsupported(error):
            raise
        fallback.warn_of_fallback(f"INT8 matmul on {device}", error)
        return False
    return True


def _acc_elements(share: int) -> int:
    return scratch.scratch_bytes() // share // torch.int32.itemsize


def _padded(matrix: Tensor, row_multiple: int) -> Tensor:
    more_rows, more_columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % COLUMN_MULTIPLE
    if more_rows or more_columns:
        matrix = functional.pad(matrix, (0, more_columns, 0, more_rows))
    return aligned(matrix)


def _matmul_in_floats(a: Tensor, weight: Tensor) -> Tensor:
    acc = a.new_zeros((a.shape[0], weight.shape[0]), dtype=torch.int32)
    n = max(1, _acc_elements(4) // max(FLOAT32_TERMS, a.shape[0]))
    for left, rights in zip(a.split(FLOAT32_TERMS, 1), weight.split(FLOAT32_TERMS, 1), strict=True):
        left = left.float()
        for right, target in zip(rights.split(n), acc.split(n, 1), strict=True):
            target += float_linear(left, right).int()
    return acc


def exact_matmul(a: Tensor, weight: Tensor) -> Tensor:
    """`a @ weight.T`: int32, or int64 where the rows are long enough for that to wrap. It may be a view."""
    if a.shape[1] > INT32_TERMS:
        acc = a.new_zeros((a.shape[0], weight.shape[0]), dtype=torch.int64)
        for left, right in zip(a.split(INT32_TERMS, 1), weight.split(INT32_TERMS, 1), strict=True):
            acc += exact_matmul(left, right)
        return acc
    if not (a.numel() and weight.numel() and has_int_mm(a.device)):
        return _matmul_in_floats(a, weight)
    acc = torch_compat.int_mm(_padded(a, ROW_MULTIPLE), _padded(weight, COLUMN_MULTIPLE).t())
    return acc if acc.shape == (a.shape[0], weight.shape[0]) else acc[: a.shape[0], : weight.shape[0]]


def chunk_rows(a: Tensor, n: int) -> int:
    rows = _acc_elements(2 if has_int_mm(a.device) else 4) // max(1, n, a.shape[1])
    return max(ROW_MULTIPLE, rows - rows % (256 if rows > 256 else ROW_MULTIPLE))
