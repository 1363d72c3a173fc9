"""INT8 attention in two steps, between which q, k and v can be freed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.attention import arguments, choice, dense, layout, masks, native, native_masks, quantize
from comfy_kitchen.ops.attention.eager import attend_head, default_scale
from comfy_kitchen.ops.common.planning import by_name
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.common.validation import require_shape, require_tensor
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats

Codes = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True, slots=True)
class PrequantizedInt8Attention:
    """Quantized q, k and v, from `prequantize_int8_attention`.

    The layout of the tensors is the library's own, and may change in any release. For exact attention, q, k and v are
    copies of the floats, and the scales are empty.

    Args:
        q: int8 codes of the queries.
        k: int8 codes of the keys.
        v: 8-bit codes of the values, stored as int8.
        q_scale: float32 scales of the queries.
        k_scale: float32 scales of the blocks of keys.
        v_scale: float32 range of each channel of v.
        original_head_dim: The head_dim before padding.
        input_dtype: The dtype of the inputs, and so of the result.
        attention_scale: The softmax scale, which `q_scale` already includes.
        cta_k: The number of keys in a block.
        attn_mask: The caller's mask, or None.
        scores_shape: (B, H, Tq, Tk).
    """

    q: Tensor
    k: Tensor
    v: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    original_head_dim: int
    input_dtype: torch.dtype
    attention_scale: float
    cta_k: int
    attn_mask: Tensor | None
    scores_shape: tuple[int, ...]


def prequantize_int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    *,
    precision: str = "auto",
    backend: str | None = None,
) -> PrequantizedInt8Attention:
    """The first half of `int8_attention`, after which q, k and v can be freed.

    Args:
        q: (B, H, Tq, D), float32, float16 or bfloat16, with any strides. The head_dim D is at most 256.
        k: (B, Hk, Tk, D), in q's dtype. Hk divides H (grouped-query attention).
        v: Like k.
        scale: The softmax scale; by default `D ** -0.5`.
        attn_mask: Broadcasts to (B, H, Tq, Tk). A bool attends where it is True, and a float is added to the scores.
        precision: "int8", "exact", or "auto" for exact attention with fewer than 1,024 keys.

    Returns:
        The input of `int8_attention_from_prequantized`. It keeps no reference to q, k or v, but one to the mask.
    """
    arguments.check_precision(precision)
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, x)
    if precision == "exact" or (precision == "auto" and k.ndim == 4 and k.shape[2] < choice.min_keys(attn_mask)):
        arguments.check(q, k, v, scale, attn_mask)
        q_codes, k_codes, v_codes = q.clone(), k.clone(), v.clone()
        q_scale = k_scale = v_scale = q.new_empty(0, dtype=torch.float32)
    else:
        codes = quantize_attention(q, k, v, scale, attn_mask, backend=backend)
        q_codes, k_codes, v_codes, q_scale, k_scale, v_scale = codes
    batch, heads, queries, head_dim = q.shape
    return PrequantizedInt8Attention(
        q=q_codes,
        k=k_codes,
        v=v_codes,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        original_head_dim=head_dim,
        input_dtype=q.dtype,
        attention_scale=default_scale(scale, head_dim),
        cta_k=layout.BLOCK,
        attn_mask=attn_mask,
        scores_shape=(batch, heads, queries, k.shape[2]),
    )


def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention, *, backend: str | None = None) -> Tensor:
    """The second half of `int8_attention`, which can be repeated.

    Args:
        quantized: From `prequantize_int8_attention`.

    Returns:
        Contiguous, in the shape and dtype that q had.
    """
    if not isinstance(quantized, PrequantizedInt8Attention):
        raise TypeError(f"quantized: must come from prequantize_int8_attention, not be a {type(quantized).__name__}")
    if not quantized.q_scale.numel():
        given = quantized.q, quantized.k, quantized.v, quantized.attention_scale, quantized.attn_mask
        return dense.int8_attention(*given, precision="exact", backend=backend)
    codes = quantized.q, quantized.k, quantized.v, quantized.q_scale, quantized.k_scale, quantized.v_scale
    shape = *quantized.scores_shape, quantized.original_head_dim
    return attend_quantized(*codes, shape, quantized.input_dtype, quantized.attn_mask, backend=backend)


def quantize_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Codes:
    """The tensors of a PrequantizedInt8Attention."""
    return _QUANTIZE(backend, q, k, v, scale, attn_mask)


def attend_quantized(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    shape: Sequence[int],
    out_dtype: torch.dtype,
    attn_mask: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`shape` has the batch, heads, queries, keys and head_dim."""
    return _ATTEND(backend, q, k, v, q_scale, k_scale, v_scale, shape, out_dtype, attn_mask)


def _in_public_order(queries: layout.Queries, kv: layout.KVBlocks, value_ranges: Tensor) -> Codes:
    return queries.codes, kv.keys, kv.values, queries.scales, kv.key_meta, value_ranges


def _empty_codes(q: Tensor, k: Tensor, *_: object) -> Codes:
    dim, key_heads = layout.padded_head_dim(q.shape[3]), k.shape[0] * k.shape[1]
    queries = layout.Queries.empty(q, q.shape[0] * q.shape[1], layout.count_blocks(q.shape[2]), dim)
    kv = layout.KVBlocks.empty(q, key_heads, layout.count_blocks(k.shape[2]), dim)
    return _in_public_order(queries, kv, q.new_empty(key_heads, 2, dim, dtype=torch.float32))


