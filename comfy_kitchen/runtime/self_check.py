"""Whether a family of kernels may serve a device. Unless the project has run it there, its first use checks it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import torch

from comfy_kitchen.runtime import devices, settings
from comfy_kitchen.runtime.implementation import TRITON
from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.selector import selection

# Gives the first fault of a backend's family on a device. The package `checks` sets it, since the cases need the ops.
find_fault: Callable[[str, str, torch.device], str | None] | None = None

_verdicts: dict[tuple[str, str, torch.device, devices.DeviceInfo], str | None] = {}
_one_at_a_time = threading.Lock()


class _ThreadState(threading.local):
    is_checking = False


_thread = _ThreadState()


@contextmanager
def checking() -> Iterator[None]:
    """Every family may run in this thread, and no choice made here is remembered."""
    previous, _thread.is_checking = _thread.is_checking, True
    try:
        yield
    finally:
        _thread.is_checking = previous


def is_checking() -> bool:
    return _thread.is_checking


def is_suspended() -> bool:
    """A check would break a graph's capture, so it waits for the next call outside one."""
    return _thread.is_checking or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def needs_check(backend: str, info: devices.DeviceInfo) -> bool:
    wanted = settings.SELF_CHECK.read()
    is_on_hopper = info.capability == (9, 0) and not info.gfx if backend == TRITON else info.has_wgmma
    is_tried = backend in (selection.backend, TRITON) and is_on_hopper and sys.platform == "linux"
    return not is_tried if wanted is None else wanted


def _check_apart(backend: str, family: str, device: torch.device) -> str | None:
    """In a thread of its own, which has none of the caller's autocast, modes, defaults or preferred backend."""
    outcome: Future[str | None] = Future()

    def check() -> None:
        try:
            assert find_fault is not None
            with checking():
                outcome.set_result(find_fault(backend, family, device))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=check, name="comfy_kitchen self-check").start()
    return outcome.result()


def forget(backend: str, family: str) -> None:
    """For a family whose kernels have changed."""
    for key in [key for key in list(_verdicts) if key[:2] == (backend, family)]:
        _verdicts.pop(key, None)


def unsupported_reason(backend: str, family: str, device: torch.device) -> str | None:
    """Why a backend's kernels of that family must not run there. A lack of memory is raised, and settles nothing."""
    info = devices.device_info(device)
    key = backend, family, device, info
    if _thread.is_checking or device.type == "meta" or (key not in _verdicts and is_suspended()):
        return None
    with _one_at_a_time:
        if key in _verdicts:
            return _verdicts[key]
        fault = _check_apart(backend, family, device) if needs_check(backend, info) else None
        place = f"GPU {device.index}" if device.type == "cuda" else device
        verdict = _verdicts[key] = fault and f"the {family} kernels failed their check on {place} ({fault})"
        if verdict and backend == selection.backend:
            warn(
                f"{verdict}, so those ops run there as plain PyTorch. "
                "Please report this, with the output of `comfy-kitchen check`."
            )
        elif verdict:
            warn(f"backend '{backend}': {verdict}, so the next backend serves those ops there.")
        return verdict
