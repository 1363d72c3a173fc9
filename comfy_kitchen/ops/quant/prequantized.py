"""Layers on an input from `quantize_linear_input`, so that several projections quantize it once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import MinDims, ParamConstraint
from comfy_kitchen.ops.common.planning import Planned, Run, by_name
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.common.validation import INT8_MATRIX, require_count, require_shape
from comfy_kitchen.ops.gemm.integer_gemm import Int8Weight, IntegerLayer, IntegerWeight, Weight, plan_integer_layer
from comfy_kitchen.ops.gemm.layer import DEFAULT_DTYPE, check_layer, layer_shape
from comfy_kitchen.ops.quant.w4a4 import Int4Weight
from comfy_kitchen.ops.quant.w4a8.format import STORED_PARAMS, Stored
from comfy_kitchen.ops.quant.w4a8.linear import W4A8Weight
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["int8_linear_prequantized", "w4a8_int8_linear_prequantized"]

# The smallest rotation. The input is rotated already, so any valid size describes the weight.
_ANY_ROTATION = 4
_PARAMS = {
    "codes": ParamConstraint(frozenset({torch.int8}), shape_rules=(MinDims(1),)),
    "scales": ParamConstraint(frozenset({torch.float32})),
    **{name: floats() for name in ("bias", "out_dtype", "residual", "residual_scale")},
}
_TAIL_SCHEMA = "Tensor? bias=None, SymInt output_dtype_code=2, Tensor? residual=None, Tensor? residual_scale=None"


def int8_linear_prequantized(
    codes: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    weight_nibbles: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`int8_linear` on an input that is quantized already. There is no gradient.

    The input must have been rotated if the weight was.

    Args:
        codes: Int8 (..., K), from `quantize_linear_input`.
        scales: Float32 (..., 1), from `quantize_linear_input`.
        weight: Int8 (N, K), or (N, K / 2) with `weight_nibbles`.
        weight_scale: Float, with 1 or N elements.
        bias: Float, with 1 or N elements.
        out_dtype: The float dtype of the result. None means bfloat16.
        residual: Float, broadcasting to (..., N).
        residual_scale: Float, with 1 or N elements: the gate. A residual requires it.
        weight_nibbles: Whether the weight is that of ConvRot W4A4: signed nibbles.

    Returns:
        (..., N) in `out_dtype`.
    """
    return _INT8_LINEAR.into(
        out, backend, codes, scales, weight, weight_scale, bias, out_dtype, residual, residual_scale, weight_nibbles
    )


