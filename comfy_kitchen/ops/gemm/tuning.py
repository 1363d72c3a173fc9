"""Gives each GEMM the launch that is fastest on the user's card. All give the same bits, so only the time changes."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from comfy_kitchen.ops.gemm import heuristics, timing
from comfy_kitchen.ops.gemm.epilogue import Epilogue, EpilogueArguments
from comfy_kitchen.ops.gemm.heuristics import Launch
from comfy_kitchen.ops.gemm.launch import launch
from comfy_kitchen.runtime import scratch, settings, tuning_cache
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.torch_compat import has_dispatch_mode
from comfy_kitchen.runtime.tuning_cache import Choice, Problem

# A model's blocks reach this within their first step, and a size that comes up once costs nothing.
USES_BEFORE_TIMING = 8
# Below so many products, starting the kernel takes longer than running it. Few rows count as a tile's.
_MIN_PRODUCTS, _MIN_ROWS = 1 << 26, 32
_SECONDS_EACH = 0.005

_logger = logging.getLogger("comfy_kitchen")


class Budget:
    """What timing on the way may take in this process."""

    def __init__(self, seconds: float = 2.0) -> None:
        self.seconds, self.lock = seconds, threading.Lock()
        self.uses: Counter[tuple[torch.device, Problem]] = Counter()


budget = Budget()


class Gemm:
    """The launches for one problem. Plans keep this, never a launch, so one made before the timing gains by it too."""

    def __init__(self, problem: Problem, launches: tuple[Launch, ...]) -> None:
        self.problem, self.launches = problem, launches
        self._settled: dict[int, Launch] = {}  # by GPU

    def __call__(self, kernels: Kernels, a: Tensor, weight: Tensor, epilogue: EpilogueArguments) -> None:
        launch(kernels, self.chosen(kernels, a, weight, epilogue), a, weight, epilogue)

    def chosen(self, kernels: Kernels, a: Tensor, weight: Tensor, epilogue: EpilogueArguments) -> Launch:
        """Timing may overwrite the epilogue's `out`."""
        return self._settled.get(a.get_device()) or self._choose(kernels, a, weight, epilogue)

    def tune(self, kernels: Kernels, a: Tensor, weight: Tensor, epilogue: Epilogue, seconds: float) -> Choice | None:
        """On the current device. The caller stores the result."""
        if not (times := timing.time_launches(kernels, self.launches, a, weight, epilogue, seconds)):
            return None
        chosen = self._settled[a.get_device()] = timing.winner(times)
        return Choice(self.problem, str(chosen), {str(each): round(us, 2) for each, us in times.items()})

    def _choose(self, kernels: Kernels, a: Tensor, weight: Tensor, epilogue: EpilogueArguments) -> Launch:
        _, m, n, k = self.problem
        chosen, is_small = self.launches[0], max(m, _MIN_ROWS) * n * k < _MIN_PRODUCTS
        if a.is_cuda and len(self.launches) > 1 and not is_small and settings.TUNE.read():
            stored = tuning_cache.cache_of(a.device).choices.get(self.problem.bucket)
            if known := next((each for each in self.launches if stored and str(each) == stored.launch), None):
                chosen = known
            elif not self._tune_if_due(kernels, a, weight, Epilogue(*epilogue)):
                return chosen
        return self._settled.setdefault(a.get_device(), chosen)

    def _tune_if_due(self, kernels: Kernels, a: Tensor, weight: Tensor, epilogue: Epilogue) -> bool:
        """False leaves it to a later call."""
        if budget.seconds <= 0 or scratch.scratch_bytes() < timing.BUFFER_BYTES:
            return True
        if kernels is not selection.module:  # `explain` and the self-check stand in for it
            return False
        key = a.device, self.problem.bucket
        budget.uses[key] += 1
        if budget.uses[key] < USES_BEFORE_TIMING or has_dispatch_mode() or torch.cuda.get_sync_debug_mode():
            return False
        with torch.cuda.device(a.device):
            if torch.cuda.is_current_stream_capturing() or not budget.lock.acquire(blocking=False):
                return False
            try:
                torch.cuda.current_stream().synchronize()  # the model's own work is not charged
                began = time.perf_counter()
                if choice := self.tune(kernels, a, weight, epilogue, _SECONDS_EACH):
                    budget.seconds -= time.perf_counter() - began
                    tuning_cache.cache_of(a.device).add(choice)
            except torch.OutOfMemoryError:
                budget.seconds = 0  # each try would make torch empty its cache
            except OSError as error:
                _logger.debug("A tuned kernel was not stored: %r", error)
            finally:
                budget.lock.release()
        return True


class _ThreadState(threading.local):
    forced: tuple[str, Launch] | None = None


_thread = _ThreadState()


@contextmanager
def forcing(name: str, forced: Launch) -> Iterator[None]:
    """Plans that this thread makes give that GEMM that launch, for the self-check."""
    previous, _thread.forced = _thread.forced, (name, forced)
    try:
        yield
    finally:
        _thread.forced = previous


# A weight that is taken in chunks asks for each of them, on every call.
@functools.lru_cache(maxsize=4096)
def _shared_gemm(name: str, info: DeviceInfo, m: int, n: int, k: int) -> Gemm | None:
    launches = heuristics.candidates(name, info, m, n, k)
    return Gemm(Problem(name, m, n, k), launches) if launches else None


def find_gemm(name: str, info: DeviceInfo, m: int, n: int, k: int) -> Gemm | None:
    """`name` is one of `heuristics.GEMMS`. None leaves the problem to another way."""
    gemm, forced = _shared_gemm(name, info, m, n, k), _thread.forced
    return Gemm(gemm.problem, (forced[1],)) if gemm and forced and forced[0] == name else gemm


def int8_gemm(info: DeviceInfo, m: int, n: int, k: int) -> Gemm:
    gemm = find_gemm("int8", info, m, n, k)
    assert gemm is not None
    return gemm
