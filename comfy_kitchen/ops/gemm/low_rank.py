"""A low-rank term beside an integer weight, as of a LoRA: in the GEMM's epilogue, or else in a pass of its own."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.ops.common.strides import as_matrix, with_zeros_after_rows
from comfy_kitchen.ops.gemm.epilogue import Epilogue, add_residual
from comfy_kitchen.ops.gemm.heuristics import LOW_RANK_BINDINGS, candidates, has_low_rank_kernel, takes_gemv
from comfy_kitchen.ops.gemm.integer_gemm import IntegerWeight, Weight, has_matrix_kernels
from comfy_kitchen.ops.gemm.launch import HALVES, as_operand, is_operand, weight_chunks
from comfy_kitchen.ops.gemm.tuning import int8_gemm
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.torch_compat import without_autocast

_VECTOR = 8


class LowRank(NamedTuple):
    """`input @ up.T`, of (..., rank) and (N, rank) in the dtype of the layer's result."""

    input: Tensor
    up: Tensor

    def add_to(self, y: Tensor, residual: Tensor | None, gate: Tensor | None, out: Tensor | None) -> Tensor:
        """`residual + gate * (y + term)`, for a fresh y, which it overwrites."""
        if y.numel():
            with without_autocast():
                as_matrix(y).addmm_(with_zeros_after_rows(as_matrix(self.input)), self.up.t())
        y = add_residual(y, residual, gate)
        return y if out is None else out.copy_(y)


def fits_the_epilogue(
    kernels: Kernels, codes: Tensor, term: LowRank, residual: Tensor | None, out: Tensor | None
) -> bool:
    info, dtype, k = devices.device_info(codes.device), term.up.dtype, codes.shape[-1]
    if not (info.has_mma and dtype in HALVES and (dtype == torch.float16 or info.has_bf16_mma)):
        return False
    if not (term.up.numel() and has_matrix_kernels(kernels, codes.device, k)) or takes_gemv(info, codes.numel() // k):
        return False
    has_vectors = len(term.up) % _VECTOR == 0 and (out is None or is_operand(as_matrix(out)))
    if residual is None or not has_vectors:
        return has_vectors
    is_whole = residual.shape == (*codes.shape[:-1], len(term.up))
    return is_whole and residual.dtype == dtype and is_operand(as_matrix(residual))


def gemm_with_low_rank(
    kernels: Kernels,
    weight_format: IntegerWeight[Weight],
    codes: Tensor,
    weight: Weight,
    term: LowRank,
    epilogue: Epilogue,
) -> None:
    """For what `fits_the_epilogue`. The tile is the best one of the same GEMM without the term."""
    info, (n, k) = devices.device_info(codes.device), (len(term.up), codes.shape[-1])
    codes = as_operand(as_matrix(codes))
    rows, up = (as_operand(as_matrix(factor)).contiguous() for factor in term)
    for chunk in weight_chunks(n, k):
        matrix, part = weight_format.unpack(kernels, weight, chunk, epilogue.of_columns(chunk))
        matrix = as_operand(matrix)
        size = len(codes), *matrix.shape
        launch = int8_gemm(info, *size).chosen(kernels, codes, matrix, part)
        if not has_low_rank_kernel(launch, len(matrix)):
            launch = next(other for other in candidates("int8", info, *size) if has_low_rank_kernel(other, len(matrix)))
        getattr(kernels, LOW_RANK_BINDINGS[launch.binding])(codes, matrix, *launch.options, rows, up[chunk], *part)
        del matrix
