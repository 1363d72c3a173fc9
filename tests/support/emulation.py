"""The rocm variant's kernels, built for the CPU against the emulator. That shows their logic, not their speed."""

import ctypes
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from comfy_kitchen.runtime.op import OPS
from support import ROOT
from support.targets import on_gpu

EMULATOR = Path(__file__).parent / "emulator"
SOURCES = ROOT / "csrc"
PYTHON_HEADER = Path(sysconfig.get_path("include"), "Python.h")
# name: the compiler's macro for that card, and its lanes
CARDS = {"RDNA3": ("__GFX11__", 32), "RDNA4": ("__gfx1201__", 32), "CDNA": ("__gfx942__", 64)}

_FLAGS = [
    "-std=c++17",
    "-O1",
    "-w",
    "-Wno-psabi",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]
_INCLUDES = [f"-I{folder}" for folder in (EMULATOR.relative_to(ROOT), SOURCES.relative_to(ROOT), PYTHON_HEADER.parent)]
# The sources of NVIDIA's tier whose instructions the emulator knows.
_EMULATED_MMA = [
    SOURCES / "decoding/mma/split_kv.cu",
    SOURCES / "attention/neighborhood/mma/attention.cu",
    SOURCES / "gemm/mma/merge.cu",
    EMULATOR / "attention_mma.cpp",
]


def _digest(command, paths):
    contents = (path.read_bytes() if path.exists() else b"" for path in paths)
    return hashlib.sha256(b"\0".join([repr(command).encode(), *contents])).hexdigest()


def _make(target, command, inputs):
    """Runs the command unless neither it nor the contents of `inputs()` have changed since it made the target."""
    stamp = target.with_suffix(".sha256")
    if not (target.exists() and stamp.exists() and stamp.read_text() == _digest(command, inputs())):
        stamp.unlink(missing_ok=True)
        subprocess.run([*command, "-o", target], cwd=ROOT, check=True)
        stamp.write_text(_digest(command, inputs()))
    return target


def _compile(source, macro, folder):
    relative = source.relative_to(ROOT)
    target = folder / f"{macro}-{'-'.join(relative.parts)}.o"
    rule = target.with_suffix(".d")
    options = [*_FLAGS, *_INCLUDES, "-DCK_HIP", f"-D{macro}", "-MMD", "-MT", "object", "-MF", rule]
    if source.parent.name == "simt":
        options += ["-include", "wmma.h"]

    def included():
        return [ROOT / path for path in shlex.split(rule.read_text().replace("\\\n", " "))[1:]]

    return _make(target, ["g++", *options, "-x", "c++", "-c", relative], included)


def _build(folder):
    """A library for each card. Only the sources of the tier `simt` differ among them."""
    sources = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".cu", ".cpp"))
    portable = [path for path in sources if path.parent.name not in ("mma", "sm90")]
    common = [path for path in portable if path.parent.name != "simt"]
    jobs = [(path, "ANY_CARD") for path in [*common, EMULATOR / "scheduler.cpp", *_EMULATED_MMA]]
    jobs += [(path, macro) for path in portable if path.parent.name == "simt" for macro, _ in CARDS.values()]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        objects = list(pool.map(lambda job: _compile(*job, folder), jobs))
    for name, (macro, _) in CARDS.items():
        own = [path for path in objects if path.name.startswith((macro, "ANY_CARD"))]
        _make(folder / f"{name}.so", ["g++", "-shared", "-Wl,-Bsymbolic", *own], own.copy)


def built():
    """The folder of the libraries. They take minutes to build, so runs and workers share what is up to date."""
    import fcntl

    folder = ROOT / "build" / "emulator"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _build(folder)
    return folder


class Emulated:
    """Stands in for the extension module, and takes CPU tensors for those of GPU `index`."""

    def __init__(self, folder, card):
        path, self.index = str(folder / f"{card}.so"), 0
        self._library = ctypes.CDLL(path)
        self.setting("warpSize").value = CARDS[card][1]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
            spec = importlib.util.spec_from_file_location(f"emulated_{card}._C", path)
            self._module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._module)

    def setting(self, name):
        return ctypes.c_int.in_dll(self._library, name)

    def __getattr__(self, binding):
        function = getattr(self._module, binding)
        return lambda *items: function(*(on_gpu(item, self.index) if torch.is_tensor(item) else item for item in items))


def register(backend, module, monkeypatch):
    """The native path of every op, as a backend for CPU tensors."""
    for op in OPS.values():
        if op.native:
            monkeypatch.setattr(op, "implementations", dict(op.implementations))
            op.implement(backend, partial(op.native, module), "cpu", takes_out=True)
