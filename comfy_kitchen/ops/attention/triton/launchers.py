"""Dense attention, in one step or two, on the Triton kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from comfy_kitchen.ops.attention import dense, exact, layout, masks, two_step
from comfy_kitchen.ops.attention.dense_native import restore_key_means
from comfy_kitchen.ops.attention.eager import default_scale
from comfy_kitchen.ops.attention.triton import quantize, tiles
from comfy_kitchen.ops.attention.triton.flash import attend_quantized
from comfy_kitchen.ops.common.chunking import scratch_chunks
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.gemm.triton.tiles import LARGE, shared_memory


def _head_chunks(heads: int, group: int, kv_head_bytes: int) -> Iterator[tuple[slice, slice]]:
    """Heads of k and v whose operands fit into the scratch memory, with their heads of q."""
    for shared in scratch_chunks(heads // group, kv_head_bytes, even=True):
        yield shared, slice(shared.start * group, shared.stop * group)


def _of_heads(mask: Tensor | None, heads: slice) -> Tensor | None:
    return mask if mask is None or mask.shape[1] == 1 else mask[:, heads]


def _in_8_bits(call: dense.Call, lse: Tensor | None = None) -> Tensor:
    (q, k, v, scale, mask), result = call.operands(), call.empty_result()
    (batch, heads, queries, head_dim), keys, group = q.shape, k.shape[2], q.shape[1] // k.shape[1]
    out, dim = result.transpose(1, 2) if call.tokens_first else result, layout.padded_head_dim(head_dim)
    bias = None if mask is None else masks.for_kernels(mask, keys)
    for shared, own in _head_chunks(heads, group, batch * dim * (group * queries + 3 * keys)):
        some_k, some_v = masks.without_masked(k[:, shared], v[:, shared], _of_heads(mask, own))
        codes, key_meta, key_means = quantize.quantize_keys(some_k)
        values = quantize.normalize_values(some_v)
        del some_k, some_v
        some_lse = None if lse is None else lse.new_empty(lse[:, own].shape)
        attend_quantized(
            quantize.quantize_queries(q[:, own], scale),
            (codes, key_meta),
            values,
            keys,
            _of_heads(bias, own),
            call.is_causal,
            out[:, own],
            some_lse,
            tiles.tile_for(q.device, dim),
        )
        del codes, values
        if lse is not None and some_lse is not None:
            restore_key_means(some_lse, q[:, own], key_means, scale)
            lse[:, own] = some_lse
    return result


def _torch_is_faster(call: dense.Call) -> bool:
    """On an H100, torch's fused attention takes half the time of these kernels."""
    if call.precision != "auto" or shared_memory(call.q.device) != LARGE:
        return False
    return exact.fused_kernel(call.q, call.k, call.v, call.attn_mask, call.is_causal) is not None


def int8_attention(*given: Any) -> Tensor:
    call = dense.Call(*given)
    return dense.in_torch(call) if call.exact_reason() or _torch_is_faster(call) else _in_8_bits(call)


def int8_attention_with_lse(*given: Any) -> tuple[Tensor, Tensor]:
    call = dense.Call(*given)
    lse, attend = call.empty_lse(), _in_8_bits if call.for_lse().precision == "int8" else dense.in_float32
    return attend(call, lse), lse


def quantize_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> two_step.Codes:
    k, v = masks.without_masked(k, v, mask)
    q_codes, q_scales = quantize.quantize_queries(q, default_scale(scale, q.shape[3]))
    (k_codes, key_meta, _), (v_codes, value_ranges) = quantize.quantize_keys(k), quantize.quantize_values(v)
    return q_codes, k_codes, v_codes, q_scales, key_meta, value_ranges


def attend_prequantized(*given: Any) -> Tensor:
    call = two_step.Quantized(*given)
    (batch, heads, queries, keys, head_dim), dim, group = call.shape, call.q.shape[3], len(call.q) // len(call.k)
    out = call.q.new_empty((batch, heads, queries, head_dim), dtype=call.out_dtype)
    bias = None if call.mask is None else masks.for_kernels(call.mask, keys).expand(batch, -1, -1, -1)
    for item in range(batch):
        q, k, v, q_scales, key_meta, value_ranges = (codes.chunk(batch)[item] for codes in call[:6])
        for shared, own in _head_chunks(heads, group, 2 * dim * keys):
            attend_quantized(
                (aligned(q[own]), aligned(q_scales[own])),
                (aligned(k[shared]), aligned(key_meta[shared])),
                quantize.dequantize_values(aligned(v[shared]), aligned(value_ranges[shared]), head_dim, out.dtype),
                keys,
                None if bias is None else _of_heads(bias[item, None], own),
                False,
                out[item, None, own],
                None,
                tiles.tile_for(out.device, dim),
            )
    return out
