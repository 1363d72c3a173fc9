"""Drives the kernels of a minimum cut: push-relabel with global relabeling, in exact integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.runtime.kernels import Kernels

_WORDS = 1, 2, 6
# Between two global relabelings, at least this many steps push.
_LEAST_PUSHES = 32
# No thread passes over many more arcs in one launch, which keeps it far below a display driver's time limit.
_ARCS_PER_LAUNCH = 2**14


class _FixedPoint(NamedTuple):
    """Capacities as multiples of 2^unit, in 64-bit words. 2^infinity exceeds all finite ones together."""

    unit: int
    infinity: int
    words: int


def _fixed_point(capacities: Tensor, negligible: float) -> _FixedPoint:
    finite = capacities.nan_to_num(posinf=0)
    significand = (finite.frexp().mantissa * 2**24).int()
    lowest_bit = (finite.double() / significand * (significand & -significand)).nan_to_num_(nan=2.0**127).min()
    summary = lowest_bit, finite.sum(dtype=torch.float64), capacities.isinf().sum(dtype=torch.float64)
    finest, total, infinite_count = torch.stack(summary).tolist()
    # What this drops from 2^31 capacities is negligible even in sum.
    unit = math.frexp(max(finest, negligible / 2**31))[1] - 1
    infinity = max(unit, math.frexp(total)[1] + 1)
    bits = infinity - unit + int(infinite_count).bit_length() + 2
    return _FixedPoint(unit, infinity, next(words for words in _WORDS if 64 * words >= bits))


def _adjacency(tails: Tensor, heads: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """One arc each way between neighbors, however often and from whichever end they are listed.

    Returns:
        Where each node's arcs start, each arc's head and reverse, and the arc of each listing.
    """
    pairs, edge = (tails.minimum(heads) * count + tails.maximum(heads)).unique(return_inverse=True)
    ends = torch.stack([(pairs // count).int(), (pairs % count).int()], 1).flatten()
    sorted_tails, order = ends.sort(stable=True)
    place = torch.empty_like(ends).scatter_(0, order, torch.arange(len(ends), dtype=ends.dtype, device=ends.device))
    offsets = torch.searchsorted(
        sorted_tails, torch.arange(count + 1, dtype=ends.dtype, device=ends.device), out_int32=True
    )
    opposite = order ^ 1
    return offsets, torch.stack([ends[opposite], place[opposite]], 1), place[2 * edge + (tails > heads)]


def source_side(
    kernels: Kernels, tails: Tensor, heads: Tensor, cap: Tensor, s_cap: Tensor, t_cap: Tensor, negligible: float
) -> Tensor:
    """The nodes that cannot reach the sink after a maximum preflow, over residuals above `negligible`."""
    count = len(s_cap)
    unit, infinity, words = _fixed_point(torch.cat([cap, s_cap, t_cap]), negligible)
    offsets, arcs, listed = _adjacency(tails, heads, count)
    residual, (balance, inflow) = tails.new_zeros(len(arcs), words), tails.new_zeros(2, count, words)
    kernels.add_capacities(residual, cap, listed, unit, infinity)
    nodes = torch.arange(count, device=cap.device)
    kernels.add_capacities(balance, torch.cat([s_cap, -t_cap]), nodes.repeat(2), unit, infinity)
    height, raised, is_queued = offsets.new_zeros(3, count).unbind()
    queues, progress = offsets.new_empty(2, count), offsets.new_empty(4)
    at_once = math.ceil(_ARCS_PER_LAUNCH / max(8, int(offsets.diff().max())))

    def run(binding: Callable[..., None], most: int, *own: Tensor | int) -> int:
        """Takes steps until the queue is empty, or `most` of them. Returns their number."""
        progress.zero_()
        step, length = 0, count
        while length and step < most:
            end = min(most, step + at_once)
            binding(balance, offsets, arcs, residual, height, queues, progress, length, step, end, *own)
            *lengths, step = progress.tolist()
            length = lengths[step % 3]
        return step

    while True:
        depth = run(kernels.global_relabel, count + 1, 0)
        # Step 0 only looks for excess that can still reach the sink.
        if run(kernels.push_relabel, max(_LEAST_PUSHES, depth), inflow, raised, is_queued) <= 1:
            break
    if threshold := int(math.ldexp(negligible, -unit)):
        run(kernels.global_relabel, count + 1, threshold)
    return height.eq(count)
