"""The linear layer on a W4A8 weight, which unpacks to INT8 for a GEMM with INT8 activations."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import MinDims
from comfy_kitchen.ops.common.planning import Planned, Run, by_name
from comfy_kitchen.ops.common.rounding import saturate
from comfy_kitchen.ops.common.strides import VECTOR_BYTES
from comfy_kitchen.ops.gemm.epilogue import Epilogue, EpilogueArguments, add_residual, epilogue_for
from comfy_kitchen.ops.gemm.float_gemm import dequantized_layer
from comfy_kitchen.ops.gemm.heuristics import takes_gemv
from comfy_kitchen.ops.gemm.integer_gemm import DirectGemm, plan_integer_layer
from comfy_kitchen.ops.gemm.layer import check_layer, float_linear, layer_result, layer_shape
from comfy_kitchen.ops.gemm.prologue import plan_prologue, unfused_input
from comfy_kitchen.ops.quant.w4a8.format import (
    GROUPS_SCHEMA,
    STORED_PARAMS,
    STORED_SCHEMA,
    Stored,
)
from comfy_kitchen.ops.quant.w4a8.ops import dequantize_w4a8_int8_weight
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["w4a8_int8_linear"]


def w4a8_int8_linear(
    x: Tensor,
    qdata: Tensor,
    s_rel: Tensor,
    s_channel: Tensor,
    codebook: Tensor | None = None,
    correction: Tensor | None = None,
    bias: Tensor | None = None,
    group_size: int = 16,
    convrot_groupsize: int = 256,
    out_dtype: torch.dtype = torch.bfloat16,
    mma_packed: bool = False,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    decode_lut: Tensor | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """A linear layer with a W4A8 weight: `int8_linear` with `convrot` on the weight's INT8 steps.

    With a `correction`, the GEMM is in floats. The gradients are those of the float layer on the dequantized weight.

    Args:
        x: Float (..., K), or (..., 2K) for "swiglu" and "situ".
        qdata: Int8 (N, K * bits / 8): the packed codes. Its shape and that of `s_rel` tell the bits.
        s_rel: Float8 e4m3 or float32 (N, K / group_size): each group's scale, relative to its row's.
        s_channel: Float32 (N,): each row's scale.
        codebook: Float32 (2^bits,): the levels. Required at 3 bits, optional at 4, and None above.
        correction: Float (K / group_size, N): each group's offset, at 4 bits only.
        bias: Float, with 1 or N elements.
        group_size: Columns in each group: a multiple of 16 that divides K, or at 4 bits also 4 or 8.
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.
        out_dtype: The float dtype of the result.
        mma_packed: Must be False: `optimize_for_gemv` leaves every weight in its stored order.
        input_act: Applied to x first: "gelu_tanh", "rms_norm", or "swiglu" or "situ", which gate one half of each row
            by the other. None and "none" apply nothing.
        input_act_weight: Float, with K elements: the weight of "rms_norm", which requires it.
        input_act_eps: The epsilon of "rms_norm".
        residual: Float, broadcasting to (..., N).
        residual_scale: Float, with 1 or N elements: the gate. A residual requires it.
        decode_lut: Ignored. It belongs to `mma_packed`.

    Returns:
        (..., N) in `out_dtype`.
    """
    return _LINEAR.into(
        out,
        backend,
        x,
        qdata,
        s_rel,
        s_channel,
        codebook,
        correction,
        bias,
        group_size,
        convrot_groupsize,
        out_dtype,
        mma_packed,
        input_act,
        input_act_weight,
        input_act_eps,
        residual,
        residual_scale,
        decode_lut,
    )


class W4A8Call(NamedTuple):
    x: Tensor
    qdata: Tensor
    s_rel: Tensor
    s_channel: Tensor
    codebook: Tensor | None
    correction: Tensor | None
    bias: Tensor | None
    group_size: int
    convrot_groupsize: int
    out_dtype: torch.dtype
    mma_packed: bool
    input_act: str | None
    input_act_weight: Tensor | None
    input_act_eps: float
    residual: Tensor | None
    residual_scale: Tensor | None
    decode_lut: Tensor | None

    @property
    def weight(self) -> Stored:
        return Stored(
            self.qdata,
            self.s_rel,
            self.s_channel,
            self.codebook,
            self.correction,
            self.group_size,
            self.convrot_groupsize,
        )


def _check(call: W4A8Call) -> None:
    if call.mma_packed:
        raise ValueError("mma_packed: must be False, since optimize_for_gemv leaves every weight in its stored order")
    call.weight.check()
    n, k = call.weight.shape
    check_layer(
        call.x,
        n,
        k,
        call.bias,
        call.input_act,
        call.input_act_weight,
        call.input_act_eps,
        call.residual,
        call.residual_scale,
    )


def _formula(call: W4A8Call) -> Tensor:
    x = unfused_input(call.x, call.input_act, call.input_act_weight, call.input_act_eps)
    y = float_linear(x, dequantize_w4a8_int8_weight(*call.weight, x.dtype), call.bias)
    return add_residual(y.to(call.out_dtype), call.residual, call.residual_scale)


class W4A8Weight:
    """The IntegerWeight of a `Stored` without a correction."""

    def plan_direct(self, kernels: Kernels, info: DeviceInfo, m: int, n: int, k: int) -> DirectGemm[Stored] | None:
        def gemv(codes: Tensor, weight: Stored, epilogue: EpilogueArguments) -> bool:
            if not weight.qdata.is_contiguous() or weight.qdata.data_ptr() % VECTOR_BYTES:
                return False
            qdata, s_rel, s_channel, codebook, _, group_size, _ = weight.for_kernels()
            kernels.w4a8_gemv_mma(codes, n, qdata, s_rel, s_channel, codebook, None, group_size, *epilogue)
            return True

        return gemv if takes_gemv(info, m) else None

    def unpack(
        self, kernels: Kernels | None, weight: Stored, chunk: slice, epilogue: Epilogue
    ) -> tuple[Tensor, Epilogue]:
        steps, scales = weight.of_rows(chunk).to_int8(kernels)
        return steps, epilogue._replace(weight_scale=scales)


def _plan(kernels: Kernels | None, example: W4A8Call) -> Run[W4A8Call, Tensor]:
    if example.correction is not None:
        return partial(_float_layer, kernels)
    n, k = example.weight.shape
    prologue = plan_prologue(
        kernels,
        example.x,
        example.input_act,
        example.input_act_eps,
        example.convrot_groupsize,
        act_weight=example.input_act_weight,
    )
    layer = plan_integer_layer(
        kernels,
        W4A8Weight(),
        example.x,
        n,
        k,
        example.out_dtype,
        vectors=(example.s_channel, example.bias, example.residual_scale),
        residual=example.residual,
    )

    def run(call: W4A8Call, out: Tensor | None) -> Tensor:
        codes, scales = prologue(call.x, call.input_act_weight, None)
        return layer(codes, scales, call.weight, call.s_channel, call.bias, call.residual, call.residual_scale, out)

    return run


def _float_layer(kernels: Kernels | None, call: W4A8Call, out: Tensor | None) -> Tensor:
    """A correction is no whole number of INT8 steps."""
    weight, dtype, n = call.weight, call.out_dtype, call.qdata.shape[0]
    out = layer_result(call.x, n, dtype) if out is None else out
    # Float16 has too little range for an accumulator that goes on into a wider dtype.
    x = call.x.float() if call.x.dtype == torch.float16 != dtype else call.x
    x = unfused_input(x, call.input_act, call.input_act_weight, call.input_act_eps, kernels=kernels)

    def dequantize(chunk: slice) -> Tensor:
        return weight.of_rows(chunk).to_floats(kernels, x.dtype)

    if x.dtype == dtype:
        return dequantized_layer(
            kernels, x, dequantize, epilogue_for(out, call.bias, call.residual, call.residual_scale)
        )
    y = dequantized_layer(kernels, x, dequantize, epilogue_for(layer_result(x, n, x.dtype), call.bias))
    return out.copy_(add_residual(saturate(y.float(), dtype), call.residual, call.residual_scale))


_PLAN = Planned(W4A8Call, _plan)

_LINEAR = Op(
    w4a8_int8_linear,
    family="w4a8",
    schema=f"w4a8_int8_linear(Tensor x, {STORED_SCHEMA}, Tensor? bias=None, {GROUPS_SCHEMA}, "
    "SymInt output_dtype_code=2, bool mma_packed=False, str? input_act=None, Tensor? input_act_weight=None, "
    "float input_act_eps=0., Tensor? residual=None, Tensor? residual_scale=None, Tensor? decode_lut=None) -> Tensor",
    params={
        "x": floats(MinDims(1)),
        **STORED_PARAMS,
        **{name: floats() for name in ("bias", "out_dtype", "input_act_weight", "residual", "residual_scale")},
    },
    check=by_name(W4A8Call, _check),
    formula=by_name(W4A8Call, _formula),
    eager=_PLAN.eager,
    specialize=_PLAN.specialize,
    native_rules=[row_limits_rule],
    result=by_name(W4A8Call, lambda call: (layer_shape(call.x, call.qdata.shape[0]), call.out_dtype)),
)
