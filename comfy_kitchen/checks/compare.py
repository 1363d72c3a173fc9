"""Runs one case on the kernels, and holds the result against that of the PyTorch version on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.checks.case import Case
from comfy_kitchen.runtime.explain import Planner
from comfy_kitchen.runtime.op import OPS

# One element may be off by so many times the limit, as a share of the largest.
_WORST_ELEMENT = 4


@dataclass(frozen=True)
class Outcome:
    kernels: tuple[str, ...]  # as "<tier>/<kernel>", in the order of their first launch
    error: float
    limit: float
    failure: str | None = None  # what was raised

    @property
    def passed(self) -> bool:
        return self.failure is None and self.error <= self.limit

    @property
    def summary(self) -> str:
        return self.failure or f"the error is {self.error:.1e}, and {self.limit:.0e} is allowed"


class _Recorder:
    """The extension module, noting which kernels start."""

    def __init__(self, module: Any) -> None:
        self._module, self._planner = module, Planner(module)

    @property
    def started(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys("/".join(plan[:2]) for plan in self._planner.plans))

    def __getattr__(self, binding: str) -> Callable[..., None]:
        def start(*arguments: Any) -> None:
            getattr(self._planner, binding)(*arguments)
            getattr(self._module, binding)(*arguments)

        return start


def difference(got: Tensor, want: Tensor) -> float:
    """Relative for floats, and infinite for NaN. For codes, the share of bytes that differ."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if got.element_size() == 1:
        return (got.view(torch.uint8) != want.view(torch.uint8)).sum().item() / got.numel()
    gaps, sizes = (got.double() - want.double()).abs(), want.double().abs()
    if not gaps.any():
        return 0.0
    error = (gaps.norm() / sizes.norm()).maximum(gaps.max() / sizes.max() / _WORST_ELEMENT)
    return math.inf if error.isnan() else float(error)


def _results(case: Case, run: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> list[Tensor]:
    """On the CPU."""
    copies = [value.to(device, copy=True) if isinstance(value, Tensor) else value for value in arguments]
    result, written = run(*copies), OPS[case.op].written
    results = [copies[index] for index in written] if written else result if isinstance(result, tuple) else [result]
    on_cpu = [None if item is None else item.cpu() for item in results]
    return [item for item in case.decode(*on_cpu) if item is not None]


def _held_against(want: list[Tensor], case: Case, run: Callable[..., Any], device: torch.device) -> Outcome:
    try:
        got = _results(case, run, OPS[case.op].bind(*case.arguments, **case.options), device)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        first_line = str(error).strip().partition("\n")[0]
        return Outcome((), math.inf, case.limit, f"{type(error).__name__}: {first_line}")
    errors = [difference(*pair) for pair in zip(got, want, strict=False)] if len(got) == len(want) else [math.inf]
    return Outcome((), max(errors), case.limit)


@torch.no_grad()
def compare_run(case: Case, run: Callable[..., Any], device: torch.device) -> Outcome:
    """`run` is an implementation of the case's op. Only a lack of memory is raised."""
    op = OPS[case.op]
    eager = op.implementations["eager"].run if case.known is None else lambda *_: case.known
    want = _results(case, eager, op.bind(*case.arguments, **{**case.options, **case.expected}), torch.device("cpu"))
    worst = 0.0
    for name, context in (case.contexts or {"": nullcontext}).items():
        with context():
            outcome = _held_against(want, case, run, device)
        if not outcome.passed:
            return replace(outcome, failure=f"with {name}, {outcome.summary}") if name else outcome
        worst = max(worst, outcome.error)
    return Outcome((), worst, case.limit)


def compare(case: Case, module: Any, device: torch.device) -> Outcome:
    """The op's native path on an extension module."""
    native, recorder = OPS[case.op].native, _Recorder(module)
    assert native is not None
    outcome = compare_run(case, partial(native, recorder), device)
    return replace(outcome, kernels=recorder.started)
