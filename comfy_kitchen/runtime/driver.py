"""The version of the GPU driver, found without starting a program."""

from __future__ import annotations

import ctypes
import functools
import sys

import torch


@functools.cache
def driver_version() -> str | None:
    """NVIDIA's, from its management library. On an AMD card, that of the HIP runtime."""
    if torch.version.hip:
        return f"HIP {torch.version.hip}"
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return None
        version = ctypes.create_string_buffer(80)
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return None
    return version.value.decode(errors="replace") or None
