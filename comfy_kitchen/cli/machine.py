"""What the operating system knows: the NVIDIA driver, and the GPU runtimes that are mapped in this process."""

from __future__ import annotations

import ctypes
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from comfy_kitchen.runtime.dll_search import torch_runtime_folders

_RUNTIME_NAME = re.compile(r"(lib)?(cudart|amdhip64)[^/\\]*\.(so|dll)", re.IGNORECASE)


@dataclass(frozen=True)
class Driver:
    cuda: str  # the newest CUDA that it runs
    version: str | None
    gpus: list[str]


@dataclass(frozen=True)
class Runtime:
    path: str
    used_by_torch: bool


def find_driver() -> Driver | None:
    """Found without torch, so that a CPU build of torch on a machine with a GPU is noticed."""
    newest = ctypes.c_int()
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(
            ctypes.byref(newest)
        )
    except (OSError, AttributeError):
        return None
    if not newest.value:  # a toolkit's stub library
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        listing = ""
    rows = [line.split(", ", 1) for line in listing.splitlines() if ", " in line]
    cuda = f"{newest.value // 1000}.{newest.value % 1000 // 10}"
    return Driver(cuda, rows[0][0] if rows else None, [name for _, name in rows])


def _address_that_torch_calls() -> int | None:
    for library, symbol in (("libc10_cuda.so", "cudaGetDevice"), ("libc10_hip.so", "hipGetDevice")):
        try:
            function = getattr(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / library)), symbol)
        except (OSError, AttributeError):
            continue
        return ctypes.cast(function, ctypes.c_void_p).value
    return None


def runtimes_in_maps(maps: str, torch_address: int | None) -> list[Runtime]:
    """`maps` has the format of /proc/self/maps."""
    used: dict[str, bool] = {}
    for line in maps.splitlines():
        fields = line.split(maxsplit=5)
        if len(fields) == 6 and _RUNTIME_NAME.match(Path(fields[5]).name):
            start, end = (int(bound, 16) for bound in fields[0].split("-"))
            used[fields[5]] = used.get(fields[5], False) or start <= (torch_address or -1) < end
    # A copy that another wheel bundles for itself, as torchvision does, is no stray.
    return [
        Runtime(path, by_torch) for path, by_torch in used.items() if by_torch or Path(path).parent.suffix != ".libs"
    ]


def mapped_runtimes() -> list[Runtime]:
    if sys.platform == "win32":
        kernel32 = ctypes.WinDLL("kernel32")
        handles, needed = (ctypes.c_void_p * 4096)(), ctypes.c_ulong()
        this_process = ctypes.c_void_p(-1)
        kernel32.K32EnumProcessModules(this_process, handles, ctypes.sizeof(handles), ctypes.byref(needed))
        name, paths = ctypes.create_unicode_buffer(32768), []
        for handle in handles[: needed.value // ctypes.sizeof(ctypes.c_void_p)]:
            if kernel32.GetModuleFileNameW(ctypes.c_void_p(handle), name, len(name)):
                paths.append(Path(name.value))
        torchs = [Path(torch.__file__).parent / "lib", *torch_runtime_folders("rocm")]
        return [Runtime(str(path), path.parent in torchs) for path in paths if _RUNTIME_NAME.match(path.name)]
    maps = Path("/proc/self/maps")
    return runtimes_in_maps(maps.read_text(errors="replace"), _address_that_torch_calls()) if maps.exists() else []
