"""Whether Triton is there and can serve a GPU. Only `why_not_started` imports it."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

import torch

from comfy_kitchen.runtime import devices, settings

OLDEST = 3, 3


@functools.cache
def version() -> str | None:
    """From the module's text, since triton-windows and torch's builds for ROCm and XPU have other package names."""
    try:
        spec = importlib.util.find_spec("triton")
        text = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    except (ImportError, OSError, ValueError):  # some programs put a stand-in into sys.modules
        return None
    found = re.search(r"""^__version__ = ["'](\d+\.\d+[^"']*)""", text, re.MULTILINE)
    return found[1] if found else None


def device_types() -> set[str]:
    """Those that this torch is built for, and the CPU if Triton's interpreter is on."""
    has = {
        "cuda": torch.version.cuda or torch.version.hip,
        "xpu": getattr(torch.version, "xpu", None),
        "cpu": settings.is_triton_interpreted(),
    }
    return {kind for kind, is_there in has.items() if is_there}


def why_absent() -> str | None:
    if not device_types():
        return "torch is not built for CUDA, ROCm or XPU"
    if (found := version()) is None:
        return "Triton is not installed"
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST:
        return f"Triton {found} is too old: {OLDEST[0]}.{OLDEST[1]} is needed, which goes with torch 2.7"
    return None


def gpus() -> list[torch.device]:
    modules = {"cuda": torch.cuda, "xpu": torch.xpu}
    counts = {kind: module.device_count() for kind, module in modules.items() if module.is_available()}
    return [torch.device(kind, index) for kind, count in counts.items() for index in range(count)]


def why_not_on(device: torch.device) -> str | None:
    info = devices.device_info(device)
    if info.gfx and not (info.has_wmma or info.is_cdna):
        return f"the Triton kernels need RDNA3, CDNA or later, not {info.gfx}"
    if info.arch and info.capability < (8, 0):
        return f"Triton needs sm_80 (RTX 30) or later, not sm_{info.capability[0]}{info.capability[1]}"
    return None


def why_no_card() -> str | None:
    """If Triton supports none of the GPUs. It does not start CUDA to find that out."""
    reasons = [why_not_on(device) for device in gpus()] if torch.cuda.is_initialized() else []
    return reasons[0] if reasons and all(reasons) else None


def summary(error: BaseException) -> str:
    """A compiler's error quotes the source first, and ends with the cause."""
    while error.__cause__:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"


def raise_if_out_of_memory(error: Exception) -> None:
    """That passes, and so must not be remembered. Hosts know it by torch's type."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        raise error
    if isinstance(error, RuntimeError) and "out of memory" in str(error):
        raise torch.OutOfMemoryError(str(error)) from error


@functools.cache
def why_not_started() -> str | None:
    """Triton builds its link to the GPU's driver at first use, with a C compiler and Python's headers."""
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        raise_if_out_of_memory(error)
        return f"Triton could not start ({summary(error)}). It needs a C compiler and Python's headers"
    return None
