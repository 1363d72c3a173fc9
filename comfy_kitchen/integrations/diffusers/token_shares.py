"""A sequence of which each rank has a share of the tokens."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor


class Shares:
    """`count` is this rank's number of tokens. Unless `are_equal`, the ranks tell each other theirs."""

    def __init__(self, count: int, group: dist.ProcessGroup, are_equal: bool, device: torch.device) -> None:
        self.group, self.count, self.counts = group, count, [count] * group.size()
        if not are_equal:
            counts = torch.zeros(group.size(), dtype=torch.int64, device=device)
            counts[group.rank()] = count
            dist.all_reduce(counts, group=group)
            self.counts = counts.tolist()
        self.total = sum(self.counts)

    def own(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, sum(self.counts[: self.group.rank()]), self.count)

    def gather(self, share: Tensor, dim: int) -> Tensor:
        """The whole sequence. A share's gradient is the sum of what all ranks find for it."""
        return cast(Tensor, _Gather.apply(share, self, dim))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, shares: Shares, dim: int) -> Tensor:
        ctx.shares, ctx.dim = shares, dim
        # Gloo gathers only equal sizes.
        shape = (*share.shape[:dim], max(shares.counts), *share.shape[dim + 1 :])
        padded, parts = share.new_zeros(shape), [share.new_empty(shape) for _ in shares.counts]
        padded.narrow(dim, 0, shares.count).copy_(share)
        dist.all_gather(parts, padded, group=shares.group)
        return torch.cat([part.narrow(dim, 0, count) for part, count in zip(parts, shares.counts, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        total = grads[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.shares.group)
        return ctx.shares.own(total, ctx.dim), None, None
