"""Replays a program as a CUDA graph, where its weights are resident and the GPU would otherwise wait for the host.

Each block has a graph of its own, since that holds the addresses of its weights.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.fusion.graph_pools import Layout, Memory, Pools
from comfy_kitchen.fusion.program import Program
from comfy_kitchen.fusion.state import Description
from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.tensor import QuantizedTensor

# The copies in and out cost the GPU a few percent, so a graph pays once a program's launches need this share of the
# GPU's time. The guard and the model's own loop take the rest.
_HOST_SHARE, _TIMINGS = 0.7, 3
NOT_OFTEN_ENOUGH = "it has not run often enough"
_NOT_RESIDENT = "its weights are not resident"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _drop_workspace(device: torch.device) -> None:
    """From torch 2.12 on, destroying any graph frees cuBLAS's workspace for its stream, though other graphs use it.

    So one is destroyed before each capture, which then takes a workspace from its own pool.
    """
    graph, marker = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
    graph.capture_begin(capture_error_mode="thread_local")
    marker.zero_()  # torch warns of an empty graph
    graph.capture_end()
    graph.reset()


def _plain_tensors(given: Sequence[Any]) -> list[Tensor]:
    found = []
    for item in given:
        if isinstance(item, QuantizedTensor):
            found += [part for part in (item._qdata, *vars(item._params).values()) if isinstance(part, Tensor)]
        elif isinstance(item, Tensor):
            found.append(item)
    return found


class Graphs:
    def __init__(self, program: Program, state: Description, pools: Pools, wanted: bool | None) -> None:
        """With `wanted` None, the first calls are timed to decide."""
        self._program, self._pools = program, pools
        self._is_timed = wanted is None and bool(program.fusions)  # one without any is there for its graph
        self._arguments = [index for index in program.used if index in state.arguments]
        self._weights = [
            index
            for index, x in enumerate(state.tensors)
            if index not in state.arguments and x.layout is torch.strided and not isinstance(x, QuantizedTensor)
        ]
        given = [state.tensors[index] for index in self._arguments]
        self._pool = pools.get(type(state.modules[0]), [*map(Layout.of, given)], [*map(Layout.of, program.results)])
        self._device = next(iter(program.devices))
        self._never = None if wanted is not False else "they are turned off"
        if len(program.devices) > 1:
            self._never = _NOT_RESIDENT
        elif self._device.type != "cuda":
            self._never = _NOT_RESIDENT if program.leases else "it is not on a GPU"
        elif any(isinstance(x, QuantizedTensor) for x in given):
            self._never = "an argument is quantized"

    def run(self, state: Description, is_repeat: bool) -> tuple[list[Tensor], str | None]:
        """What `Program.run` gives, and why no graph gave it.

        A block's first call makes none: the later blocks of that pass run unfused once, which needs the most memory.
        """
        reason = self._never or self._why_not_now(state)
        if reason is None and self._pool.lock.acquire(blocking=False):
            try:
                with torch.cuda.device(self._device):
                    if self._is_timed and len(self._pool.host_shares) < _TIMINGS:
                        return self._timed(state), NOT_OFTEN_ENOUGH
                    if not is_repeat:
                        reason = NOT_OFTEN_ENOUGH
                    elif (made := self._replay_leased(state)) is not None:
                        return made, None
            finally:
                self._pool.lock.release()
        made = self._program.run(state.modules, state.tensors, (), ())
        return made, reason or self._never or "its memory was in use, or its weights had moved"

    def _why_not_now(self, state: Description) -> str | None:
        shares = self._pool.host_shares
        if len(shares) == _TIMINGS and min(shares) <= _HOST_SHARE:
            return "the GPU does not wait for the host"
        if not all(lease.is_resident(state.modules[lease.module], None) for lease in self._program.leases):
            return _NOT_RESIDENT
        return "it runs within another" if torch.cuda.is_current_stream_capturing() else None

    def _timed(self, state: Description) -> list[Tensor]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.current_stream().synchronize()
        start.record()
        began = time.perf_counter()
        made = self._program.run(state.modules, state.tensors, (), ())
        host_ms = 1e3 * (time.perf_counter() - began)
        end.record()
        end.synchronize()
        self._pool.host_shares.append(host_ms / start.elapsed_time(end))
        return made

    def _replay_leased(self, state: Description) -> list[Tensor] | None:
        """Holds all fetched weights at once, which only resident ones allow."""
        held = []
        with ExitStack() as leases:
            for lease in self._program.leases:
                held.append(given := lease.acquire(module := state.modules[lease.module]))
                leases.callback(lease.release, module, given)
                if not lease.is_resident(module, given):
                    return None
            return self._replay(state, held)

    def _replay(self, state: Description, held: Sequence[Sequence[Any]]) -> list[Tensor] | None:
        pool, tensors, stream = self._pool, state.tensors, torch.cuda.current_stream().cuda_stream
        memory = pool.memory = pool.memory or Memory(pool.arguments, pool.results, stream)
        if memory.stream != stream:
            return None
        weights = [tensors[index] for index in self._weights]
        addresses = [x.data_ptr() for given in (weights, *map(_plain_tensors, held)) for x in given]
        memory.copy_in([tensors[index] for index in self._arguments])
        graphs = memory.graphs.setdefault(self, {})
        known, graph = graphs.get(id(state.modules[0]), (None, None))
        if graph is None or known != addresses:
            try:
                graph = memory.latest = self._capture(memory, state, held, is_first=not graphs)
            except Exception as error:  # nothing of the caller's has been written, and the program needs no graph
                pool.memory, self._never = None, f"capturing one raised {error!r}"
                if not isinstance(error, torch.OutOfMemoryError):
                    warn(f"a block runs without a CUDA graph, since {self._never}.")
                return None
            graphs[id(state.modules[0])] = addresses, graph
            if weights:
                self._pools.release_with(max(weights, key=Tensor.numel), memory)
            memory.copy_in([tensors[index] for index in self._arguments])
        graph.replay()
        for index in self._program.written:
            tensors[index].copy_(memory.arguments[self._arguments.index(index)])
        return [layout.empty().copy_(x) for layout, x in zip(pool.results, memory.results, strict=True)]

    def _capture(
        self, memory: Memory, state: Description, held: Sequence[Sequence[Any]], is_first: bool
    ) -> torch.cuda.CUDAGraph:
        def run() -> None:
            results = self._program.run(state.modules, tensors, memory.results, held)
            for made, result in zip(results, memory.results, strict=True):
                if made is not result:
                    result.copy_(made)

        tensors = list(state.tensors)
        for index, buffer in zip(self._arguments, memory.arguments, strict=True):
            tensors[index] = buffer
        graph, main, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), _side_stream(self._device)
        side.wait_stream(main)
        with ExitStack() as stack:
            stack.callback(main.wait_stream, side)
            stack.enter_context(torch.cuda.stream(side))
            if is_first:
                run()  # libraries set a new stream up at its first use, which a capture must not contain
            _drop_workspace(self._device)
            # Not `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time.
            graph.capture_begin(memory.pool, capture_error_mode="thread_local")
            try:
                run()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph
