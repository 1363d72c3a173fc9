"""The 16-bit linear layer with a gated residual."""

from __future__ import annotations

from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims
from comfy_kitchen.ops.layer import add_residual, check_layer, float_linear, layer_result
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats

__all__ = ["fp16_linear"]


def fp16_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`residual + residual_scale * F.linear(x, weight, bias)` in the float dtype that x and the weight share."""
    return _FP16(backend, x, weight, bias, residual, residual_scale)


def _check_fp16(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scale: Tensor | None) -> None:
    if weight.dtype != x.dtype:
        raise Refusal("weight", f"dtype must be that of x, {x.dtype}, not {weight.dtype}")
    check_layer(x, weight.shape[0], weight.shape[1], bias, residual=residual, residual_scale=scale)


def _fp16(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scale: Tensor | None) -> Tensor:
    return add_residual(float_linear(x, weight, bias), residual, scale).contiguous()


_FP16 = Op(
    fp16_linear,
    schema="fp16_linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None,"
    " Tensor? residual_scale=None) -> Tensor",
    params={
        "x": floats(MinDims(1)),
        "weight": floats(ExactDims(2)),
        **{name: floats() for name in ("bias", "residual", "residual_scale")},
    },
    check=_check_fp16,
    formula=_fp16,
    eager=_fp16,
    fake=lambda x, weight, *_: layer_result(x, weight.shape[0], x.dtype),
)
