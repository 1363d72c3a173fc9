"""Attention with torch's signature."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

from comfy_kitchen.ops.attention import arguments, choice, dense
from comfy_kitchen.ops.attention.exact import torch_attention
from comfy_kitchen.runtime import torch_compat
from comfy_kitchen.runtime.derivatives import needs_derivative
from comfy_kitchen.runtime.implementation import EAGER
from comfy_kitchen.runtime.selector import selection


def _means_the_same(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    """Whether `int8_attention` and torch's would agree on these arguments, if both take them."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if any(type(x) not in (Tensor, torch.nn.Parameter) or x.is_nested for x in tensors) or {q.ndim, k.ndim} != {4}:
        return False
    if mask is not None and (mask.ndim < 2 or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return False
    kind = q.device.type
    is_cast = not q.is_meta and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != q.dtype
    return (enable_gqa or q.shape[1] == k.shape[1]) and not is_cast and not needs_derivative(*tensors)


def _gains(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None, is_causal: bool) -> bool:
    if (
        k.shape[2] < choice.min_keys(mask)
        or (is_causal and mask is not None)
        or not arguments.are_valid(q, k, v, scale, mask)
    ):
        return False
    if is_compiling():  # the op then chooses when it runs
        return q.is_cuda and selection.backend is not None
    return (
        not torch_compat.has_func_transform()
        and dense.ATTENTION.resolve(q, k, v, scale, mask, is_causal, True, "auto").backend != EAGER
        and choice.exact_reason(q, k, v, mask, is_causal, "auto") is None
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name, by `int8_attention` where its 8-bit kernel is faster.

    Every other call goes to torch as it came: among them those with gradients, dropout or other ranks.

    Args:
        query: (B, H, Tq, D), or anything else that torch takes.
        key: (B, Hk, Tk, D).
        value: Like key.
        attn_mask: A bool attends where it is True, and a float is added to the scores.
        dropout_p: The probability of dropout.
        is_causal: Query i attends to keys 0 to i.
        scale: The softmax scale; by default `D ** -0.5`.
        enable_gqa: Whether Hk may be a divisor of H.

    Returns:
        (B, H, Tq, D). Ours lies in memory as (B, Tq, H, D), so that merging the heads needs no copy.
    """
    if (
        not dropout_p
        and _means_the_same(query, key, value, attn_mask, enable_gqa)
        and _gains(query, key, value, scale, attn_mask, is_causal)
    ):
        result = dense.int8_attention(query, key, value, scale, attn_mask, is_causal=is_causal, tokens_first=True)
        return result.transpose(1, 2)
    return torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
