"""Tests that need compilers or wheels run only when COMFY_KITCHEN_WHEELS names a wheel folder; see .ci/variants."""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
from building import KERNEL, ROOT, succeed

MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", 0, -1, 0, 0, 0, 0, 0};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&definition); }
"""


@pytest.fixture(scope="session")
def wheels():
    folder = os.environ.get("COMFY_KITCHEN_WHEELS")
    if not folder:
        pytest.skip("needs the toolchains and the wheels: run .ci/variants")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def toolchain(wheels):
    """Maps a variant to the environment variables that select its compilers."""

    @functools.cache
    def fetch(variant):
        lines = succeed(sys.executable, ROOT / "packaging" / "toolchains.py", variant).splitlines()
        return dict(line.split("=", 1) for line in lines if line.partition("=")[0].isupper())

    return fetch


@pytest.fixture
def tree(wheels, tmp_path):
    """The project with one tiny kernel for its sources, so that these tests do not slow down as kernels are added."""
    folder = tmp_path / "source tree"
    for name in ("cmake", "comfy_kitchen", "packaging"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    sources = folder / "csrc" / "binding"
    sources.mkdir(parents=True)
    (sources / "module.cpp").write_text(MODULE)
    (sources / "probe.cu").write_text(f"#ifdef CK_HIP\n#include <hip/hip_runtime.h>\n#endif\n{KERNEL}")
    return folder
