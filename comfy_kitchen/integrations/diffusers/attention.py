"""A backend of diffusers' attention dispatcher. Tensors are (batch, tokens, heads, head_dim)."""

from __future__ import annotations

from typing import Any, cast

from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor

from comfy_kitchen.integrations.diffusers import internals
from comfy_kitchen.integrations.diffusers.token_shares import Shares
from comfy_kitchen.ops.attention import arguments, int8_attention, scaled_dot_product_attention
from comfy_kitchen.runtime.derivatives import needs_derivative

Result = Tensor | tuple[Tensor, Tensor]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Result:
    """The dispatcher passes its arguments by these names. The log-sum-exp is (batch, tokens, heads)."""
    if query.shape[2] != key.shape[2] and key.shape[2] != 1 and not enable_gqa:
        raise ValueError(f"enable_gqa: must be True for {query.shape[2]} heads of query and {key.shape[2]} of key")
    if attn_mask is not None:
        # As in diffusers' other backends, a matrix with a row for each sample is key padding.
        is_padding = attn_mask.ndim == 2 and len(attn_mask) == len(query)
        attn_mask = attn_mask[:, None, None] if is_padding else attn_mask[(None,) * (4 - attn_mask.ndim)]
    if _parallel_config is None:
        return _on_one_rank(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse)
    if is_causal:
        raise ValueError("is_causal: diffusers' context parallelism does not keep the order of the tokens")
    return _on_all_ranks(query, key, value, attn_mask, dropout_p, scale, return_lse, _parallel_config)


def _needs_torch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    return bool(dropout_p) or needs_derivative(query, key, value, *(() if mask is None else (mask,)))


def _on_one_rank(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
) -> Result:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if return_lse:
        out, lse = int8_attention(q, k, v, scale, mask, is_causal=is_causal, tokens_first=True, return_lse=True)
        if not _needs_torch(q, k, v, mask, dropout_p):
            return out, lse.transpose(1, 2)
    out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa).transpose(1, 2)
    return (out, lse.transpose(1, 2)) if return_lse else out


def _on_piece(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Result:
    # What a collective has sent comes in a wrapper that waits for torch's ops, but not for our kernels.
    query, key, value = (x.wait() if hasattr(x, "wait") else x for x in (query, key, value))
    return _on_one_rank(query, key, value, *options)


def _own_rows(mask: Tensor, queries: Shares, keys: Shares) -> Tensor:
    """The mask of this rank's queries for all keys, from one that has either side whole or shared."""
    rows, columns = mask.shape[2:]
    if columns == keys.count and rows in (1, queries.total):
        mask = keys.gather(mask, 3)
    elif columns not in (1, keys.total) or rows not in (1, queries.count, queries.total):
        raise ValueError(
            f"attn_mask: {rows} queries by {columns} keys do not cover {queries.count} of {queries.total} queries "
            f"by {keys.total} keys"
        )
    return queries.own(mask, 2) if rows == queries.total else mask


def _on_all_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float | None,
    return_lse: bool,
    parallel: Any,
) -> Result:
    config, needs_torch = parallel.context_parallel_config, _needs_torch(query, key, value, mask, dropout_p)
    are_equal = not (config.ring_anything or config.ulysses_anything)

    def shares(tokens: Tensor) -> Shares:
        return Shares(tokens.shape[1], internals.token_group(parallel), are_equal, tokens.device)

    if mask is not None:
        mask = _own_rows(mask, shares(query), shares(key))
    # diffusers' ring gives every piece of the keys the same mask, and its Ulysses every piece of the heads.
    if config.ring_degree > 1:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        can_split = mask is None and not needs_torch and arguments.are_valid(q, k, v, scale, None)
    else:
        is_padding = mask is None or (mask.shape[1:3] == (1, 1) and not needs_derivative(mask))
        can_split = is_padding and not (needs_torch and (dropout_p or return_lse or not are_equal))
    is_grouped = key.shape[2] != query.shape[2]
    if not can_split:
        keys = shares(key)
        key, value = keys.gather(key, 1), keys.gather(value, 1)
        return _on_one_rank(query, key, value, mask, dropout_p, False, scale, is_grouped, return_lse)
    if is_grouped and config.ulysses_degree > 1:
        key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    if needs_torch:
        native = {"backend": AttentionBackendName.NATIVE, "parallel_config": parallel}
        return cast(Tensor, dispatch_attention_fn(query, key, value, mask, scale=scale, **native))
    result: Result = internals.context_parallel_attention(
        _on_piece, parallel, query, key, value, mask, 0.0, False, scale, False, return_lse
    )
    return result
