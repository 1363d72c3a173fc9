"""Times the launches that could serve a GEMM against each other, on its own operands."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_kitchen.ops.gemm.epilogue import Epilogue
from comfy_kitchen.ops.gemm.heuristics import Launch
from comfy_kitchen.ops.gemm.launch import launch
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels

# Writing so much pushes the weight out of the L2 cache, as the other layers of a model do.
BUFFER_BYTES = 64 << 20
# Of 128 x 128 tiles. More rows only repeat them, and take longer.
_MAX_WAVES = 32
_COMPARED_ROWS = 128
_MIN_ROUNDS, _MAX_ROUNDS = 3, 200
# A launch that is so many times slower than the best is not timed again.
_HOPELESS = 1.3
# A launch must take less than this share of the estimate's time to replace it, so that noise decides nothing.
_MARGIN = 0.97


def _agreeing(
    kernels: Kernels, launches: Sequence[Launch], a: Tensor, weight: Tensor, epilogue: Epilogue
) -> list[Launch]:
    """Those that start, and give the bits of the first. This also loads their code, which must not be timed."""
    bits, agreeing = epilogue.out.view(torch.int16 if epilogue.out.element_size() == 2 else torch.int32), [launches[0]]
    launch(kernels, launches[0], a, weight, epilogue)
    wanted = bits.clone()
    for other in launches[1:]:
        torch.bitwise_not(wanted, out=bits)
        try:
            launch(kernels, other, a, weight, epilogue)
        except (RuntimeError, ValueError):
            continue
        if torch.equal(bits, wanted):
            agreeing.append(other)
    return agreeing


@torch.inference_mode()
def time_launches(
    kernels: Kernels, launches: Sequence[Launch], a: Tensor, weight: Tensor, epilogue: Epilogue, seconds: float
) -> dict[Launch, float]:
    """Median microseconds of the first launch and of all that agree with it, on the current device and stream.

    It waits for the GPU, and writes to nothing but `epilogue.out`, nor to that if it is the residual.
    """
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=a.device)
    a, n, out = a.view(-1, a.shape[-1]), len(weight), epilogue.out
    elements = _MAX_WAVES * 128 * 128 * devices.device_info(a.device).multiprocessors
    rows = min(len(a), max(elements // n, 1024))
    if epilogue.residual is not None and epilogue.residual.data_ptr() == out.data_ptr():
        spare = buffer.view(out.dtype)
        if not (rows := min(rows, len(spare) // n)):
            return {}
        epilogue = epilogue._replace(out=spare[: rows * n].view(rows, n))
    first = slice(min(rows, _COMPARED_ROWS))
    running = _agreeing(kernels, launches, a[first], weight, epilogue.of_rows(first))
    # The times are given for all rows.
    to_microseconds = 1e3 * len(a) / rows
    a, epilogue = a[:rows], epilogue.of_rows(slice(rows))

    def queue(candidate: Launch) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(4):  # also keeps the GPU busy until the host has queued the launch
            buffer.zero_()
        start.record()
        launch(kernels, candidate, a, weight, epilogue)
        end.record()
        return start, end

    samples: dict[Launch, list[float]] = {candidate: [] for candidate in running}
    deadline = time.perf_counter() + seconds
    for rounds in range(1, _MAX_ROUNDS + 1):
        # In turns, since the GPU's clock drifts.
        for candidate, (start, end) in [(candidate, queue(candidate)) for candidate in running]:
            end.synchronize()
            samples[candidate].append(to_microseconds * start.elapsed_time(end))
        if rounds >= _MIN_ROUNDS and time.perf_counter() >= deadline:
            break
        if rounds > 1:
            limit = _HOPELESS * min(map(min, samples.values()))
            running = [candidate for candidate in running if min(samples[candidate]) <= limit]
    return {candidate: statistics.median_low(times) for candidate, times in samples.items()}


def winner(microseconds: dict[Launch, float]) -> Launch:
    estimate, fastest = next(iter(microseconds)), min(microseconds, key=microseconds.__getitem__)
    return fastest if microseconds[fastest] < _MARGIN * microseconds[estimate] else estimate
