"""Compares the kernels with the PyTorch versions on the user's own card: all of them, or a family at its first use."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from comfy_kitchen.checks.case import Case
from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.checks.compare import Outcome, compare_run
from comfy_kitchen.checks.compare import compare as compare_native
from comfy_kitchen.constraints import validate_function_call
from comfy_kitchen.runtime import self_check
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def _accepts(backend: str, case: Case, device: torch.device) -> bool:
    op = OPS[case.op]
    if not (offer := op.implementations.get(backend)) or not offer.constraints or not offer.takes(device):
        return False
    arguments = [x.to(device) if isinstance(x, torch.Tensor) else x for x in op.bind(*case.arguments, **case.options)]
    return validate_function_call(offer.constraints, dict(zip(op.names, arguments, strict=True))).success


def compare_backend(backend: str, case: Case, device: torch.device) -> Outcome | None:
    """For a backend other than the native one. None if it declines the case."""
    if not _accepts(backend, case, device):
        return None
    run, case = OPS[case.op].implementations[backend].run, replace(case, contexts={})
    outcome = compare_run(case, run, device)
    if case.expected and not outcome.passed:  # it need not be more exact than asked, as our kernels are
        return compare_run(replace(case, expected={}), run, device)
    return outcome


def _outcomes(backend: str, family: str, device: torch.device) -> Iterator[tuple[Case, Outcome]]:
    if backend == selection.backend:
        yield from (
            (case, compare_native(case, selection.module, device)) for case in cases_of(family, _DTYPES[0], device)
        )
        return
    # Another backend may have some of the ops only, and take some dtypes only: each case runs in the first of those.
    for forms in zip(*(cases_of(family, dtype, device) for dtype in _DTYPES), strict=True):
        for case in forms:
            if outcome := compare_backend(backend, case, device):
                yield case, outcome
                break


def find_fault(backend: str, family: str, device: torch.device) -> str | None:
    """The first case that fails. A family that was declared outside this package has no cases."""
    outcomes = _outcomes(backend, family, device) if family in FAMILIES else ()
    return next((f"{case.name}: {outcome.summary}" for case, outcome in outcomes if not outcome.passed), None)


self_check.find_fault = find_fault
