"""Starts the GEMM kernels, on operands that they can read and on as much of a weight as fits."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.common.chunking import chunks, roundup, scratch_chunks
from comfy_kitchen.ops.common.strides import VECTOR_BYTES, aligned
from comfy_kitchen.ops.gemm.epilogue import EpilogueArguments
from comfy_kitchen.ops.gemm.heuristics import SPLIT_K_TILES, Launch
from comfy_kitchen.runtime import scratch
from comfy_kitchen.runtime.kernels import Kernels

HALVES = (torch.float16, torch.bfloat16)
CHUNK_ROWS = 256
# Multiples of this suit all of cuBLAS's tiles, which saves up to a tenth of a deep GEMM on an H100.
_ROUND_ROWS = 1024
_MAX_STRIDE_BYTES = 1 << 22


def weight_chunks(n: int, row_bytes: int, share: int = 1) -> list[slice]:
    """Chunks of a weight's rows that fit into one `share` of the scratch memory, in whole tiles. At least one."""
    parts = scratch_chunks(n, row_bytes, CHUNK_ROWS, share=share, even=True) or [slice(0, 0)]
    if len(parts) > 1 and (step := roundup(parts[0].stop, _ROUND_ROWS)) * row_bytes * share <= scratch.scratch_bytes():
        return chunks(n, step)
    return parts


def is_operand(matrix: Tensor) -> bool:
    """Whether the kernels can read it in place."""
    size, (stride, step), columns = matrix.element_size(), matrix.stride(), matrix.shape[1]
    is_aligned = (matrix.data_ptr() | stride * size | columns * size) % VECTOR_BYTES == 0
    return is_aligned and step == 1 and 0 < columns * size <= stride * size <= _MAX_STRIDE_BYTES


def as_operand(matrix: Tensor) -> Tensor:
    """A copy if need be, with zeros to fill the last vector of each row."""
    if is_operand(matrix):
        return matrix
    if missing := -matrix.shape[1] % (VECTOR_BYTES // matrix.element_size()):
        return functional.pad(matrix, (0, missing)).contiguous()
    return aligned(matrix)


def launch(kernels: Kernels, kernel: Launch, a: Tensor, weight: Tensor, epilogue: EpilogueArguments) -> None:
    """`a` has evenly spaced rows, and both operands are aligned as `is_operand` demands."""
    binding, options = kernel
    if binding in SPLIT_K_TILES:
        rows, columns = options[-1] * a.numel() // a.shape[-1], roundup(weight.shape[0], VECTOR_BYTES // 4)
        getattr(kernels, binding)(a, weight, *options, a.new_empty((rows, columns), dtype=torch.int32), *epilogue)
    else:
        getattr(kernels, binding)(a, weight, *options, *epilogue)
