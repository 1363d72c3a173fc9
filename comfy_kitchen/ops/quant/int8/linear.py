"""INT8 linear layers.

Rounding has no useful derivative, so a quantized layer has the gradients of the float layer on its dequantized weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import MinDims
from comfy_kitchen.ops.common.hadamard import require_rotation_group
from comfy_kitchen.ops.common.int8_tiles import require_whole_tiles, untile
from comfy_kitchen.ops.common.planning import Planned, Run, by_name, native_by_name
from comfy_kitchen.ops.common.validation import INT8_MATRIX, require_count, require_epsilon
from comfy_kitchen.ops.gemm.epilogue import add_residual
from comfy_kitchen.ops.gemm.integer_gemm import Int8Weight, plan_integer_layer
from comfy_kitchen.ops.gemm.layer import DEFAULT_DTYPE, check_layer, float_linear, layer_shape
from comfy_kitchen.ops.gemm.prologue import plan_prologue, unfused_input
from comfy_kitchen.ops.quant.int8.convrot import dequantize_int8_convrot_weight_dtype
from comfy_kitchen.ops.quant.int8.quantize import dequantize_int8_simple_dtype
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import AnyOp, Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["int8_linear", "int8_linear_modulated", "int8_linear_rms_modulated"]

_INT8_PARAMS = {
    "x": floats(MinDims(1)),
    "weight": INT8_MATRIX,
    "weight_scale": floats(),
    "bias": floats(),
    "out_dtype": floats(),
}
_INT8_SCHEMA = (
    "Tensor weight, Tensor weight_scale, Tensor? bias, SymInt output_dtype_code, bool convrot=False,"
    " SymInt convrot_groupsize=256"
)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    weight_tiled: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """A linear layer with an INT8 weight, which quantizes each row of its input to INT8.

    Computes `residual + residual_scale * (input_act(x) @ (weight * weight_scale).T + bias)`.

    Args:
        x: Float (..., K), or (..., 2K) for "swiglu" and "situ".
        weight: Int8 (N, K), rotated already if `convrot`.
        weight_scale: Float, with 1 or N elements.
        bias: Float, with 1 or N elements.
        out_dtype: The float dtype of the result. None means bfloat16.
        convrot: Whether to rotate each row, as the weight was rotated.
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.
        input_act: Applied to x first: "gelu_tanh", "rms_norm", or "swiglu" or "situ", which gate one half of each row
            by the other. None and "none" apply nothing.
        input_act_weight: Float, with K elements: the weight of "rms_norm", which requires it.
        input_act_eps: The epsilon of "rms_norm".
        residual: Float, broadcasting to (..., N).
        residual_scale: Float, with 1 or N elements: the gate. A residual requires it.
        weight_tiled: Whether the weight's bytes are in the order [N/256][K/64][256][64].

    Returns:
        (..., N) in `out_dtype`.
    """
    return _LINEAR.into(
        out,
        backend,
        x,
        weight,
        weight_scale,
        bias,
        out_dtype,
        convrot,
        convrot_groupsize,
        input_act,
        input_act_weight,
        input_act_eps,
        residual,
        residual_scale,
        weight_tiled,
    )


def int8_linear_modulated(
    x: Tensor,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`int8_linear` of `x * (1 + modulation_scale)`.

    Args:
        x: Float (..., K).
        modulation_scale: Float, with K elements, for all rows.
        weight: Int8 (N, K), rotated already if `convrot`.
        weight_scale: Float, with 1 or N elements.
        bias: Float, with 1 or N elements.
        out_dtype: The float dtype of the result. None means bfloat16.
        convrot: Whether to rotate each row, as the weight was rotated.
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.

    Returns:
        (..., N) in `out_dtype`.
    """
    return _MODULATED.into(
        out, backend, x, modulation_scale, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize
    )


