"""What the packaging tests share: running tools, and the parts of the tree that they read."""

import json
import os
import re
import subprocess
from pathlib import Path

from comfy_kitchen._version import __version__

ROOT = Path(__file__).parents[2]
MANIFEST = json.loads((ROOT / "comfy_kitchen" / "variants.json").read_text())
VERSION = __version__
KERNEL = "__global__ void fill(int* out) { *out = 1; }\nvoid launch(int* out) { fill<<<1, 1>>>(out); }\n"
_BUILD_SETTINGS = re.compile(r"(COMFY_(?!KITCHEN_TOOLCHAINS)|CUDA|HIP|ROCM|CMAKE_|SKBUILD_).*|CXX|LDFLAGS|PYTHONPATH")


def attempt(*command, cwd=None, **variables):
    """Runs a tool without the caller's own build settings. `stdout` holds both streams."""
    environment = {name: value for name, value in os.environ.items() if not _BUILD_SETTINGS.fullmatch(name)}
    environment.update({name: str(value) for name, value in variables.items()})
    words = list(map(str, command))
    return subprocess.run(words, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def succeed(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def refusal(*command, **options):
    """The output of a command that must fail, on one line, since CMake wraps its messages."""
    result = attempt(*command, **options)
    assert result.returncode != 0, result.stdout
    return " ".join(result.stdout.split())


def prefix_of(toolchain):
    return Path(toolchain["CXX"]).parents[1]


def runtimes_linked(library):
    return re.findall(r"Shared library: \[((?:libcudart|libamdhip).*)\]", succeed("readelf", "-d", library, LC_ALL="C"))
