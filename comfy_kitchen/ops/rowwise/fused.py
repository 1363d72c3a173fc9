"""The row-wise steps between two GEMMs as one op, onto which `accelerate` rewrites a block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.constraints import MinDims, ParamConstraint, ValidationResult
from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.float8 import encode_float8
from comfy_kitchen.ops.common.hadamard import require_rotation_group
from comfy_kitchen.ops.common.integer_rows import MAX_NATIVE_GROUP, quantize_rows
from comfy_kitchen.ops.common.planning import by_name, native_by_name
from comfy_kitchen.ops.common.strides import has_aligned_rows, new_like, with_aligned_rows
from comfy_kitchen.ops.common.validation import (
    require_broadcast,
    require_count,
    require_epsilon,
    require_finite,
    require_shape,
)
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule

# As the kernels number them.
NORMS = {None: 0, "layer": 1, "rms": 2}
ACTIVATIONS = {None: 0, "gelu_tanh": 1, "silu": 2, "gelu": 3}
# The kernels read vectors of so many columns, and hold a row that they normalize in a block's registers.
VECTOR, MAX_NORM_COLUMNS = 8, 16384

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "gelu": functional.gelu,
}
_TERMS = ("multiplier", "weight", "bias", "scale", "shift")
_FLOAT32 = ParamConstraint(frozenset({torch.float32}))


def fused_rowwise(
    x: Tensor,
    out: Tensor,
    row_scales: Tensor | None = None,
    prefix: Tensor | None = None,
    activation: str | None = None,
    multiplier: Tensor | None = None,
    norm: str | None = None,
    eps: float = 1e-6,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    scale_offset: float = 0.0,
    shift: Tensor | None = None,
    group_size: int = 1,
    fp8_scale: Tensor | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Writes x to `out`, either activated or modulated.

    That is `cat(prefix, activation(x) * multiplier)`, or `(norm(x) * weight + bias) * (scale_offset + scale) + shift`.
    The terms have x's dtype and columns, and broadcast over its rows. `out` has x's dtype; or it is e4m3, of the
    values over `fp8_scale`; or int8, of the rows rotated in groups of `group_size`, and `row_scales` (..., 1) gets
    their scales.
    """
    FUSED_ROWWISE(
        backend, x, out, row_scales, prefix, activation, multiplier, norm, eps, weight, bias, scale, scale_offset,
        shift, group_size, fp8_scale,
    )  # fmt: skip


class Rowwise(NamedTuple):
    x: Tensor
    out: Tensor
    row_scales: Tensor | None
    prefix: Tensor | None
    activation: str | None
    multiplier: Tensor | None
    norm: str | None
    eps: float
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    scale_offset: float
    shift: Tensor | None
    group_size: int
    fp8_scale: Tensor | None


def require_term(name: str, term: Tensor | None, x: Tensor) -> None:
    if term is not None:
        require_broadcast(name, term.shape, x.shape)
        if term.dtype != x.dtype or term.shape[-1:] != x.shape[-1:] or term.ndim > x.ndim:
            raise Refusal(name, f"must have the dtype and the columns of x, {x.dtype} and {x.shape[-1]}")


def require_norm(norm: str | None, eps: float) -> None:
    if norm not in NORMS:
        raise Refusal("norm", f"must be one of {list(NORMS)}, not {norm!r}")
    require_epsilon("eps", eps)


def _check(call: Rowwise) -> None:
    x, out = call.x, call.out
    require_norm(call.norm, call.eps)
    require_finite("scale_offset", call.scale_offset)
    if call.activation not in ACTIVATIONS:
        raise Refusal("activation", f"must be one of {list(ACTIVATIONS)}, not {call.activation!r}")
    for name in _TERMS:
        require_term(name, getattr(call, name), x)
    require_shape("prefix", call.prefix, (*x.shape[:-1], None))
    if call.prefix is not None and call.prefix.dtype != x.dtype:
        raise Refusal("prefix", f"dtype must be that of x, {x.dtype}")
    is_activated = any(step is not None for step in (call.prefix, call.activation, call.multiplier))
    if is_activated and any(step is not None for step in (call.norm, call.weight, call.bias, call.scale, call.shift)):
        raise Refusal("x", "is either activated or modulated")
    require_shape("out", out, (*x.shape[:-1], x.shape[-1] + (0 if call.prefix is None else call.prefix.shape[-1])))
    require_shape("row_scales", call.row_scales, (*x.shape[:-1], 1))
    require_count("fp8_scale", call.fp8_scale, 1)
    if call.fp8_scale is not None and call.row_scales is not None:
        raise Refusal("fp8_scale", "is for an e4m3 out and row_scales for an int8 one, so give only one")
    wanted = torch.int8 if call.row_scales is not None else x.dtype if call.fp8_scale is None else torch.float8_e4m3fn
    if out.dtype != wanted:
        raise Refusal("out", f"dtype must be {wanted}, not {out.dtype}")
    if call.group_size != 1:
        if call.row_scales is None:
            raise Refusal("group_size", f"must be 1 unless out is int8, not {call.group_size}")
        require_rotation_group("group_size", call.group_size, out.shape[-1])


