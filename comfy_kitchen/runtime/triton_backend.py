"""The declaration of the Triton backend, and what surrounds each call of its launchers."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from comfy_kitchen.constraints import CallRule
from comfy_kitchen.exceptions import NoCapableBackendError
from comfy_kitchen.runtime import devices, self_check, triton_support
from comfy_kitchen.runtime.implementation import TRITON, GaveUp, LazyFunction
from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.registry import registry
from comfy_kitchen.runtime.selector import selection

COMFYUI_FLAG = "--enable-triton-backend"


class Declaration(NamedTuple):
    path: str
    rules: Sequence[CallRule]
    takes_out: bool


DECLARED: dict[str, Declaration] = {}
# One cause, such as a missing compiler, can stop many ops.
_warned_of: set[str] = set()


def implement(op_name: str, path: str, rules: Sequence[CallRule] = (), takes_out: bool = False) -> None:
    """Gives an op a Triton launcher, as "package.module:function". `Op.implement` describes the arguments.

    If a kernel does not start, the next backend repeats the call. So an op's one target is written by one launch.
    """
    DECLARED[op_name] = Declaration(path, rules, takes_out)


def offer(device_types: Collection[str]) -> None:
    """Makes the declared launchers a backend for these types of device."""
    for name, (path, rules, takes_out) in DECLARED.items():
        run = Launcher(name, path)
        OPS[name].implement(TRITON, run, device_types, rules, takes_out=takes_out, unsupported_reason=run.why_not_on)


def would_gain(device: torch.device) -> bool:
    """Whether Triton supports this GPU, and the native kernels do not serve it."""
    is_native = device.type == "cuda" and selection.backend and not devices.unsupported_reason(device.index)
    return device.type in ("cuda", "xpu") and not is_native and not triton_support.why_not_on(device)


def _warn_once(cause: str, message: str) -> None:
    if cause not in _warned_of:
        _warned_of.add(cause)
        warn(message)


def _is_from_triton(error: Exception) -> bool:
    """By where it was raised, since Triton's failures have no common type."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, GaveUp) or any(name.partition(".")[0] == "triton" for name in modules)


@functools.cache
def _module_if_several(device: torch.device) -> Any:
    """torch.cuda or torch.xpu, unless the device is the only one of its type."""
    module = getattr(torch, device.type)
    return module if module.device_count() > 1 else None


class Launcher:
    """One op's launcher. It runs on its tensors' device, and gives the op up there if a kernel does not start."""

    may_give_up = True

    def __init__(self, op_name: str, path: str) -> None:
        self._op_name, self._function = op_name, LazyFunction(TRITON, path)
        self.failures: dict[torch.device, str] = {}

    def why_not_on(self, device: torch.device) -> str | None:
        if reason := self.failures.get(device) or triton_support.why_not_on(device):
            return reason
        if device.type != "cpu" and (reason := triton_support.why_not_started()):
            registry.withdraw(TRITON, reason)
            _warn_once(reason, f"the backend '{TRITON}' is not used: {reason}.")
            return reason
        return self._function.unsupported_reason(device)

    def __call__(self, *arguments: Any, **out: Any) -> Any:
        device = arguments[0].device
        if self.failures and device in self.failures:  # `accelerate` keeps the function that it was given
            raise GaveUp(self._op_name, {TRITON: self.failures[device]})
        try:
            # Triton launches on the current device, in its current stream.
            if (module := _module_if_several(device)) and module.current_device() != device.index:
                with module.device(device.index):
                    return self._function(*arguments, **out)
            return self._function(*arguments, **out)
        except Exception as error:
            triton_support.raise_if_out_of_memory(error)
            if not _is_from_triton(error):
                raise
            raise self._give_up(device, triton_support.summary(error)) from error

    def _give_up(self, device: torch.device, cause: str) -> NoCapableBackendError:
        reason = f"its kernel did not compile or start on {device} ({cause})"
        if not self_check.is_checking():  # which keeps and reports its own verdict
            self.failures[device], registry.choices = reason, {}
            _warn_once(cause, f"backend '{TRITON}', {self._op_name}: {reason}, so the next backend serves it there.")
        if len(OPS[self._op_name].written) > 1:  # repeating the call might rotate q twice
            return NoCapableBackendError(self._op_name, {TRITON: f"{reason}, and its targets may be partly written"})
        return GaveUp(self._op_name, {TRITON: reason})
