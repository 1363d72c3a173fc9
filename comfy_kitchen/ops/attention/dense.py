"""Dense attention: a FlashAttention loop on quantized q, k and v in the manner of SageAttention, or else exact."""

from __future__ import annotations

import itertools
from typing import Any, Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from comfy_kitchen.ops.attention import arguments, choice, dense_native, exact, exact_native, layout, masks, native
from comfy_kitchen.ops.attention.eager import attend_head, default_scale
from comfy_kitchen.ops.common.planning import by_name
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import AnyOp, Op


class _Options(TypedDict, total=False):
    is_causal: bool
    tokens_first: bool
    precision: str
    backend: str | None


@overload
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    *,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...


def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    tokens_first: bool = False,
    precision: str = "auto",
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T + attn_mask) @ v` without a gradient, in 8 bits where that is faster.

    Args:
        q: (B, H, Tq, D), float32, float16 or bfloat16, with any strides. The head_dim D is at most 256.
        k: (B, Hk, Tk, D), in q's dtype. Hk divides H (grouped-query attention).
        v: Like k.
        scale: The softmax scale; by default `D ** -0.5`.
        attn_mask: Broadcasts to (B, H, Tq, Tk). A bool attends where it is True, and a float is added to the scores.
        is_causal: Query i attends to keys 0 to i, as in torch. It excludes `attn_mask`.
        tokens_first: Whether the result is (B, Tq, H, D), which the output projection takes without a copy.
        precision: "int8", "exact", or "auto" for the faster of the two. `explain` shows the choice.
        return_lse: Whether to give the natural log-sum-exp of each row's scores too, by which results can be merged.

    Returns:
        Contiguous, in q's shape and dtype. A row with every key False or -inf is zero. With `return_lse`, also float32
        (B, H, Tq), which is -inf for such a row.
    """
    if return_lse:
        return int8_attention_with_lse(q, k, v, scale, attn_mask, is_causal, tokens_first, precision, backend=backend)
    return ATTENTION(backend, q, k, v, scale, attn_mask, is_causal, tokens_first, precision)


def int8_attention_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    tokens_first: bool = False,
    precision: str = "auto",
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    return _WITH_LSE(backend, q, k, v, scale, attn_mask, is_causal, tokens_first, precision)


def int8_attention_masked(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor, scale: float | None = None) -> Tensor:
    """Upstream has a custom op of this name."""
    return _MASKED(None, q, k, v, attn_mask, scale)


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    attn_mask: Tensor | None
    is_causal: bool
    tokens_first: bool
    precision: str

    def check(self) -> None:
        arguments.check(self.q, self.k, self.v, self.scale, self.attn_mask)
        arguments.check_precision(self.precision)
        if self.is_causal and self.attn_mask is not None:
            raise ValueError("attn_mask: must be None with is_causal. To have both, make the mask causal.")

    def exact_reason(self) -> str | None:
        return choice.exact_reason(self.q, self.k, self.v, self.attn_mask, self.is_causal, self.precision)

    def has_exact_kernel(self) -> bool:
        return exact_native.supports(self.q, self.attn_mask)

    def prefers_exact_kernel(self) -> bool:
        return self.has_exact_kernel() and exact_native.is_preferred(self.q, self.k)

    def for_lse(self) -> Call:
        """Torch's attention gives no log-sum-exp, so only our own exact kernel competes."""
        if self.precision != "auto":
            return self
        has_few_keys = choice.few_keys_reason(self.q, self.k, self.attn_mask, self.is_causal)
        is_exact = self.exact_reason() if self.has_exact_kernel() else has_few_keys
        return self._replace(precision="exact" if is_exact else "int8")

    def operands(self) -> tuple[Tensor, Tensor, Tensor, float, Tensor | None]:
        """q, k, v, the scale and the compact mask. Causal attention never reaches the keys after the last query."""
        q, k, v = self.q, self.k, self.v
        if self.is_causal:
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        mask = None if self.attn_mask is None else masks.compact(self.attn_mask)
        return q, k, v, default_scale(self.scale, q.shape[3]), mask

    def empty_result(self) -> Tensor:
        return self.q.new_empty((self.q.transpose(1, 2) if self.tokens_first else self.q).shape)

    def empty_lse(self) -> Tensor:
        return self.q.new_empty(self.q.shape[:3], dtype=torch.float32)


def in_float32(call: Call, lse: Tensor | None = None) -> Tensor:
    (q, k, v, scale, mask), result = call.operands(), call.empty_result()
    k, v = masks.without_masked(k, v, mask)
    out, group = result.transpose(1, 2) if call.tokens_first else result, q.shape[1] // k.shape[1]
    for index in itertools.product(range(q.shape[0]), range(q.shape[1])):

        def bias_of(rows: slice, index: tuple[int, int] = index) -> Tensor | None:
            part = masks.of_rows(mask, call.is_causal, rows, k)
            return None if part is None else part.expand(*q.shape[:2], -1, -1)[index]

        shared = index[0], index[1] // group
        attend_head(q[index], k[shared], v[shared], scale, bias_of, out[index], None if lse is None else lse[index])
    return result


def _in_8_bits(kernels: Kernels, call: Call, lse: Tensor | None = None) -> Tensor:
    return dense_native.attend(kernels, *call.operands(), call.is_causal, call.tokens_first, lse)


def _in_16_bits(kernels: Kernels, call: Call, lse: Tensor | None = None) -> Tensor:
    (q, k, v, scale, _), result = call.operands(), call.empty_result()
    out = result.transpose(1, 2) if call.tokens_first else result
    exact_native.attend(kernels, q, k, v, scale, call.is_causal, out, lse)
    return result


def in_torch(call: Call) -> Tensor:
    result = exact.attend(*call.operands(), call.is_causal)
    return (result.transpose(1, 2) if call.tokens_first else result).contiguous()


def _native(kernels: Kernels, *given: Any) -> Tensor:
    if not (call := Call(*given)).exact_reason():
        return _in_8_bits(kernels, call)
    if call.prefers_exact_kernel():
        return _in_16_bits(kernels, call)
    return in_torch(call)


def _with_lse(kernels: Kernels | None, call: Call) -> tuple[Tensor, Tensor]:
    lse = call.empty_lse()
    if kernels is not None and call.for_lse().precision == "int8":
        return _in_8_bits(kernels, call, lse), lse
    if kernels is not None and call.has_exact_kernel():
        return _in_16_bits(kernels, call, lse), lse
    return in_float32(call, lse), lse


def _handover(call: Call) -> tuple[str, str, bool] | None:
    if not (reason := call.exact_reason()):
        return None
    passed_over = native.INT8_ATTENTION.select(devices.device_info(call.q.device))
    return passed_over.name, reason, not call.prefers_exact_kernel()


def _prepare(*given: Any) -> tuple[Any, ...]:
    *others, return_lse = given
    return tuple(Call(*others).for_lse() if return_lse else others)


_SCHEMA = f"{arguments.SCHEMA}, bool is_causal=False, bool tokens_first=False, str precision='auto'"

ATTENTION: AnyOp[Tensor] = Op(
    int8_attention,
    family="attention",
    schema=f"int8_attention({_SCHEMA}) -> Tensor",
    names=Call._fields,
    prepare=_prepare,
    params=arguments.UNCONSTRAINED,
    check=by_name(Call, Call.check),
    eager=lambda *call: in_float32(Call(*call)),
    native=_native,
    native_rules=[layout.head_dim_rule],
    handover=lambda *call: _handover(Call(*call)),
    fake=lambda *call: Call(*call).empty_result(),
    any_device=arguments.ANY_DEVICE,
    refuses_backward=True,
)

_WITH_LSE: AnyOp[tuple[Tensor, Tensor]] = Op(
    int8_attention_with_lse,
    family="attention",
    schema=f"int8_attention_with_lse({_SCHEMA}) -> (Tensor, Tensor)",
    params=arguments.UNCONSTRAINED,
    check=by_name(Call, Call.check),
    eager=lambda *call: _with_lse(None, Call(*call)),
    native=lambda kernels, *call: _with_lse(kernels, Call(*call)),
    native_rules=[layout.head_dim_rule],
    fake=lambda *call: (Call(*call).empty_result(), Call(*call).empty_lse()),
    any_device=arguments.ANY_DEVICE,
    refuses_backward=True,
)

_MASKED = Op(
    int8_attention_masked,
    family="attention",
    schema="int8_attention_masked(Tensor q, Tensor k, Tensor v, Tensor attn_mask, float? scale=None) -> Tensor",
    params=arguments.UNCONSTRAINED,
    eager=lambda q, k, v, mask, scale: int8_attention(q, k, v, scale, mask),
    fake=lambda q, *_: q.new_empty(q.shape),
    any_device=arguments.ANY_DEVICE,
    refuses_backward=True,
)