def _quantize_eager(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> Codes:
    k, v = masks.without_masked(k, v, mask)
    q_codes, k_codes, v_codes, q_scales, key_meta, value_ranges = results = _empty_codes(q, k)
    for head in range(len(q_codes)):
        quantize.quantize_queries(
            q[divmod(head, q.shape[1])], default_scale(scale, q.shape[3]), q_codes[head], q_scales[head]
        )
    for head in range(len(k_codes)):
        quantize.quantize_keys(k[divmod(head, k.shape[1])], k_codes[head], key_meta[head])
        quantize.quantize_values(v[divmod(head, k.shape[1])], v_codes[head], value_ranges[head])
    return results


def _quantize_native(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None
) -> Codes:
    attended = native_masks.scanned(kernels, mask, (*q.shape[:3], k.shape[2]), k.shape[1]).attended
    kv, value_ranges = native.quantize_kv(kernels, native.readable(k), native.readable(v), attended=attended)[:2]
    queries = native.quantize_queries(kernels, native.readable(q), default_scale(scale, q.shape[3]))
    return _in_public_order(queries, kv, value_ranges)


class Quantized(NamedTuple):
    """The arguments of `attend_quantized`."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    shape: Sequence[int]
    out_dtype: torch.dtype
    mask: Tensor | None


def _check_codes(call: Quantized) -> None:
    q, k, shape = call.q, call.k, call.shape
    if (
        len(shape) != 5
        or min(shape) < 1
        or shape[4] > layout.MAX_HEAD_DIM
        or not len(k)
        or len(k) % shape[0]
        or len(q) % len(k)
    ):
        raise ValueError(f"shape: {tuple(shape)} is not the batch, heads, queries, keys and head_dim of these codes")
    batch, heads, queries, keys, head_dim = shape
    dim = layout.padded_head_dim(head_dim)
    require_shape("q", q, (batch * heads, layout.count_blocks(queries), layout.BLOCK, dim), ValueError)
    require_shape("k", k, (len(k), layout.count_blocks(keys), layout.BLOCK, dim), ValueError)
    require_shape("v", call.v, k.shape, ValueError)
    require_shape("q_scale", call.q_scale, q.shape[:3], ValueError)
    require_shape("k_scale", call.k_scale, (*k.shape[:2], layout.KEY_META_WORDS), ValueError)
    require_shape("v_scale", call.v_scale, (len(k), 2, dim), ValueError)
    arguments.check_mask(call.mask, (batch, heads, queries, keys), q.device)


def _empty_result(call: Quantized) -> Tensor:
    batch, heads, queries, _, head_dim = call.shape
    return call.q.new_empty(batch, heads, queries, head_dim, dtype=call.out_dtype)


def _attend_eager(call: Quantized) -> Tensor:
    (batch, heads, queries, keys, head_dim), out = call.shape, _empty_result(call)
    mask = None if call.mask is None else masks.compact(call.mask).expand(batch, heads, queries, keys)
    largest = torch.finfo(out.dtype).max  # which the codes of v may pass a little
    for head in range(len(call.q)):
        index, shared = divmod(head, heads), head // (len(call.q) // len(call.k))
        q = quantize.dequantize_queries(call.q[head], call.q_scale[head])[:queries]
        k = quantize.dequantize_keys(call.k[shared], call.k_scale[shared])[:keys]
        v = quantize.dequantize_values(call.v[shared], call.v_scale[shared])[:keys, :head_dim].clamp_(-largest, largest)
        attend_head(q, k, v, 1.0, (lambda rows: None) if mask is None else mask[index].__getitem__, out[index])
    return out


def _attend_native(kernels: Kernels, call: Quantized) -> Tensor:
    batch, heads, rows, keys, head_dim = call.shape
    queries = layout.Queries(aligned(call.q), aligned(call.q_scale))
    kv = layout.KVBlocks(aligned(call.k), aligned(call.k_scale), aligned(call.v))
    output = layout.Output.empty(call.q, (batch, heads, rows, head_dim), call.out_dtype)
    _, bias, sparsity = native_masks.scanned(kernels, call.mask, (batch, heads, rows, keys))
    native.attend(kernels, queries, kv, aligned(call.v_scale), output, bias=bias, sparsity=sparsity)
    return output.finished()


_QUANTIZE = Op(
    quantize_attention,
    family="attention",
    schema=f"quantize_attention({arguments.SCHEMA}) -> ({', '.join(['Tensor'] * 6)})",
    params=arguments.UNCONSTRAINED,
    check=arguments.check,
    eager=_quantize_eager,
    native=_quantize_native,
    native_rules=[layout.head_dim_rule],
    fake=_empty_codes,
    any_device=arguments.ANY_DEVICE,
    refuses_backward=True,
)

_ATTEND = Op(
    attend_quantized,
    family="attention",
    schema="attend_quantized(Tensor q, Tensor k, Tensor v, Tensor q_scale, Tensor k_scale, Tensor v_scale,"
    " SymInt[] shape, SymInt output_dtype_code, Tensor? attn_mask=None) -> Tensor",
    params={
        **{name: ParamConstraint(frozenset({torch.int8}), shape_rules=(ExactDims(4),)) for name in "qkv"},
        **{f"{name}_scale": ParamConstraint(frozenset({torch.float32})) for name in "qkv"},
        "out_dtype": floats(),
    },
    check=by_name(Quantized, _check_codes),
    eager=lambda *call: _attend_eager(Quantized(*call)),
    native=lambda kernels, *call: _attend_native(kernels, Quantized(*call)),
    native_rules=[layout.head_dim_rule],
    fake=lambda *call: _empty_result(Quantized(*call)),
    refuses_backward=True,
)
