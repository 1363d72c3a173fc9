"""Says who would serve a call, and why nobody faster does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from comfy_kitchen.runtime.backend import get_op
from comfy_kitchen.runtime.registry import registry
from comfy_kitchen.runtime.selector import selection

_MATMULS = frozenset({"mm", "addmm", "linear", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "scaled_mm"})


@dataclass(frozen=True)
class Explanation:
    """Who would serve a call, and why nobody faster does. `str` gives it in words.

    Args:
        op: The op's name.
        backend: None if the call would be refused.
        tier: That of the native kernel, or None if none serves the call.
        kernel: Its name, likewise.
        declined: Maps each preferred backend, and each faster kernel as `"<backend>/<kernel>"`, to its reason.
        product: The function of torch to which the native backend leaves a layer's matmul, if it does.
    """

    op: str
    backend: str | None
    tier: str | None = None
    kernel: str | None = None
    declined: dict[str, str] = field(default_factory=dict)
    product: str | None = None

    @property
    def server(self) -> str:
        """The backend, tier and kernel in one phrase."""
        return f"{self.backend} ({self.tier}, {self.kernel})" if self.tier else self.backend or "no backend"

    def __str__(self) -> str:
        lines = [f"{self.op}: {self.server}", *(f"  not {who}: {why}" for who, why in self.declined.items())]
        if self.product:
            lines.append(f"  the matmul is torch's {self.product}; a weight is dequantized in chunks of bounded size")
        return "\n".join(lines)


class MatmulWitness(TorchFunctionMode):
    """Notes the last matmul that torch computes for a layer."""

    matmul: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) in _MATMULS:
            self.matmul = name
        return result


class Planner:
    """Stands in for the extension module: every binding checks and plans its call, and launches nothing."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.plans: list[tuple[str, str, str | None, str | None]] = []

    def __getattr__(self, binding: str) -> Callable[..., None]:
        def plan(*arguments: Any) -> None:
            found = self._module.plan(binding, *arguments)
            if found[0]:  # kFollowUp has no tier
                self.plans.append(found)

        return plan


def serving_backend(op: str | Callable[..., Any], /, *args: Any) -> str | None:
    """The `backend` of `explain`, without planning a launch."""
    declared = get_op(op)
    answers = registry.consult(declared.name, dict(zip(declared.names, declared.bind(*args), strict=True)))
    return next((name for name, answer in answers.items() if answer.success), None)


def explain(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which backend and kernel would serve `op(*args, **kwargs)`. No kernel of the op runs and no argument changes.

    Args:
        op: One of the package's ops, or its name.
        *args: The op's arguments.
        **kwargs: The op's keyword arguments.

    Returns:
        An `Explanation`, which prints as a few lines.
    """
    declared = get_op(op)
    requested = kwargs.pop("backend", None)
    if "out" not in declared.names:
        kwargs.pop("out", None)
    arguments = declared.bind(*args, **kwargs)
    answers = registry.consult(declared.name, dict(zip(declared.names, arguments, strict=True)), requested)
    backend = next((name for name, answer in answers.items() if answer.success), None)
    declined = {
        name: str(answer.failure_reason if str(answer.failed_param).startswith("__") else answer)
        for name, answer in answers.items()
        if not answer.success
    }
    if backend is None or backend != selection.backend or declared.native is None:
        return Explanation(declared.name, backend, declined=declined)

    if declared.handover and (passed_over := declared.handover(*arguments)):
        passed_kernel, why, goes_to_torch = passed_over
        declined[f"{backend}/{passed_kernel}"] = why
        if goes_to_torch:
            return Explanation(declared.name, backend, declined=declined)
    planner = Planner(selection.module)
    with torch.no_grad(), (witness := MatmulWitness()):
        declared.native(planner, *arguments)
    declined |= {f"{backend}/{faster}": str(reason) for _, _, faster, reason in planner.plans if faster}
    tier, kernel = planner.plans[-1][:2] if planner.plans else (None, None)
    return Explanation(declared.name, backend, tier, kernel, declined, witness.matmul)
