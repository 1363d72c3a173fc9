"""ConvRot W4A4: signed nibbles of the rotated weight, with one scale per row."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims
from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.hadamard import require_rotation_group
from comfy_kitchen.ops.common.integer_rows import (
    dequantize_rows,
    dequantized,
    plan_quantizer,
    quantize_rows,
    quantized_rows_like,
)
from comfy_kitchen.ops.common.nibbles import unpack_nibbles
from comfy_kitchen.ops.common.planning import Planned, Run, by_name
from comfy_kitchen.ops.common.strides import with_contiguous_rows
from comfy_kitchen.ops.common.validation import INT8_MATRIX, require_count
from comfy_kitchen.ops.gemm.epilogue import Epilogue, EpilogueArguments
from comfy_kitchen.ops.gemm.integer_gemm import DirectGemm, has_matrix_kernels, plan_integer_layer
from comfy_kitchen.ops.gemm.launch import is_operand
from comfy_kitchen.ops.gemm.layer import check_layer, float_linear, layer_result, layer_shape
from comfy_kitchen.ops.gemm.tuning import find_gemm
from comfy_kitchen.ops.quant.int8.convrot import NATIVE_ROTATION_RULES
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["convrot_w4a4_linear", "dequantize_convrot_w4a4_weight", "quantize_convrot_w4a4_weight"]

QUANT_GROUP_SIZE = 64
_GROUPS_SCHEMA = "SymInt convrot_groupsize=256, SymInt quant_group_size=64"


def require_linear_dtype(linear_dtype: str) -> None:
    if linear_dtype not in ("int4", "int8"):
        raise ValueError(f"linear_dtype: must be 'int4' or 'int8', not {linear_dtype!r}")


def _check_groups(columns: int, rotation_group: int, quant_group: int) -> None:
    if quant_group != QUANT_GROUP_SIZE or columns % quant_group:
        raise ValueError(f"quant_group_size: must be 64 and divide the {columns} columns; it is {quant_group}")
    require_rotation_group("convrot_groupsize", rotation_group, columns)


def quantize_convrot_w4a4_weight(
    weight: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    stochastic_rounding: int | None = 0,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotates a weight and quantizes it to 4 bits, with one scale per row.

    Args:
        weight: Float (N, K).
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.
        quant_group_size: Must be 64, and divide K.
        stochastic_rounding: A positive int is the seed of an unbiased rounding. 0 or None rounds to nearest.

    Returns:
        Int8 (N, K / 2) with nibbles from -7 to 7, and float32 scales (N,).
    """
    return _QUANTIZE(backend, weight, convrot_groupsize, quant_group_size, stochastic_rounding)


def _with_flat_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    # In place, because autograd takes a view for an alias of something else.
    return codes, scales.squeeze_(1)


def _quantize(
    kernels: Kernels | None, weight: Tensor, group: int, quant_group: int, seed: int | None
) -> tuple[Tensor, Tensor]:
    return _with_flat_scales(*quantize_rows(kernels, weight, group, seed, bits=4, nibbles=True))


_QUANTIZE = Op(
    quantize_convrot_w4a4_weight,
    family="w4a4",
    schema=f"quantize_convrot_w4a4_weight(Tensor weight, {_GROUPS_SCHEMA}, SymInt? stochastic_rounding=0)"
    " -> (Tensor, Tensor)",
    params={"weight": floats(ExactDims(2))},
    check=lambda weight, group, quant_group, seed: _check_groups(weight.shape[1], group, quant_group),
    eager=partial(_quantize, None),
    native=_quantize,
    native_rules=NATIVE_ROTATION_RULES,
    fake=lambda weight, *_: _with_flat_scales(*quantized_rows_like(weight, nibbles=True)),
)


