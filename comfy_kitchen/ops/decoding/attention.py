"""A few new rows attend to a cache whose length lies on the device. The scale is `D ** -0.5`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from comfy_kitchen.ops.attention.exact import product
from comfy_kitchen.ops.operands import INDICES, Operands
from comfy_kitchen.runtime import scratch

_MASK_BITS = 32


class Partial(NamedTuple):
    """Attention to some keys in float32: (B, H, S, D), and (B, H, S, 1) for the logarithm of the weights' sum."""

    out: Tensor
    lse: Tensor

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Partial:
        """`visible` broadcasts to (B, 1, S, keys). A key that no row sees may hold anything."""
        (batch, heads, rows, channels), groups = q.shape, k.shape[1]
        scores = product(q.float().reshape(batch, groups, -1, channels) * channels**-0.5, k.float().mT)
        scores = scores.view(batch, heads, rows, -1).masked_fill_(~visible, -math.inf)
        lse = scores.logsumexp(3, keepdim=True)
        weights = scores.sub_(_finite(lse)).exp_().view(batch, groups, -1, k.shape[2])
        return Partial(product(weights, v.where(visible.any(-2).unsqueeze(-1), 0).float()).view(q.shape), lse)

    def joined(self, other: Partial) -> Partial:
        lse = self.lse.logaddexp(other.lse)
        own, others = ((part.lse - _finite(lse)).exp_() for part in (self, other))
        return Partial(self.out * own + other.out * others, lse)

    def by_row(self, dtype: torch.dtype) -> Tensor:
        """(B, S, H * D)."""
        return self.out.transpose(1, 2).flatten(2).to(dtype).contiguous()


def _finite(lse: Tensor) -> Tensor:
    return lse.clamp_min(torch.finfo(lse.dtype).min)


def attend_to_cache(
    q: Tensor,
    read: Callable[[slice], tuple[Tensor, Tensor]],
    cache_shape: tuple[int, ...],
    ends: Tensor,
    multiple: int = 1,
) -> Partial:
    """A row sees the slots below its entry of `ends` (B or 1, S or 1). `read` gives keys and values."""
    batch, groups, capacity, channels = cache_shape
    slot_bytes = torch.float32.itemsize * batch * (3 * groups * channels + 2 * q.shape[1] * q.shape[2])
    step = max(1, scratch.scratch_bytes() // max(1, slot_bytes * multiple)) * multiple
    whole = Partial(
        q.new_zeros(q.shape, dtype=torch.float32), q.new_full((*q.shape[:3], 1), -math.inf, dtype=torch.float32)
    )
    for start in range(0, capacity if q.numel() else 0, step):
        slots = torch.arange(start, min(start + step, capacity), device=q.device)
        part = Partial.of(q, *read(slice(start, start + step)), slots < ends[:, None, :, None])
        whole = whole.joined(part) if start else part
    return whole


def _check_heads(operands: Operands, q: Tensor, k: Tensor, v: Tensor, axis: int) -> None:
    """`axis` is that of the heads."""
    batch, _, _, channels = operands.take("q", q, [None] * 4)
    operands.take("k", k, (batch, None, None, channels), [q.dtype])
    operands.take("v", v, k.shape, [q.dtype])
    if not k.shape[axis] or q.shape[axis] % k.shape[axis]:
        raise ValueError(f"k: its {k.shape[axis]} heads must divide the {q.shape[axis]} of q")


def _attend(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, causal: bool) -> Partial:
    ends = lengths.clamp(0, k.shape[2])[:, None]
    if causal:
        ends = ends + torch.arange(1 - q.shape[2], 1, device=q.device)
    return attend_to_cache(q, lambda slots: (k[:, :, slots], v[:, :, slots]), k.shape, ends)


@torch.no_grad()
def flash_attention_decode(q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor) -> Tensor:
    """q (B, 1, H, D) attends to the first `kv_lengths` (B,) slots of k and v, (B, capacity, Hk, D)."""
    operands = Operands("flash_attention_decode")
    _check_heads(operands, q, k, v, 2)
    operands.take("q", q, (None, 1, None, None))
    operands.take("kv_lengths", kv_lengths, q.shape[:1], INDICES)
    return (
        _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), kv_lengths, False)
        .by_row(q.dtype)
        .view(q.shape)
    )


@overload
def flash_attention_decode_gqa(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, return_lse: Literal[False] = False, causal: bool = True
) -> Tensor: ...
@overload
def flash_attention_decode_gqa(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, return_lse: Literal[True], causal: bool = True
) -> tuple[Tensor, Tensor]: ...
@torch.no_grad()
def flash_attention_decode_gqa(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, return_lse: bool = False, causal: bool = True
) -> Tensor | tuple[Tensor, Tensor]:
    """q (B, H, S, D) attends to k and v, (B, Hk, capacity, D). With `causal`, the S rows are the last in the cache.

    Gives (B, S, H * D), and with `return_lse` also float32 (B, H, S). A row without slots has zeros and minus infinity.
    """
    operands = Operands("flash_attention_decode_gqa")
    _check_heads(operands, q, k, v, 1)
    operands.take("kv_lengths", kv_lengths, q.shape[:1], INDICES)
    result = _attend(q, k, v, kv_lengths, causal)
    return (result.by_row(q.dtype), result.lse.squeeze(3)) if return_lse else result.by_row(q.dtype)


def _check_merge(operands: Operands, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor) -> None:
    _check_heads(operands, q, k, v, 1)
    batch, heads, rows, channels = q.shape
    operands.take("k", k, (batch, None, rows, channels))
    operands.take("lse", lse, (batch, heads, rows))
    for name, tensor in (("out", out), ("merged", merged)):
        operands.take(name, tensor, (batch, rows, heads * channels))


def _merge(out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, merged: Tensor) -> Tensor:
    if q.numel() == 0:
        return merged
    before = Partial(out.float().unflatten(2, (q.shape[1], -1)).transpose(1, 2), lse.float().unsqueeze(3))
    return merged.copy_(before.joined(Partial.of(q, k, v, visible)).by_row(merged.dtype))


@torch.no_grad()
def flash_attention_decode_tree_merge(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, merged: Tensor
) -> Tensor:
    """Extends a result by the step's own keys (B, Hk, S, D), into `merged`. `mask[j]` has the bits that row j sees."""
    operands = Operands("flash_attention_decode_tree_merge")
    _check_merge(operands, out, lse, q, k, v, merged)
    operands.take("mask", mask, q.shape[2:3], [torch.int32])
    if len(mask) > _MASK_BITS:
        raise ValueError(f"mask: has bits for {_MASK_BITS} rows, not for {len(mask)}")
    bits = mask[:, None] >> torch.arange(len(mask), device=mask.device) & 1
    return _merge(out, lse, q, k, v, bits.bool(), merged)


@torch.no_grad()
def flash_attention_decode_step_merge(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor
) -> Tensor:
    """`flash_attention_decode_tree_merge` for a chain: row j sees rows 0 to j."""
    _check_merge(Operands("flash_attention_decode_step_merge"), out, lse, q, k, v, merged)
    return _merge(out, lse, q, k, v, q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril(), merged)
