"""Show what is installed and loaded, try a kernel on each GPU, and say how to fix what is wrong."""

from __future__ import annotations

import argparse
import json
import platform
import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import comfy_kitchen as ck
from comfy_kitchen.cli import installation
from comfy_kitchen.cli.comfyui_folder import custom_nodes_argument
from comfy_kitchen.cli.machine import Driver, Runtime, find_driver, mapped_runtimes
from comfy_kitchen.cli.packages import installed_packages
from comfy_kitchen.integrations.comfyui.installer import PACKAGE, custom_nodes_of, running_pack
from comfy_kitchen.runtime import triton_backend, triton_support
from comfy_kitchen.runtime.selector import Selection, selection
from comfy_kitchen.runtime.shell import pip_command
from comfy_kitchen.runtime.variants import install_command, remedy

ROUNDS = 3

_FOREIGN_RUNTIME = (
    "The kernels do not use it. If it is left over from an earlier torch, which then loads it, remove the package "
    f"that holds it, as in: {pip_command('uninstall', 'nvidia-cuda-runtime-cu12')}"
)


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    architecture: str
    memory_gib: float
    rounds_passed: int | None = None  # None without a variant to try
    failure: str | None = None


def _try_kernel(device: torch.device, backend: str) -> None:
    """A mismatched runtime lets our kernel pass and breaks torch's next one, so both are run."""
    x = torch.linspace(-2, 2, 64 * 256, dtype=torch.float16).view(64, 256)
    result = ck.adaln(x.to(device), x[0].to(device), x[1].to(device), backend=backend)
    filled = torch.empty(64, device=device).fill_(1)
    torch.cuda.synchronize(device)
    expected = ck.adaln(x, x[0], x[1], backend="eager")
    if filled.sum().item() != 64 or not torch.allclose(result.cpu(), expected, rtol=2e-3, atol=2e-3):
        raise RuntimeError("the result is wrong")


def _examine_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    architecture = properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    facts = index, properties.name, architecture, round(properties.total_memory / 2**30, 1)
    if selection.backend is None:
        return Gpu(*facts)
    for passed in range(ROUNDS):
        try:
            _try_kernel(torch.device("cuda", index), selection.backend)
        except RuntimeError as error:
            return Gpu(*facts, passed, str(error).strip())
    return Gpu(*facts, ROUNDS)


def _examine_triton() -> tuple[bool, list[str]]:
    """Whether it serves a GPU that has no native kernels, and what its owner should know."""
    if not any(map(triton_backend.would_gain, triton_support.gpus())):
        return False, []
    flag = f"ComfyUI uses them only if it is started with {triton_backend.COMFYUI_FLAG}."
    if reason := triton_support.why_absent() or triton_support.why_not_started():
        source = "On Windows, the package is triton-windows." if sys.platform == "win32" else "It comes with torch."
        cure = "" if triton_support.version() else f" {source}"
        return False, [f"Triton's kernels could serve a GPU that has no native ones, but {reason}.{cure} {flag}"]
    return True, [f"Triton's kernels serve a GPU that has no native ones. {flag}"]


def diagnose(
    chosen: Selection, driver: Driver | None, gpus: list[Gpu], runtimes: list[Runtime], has_triton: bool = False
) -> list[str]:
    build, problems = chosen.torch_build, list(chosen.problems)
    if driver and driver.gpus and build.platform is None:
        problems.append(
            f"This machine has a GPU ({driver.gpus[0]}), but torch is built for the CPU only. "
            "Install a CUDA build of torch, as pytorch.org describes."
        )
    if driver and build.platform == "cuda" and int(driver.cuda.split(".")[0]) < int(build.version.split(".")[0]):
        problems.append(
            f"The driver runs CUDA up to {driver.cuda}, but torch is built for {build}. "
            f"Update the driver, or install a torch for CUDA {driver.cuda} or older."
        )
    if gpus and not chosen.installed and not chosen.requested:
        loss = "Ops run on Triton or as plain PyTorch" if has_triton else "Every op runs as plain PyTorch"
        problems.append(f"{loss}. {chosen.why_not_loaded()} {remedy(build)}")
    if len(runtimes) > 1:
        strays = ", ".join(runtime.path for runtime in runtimes if not runtime.used_by_torch)
        is_ours = chosen.chosen is not None and chosen.chosen.mismatch(build)
        cure = remedy(build) if is_ours else _FOREIGN_RUNTIME
        problems.append(f"A GPU runtime other than torch's is loaded: {strays}. {cure}")
    problems += [
        f"GPU {gpu.index} failed the kernel test: {gpu.failure}. {remedy(build)}" for gpu in gpus if gpu.failure
    ]
    return problems


