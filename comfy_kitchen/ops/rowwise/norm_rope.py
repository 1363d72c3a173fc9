"""q or k from its projection to attention as one op, onto which `accelerate` rewrites a block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims, ValidationResult
from comfy_kitchen.ops.common.chunking import block_elements, chunks, rows_within
from comfy_kitchen.ops.common.planning import by_name, native_by_name
from comfy_kitchen.ops.common.strides import has_aligned_rows, new_like, with_aligned_rows
from comfy_kitchen.ops.common.validation import require_broadcast, require_shape
from comfy_kitchen.ops.rowwise.fused import (
    MAX_NORM_COLUMNS,
    NORMS,
    VECTOR,
    normalized,
    readable,
    require_norm,
    require_term,
)
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule

# Those for which the kernel has a norm in each head.
HEAD_DIMS = (64, 128, 256)


def norm_rope(
    x: Tensor,
    out: Tensor,
    norm: str | None = None,
    across_heads: bool = False,
    eps: float = 1e-6,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    table: Tensor | None = None,
    *,
    backend: str | None = None,
) -> None:
    """Writes `rope(norm(x) * weight + bias)` for (batch, tokens, heads, head_dim) with any strides.

    The norm is over each head, or over all heads of a token. `table` is that of `apply_rope1`, with the last three axes
    as one of `2 * head_dim`.
    """
    NORM_ROPE(backend, x, out, norm, across_heads, eps, weight, bias, table)


class NormRope(NamedTuple):
    x: Tensor
    out: Tensor
    norm: str | None
    across_heads: bool
    eps: float
    weight: Tensor | None
    bias: Tensor | None
    table: Tensor | None


def _check(call: NormRope) -> None:
    x = call.x
    require_norm(call.norm, call.eps)
    require_shape("out", call.out, x.shape)
    for name in ("out", "weight", "bias"):
        require_term(name, getattr(call, name), x)
    if call.table is not None:
        if call.table.shape[-1] != 2 * x.shape[-1] or x.shape[-1] % 2 or call.table.ndim > 4:
            raise Refusal("table", f"must end in 4 numbers for each of {x.shape[-1] / 2:g} pairs")
        require_broadcast("table", call.table.shape[:-1], x.shape[:-1])


def _eager(call: NormRope) -> None:
    x = call.x
    if not x.numel():
        return
    for tokens in chunks(x.shape[1], rows_within(block_elements(x), x[:, 0].numel())):

        def part(tensor: Tensor, tokens: slice = tokens) -> Tensor:
            return tensor.expand(*x.shape[:3], -1)[:, tokens]

        y = normalized(part(x), call.norm, call.eps, 2 if call.across_heads else 1)
        y = y if call.weight is None else y * part(call.weight)
        y = y if call.bias is None else y + part(call.bias)
        if call.table is not None:
            matrices, pairs = part(call.table).unflatten(-1, (-1, 2, 2)), y.unflatten(-1, (-1, 1, 2))
            y = (matrices[..., 0] * pairs[..., 0]).addcmul_(matrices[..., 1], pairs[..., 1]).flatten(-2)
        call.out[:, tokens].copy_(y)


def _native(kernels: Kernels, call: NormRope) -> None:
    out = call.out if has_aligned_rows(call.out) else new_like(call.out)
    x, weight, bias, table = with_aligned_rows(call.x), readable(call.weight), readable(call.bias), readable(call.table)
    kernels.norm_rope(x, NORMS[call.norm], call.across_heads, call.eps, weight, bias, table, out)
    if out is not call.out:
        call.out.copy_(out)


def fits_a_block(heads: int, head_dim: int) -> bool:
    """A thread of the kernel takes 4 heads."""
    return -(-heads // 4) * 4 * head_dim <= MAX_NORM_COLUMNS


def kernel_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    x = kwargs.get("x")
    if x is None:
        return ValidationResult.ok()
    heads, head_dim = x.shape[2:]
    if not x.numel() or head_dim % VECTOR or not fits_a_block(heads, head_dim):
        return ValidationResult.fail("x", f"must have vectors of {VECTOR}, and 1 to {MAX_NORM_COLUMNS} values a token")
    if kwargs.get("norm") and not kwargs.get("across_heads") and head_dim not in HEAD_DIMS:
        return ValidationResult.fail("x", f"a norm in each head needs a head_dim among {HEAD_DIMS}")
    return ValidationResult.ok()


NORM_ROPE = Op(
    norm_rope,
    family="fused",
    schema="norm_rope(Tensor x, Tensor(a!) out, str? norm, bool across_heads, float eps, Tensor? weight, Tensor? bias,"
    " Tensor? table) -> ()",
    names=NormRope._fields,
    params={
        **dict.fromkeys(("x", "out"), floats(ExactDims(4))),
        **dict.fromkeys(("weight", "bias", "table"), floats(MinDims(1))),
    },
    check=by_name(NormRope, _check),
    eager=by_name(NormRope, _eager),
    native=native_by_name(NormRope, _native),
    native_rules=[row_limits_rule, kernel_rule],
)
