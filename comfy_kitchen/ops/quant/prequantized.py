"""Layers on an input from `quantize_linear_input`, so that several projections quantize it once."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from comfy_kitchen.constraints import MinDims, ParamConstraint
from comfy_kitchen.ops.common.planning import Planned, Run, by_name
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.common.validation import INT8_MATRIX, require_count, require_shape
from comfy_kitchen.ops.gemm.epilogue import epilogue_for
from comfy_kitchen.ops.gemm.integer_gemm import Int8Weight, IntegerWeight, plan_integer_layer
from comfy_kitchen.ops.gemm.layer import DEFAULT_DTYPE, check_layer, layer_result, layer_shape
from comfy_kitchen.ops.gemm.low_rank import LowRank, fits_the_epilogue, gemm_with_low_rank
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
    **{name: floats() for name in ("bias", "out_dtype", "residual", "residual_scale", "low_rank_input", "low_rank_up")},
}
_TAIL_SCHEMA = "Tensor? bias=None, SymInt output_dtype_code=2, Tensor? residual=None, Tensor? residual_scale=None"
_LOW_RANK_SCHEMA = "Tensor? low_rank_input=None, Tensor? low_rank_up=None"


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
    low_rank_input: Tensor | None = None,
    low_rank_up: Tensor | None = None,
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
        low_rank_input: (..., rank) in `out_dtype`, such as a LoRA's `x @ down.T`.
        low_rank_up: (N, rank) in `out_dtype`. `low_rank_input @ low_rank_up.T` is added with the bias, before the gate.

    Returns:
        (..., N) in `out_dtype`.
    """
    return _INT8_LINEAR.into(
        out,
        backend,
        codes,
        scales,
        weight,
        weight_scale,
        bias,
        out_dtype,
        residual,
        residual_scale,
        weight_nibbles,
        low_rank_input,
        low_rank_up,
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
    low_rank_input: Tensor | None = None,
    low_rank_up: Tensor | None = None,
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
        low_rank_input: (..., rank) in `out_dtype`, such as a LoRA's `x @ down.T`.
        low_rank_up: (N, rank) in `out_dtype`. `low_rank_input @ low_rank_up.T` is added with the bias, before the gate.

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
        low_rank_input,
        low_rank_up,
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
    low_rank_input: Tensor | None
    low_rank_up: Tensor | None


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
    low_rank_input: Tensor | None
    low_rank_up: Tensor | None

    @property
    def weight(self) -> Stored:
        return Stored(self.qdata, self.s_rel, self.s_channel, self.codebook, None, self.group_size, _ANY_ROTATION)

    @property
    def weight_scale(self) -> Tensor:
        return self.s_channel


Call = TypeVar("Call", PrequantizedInt8Call, PrequantizedW4A8Call)


def low_rank_of(call: Call) -> LowRank | None:
    return (
        None
        if call.low_rank_input is None or call.low_rank_up is None
        else LowRank(call.low_rank_input, call.low_rank_up)
    )


def _check_low_rank(call: Call, n: int) -> None:
    if (term := low_rank_of(call)) is None:
        if call.low_rank_input is not None or call.low_rank_up is not None:
            raise ValueError("low_rank_input, low_rank_up: one requires the other")
        return
    if term.up.ndim != 2 or term.up.shape[0] != n:
        raise ValueError(f"low_rank_up: must be a matrix of the weight's {n} rows, not shape {tuple(term.up.shape)}")
    require_shape("low_rank_input", term.input, layer_shape(call.codes, term.up.shape[1]), ValueError)
    for name, factor in zip(term._fields, term, strict=True):
        if factor.dtype != (dtype := call.out_dtype or DEFAULT_DTYPE):
            raise ValueError(f"low_rank_{name}: dtype must be the result's, {dtype}, not {factor.dtype}")


def _check(call: Call, n: int, k: int) -> None:
    if call.codes.shape[-1] != k:
        raise ValueError(f"codes: must have {k} columns, as the weight has, not shape {tuple(call.codes.shape)}")
    require_shape("scales", call.scales, layer_shape(call.codes, 1), ValueError)
    check_layer(call.codes, n, k, call.bias, residual=call.residual, residual_scale=call.residual_scale)
    _check_low_rank(call, n)


def _check_int8(call: PrequantizedInt8Call) -> None:
    n, row_bytes = call.weight.shape
    _check(call, n, row_bytes * (2 if call.weight_nibbles else 1))
    require_count("weight_scale", call.weight_scale, 1, n)


def _check_w4a8(call: PrequantizedW4A8Call) -> None:
    call.weight.check()
    _check(call, *call.weight.shape)


def _result(call: PrequantizedInt8Call | PrequantizedW4A8Call) -> tuple[tuple[int, ...], torch.dtype]:
    return layer_shape(call.codes, call.weight.shape[0]), call.out_dtype or DEFAULT_DTYPE


def _plan(kernels: Kernels | None, weight_format: IntegerWeight[Any], example: Call) -> Run[Call, Tensor]:
    layer = plan_integer_layer(
        kernels,
        weight_format,
        example.codes,
        example.weight.shape[0],
        example.codes.shape[-1],
        example.out_dtype or DEFAULT_DTYPE,
        vectors=(example.weight_scale, example.bias, example.residual_scale),
        residual=example.residual,
    )

    def run(call: Call, out: Tensor | None) -> Tensor:
        codes, scales = aligned(call.codes), call.scales.contiguous()
        return layer(codes, scales, call.weight, call.weight_scale, call.bias, call.residual, call.residual_scale, out)

    def run_with_low_rank(call: Call, out: Tensor | None) -> Tensor:
        codes, scales, term = aligned(call.codes), call.scales.contiguous(), low_rank_of(call)
        assert term is not None
        if kernels is not None and fits_the_epilogue(kernels, codes, term, call.residual, out):
            out = layer_result(codes, len(term.up), term.up.dtype) if out is None else out
            epilogue = epilogue_for(out, call.bias, call.residual, call.residual_scale, scales, call.weight_scale)
            gemm_with_low_rank(kernels, weight_format, codes, call.weight, term, epilogue)
            return out
        y = layer(codes, scales, call.weight, call.weight_scale, call.bias, None, None, None)
        return term.add_to(y, call.residual, call.residual_scale, out)

    return run if example.low_rank_up is None else run_with_low_rank


def _plan_int8(kernels: Kernels | None, example: PrequantizedInt8Call) -> Run[PrequantizedInt8Call, Tensor]:
    return _plan(kernels, Int4Weight() if example.weight_nibbles else Int8Weight(), example)


def _plan_w4a8(kernels: Kernels | None, example: PrequantizedW4A8Call) -> Run[PrequantizedW4A8Call, Tensor]:
    return _plan(kernels, W4A8Weight(), example)


_INT8_PLAN, _W4A8_PLAN = Planned(PrequantizedInt8Call, _plan_int8), Planned(PrequantizedW4A8Call, _plan_w4a8)

_INT8_LINEAR = Op(
    int8_linear_prequantized,
    family="prequantized",
    schema="int8_linear_prequantized(Tensor codes, Tensor scales, Tensor weight, Tensor weight_scale,"
    f" {_TAIL_SCHEMA}, bool weight_nibbles=False, {_LOW_RANK_SCHEMA}) -> Tensor",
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
    f" Tensor? codebook=None, SymInt group_size=16, {_TAIL_SCHEMA}, {_LOW_RANK_SCHEMA}) -> Tensor",
    params={**_PARAMS, **{name: rule for name, rule in STORED_PARAMS.items() if name != "correction"}},
    check=by_name(PrequantizedW4A8Call, _check_w4a8),
    eager=_W4A8_PLAN.eager,
    specialize=_W4A8_PLAN.specialize,
    native_rules=[row_limits_rule],
    result=by_name(PrequantizedW4A8Call, _result),
    refuses_backward=True,
)
