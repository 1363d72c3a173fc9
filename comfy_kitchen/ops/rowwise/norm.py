"""Normalization fused with modulation or with a gated residual. All arithmetic is float32, rounded once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims
from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.normalize import layer_norm, normalize
from comfy_kitchen.ops.common.strides import new_like, with_contiguous_rows
from comfy_kitchen.ops.common.validation import require_broadcast, require_epsilon, require_shape
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule
from comfy_kitchen.runtime.torch_compat import in_dual_level

__all__ = ["adaln", "rms_adaln", "rms_gated_residual"]


def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6, *, backend: str | None = None) -> Tensor:
    """Adaptive LayerNorm over the last axis: `layer_norm(x) * (1 + scale) + shift`.

    Args:
        x: Float (..., C).
        scale: Float, broadcasting to x.
        shift: Float, broadcasting to x.
        eps: The norm's epsilon, finite and not negative.

    Returns:
        The shape and dtype of x.
    """
    return _ADALN(backend, x, scale, shift, eps)


def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6, *, backend: str | None = None) -> Tensor:
    """Adaptive RMSNorm over the last axis: `rms_norm(x) * (1 + scale) + shift`.

    Args:
        x: Float (..., C).
        scale: Float, broadcasting to x.
        shift: Float, broadcasting to x.
        eps: The norm's epsilon, finite and not negative.

    Returns:
        The shape and dtype of x.
    """
    return _RMS_ADALN(backend, x, scale, shift, eps)


def _check_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> None:
    require_broadcast("scale", scale.shape, x.shape)
    require_broadcast("shift", shift.shape, x.shape)
    require_epsilon("eps", eps)


def _modulated(subtract_mean: bool, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return (
        torch.addcmul(shift.float(), normalize(x, eps, subtract_mean), 1 + scale.float()).to(x.dtype).reshape(x.shape)
    )


def _adaln_formula(subtract_mean: bool, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    if subtract_mean and in_dual_level():
        # The tangent of torch's layer_norm has wrong derivatives of its own.
        return _modulated(False, x - x.mean(-1, keepdim=True, dtype=torch.float32), scale, shift, eps).to(x.dtype)
    return _modulated(subtract_mean, x, scale, shift, eps)


def _adaln_eager(subtract_mean: bool, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    out = new_like(x)
    for block in row_blocks(out):
        rows, factor, offset = block.of(x), 1 + block.of(scale).float(), block.of(shift).float()
        if (
            subtract_mean
            and x.is_cpu
            and all(term.shape[-1:] == (term.numel(),) == x.shape[-1:] for term in (factor, offset))
        ):
            y = layer_norm(rows, eps, factor.flatten(), offset.flatten())
        else:
            y = normalize(rows, eps, subtract_mean)
            torch.addcmul(offset.reshape(offset.shape[-y.ndim :]), y, factor.reshape(factor.shape[-y.ndim :]), out=y)
        block.of(out).copy_(y)
    return out


def _adaln_native(subtract_mean: bool, kernels: Kernels, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    out = new_like(x)
    kernels.adaln(with_contiguous_rows(x), scale, shift, out, eps, subtract_mean)
    return out


def _declare_adaln(function: Callable[..., Tensor], subtract_mean: bool) -> Op[Tensor, Tensor, Tensor, Tensor, float]:
    return Op(
        function,
        family="norm",
        schema=f"{function.__name__}(Tensor x, Tensor scale, Tensor shift, float eps=1e-06) -> Tensor",
        params={"x": floats(MinDims(1)), "scale": floats(), "shift": floats()},
        check=_check_adaln,
        formula=partial(_adaln_formula, subtract_mean),
        eager=partial(_adaln_eager, subtract_mean),
        native=partial(_adaln_native, subtract_mean),
        native_rules=[row_limits_rule],
        fake=lambda x, *_: new_like(x),
    )


_ADALN = _declare_adaln(adaln, subtract_mean=True)
_RMS_ADALN = _declare_adaln(rms_adaln, subtract_mean=False)


def rms_gated_residual(
    activation: Tensor,
    norm_weight: Tensor | None,
    residual: Tensor,
    gate: Tensor,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
) -> Tensor:
    """Computes `residual + gate * rms_norm(activation, norm_weight)`, with the norm over the last axis.

    Args:
        activation: Float (..., C).
        norm_weight: Float (C,), or None for ones.
        residual: Float, broadcasting with `activation`.
        gate: Float, broadcasting with both.
        eps: The norm's epsilon, finite and not negative.

    Returns:
        The broadcast shape of `activation`, `residual` and `gate`, in the dtype that torch promotes them to.
    """
    return _GATED(backend, activation, norm_weight, residual, gate, eps)


def _check_gated(activation: Tensor, weight: Tensor | None, residual: Tensor, gate: Tensor, eps: float) -> None:
    require_shape("norm_weight", weight, activation.shape[-1:])
    require_epsilon("eps", eps)
    shape = activation
    for name, operand in (("gate", gate), ("residual", residual)):
        try:
            shape = torch.broadcast_tensors(shape, operand)[0]
        except RuntimeError:
            raise Refusal(name, f"shape {tuple(operand.shape)} does not broadcast with {tuple(shape.shape)}") from None


def _gated_result(activation: Tensor, weight: Tensor | None, residual: Tensor, gate: Tensor, eps: float) -> Tensor:
    dtype = activation.dtype
    for operand in (gate, residual):
        if operand.dtype != dtype and operand.ndim:
            dtype = torch.float32
    return new_like(torch.broadcast_tensors(activation, residual, gate)[0], dtype)


def _gated_formula(activation: Tensor, weight: Tensor | None, residual: Tensor, gate: Tensor, eps: float) -> Tensor:
    normalized = normalize(activation, eps)
    return residual.float() + gate.float() * (normalized if weight is None else normalized * weight.float())


def _gated_eager(activation: Tensor, weight: Tensor | None, residual: Tensor, gate: Tensor, eps: float) -> Tensor:
    out = _gated_result(activation, weight, residual, gate, eps)
    for block in row_blocks(out):
        block.of(out).copy_(_gated_formula(block.of(activation), weight, block.of(residual), block.of(gate), eps))
    return out


def rms_gated_residual_native(
    kernels: Kernels, activation: Tensor, weight: Tensor | None, residual: Tensor, gate: Tensor, eps: float
) -> Tensor:
    out = _gated_result(activation, weight, residual, gate, eps)
    if weight is None:
        weight = activation.new_ones(activation.shape[-1])
    activation = with_contiguous_rows(activation)
    if out.shape != activation.shape:
        activation, weight = activation.expand(out.shape), weight.expand(out.shape[-1])
    kernels.rms_gated_residual(activation, weight, residual, gate, out, eps)
    return out


_GATED = Op(
    rms_gated_residual,
    family="norm",
    schema="rms_gated_residual(Tensor activation, Tensor? norm_weight, Tensor residual, Tensor gate, float eps=1e-05)"
    " -> Tensor",
    params={
        "activation": floats(MinDims(1)),
        "norm_weight": floats(ExactDims(1)),
        "residual": floats(),
        "gate": floats(),
    },
    check=_check_gated,
    formula=_gated_formula,
    eager=_gated_eager,
    native=rms_gated_residual_native,
    native_rules=[row_limits_rule],
    fake=_gated_result,
)
