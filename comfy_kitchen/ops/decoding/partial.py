"""Attention to a cache in PyTorch, a bounded number of slots at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.ops.attention.exact import product
from comfy_kitchen.runtime import scratch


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
