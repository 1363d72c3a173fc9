"""Compare every kernel with its PyTorch version on this machine's GPUs, and print a table for a bug report."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Iterator

import torch

from comfy_kitchen._version import __version__
from comfy_kitchen.checks import compare_backend
from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.checks.compare import Outcome, compare
from comfy_kitchen.cli.machine import find_driver
from comfy_kitchen.cli.workload import DTYPES, parse_device
from comfy_kitchen.runtime import devices, self_check, triton_backend, triton_support
from comfy_kitchen.runtime.implementation import TRITON
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_device, help="cuda:N (default: every GPU)")
    parser.add_argument("--triton", action="store_true", help="check Triton's kernels also where native ones serve")


def _outcomes(device: torch.device, of_triton: bool) -> Iterator[tuple[str, list[Outcome | None]]]:
    """Each case in each dtype. None where Triton declines it."""
    families = {OPS[name].family for name in triton_backend.DECLARED} if of_triton else FAMILIES
    for family in (family for family in FAMILIES if family in families):
        for cases in zip(*(cases_of(family, dtype, device) for dtype in DTYPES.values()), strict=True):
            if of_triton:
                yield cases[0].name, [compare_backend(TRITON, case, device) for case in cases]
            else:
                yield cases[0].name, [compare(case, selection.module, device) for case in cases]


def _cell(outcome: Outcome | None) -> str:
    return "declined" if outcome is None else f"{outcome.error:.0e}" if outcome.passed else "**FAILED**"


def _table(device: torch.device, of_triton: bool) -> bool:
    print(f"| {'case':48} | " + " | ".join(f"{name:10}" for name in (*DTYPES, "limit")) + " | kernels |")
    print("|---" * (len(DTYPES) + 3) + "|")
    faults, count = [], 0
    for name, outcomes in _outcomes(device, of_triton):
        if not (run := {dtype: outcome for dtype, outcome in zip(DTYPES, outcomes, strict=True) if outcome}):
            continue
        limit = next(iter(run.values())).limit
        cells = " | ".join(f"{cell:10}" for cell in (*map(_cell, outcomes), f"{limit:.0e}"))
        kernels = dict.fromkeys(kernel for outcome in run.values() for kernel in outcome.kernels)
        print(f"| {name:48} | {cells} | {TRITON if of_triton else ' '.join(kernels) or 'torch'} |", flush=True)
        faults += [f"- {name}, {dtype}: {outcome.summary}" for dtype, outcome in run.items() if not outcome.passed]
        count += len(run)
    print("", *faults, f"{count - len(faults)} passed, {len(faults)} failed", sep="\n")
    return count > 0 and not faults


def _check(device: torch.device, wants_triton: bool) -> bool:
    """The kernels that serve the device: the native ones, or else Triton's."""
    of_triton = wants_triton or (not triton_support.why_absent() and triton_backend.would_gain(device))
    if of_triton:
        kind = f"Triton {triton_support.version()}"
        reason = triton_support.why_not_on(device) or triton_support.why_not_started()
    else:
        kind, reason = f"tier {devices.device_info(device).tier}", devices.unsupported_reason(device.index)
    print(f"\nGPU {device.index}: {devices.name_of(device)}, {kind}\n")
    if reason:
        print(reason)
    return not reason and _table(device, of_triton)


def _why_nothing_to_check(gpus: list[torch.device], wants_triton: bool) -> str | None:
    if not gpus:
        return "There is no GPU to check."
    absent = triton_support.why_absent()
    if wants_triton:
        return absent and f"{absent}."
    has_kernels = selection.chosen or (not absent and any(map(triton_backend.would_gain, gpus)))
    return None if has_kernels else selection.why_not_loaded()


def run(arguments: argparse.Namespace) -> int:
    chosen = [device for device in triton_support.gpus() if arguments.device in (None, device)]
    if cause := _why_nothing_to_check(chosen, arguments.triton):
        print(f"comfy-kitchen check: {cause} `comfy-kitchen doctor` says more.", file=sys.stderr)
        return 2
    driver, variant = find_driver(), selection.chosen
    build = f"{variant.variant} for {' '.join(variant.architectures)}" if variant else "no native kernels"
    print(f"comfy-kitchen {__version__}, {build}")
    print(f"torch {torch.__version__} for {selection.torch_build}, Python {platform.python_version()}")
    print(platform.platform() + (f", NVIDIA driver {driver.version}" if driver else ""))
    try:
        with self_check.checking():
            verdicts = [_check(device, arguments.triton) for device in chosen]
    except torch.OutOfMemoryError:
        print("comfy-kitchen check: the GPU has too little free memory.", file=sys.stderr)
        return 2
    return 0 if all(verdicts) else 1