def dequantize_convrot_w4a4_weight(
    qdata: Tensor,
    scales: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    output_dtype: torch.dtype = torch.float32,
    *,
    backend: str | None = None,
) -> Tensor:
    """Dequantizes a ConvRot W4A4 weight and rotates it back.

    Args:
        qdata: Int8 (N, K / 2): signed nibbles.
        scales: Float (N,).
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.
        quant_group_size: Must be 64, and divide K.
        output_dtype: The float dtype of the result.

    Returns:
        (N, K) in `output_dtype`, rounded once. A product with a finite scale saturates.
    """
    return _DEQUANTIZE(backend, qdata, scales, convrot_groupsize, quant_group_size, output_dtype)


def _check_dequantize(qdata: Tensor, scales: Tensor, group: int, quant_group: int, dtype: torch.dtype) -> None:
    _check_groups(2 * qdata.shape[1], group, quant_group)
    require_count("scales", scales, qdata.shape[0])


def _unpacked_like(qdata: Tensor, dtype: torch.dtype) -> Tensor:
    return layer_result(qdata, 2 * qdata.shape[1], dtype)


def _dequantize(
    kernels: Kernels | None, qdata: Tensor, scales: Tensor, group: int, quant_group: int, dtype: torch.dtype
) -> Tensor:
    out = _unpacked_like(qdata, dtype)
    dequantize_rows(kernels, qdata, scales[:, None], out, group, nibbles=True)
    return out


_DEQUANTIZE = Op(
    dequantize_convrot_w4a4_weight,
    family="w4a4",
    schema=f"dequantize_convrot_w4a4_weight(Tensor qdata, Tensor scales, {_GROUPS_SCHEMA}, SymInt output_dtype_code=0)"
    " -> Tensor",
    params={"qdata": INT8_MATRIX, "scales": floats(ExactDims(1)), "output_dtype": floats()},
    check=_check_dequantize,
    formula=lambda qdata, scales, group, _, dtype: dequantized(unpack_nibbles(qdata), scales[:, None], group).to(dtype),
    eager=partial(_dequantize, None),
    native=_dequantize,
    native_rules=NATIVE_ROTATION_RULES,
    fake=lambda qdata, scales, group, quant_group, dtype: _unpacked_like(qdata, dtype),
)


def prepare_int4_weight_for_int8_linear(weight: Tensor, *, backend: str | None = None) -> Tensor:
    """Unpacks signed nibbles.

    Args:
        weight: Int8 (N, K / 2): signed nibbles.

    Returns:
        Int8 (N, K).
    """
    return _UNPACK(backend, weight)


def _unpack(kernels: Kernels | None, weight: Tensor) -> Tensor:
    out = _unpacked_like(weight, torch.int8)
    if kernels is None:
        for block in row_blocks(out):
            block.of(out).copy_(unpack_nibbles(block.of(weight)))
    else:
        kernels.unpack_int4(with_contiguous_rows(weight), out)
    return out


_UNPACK = Op(
    prepare_int4_weight_for_int8_linear,
    family="w4a4",
    schema="prepare_int4_weight_for_int8_linear(Tensor weight) -> Tensor",
    params={"weight": INT8_MATRIX},
    eager=partial(_unpack, None),
    native=_unpack,
    native_rules=[row_limits_rule],
    fake=partial(_unpacked_like, dtype=torch.int8),
)


def convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None = None,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    linear_dtype: str = "int4",
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """A linear layer with a ConvRot W4A4 weight, which rotates and quantizes each row of its input.

    The gradients are those of the float layer on the dequantized weight.

    Args:
        x: Float (..., K).
        qweight: Int8 (N, K / 2): signed nibbles.
        wscales: Float (N,).
        bias: Float, with 1 or N elements.
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.
        quant_group_size: Must be 64, and divide K.
        linear_dtype: "int4" or "int8", for the input. On NVIDIA GPUs without INT4 tensor cores (all but SM 7.5 and
            8.x), the kernels take "int4" as "int8", which is as fast there and closer.

    Returns:
        `x @ weight.T + bias`, (..., N) in x's dtype.
    """
    return _LINEAR.into(out, backend, x, qweight, wscales, bias, convrot_groupsize, quant_group_size, linear_dtype)