def int8_linear_rms_modulated(
    x: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`int8_linear` of `rms_norm(x, norm_weight, norm_eps) * (1 + modulation_scale)`.

    Args:
        x: Float (..., K).
        norm_weight: Float, with K elements.
        norm_eps: The norm's epsilon, finite and not negative.
        modulation_scale: Float, with K elements, for all rows.
        weight: Int8 (N, K), rotated already if `convrot`.
        weight_scale: Float, with 1 or N elements.
        bias: Float, with 1 or N elements.
        out_dtype: The float dtype of the result. None means bfloat16.
        convrot: Whether to rotate each row, as the weight was rotated.
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.

    Returns:
        (..., N) in `out_dtype`.
    """
    return _RMS_MODULATED.into(
        out,
        backend,
        x,
        norm_weight,
        norm_eps,
        modulation_scale,
        weight,
        weight_scale,
        bias,
        out_dtype,
        convrot,
        convrot_groupsize,
    )


class Int8Call(NamedTuple):
    """The parameters of `int8_linear`, and then the modulation."""

    x: Tensor
    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    out_dtype: torch.dtype | None
    convrot: bool
    convrot_groupsize: int
    input_act: str | None = None
    input_act_weight: Tensor | None = None
    input_act_eps: float = 0.0
    residual: Tensor | None = None
    residual_scale: Tensor | None = None
    weight_tiled: bool = False
    modulation_scale: Tensor | None = None


def modulated_call(
    x: Tensor,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    convrot: bool,
    group_size: int,
) -> Int8Call:
    return Int8Call(x, weight, weight_scale, bias, out_dtype, convrot, group_size, modulation_scale=modulation_scale)


def rms_modulated_call(
    x: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    convrot: bool,
    group_size: int,
) -> Int8Call:
    return Int8Call(
        x,
        weight,
        weight_scale,
        bias,
        out_dtype,
        convrot,
        group_size,
        input_act="rms_norm",
        input_act_weight=norm_weight,
        input_act_eps=norm_eps,
        modulation_scale=modulation_scale,
    )


def _check(call: Int8Call) -> None:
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
    require_count("weight_scale", call.weight_scale, 1, n)
    if call.convrot:
        require_rotation_group("convrot_groupsize", call.convrot_groupsize, k)
    if call.weight_tiled:
        require_whole_tiles("weight", call.weight)


def _check_modulated(call: Int8Call) -> None:
    """The norm's parameters have other names here."""
    _check(call._replace(input_act=None))
    require_count("norm_weight", call.input_act_weight, call.x.shape[-1])
    require_epsilon("norm_eps", call.input_act_eps)
    require_count("modulation_scale", call.modulation_scale, call.x.shape[-1])


def _formula(call: Int8Call) -> Tensor:
    x = unfused_input(call.x, call.input_act, call.input_act_weight, call.input_act_eps, call.modulation_scale)
    codes = untile(call.weight) if call.weight_tiled else call.weight
    scales, dtype_code = call.weight_scale.reshape(-1, 1), DTYPE_TO_CODE[x.dtype]
    if call.convrot:
        weight = dequantize_int8_convrot_weight_dtype(codes, scales, call.convrot_groupsize, dtype_code)
    else:
        weight = dequantize_int8_simple_dtype(codes, scales, dtype_code)
    y = float_linear(x, weight, call.bias).to(call.out_dtype or DEFAULT_DTYPE)
    return add_residual(y, call.residual, call.residual_scale)


def _result(call: Int8Call) -> tuple[tuple[int, ...], torch.dtype]:
    return layer_shape(call.x, call.weight.shape[0]), call.out_dtype or DEFAULT_DTYPE


def _plan(kernels: Kernels | None, example: Int8Call) -> Callable[..., Tensor]:
    """As for `Planned`, but the run takes the fields themselves: host time rules a layer of few rows."""
    n, k = example.weight.shape
    prologue = plan_prologue(
        kernels,
        example.x,
        example.input_act,
        example.input_act_eps,
        example.convrot_groupsize if example.convrot else 1,
        act_weight=example.input_act_weight,
        modulation=example.modulation_scale,
    )
    layer = plan_integer_layer(
        kernels,
        Int8Weight(example.weight_tiled),
        example.x,
        n,
        k,
        example.out_dtype or DEFAULT_DTYPE,
        vectors=(example.weight_scale, example.bias, example.residual_scale),
        residual=example.residual,
    )

    def run(
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        convrot: bool,
        convrot_groupsize: int,
        input_act: str | None,
        input_act_weight: Tensor | None,
        input_act_eps: float,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        weight_tiled: bool,
        modulation_scale: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        codes, scales = prologue(x, input_act_weight, modulation_scale)
        return layer(codes, scales, weight, weight_scale, bias, residual, residual_scale, out)

    return run


def _plan_by_name(kernels: Kernels | None, example: Int8Call) -> Run[Int8Call, Tensor]:
    run = _plan(kernels, example)
    return lambda call, out: run(*call, out)


def _declare(
    function: Callable[..., Tensor],
    fields: Callable[..., Int8Call],
    check: Callable[[Int8Call], None],
    parameters: str,
    own_tensors: Sequence[str],
) -> AnyOp[Tensor]:
    planned = Planned(fields, _plan_by_name)
    return Op(
        function,
        family="int8_linear",
        schema=f"{function.__name__}(Tensor x, {parameters}) -> Tensor",
        params=_INT8_PARAMS | dict.fromkeys(own_tensors, floats()),
        check=by_name(fields, check),
        formula=by_name(fields, _formula),
        eager=planned.eager,
        specialize=native_by_name(fields, _plan) if fields is Int8Call else planned.specialize,
        native_rules=[row_limits_rule],
        result=by_name(fields, _result),
        any_device=["weight_scale"],
    )


_LINEAR = _declare(
    int8_linear,
    Int8Call,
    _check,
    f"{_INT8_SCHEMA}, str? input_act=None, Tensor? input_act_weight=None, float input_act_eps=0.,"
    " Tensor? residual=None, Tensor? residual_scale=None, bool weight_tiled=False",
    ["input_act_weight", "residual", "residual_scale"],
)
_MODULATED = _declare(
    int8_linear_modulated,
    modulated_call,
    _check_modulated,
    f"Tensor modulation_scale, {_INT8_SCHEMA}",
    ["modulation_scale"],
)
_RMS_MODULATED = _declare(
    int8_linear_rms_modulated,
    rms_modulated_call,
    _check_modulated,
    f"Tensor norm_weight, float norm_eps, Tensor modulation_scale, {_INT8_SCHEMA}",
    ["norm_weight", "modulation_scale"],
)