def normalized(x: Tensor, norm: str | None, eps: float, axes: int = 1) -> Tensor:
    """Float32, over the last `axes`."""
    if norm is None:
        return x.float()
    return (functional.layer_norm if norm == "layer" else functional.rms_norm)(x.float(), x.shape[-axes:], eps=eps)


def _eager(call: Rowwise) -> None:
    for block in row_blocks(call.out):
        y, target = normalized(block.of(call.x), call.norm, call.eps), block.of(call.out)
        y = _FUNCTIONS[call.activation](y) if call.activation else y
        y = y if call.multiplier is None else y * block.of(call.multiplier)
        y = y if call.prefix is None else torch.cat([block.of(call.prefix).float(), y], -1)
        y = y if call.weight is None else y * block.of(call.weight)
        y = y if call.bias is None else y + block.of(call.bias)
        y = y if call.scale is None else y * (call.scale_offset + block.of(call.scale).float())
        y = y if call.shift is None else y + block.of(call.shift)
        if call.row_scales is not None:
            y, scales = quantize_rows(None, y, call.group_size)
            block.of(call.row_scales).copy_(scales)
        elif call.fp8_scale is not None:
            divisor, limit = (
                call.fp8_scale.reshape(()).clamp_min(torch.finfo(y.dtype).tiny),
                torch.finfo(call.out.dtype).max,
            )
            y, target = encode_float8((y / divisor).clamp_(-limit, limit), call.out.dtype), target.view(torch.uint8)
        target.copy_(y)


def readable(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None else with_aligned_rows(tensor)


def _launch(kernels: Kernels, call: Rowwise) -> None:
    kernels.fused_rowwise(
        with_aligned_rows(call.x),
        readable(call.prefix),
        ACTIVATIONS[call.activation],
        readable(call.multiplier),
        NORMS[call.norm],
        call.eps,
        readable(call.weight),
        readable(call.bias),
        readable(call.scale),
        call.scale_offset,
        readable(call.shift),
        call.group_size,
        call.fp8_scale,
        call.out,
        call.row_scales,
    )


def _native(kernels: Kernels, call: Rowwise) -> None:
    out, row_scales = call.out, call.row_scales
    if has_aligned_rows(out) and (row_scales is None or row_scales.is_contiguous()):
        return _launch(kernels, call)
    apart = call._replace(out=new_like(out), row_scales=None if row_scales is None else new_like(row_scales))
    _launch(kernels, apart)
    out.copy_(apart.out)
    if row_scales is not None and apart.row_scales is not None:
        row_scales.copy_(apart.row_scales)
    return None


def kernel_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    x, prefix = kwargs.get("x"), kwargs.get("prefix")
    if x is None:
        return ValidationResult.ok()
    if x.ndim > 3 or not x.numel() or any(part is not None and (part.shape[-1] or 1) % VECTOR for part in (x, prefix)):
        return ValidationResult.fail("x", f"must have at most 3 axes, and whole vectors of {VECTOR} columns")
    if kwargs.get("norm") and x.shape[-1] > MAX_NORM_COLUMNS:
        return ValidationResult.fail("x", f"has more than {MAX_NORM_COLUMNS} columns for a norm")
    if kwargs.get("group_size", 1) > MAX_NATIVE_GROUP:
        return ValidationResult.fail("group_size", f"is above {MAX_NATIVE_GROUP}")
    return ValidationResult.ok()


FUSED_ROWWISE = Op(
    fused_rowwise,
    family="fused",
    schema="fused_rowwise(Tensor x, Tensor(a!) out, Tensor(b!)? row_scales, Tensor? prefix, str? activation,"
    " Tensor? multiplier, str? norm, float eps, Tensor? weight, Tensor? bias, Tensor? scale, float scale_offset,"
    " Tensor? shift, SymInt group_size, Tensor? fp8_scale) -> ()",
    names=Rowwise._fields,
    params={
        "x": floats(MinDims(1)),
        "out": ParamConstraint(FLOATS | {torch.int8, torch.float8_e4m3fn}),
        "row_scales": _FLOAT32,
        "fp8_scale": _FLOAT32,
        **dict.fromkeys(("prefix", *_TERMS), floats(MinDims(1))),
    },
    check=by_name(Rowwise, _check),
    eager=by_name(Rowwise, _eager),
    native=native_by_name(Rowwise, _native),
    native_rules=[row_limits_rule, kernel_rule],
)