class _Linear(NamedTuple):
    x: Tensor
    qweight: Tensor
    wscales: Tensor
    bias: Tensor | None
    convrot_groupsize: int
    quant_group_size: int
    linear_dtype: str


def _check_linear(call: _Linear) -> None:
    n, row_bytes = call.qweight.shape
    require_linear_dtype(call.linear_dtype)
    check_layer(call.x, n, 2 * row_bytes, call.bias)
    require_count("wscales", call.wscales, n)
    _check_groups(call.x.shape[-1], call.convrot_groupsize, call.quant_group_size)


def prefers_int8(device: torch.device) -> bool:
    return devices.device_info(device).prefers_int8


def input_bits(device: torch.device, linear_dtype: str, on_kernels: bool) -> int:
    return 8 if linear_dtype == "int8" or (on_kernels and prefers_int8(device)) else 4


class Int4Weight:
    """The IntegerWeight of signed nibbles (N, K/2). It also takes an input of nibbles, where a kernel reads them."""

    def plan_direct(self, kernels: Kernels, info: DeviceInfo, m: int, n: int, k: int) -> DirectGemm[Tensor] | None:
        for_nibbles, for_int8 = (find_gemm(name, info, m, n, k) for name in ("int4", "int8_by_int4"))

        def gemm(codes: Tensor, weight: Tensor, epilogue: EpilogueArguments) -> bool:
            run = for_int8 if codes.shape[-1] == k else for_nibbles
            if run is None or not is_operand(weight):
                return False
            run(kernels, codes, weight, epilogue)
            return True

        return gemm

    def unpack(
        self, kernels: Kernels | None, weight: Tensor, chunk: slice, epilogue: Epilogue
    ) -> tuple[Tensor, Epilogue]:
        return _unpack(kernels, weight[chunk]), epilogue


def _plan_linear(kernels: Kernels | None, example: _Linear) -> Run[_Linear, Tensor]:
    x, group_size = example.x, example.convrot_groupsize
    m, n, k = x.shape[:-1].numel(), example.qweight.shape[0], x.shape[-1]
    bits = input_bits(x.device, example.linear_dtype, kernels is not None)
    to_bytes, to_nibbles = plan_quantizer(kernels, x, group_size, bits=bits), None
    info = devices.device_info(x.device)
    if bits == 4 and has_matrix_kernels(kernels, x.device, k) and find_gemm("int4", info, m, n, k):
        to_nibbles = plan_quantizer(kernels, x, group_size, bits=4, nibbles=True)
    layer = plan_integer_layer(kernels, Int4Weight(), x, n, k, x.dtype, vectors=(example.wscales, example.bias))

    def run(call: _Linear, out: Tensor | None) -> Tensor:
        codes, scales = (to_nibbles if to_nibbles and is_operand(call.qweight) else to_bytes)(call.x)
        return layer(codes, scales, call.qweight, call.wscales, call.bias, None, None, out)

    return run


def _linear_formula(call: _Linear) -> Tensor:
    weight = dequantize_convrot_w4a4_weight(
        call.qweight, call.wscales, call.convrot_groupsize, output_dtype=call.x.dtype
    )
    return float_linear(call.x, weight, call.bias)


_PLAN = Planned(_Linear, _plan_linear)


_LINEAR = Op(
    convrot_w4a4_linear,
    family="w4a4",
    schema=f"convrot_w4a4_linear(Tensor x, Tensor qweight, Tensor wscales, Tensor? bias=None, {_GROUPS_SCHEMA},"
    ' str linear_dtype="int4") -> Tensor',
    params={"x": floats(MinDims(1)), "qweight": INT8_MATRIX, "wscales": floats(ExactDims(1)), "bias": floats()},
    check=by_name(_Linear, _check_linear),
    formula=by_name(_Linear, _linear_formula),
    eager=_PLAN.eager,
    specialize=_PLAN.specialize,
    native_rules=[row_limits_rule],
    result=lambda x, qweight, *_: (layer_shape(x, qweight.shape[0]), x.dtype),
)