def w4a8_int8_linear_prequantized(
    codes: Tensor,
    scales: Tensor,
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None = None,
    group_size: int = 16,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`w4a8_int8_linear` on an input that is quantized already. There is no gradient.

    The input must have been rotated as the weight was. A weight with a correction cannot be used.

    Args:
        codes: Int8 (..., K), from `quantize_linear_input`.
        scales: Float32 (..., 1), from `quantize_linear_input`.
        qdata: Int8 (N, K * bits / 8): the packed codes. Its shape and that of `s_rel` tell the bits.
        s_rel: Float8 e4m3 or float32 (N, K / group_size): each group's scale, relative to its row's.
        s_channel: Float32 (N,): each row's scale.
        codebook: Float32 (2^bits,): the levels. Required at 3 bits, optional at 4, and None above.
        group_size: Columns in each group: a multiple of 16 that divides K, or at 4 bits also 4 or 8.
        bias: Float, with 1 or N elements.
        out_dtype: The float dtype of the result. None means bfloat16.
        residual: Float, broadcasting to (..., N).
        residual_scale: Float, with 1 or N elements: the gate. A residual requires it.

    Returns:
        (..., N) in `out_dtype`.
    """
    return _W4A8_LINEAR.into(
        out,
        backend,
        codes,
        scales,
        qdata,
        s_rel,
        s_channel,
        codebook,
        group_size,
        bias,
        out_dtype,
        residual,
        residual_scale,
    )


class PrequantizedInt8Call(NamedTuple):
    codes: Tensor
    scales: Tensor
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    out_dtype: torch.dtype | None
    residual: Tensor | None
    residual_scale: Tensor | None
    weight_nibbles: bool


class PrequantizedW4A8Call(NamedTuple):
    codes: Tensor
    scales: Tensor
    qdata: Tensor
    s_rel: Tensor
    s_channel: Tensor
    codebook: Tensor | None
    group_size: int
    bias: Tensor | None
    out_dtype: torch.dtype | None
    residual: Tensor | None
    residual_scale: Tensor | None

    @property
    def weight(self) -> Stored:
        return Stored(self.qdata, self.s_rel, self.s_channel, self.codebook, None, self.group_size, _ANY_ROTATION)

    @property
    def weight_scale(self) -> Tensor:
        return self.s_channel


def _check(call: PrequantizedInt8Call | PrequantizedW4A8Call, n: int, k: int) -> None:
    if call.codes.shape[-1] != k:
        raise ValueError(f"codes: must have {k} columns, as the weight has, not shape {tuple(call.codes.shape)}")
    require_shape("scales", call.scales, layer_shape(call.codes, 1), ValueError)
    check_layer(call.codes, n, k, call.bias, residual=call.residual, residual_scale=call.residual_scale)


def _check_int8(call: PrequantizedInt8Call) -> None:
    n, row_bytes = call.weight.shape
    _check(call, n, row_bytes * (2 if call.weight_nibbles else 1))
    require_count("weight_scale", call.weight_scale, 1, n)


def _check_w4a8(call: PrequantizedW4A8Call) -> None:
    call.weight.check()
    _check(call, *call.weight.shape)


def _result(call: PrequantizedInt8Call | PrequantizedW4A8Call) -> tuple[tuple[int, ...], torch.dtype]:
    return layer_shape(call.codes, call.weight.shape[0]), call.out_dtype or DEFAULT_DTYPE


def _plan_layer(
    kernels: Kernels | None, weight_format: IntegerWeight[Weight], example: PrequantizedInt8Call | PrequantizedW4A8Call
) -> IntegerLayer[Weight]:
    return plan_integer_layer(
        kernels,
        weight_format,
        example.codes,
        example.weight.shape[0],
        example.codes.shape[-1],
        example.out_dtype or DEFAULT_DTYPE,
        vectors=(example.weight_scale, example.bias, example.residual_scale),
        residual=example.residual,
    )


def _plan_int8(kernels: Kernels | None, example: PrequantizedInt8Call) -> Run[PrequantizedInt8Call, Tensor]:
    weight_format: IntegerWeight[Tensor] = Int4Weight() if example.weight_nibbles else Int8Weight()
    layer = _plan_layer(kernels, weight_format, example)

    def run(call: PrequantizedInt8Call, out: Tensor | None) -> Tensor:
        codes, scales = aligned(call.codes), call.scales.contiguous()
        return layer(codes, scales, call.weight, call.weight_scale, call.bias, call.residual, call.residual_scale, out)

    return run


def _plan_w4a8(kernels: Kernels | None, example: PrequantizedW4A8Call) -> Run[PrequantizedW4A8Call, Tensor]:
    layer = _plan_layer(kernels, W4A8Weight(), example)

    def run(call: PrequantizedW4A8Call, out: Tensor | None) -> Tensor:
        codes, scales = aligned(call.codes), call.scales.contiguous()
        return layer(codes, scales, call.weight, call.s_channel, call.bias, call.residual, call.residual_scale, out)

    return run


_INT8_PLAN, _W4A8_PLAN = Planned(PrequantizedInt8Call, _plan_int8), Planned(PrequantizedW4A8Call, _plan_w4a8)

_INT8_LINEAR = Op(
    int8_linear_prequantized,
    family="prequantized",
    schema="int8_linear_prequantized(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scale,"
    f" {_TAIL_SCHEMA}, bool weight_nibbles=False) -> Tensor",
    params={**_PARAMS, "weight": INT8_MATRIX, "weight_scale": floats()},
    check=by_name(PrequantizedInt8Call, _check_int8),
    eager=_INT8_PLAN.eager,
    specialize=_INT8_PLAN.specialize,
    native_rules=[row_limits_rule],
    result=by_name(PrequantizedInt8Call, _result),
    any_device=["weight_scale"],
    refuses_backward=True,
)

_W4A8_LINEAR = Op(
    w4a8_int8_linear_prequantized,
    family="prequantized",
    schema="w4a8_int8_linear_prequantized(Tensor codes, Tensor scales, Tensor qdata, Tensor s_rel, Tensor s_channel,"
    f" Tensor? codebook=None, SymInt group_size=16, {_TAIL_SCHEMA}) -> Tensor",
    params={**_PARAMS, **{name: rule for name, rule in STORED_PARAMS.items() if name != "correction"}},
    check=by_name(PrequantizedW4A8Call, _check_w4a8),
    eager=_W4A8_PLAN.eager,
    specialize=_W4A8_PLAN.specialize,
    native_rules=[row_limits_rule],
    result=by_name(PrequantizedW4A8Call, _result),
    refuses_backward=True,
)
