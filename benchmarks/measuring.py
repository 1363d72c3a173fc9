"""Time and error of a call. This imports nothing of the library, so that it also measures other implementations."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import torch


@functools.cache
def _flush() -> torch.Tensor:
    """Zeroing this empties the cache, and keeps the GPU busy until the host has queued the call."""
    return torch.empty(1 << 30, dtype=torch.uint8, device="cuda")


def microseconds(call: Callable[[], object], repeats: int = 7) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        _flush().zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(start.elapsed_time(end) for start, end in events))


def attention_error(got: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> float:
    """Against float64, on at most 512 rows of 4 heads. All are (batch, tokens, heads, channels)."""
    rows = torch.linspace(0, q.shape[1] - 1, min(512, q.shape[1]), device=q.device).long()
    got, q, k, v = (x[:, :, :4].transpose(1, 2).double() for x in (got[:, rows], q[:, rows], k, v))
    want = (q @ k.mT * q.shape[3] ** -0.5).softmax(3) @ v
    return float((got - want).norm() / want.norm())
