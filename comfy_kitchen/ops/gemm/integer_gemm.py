"""The GEMM of quantized rows with a weight that is INT8 or unpacks to it: what all such layers share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from comfy_kitchen.ops.common.chunking import chunks
from comfy_kitchen.ops.common.int8_tiles import untile
from comfy_kitchen.ops.common.strides import VECTOR_BYTES, with_contiguous_rows
from comfy_kitchen.ops.gemm.epilogue import Epilogue, EpilogueArguments, add_residual, epilogue_for
from comfy_kitchen.ops.gemm.int_mm import INT32_TERMS, chunk_rows, exact_matmul, has_int_mm
from comfy_kitchen.ops.gemm.launch import as_operand, is_operand, weight_chunks
from comfy_kitchen.ops.gemm.tuning import int8_gemm
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.kernels import Kernels

Weight = TypeVar("Weight")
Stored_contra = TypeVar("Stored_contra", contravariant=True)

# Takes the codes, the weight and the epilogue. False, with nothing done, if the weight cannot be read in place.
DirectGemm = Callable[[Tensor, Weight, EpilogueArguments], bool]
# Takes contiguous and aligned codes, their scales, the weight, its scale, bias, residual, residual_scale and out.
IntegerLayer = Callable[
    [Tensor, Tensor | None, Weight, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None], Tensor
]


class IntegerWeight(Protocol[Stored_contra]):
    """How the weights of a format, given as a tensor or as several, take chunk in the GEMM."""

    def plan_direct(
        self, kernels: Kernels, info: DeviceInfo, m: int, n: int, k: int
    ) -> DirectGemm[Stored_contra] | None:
        """None if no kernel reads the format as it is stored, at this size."""

    def unpack(
        self, kernels: Kernels | None, weight: Stored_contra, chunk: slice, epilogue: Epilogue
    ) -> tuple[Tensor, Epilogue]:
        """Some rows from `weight_chunks` as int8, and the epilogue for them, which the caller has cut already."""


class Int8Weight(NamedTuple):
    tiled: bool = False

    def plan_direct(self, kernels: Kernels, info: DeviceInfo, m: int, n: int, k: int) -> DirectGemm[Tensor] | None:
        if self.tiled or k % VECTOR_BYTES:
            return None
        run = int8_gemm(info, m, n, k)

        def gemm(codes: Tensor, weight: Tensor, epilogue: EpilogueArguments) -> bool:
            # The first test is the cheap one, and the usual weight passes it.
            if (weight.is_contiguous() and weight.data_ptr() % VECTOR_BYTES == 0) or is_operand(weight):
                run(kernels, codes, weight, epilogue)
                return True
            return False

        return gemm

    def unpack(
        self, kernels: Kernels | None, weight: Tensor, chunk: slice, epilogue: Epilogue
    ) -> tuple[Tensor, Epilogue]:
        return untile(weight[chunk]) if self.tiled else weight[chunk], epilogue


def has_matrix_kernels(kernels: Kernels | None, device: torch.device, k: int) -> bool:
    if kernels is None or not 0 < k <= INT32_TERMS:
        return False
    return not (devices.device_info(device).is_cdna and has_int_mm(device))


def plan_integer_layer(
    kernels: Kernels | None,
    weight_format: IntegerWeight[Weight],
    x: Tensor,
    n: int,
    k: int,
    out_dtype: torch.dtype,
    *,
    vectors: Sequence[Tensor | None] = (),
    residual: Tensor | None = None,
) -> IntegerLayer[Weight]:
    """For inputs with the leading axes and device of x. `vectors` are weight_scale, bias and residual_scale."""
    device, shape = x.device, (*x.shape[:-1], n)
    m = math.prod(shape[:-1])
    has_work = m > 0 and n > 0 and not x.is_meta
    on_kernels = has_work and has_matrix_kernels(kernels, device, k)
    direct = None
    if kernels is not None and on_kernels:
        direct = weight_format.plan_direct(kernels, devices.device_info(device), m, n, k)
    is_in_place = all(term is None or term.device == device for term in (*vectors, residual))
    is_in_place = is_in_place and (residual is None or residual.shape == shape)

    def run(
        codes: Tensor,
        row_scales: Tensor | None,
        weight: Weight,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        gate: Tensor | None,
        out: Tensor | None,
    ) -> Tensor:
        if out is None:
            out = torch.empty(*shape, dtype=out_dtype, device=device)
        if (
            is_in_place
            and (weight_scale is None or weight_scale.is_contiguous())
            and (bias is None or bias.is_contiguous())
            and (gate is None or (residual is not None and residual.is_contiguous() and gate.is_contiguous()))
        ):
            epilogue: EpilogueArguments = row_scales, weight_scale, bias, residual, gate, out
        else:
            epilogue = epilogue_for(out, bias, residual, gate, row_scales, weight_scale)
        if not (direct and direct(codes, weight, epilogue)) and has_work:
            _gemm_in_chunks(kernels, on_kernels, codes.view(m, k), weight_format, weight, Epilogue(*epilogue))
        return out

    return run


def _gemm_in_chunks(
    kernels: Kernels | None,
    on_kernels: bool,
    codes: Tensor,
    weight_format: IntegerWeight[Weight],
    weight: Weight,
    epilogue: Epilogue,
) -> None:
    info, (m, k) = devices.device_info(codes.device), codes.shape
    codes = as_operand(codes) if on_kernels else codes
    for chunk in weight_chunks(epilogue.out.shape[-1], k, share=1 if on_kernels else 4):
        matrix, chunk_epilogue = weight_format.unpack(kernels, weight, chunk, epilogue.of_columns(chunk))
        if kernels is not None and on_kernels:
            gemm = int8_gemm(info, m, matrix.shape[0], codes.shape[1])
            gemm(kernels, codes, as_operand(matrix), chunk_epilogue)
        else:
            _gemm_in_torch(kernels, codes, with_contiguous_rows(matrix), chunk_epilogue)
        del matrix


def _gemm_in_torch(kernels: Kernels | None, codes: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    for rows in chunks(len(codes), chunk_rows(codes, len(weight))):
        _apply_epilogue(kernels, exact_matmul(codes[rows], weight), epilogue.of_rows(rows))


def _apply_epilogue(kernels: Kernels | None, acc: Tensor, epilogue: Epilogue) -> None:
    row_scales, weight_scale, bias, residual, residual_scale, out = epilogue
    if row_scales is None or weight_scale is None:
        out.copy_(acc.clamp_(torch.iinfo(out.dtype).min, torch.iinfo(out.dtype).max))
    elif kernels is not None and acc.dtype == torch.int32:
        kernels.gemm_epilogue(acc, *epilogue)
    else:
        y = acc.float().mul_(row_scales * weight_scale.reshape(-1).float()).to(out.dtype)
        out.copy_(add_residual(y if bias is None else y.add_(bias.reshape(-1).to(y.dtype)), residual, residual_scale))
