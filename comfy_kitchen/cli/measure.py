"""Time and memory of one call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

_FLUSH_BYTES = 256 << 20  # larger than any GPU's L2 cache


def median_seconds(call: Callable[[], object], device: torch.device, budget_seconds: float = 0.2) -> float:
    """On a GPU: device time, from a cold cache."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device) if device.type == "cuda" else None

    def once() -> float:
        if flush is None:
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(4):  # also keeps the GPU busy until the host has queued the call
            flush.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    once()
    times: list[float] = []
    deadline = time.perf_counter() + budget_seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(once())
    return statistics.median(times)


def copy_bytes_per_second(device: torch.device) -> float:
    """The limit for an op that is bound by memory. Bytes read and bytes written both count."""
    size = 2 * _FLUSH_BYTES if device.type == "cuda" else _FLUSH_BYTES // 4
    source = torch.empty(size // 4, dtype=torch.int32, device=device).random_()
    target = torch.empty_like(source)
    return 2 * size / median_seconds(lambda: target.copy_(source), device)


class _CpuStorageTracker(TorchFunctionMode):
    """The CPU allocator keeps no statistics, so this follows the storage of every tensor that torch returns."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[StorageWeakRef, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {StorageWeakRef(value.untyped_storage()) for value in args if isinstance(value, torch.Tensor)}
        self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
        if isinstance(result, torch.Tensor) and (storage := StorageWeakRef(result.untyped_storage())) not in given:
            self._live[storage] = result.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that the call holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return int(torch.cuda.max_memory_allocated(device) - before)
    with _CpuStorageTracker() as tracker:
        call()
    return int(tracker.peak)
