"""SVDQuant's GEMM: on the nibbles themselves where a kernel can, or else on chunks that are dequantized."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.common.chunking import roundup
from comfy_kitchen.ops.common.int4_groups import TILE_ROWS, dequantize_groups, untile
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.gemm.epilogue import Epilogue, epilogue_for
from comfy_kitchen.ops.gemm.float_gemm import float_gemm
from comfy_kitchen.ops.gemm.launch import HALVES, weight_chunks
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels

GROUP_SIZE = 64
# The kernel reads the scales of this many rows at once.
SCALE_VECTOR = 8
_MAX_KERNEL_COLUMNS = 1 << 23
# Hopper multiplies 16-bit floats faster than it scales groups, which from here on pays for dequantizing.
_MAX_SM90_ROWS = 1024


def weight_shape(codes: Tensor) -> tuple[int, int]:
    if codes.ndim == 4:
        return codes.shape[0] * TILE_ROWS, codes.shape[1] * GROUP_SIZE
    return codes.shape[0], codes.shape[-1] * 2


def plain_factor(low_rank: Tensor) -> Tensor:
    return untile(low_rank) if low_rank.ndim == 3 else low_rank


class Groups(NamedTuple):
    """One operand of the GEMM, plain or tile-packed. Plain scales may be padded to a multiple of SCALE_VECTOR rows."""

    codes: Tensor
    scales: Tensor
    low_rank: Tensor

    def of_rows(self, chunk: slice) -> Groups:
        """With a plain low-rank factor. Chunks are whole tiles."""
        tiles = slice(chunk.start // TILE_ROWS, chunk.stop // TILE_ROWS)
        low_rank = plain_factor(self.low_rank[tiles if self.low_rank.ndim == 3 else chunk])
        if self.codes.ndim == 4:
            return Groups(self.codes[tiles], self.scales[tiles], low_rank)
        return Groups(self.codes[chunk], self.scales[:, chunk], low_rank)

    def for_kernel(self, dtype: torch.dtype) -> Groups:
        missing = -self.scales.shape[-1] % SCALE_VECTOR
        scales = functional.pad(self.scales, (0, missing)) if missing else self.scales
        low_rank = self.low_rank.to(dtype)
        return Groups(aligned(self.codes), aligned(scales), low_rank.contiguous() if low_rank.ndim == 3 else low_rank)

    def dequantized(self, kernels: Kernels | None, dtype: torch.dtype, signed: bool) -> Tensor:
        """With the low-rank factor on the right, so that one GEMM sums both terms."""
        (rows, columns), rank = weight_shape(self.codes), self.low_rank.shape[1]
        joined = self.scales.new_empty(rows, _joined_width(columns, rank), dtype=dtype)
        dequantize_groups(kernels, joined[:, :columns], GROUP_SIZE, self.codes, self.scales.to(dtype), signed=signed)
        joined[:, columns : columns + rank], joined[:, columns + rank :] = self.low_rank, 0
        return joined


def _joined_width(columns: int, rank: int) -> int:
    """Whole groups keep the rows aligned, for the dequantizer and for the GEMM."""
    return columns + roundup(rank, GROUP_SIZE)


def _stays_in_nibbles(out: Tensor, columns: int) -> bool:
    info = devices.device_info(out.device)
    is_faster = not info.has_wgmma or len(out) <= _MAX_SM90_ROWS
    has_kernel = info.has_bf16_mma or info.has_int4_dot
    return has_kernel and out.dtype in HALVES and 0 < columns <= _MAX_KERNEL_COLUMNS and is_faster


def matmul(
    kernels: Kernels | None, tokens: Groups, weight: Groups, bias: Tensor | None, unsigned: bool, out: Tensor
) -> None:
    """Into a matrix with the dtype of the weight's scales. `kernels` is None for PyTorch."""
    if out.numel() == 0 or out.is_meta:
        return
    epilogue, columns = epilogue_for(out, bias), weight_shape(tokens.codes)[1]
    if kernels and tokens.scales.dtype == out.dtype and _stays_in_nibbles(out, columns):
        a, b = tokens.for_kernel(torch.float32), weight.for_kernel(out.dtype)
        gemm = kernels.svdquant_gemm_mma if devices.device_info(out.device).has_mma else kernels.svdquant_gemm_simt
        gemm(a.codes, b.codes, a.scales, b.scales, a.low_rank, b.low_rank, unsigned, *epilogue)
        return
    row_bytes = _joined_width(columns, tokens.low_rank.shape[1]) * out.element_size()
    for chunk in weight_chunks(out.shape[1], row_bytes, share=2):
        matrix = weight.of_rows(chunk).dequantized(kernels, out.dtype, signed=True)
        for rows in weight_chunks(out.shape[0], row_bytes, share=2):
            _matmul_dequantized(
                kernels, tokens.of_rows(rows), matrix, unsigned, epilogue.of_columns(chunk).of_rows(rows)
            )
        del matrix


def _matmul_dequantized(
    kernels: Kernels | None, tokens: Groups, weight: Tensor, unsigned: bool, epilogue: Epilogue
) -> None:
    out, bias = epilogue.out, epilogue.bias
    if out.dtype != torch.float16 or weight.numel() == 0:
        float_gemm(kernels, tokens.dequantized(kernels, out.dtype, not unsigned), weight, epilogue)
        return
    divisors = _float16_divisors(tokens.scales, tokens.low_rank)
    fitted = Groups(tokens.codes, tokens.scales / divisors.t(), tokens.low_rank / divisors)
    float_gemm(kernels, fitted.dequantized(kernels, out.dtype, not unsigned), weight, epilogue._replace(bias=None))
    torch.addcmul(out.new_zeros(()) if bias is None else bias.reshape(-1).to(out.dtype), out, divisors.half(), out=out)


def _float16_divisors(scales: Tensor, low_rank: Tensor) -> Tensor:
    """For each row, a power of two, mostly 1, by which its dequantized values fit into float16."""
    sizes = torch.cat([scales.t().float() * 16, low_rank.float()], 1).abs_().amax(1, keepdim=True)
    return (sizes / 2**15).nan_to_num_(1, 1).clamp_(1, 2**15).log2_().ceil_().exp2_().round_()
