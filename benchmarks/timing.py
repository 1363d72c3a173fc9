"""Device time of a call. It imports nothing of the library, so that it also times other implementations."""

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
