"""Fetch a variant's compilers from conda-forge, and print the variables that select them as NAME=value lines."""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from project import MANIFEST, WINDOWS, run, variant_name

# The system root decides the oldest glibc that a wheel runs on.
GLIBC = "2.28"
_CONDA_LINUX = "linux-aarch64" if platform.machine() == "aarch64" else "linux-64"
_HIP_PACKAGES = [
    "hip-runtime-amd=6.3.3",
    "rocm-device-libs=6.4.3",
    "clangxx=21",
    "clang-tools=21",
    "lld=21",
    "llvm-tools=21",
    f"sysroot_linux-64={GLIBC}",
    "libstdcxx-devel_linux-64=14",
    "libgcc-devel_linux-64=14",
]
# conda-forge has HIP's library without its headers. This wheel has those of HIP 6.2.
_HIP_HEADERS_WHEEL = "triton==3.4.0"
_HIP_HEADERS_FOLDER = "triton/backends/amd/include/"


def cache_folder() -> Path:
    if named := os.environ.get("COMFY_KITCHEN_TOOLCHAINS", "").strip(" \"'"):
        return Path(named).expanduser().absolute()
    base = os.environ.get("LOCALAPPDATA" if WINDOWS else "XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "comfy-kitchen" / "toolchains"


def cached(name: str, contents: str, make: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for these contents, making it afresh unless an earlier run finished it."""
    folder = cache_folder() / f"{name}-{hashlib.sha256(contents.encode()).hexdigest()[:8]}"
    stamp = folder / "finished"
    if not stamp.exists():
        print(f"Fetching {name} into {folder}", file=sys.stderr)
        if folder.exists():
            shutil.rmtree(folder)
        make(folder)
        stamp.touch()
    return folder


def conda_environment(name: str, packages: list[str], finish: Callable[[Path], None] | None = None) -> Path:
    def make(prefix: Path) -> None:
        installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if installer is None:
            raise SystemExit(f"error: fetching {name} takes micromamba, mamba or conda, and none of them is on PATH")
        command = [installer, "create", "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge", *packages]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        if result.returncode:
            raise SystemExit(f"{result.stdout}\nerror: {installer} could not install {' '.join(packages)}")
        if finish:
            finish(prefix)

    return cached(name, " ".join(packages), make)


def fetch(variant: str) -> dict[str, str]:
    """Returns the environment variables under which CMake builds the variant with the fetched toolchain."""
    return _fetch_cuda(variant) if MANIFEST[variant]["platform"] == "cuda" else _fetch_hip(variant)


def _fetch_cuda(variant: str) -> dict[str, str]:
    packages = [f"cuda-version={MANIFEST[variant]['release_toolkit']}", "cuda-cudart-dev"]
    if WINDOWS:
        prefix = conda_environment(variant, [*packages, "cuda-nvcc-impl", "cuda-cudart-static"])
        return {"CUDACXX": (prefix / "Library" / "bin" / "nvcc.exe").as_posix()}
    packages += ["cuda-nvcc", f"gxx_{_CONDA_LINUX}=13", f"sysroot_{_CONDA_LINUX}={GLIBC}"]
    programs = conda_environment(variant, packages, _drop_gcc_rpath) / "bin"
    host_compiler = str(programs / f"{platform.machine()}-conda-linux-gnu-g++")
    return {"CUDACXX": str(programs / "nvcc"), "CXX": host_compiler, "CUDAHOSTCXX": host_compiler}


def _drop_gcc_rpath(prefix: Path) -> None:
    """This g++ adds its own lib folder to every link, unquoted, and so cannot link from a path with a space."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = specs.read_text().replace(f"-rpath {prefix}/lib", "")
        specs.unlink()  # it may be a hard link into the package cache
        specs.write_text(text)


def _fetch_hip(variant: str) -> dict[str, str]:
    prefix = conda_environment(variant, _HIP_PACKAGES, _complete_rocm)
    clang = str(prefix / "bin" / "clang++")
    return {"ROCM_PATH": str(prefix), "HIPCXX": clang, "CXX": clang}


def _complete_rocm(prefix: Path) -> None:
    """Adds what clang expects of a ROCm installation."""
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
        run(sys.executable, "-m", "pip", *download, "--dest", scratch, _HIP_HEADERS_WHEEL)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(_HIP_HEADERS_FOLDER)])
        shutil.copytree(Path(scratch, _HIP_HEADERS_FOLDER, "hip"), prefix / "include" / "hip", dirs_exist_ok=True)
    (prefix / "amdgcn").symlink_to("lib/amdgcn")
    (prefix / "share" / "hip").mkdir(parents=True, exist_ok=True)
    version = "HIP_VERSION_MAJOR=6\nHIP_VERSION_MINOR=2\nHIP_VERSION_PATCH=41134\n"
    (prefix / "share" / "hip" / "version").write_text(version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", type=variant_name)
    for name, value in fetch(parser.parse_args().variant).items():
        print(f"{name}={value}")


if __name__ == "__main__":
    main()
