"""The native variants that exist, those that are installed, and the one that this torch needs."""

from __future__ import annotations

import importlib.util
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

MANIFEST: dict[str, dict[str, Any]] = json.loads((Path(__file__).parents[1] / "variants.json").read_text("utf-8"))
SOURCE_BUILD = "comfy_kitchen_native"
PLUGINS = {f"comfy_kitchen_{variant}": variant for variant in MANIFEST}


@dataclass(frozen=True)
class TorchBuild:
    platform: str | None  # "cuda" or "hip"
    version: str

    @staticmethod
    def current() -> TorchBuild:
        if torch.version.hip:
            return TorchBuild("hip", torch.version.hip)
        return TorchBuild("cuda", torch.version.cuda) if torch.version.cuda else TorchBuild(None, "")

    @property
    def variant(self) -> str | None:
        """The variant that serves this torch."""
        for name, entry in MANIFEST.items():
            if entry["platform"] == self.platform and entry["major"] in (None, _major(self.version)):
                return name
        return None

    def __str__(self) -> str:
        return f"{_platform_name(self.platform)} {self.version}" if self.platform else "the CPU only"


@dataclass(frozen=True)
class Installed:
    """A package of kernels, as its build record describes it. `damage` says why the record could not be read."""

    package: str
    folder: str
    variant: str | None
    version: str = ""
    toolkit: str = ""
    architectures: tuple[str, ...] = ()
    damage: str | None = None

    def mismatch(self, build: TorchBuild) -> str | None:
        platform = MANIFEST[self.variant]["platform"] if self.variant else None
        if platform == build.platform and _major(self.toolkit) == _major(build.version):
            return None
        return f"it was built with {_platform_name(platform)} {self.toolkit}, and torch for {build}"


def _major(version: str) -> int | None:
    head = version.partition(".")[0]
    return int(head) if head.isdecimal() else None


def _platform_name(platform: str | None) -> str:
    return "ROCm" if platform == "hip" else "CUDA"


def _read_record(package: str, folder: Path) -> Installed:
    try:
        record = json.loads((folder / "build.json").read_text("utf-8-sig"))
        if record["variant"] not in MANIFEST:
            raise ValueError(f"unknown variant {record['variant']!r}")
        version, toolkit = str(record["version"]), str(record["toolkit"])
        return Installed(package, str(folder), record["variant"], version, toolkit, tuple(record["architectures"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        return Installed(package, str(folder), PLUGINS.get(package), damage=f"its build.json is unreadable ({error!r})")


def find_installed() -> list[Installed]:
    """Imports none of them. A source build comes first: whoever made one means it to be used."""
    found = []
    for package in (SOURCE_BUILD, *PLUGINS):
        spec = importlib.util.find_spec(package)
        # A folder without __init__.py is what an uninstall leaves behind.
        if spec and spec.origin:
            found.append(_read_record(package, Path(spec.origin).parent))
    return found


def install_command(build: TorchBuild) -> str | None:
    """Builds the kernels for this torch, when run in the source folder."""
    if build.variant is None:
        return None
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", "."]
    if build.platform == "hip":
        name, value = "COMFY_KITCHEN_BUILD", "rocm"
    elif os.name == "nt":
        name, value = "CUDA_HOME", rf"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{build.version}"
    else:
        name, value = "CUDA_HOME", f"/usr/local/cuda-{_major(build.version)}"
    if os.name == "nt":
        return f'set "{name}={value}" && {subprocess.list2cmdline(pip)}'
    return f"{name}={value} {shlex.join(pip)}"


def remedy(build: TorchBuild) -> str:
    command = install_command(build)
    if command is None:
        return f"No variant serves torch built for {build}: install a torch for CUDA 12, CUDA 13 or ROCm."
    wheel = f"install the comfy-kitchen-{build.variant} wheel of this version"
    return f"To get the {build.variant} kernels, {wheel}, or run this in comfy-kitchen's source folder: {command}"