def examine(custom_nodes: Path | None = None) -> dict[str, Any]:
    gpus, trouble = [], []
    has_triton, triton_notes = False, list[str]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the report says the same
        try:
            gpus = [_examine_gpu(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
            has_triton, triton_notes = _examine_triton()
        except RuntimeError as error:
            trouble.append(f"torch cannot use the GPU: {error}")
    driver, runtimes = find_driver(), mapped_runtimes()
    problems = trouble + diagnose(selection, driver, gpus, runtimes, has_triton)
    packages, packs = installed_packages(), installation.node_packs(custom_nodes)
    problems += installation.problems(packages, packs, custom_nodes)
    command = install_command(selection.torch_build)
    return {
        "version": ck.__version__,
        "folder": str(PACKAGE),
        "packages": [asdict(package) for package in packages],
        "node_packs": [asdict(pack) for pack in packs],
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": {"version": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip},
        "driver": driver and asdict(driver),
        "gpus": [asdict(gpu) for gpu in gpus],
        "variants": [
            {**asdict(item), "chosen": item is selection.chosen, "reason": selection.rejections.get(item.package)}
            for item in selection.installed
        ],
        "variant": selection.chosen and selection.chosen.variant,
        "backend": selection.backend,
        "triton": {"version": triton_support.version(), "serves": has_triton},
        "backends": ck.list_backends(),
        "runtimes": [asdict(runtime) for runtime in runtimes],
        "notes": installation.notes(packages, packs) + triton_notes,
        "problems": problems,
        "fix": command if command and any(command in problem for problem in problems) else None,
        "healthy": not problems,
    }


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "version", f"{report['version']}, Python {report['python']}, {report['system']}"
    yield "running", report["folder"]
    for package in report["packages"]:
        whose = "" if package["is_ours"] else " (upstream's)"
        yield "package", f"{package['name']} {package['version']}{whose}, in {package['folder']}"
    for pack in report["node_packs"]:
        yield "nodes", pack["folder"] + (" (disabled)" if pack["disabled"] else "")
        copy = f"a copy of {pack['version'] or '?'} with {', '.join(pack['plugins']) or 'no kernels'}"
        yield "", "no copy of the library: they run on the installed package" if pack["version"] is None else copy
    yield "torch", f"{report['torch']['version']}, built for {selection.torch_build}"
    driver = report["driver"]
    yield "driver", f"NVIDIA {driver['version'] or '?'}, up to CUDA {driver['cuda']}" if driver else "no NVIDIA driver"
    for gpu in report["gpus"]:
        test = "" if gpu["rounds_passed"] is None else f"; kernel test passed {gpu['rounds_passed']} of {ROUNDS} times"
        yield f"GPU {gpu['index']}", f"{gpu['name']}, {gpu['architecture']}, {gpu['memory_gib']} GiB{test}"
    if not report["gpus"]:
        yield "GPU", "none that torch can use"
    for item in report["variants"]:
        yield "variant", f"{item['variant']} for {' '.join(item['architectures'])}, in {item['folder']}"
        yield "", "chosen" if item["chosen"] else f"not chosen: {item['reason']}"
    if not report["variants"]:
        yield "variant", "none installed"
    yield "triton", report["backends"]["triton"]["unavailable_reason"] or report["triton"]["version"]
    first = ", ".join(filter(None, [report["backend"], report["triton"]["serves"] and "triton"]))
    yield "backend", f"{first}, then eager" if first else "eager (plain PyTorch)"
    if report["backend"] == "cu12":
        yield (
            "",
            'use_backend("cuda") reaches it; disable_backend("cuda") leaves it on, disable_backend("cu12") does not',
        )
    for runtime in report["runtimes"]:
        yield "runtime", runtime["path"] + (" (torch's)" if runtime["used_by_torch"] else "")
    if not report["runtimes"]:
        yield "runtime", "none mapped"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--comfyui",
        type=custom_nodes_argument,
        metavar="COMFYUI_DIR",
        help="also examine the node pack there; default: the ComfyUI that this copy is in, or the current folder",
    )


def _custom_nodes_nearby() -> Path | None:
    pack = running_pack()
    return custom_nodes_of(pack.path.parent if pack else Path.cwd())


def run(arguments: argparse.Namespace) -> int:
    report = examine(arguments.comfyui or _custom_nodes_nearby())
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _rows(report):
            print(f"{label:9}{text}")
        verdict = [f"Problem: {problem}" for problem in report["problems"]] or ["No problems found."]
        print("", *(f"Note: {note}" for note in report["notes"]), *verdict, sep="\n")
    return 0 if report["healthy"] else 1
