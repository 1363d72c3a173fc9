"""The table of docs/cards.md, from what dispatch would launch on each card. Run this module to rewrite it.

It needs no GPU, but a build that includes Hopper.
"""

import importlib
import itertools

import pytest
import torch

from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.ops.gemm import int_mm, integer_gemm, scaled_mm
from comfy_kitchen.runtime import devices, triton_backend
from comfy_kitchen.runtime.explain import MatmulWitness
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection
from support import ROOT
from support.targets import planner_on_cpu

PAGE = ROOT / "docs" / "cards.md"


def nvidia(name, arch):
    return devices.describe_nvidia(name, arch, arch, True, 100)


def columns():
    return {
        "GTX 10, V100": nvidia("", 70),
        "GTX 16": nvidia("GTX 1660", 75),
        "RTX 20": nvidia("", 75),
        "A100": nvidia("", 80),
        "RTX 30": nvidia("", 86),
        "RTX 40": nvidia("", 89),
        "H100": nvidia("", 90),
        "RTX 50, B200": nvidia("", 120),
        "RDNA2": devices.describe_amd("gfx1030", (10, 3), 1),
        "RDNA3, 3.5": devices.describe_amd("gfx1100", (11, 0), 1),
        "RDNA4": devices.describe_amd("gfx1201", (12, 0), 1),
        "MI300": devices.describe_amd("gfx942", (9, 4), 1),
    }


def _cell(kernels, case, info):
    op, planner, scaled = OPS[case.op], planner_on_cpu(kernels), []

    def record(a, b, *others):
        scaled.append(True)
        return a.new_empty(len(a), b.shape[1], dtype=others[-1])

    with pytest.MonkeyPatch.context() as patch, MatmulWitness() as witness:
        patch.setattr(devices, "device_info", lambda device: info)
        patch.setattr(scaled_mm, "torch_scaled_mm", record)
        patch.setattr(integer_gemm, "has_int_mm", lambda device: True)
        patch.setattr(int_mm, "has_int_mm", lambda device: False)
        op.native(planner, *op.bind(*case.arguments, **case.options))
    tier, kernel = planner.plans[-1][:2] if planner.plans else ("torch", "")
    if scaled or (witness.matmul and not kernel.startswith("svdquant_gemm")):
        return "scaled" if scaled else "torch"
    if kernel.endswith(("_gemm_simt", "_attention_simt")):
        return "wmma" if info.has_wmma else "dot"
    return tier


def _label(names):
    shown = names if len(names) <= 3 else names[:2]
    return ", ".join(f"`{name}`" for name in shown) + (f" and {len(names) - 2} more" if len(names) > 3 else "")


def table(kernels):
    cards, lines = columns(), []
    for family in FAMILIES:
        cases = {case.op: case for case in cases_of(family, torch.bfloat16, torch.device("cpu"))}
        cells = {
            name: " | ".join(_cell(kernels, case, info) for info in cards.values())
            + (" | triton" if name in triton_backend.DECLARED else " | torch")
            for name, case in cases.items()
        }
        lines += [f"| {_label(list(names))} | {row} |" for row, names in itertools.groupby(cells, cells.get)]
    return (
        "\n".join([f"| Op | {' | '.join(cards)} | No variant, Arc |", "|---" * (len(cards) + 2) + "|", *lines]) + "\n"
    )


def page_with(new_table):
    """The table ends the page."""
    return PAGE.read_text("utf-8").partition("| Op |")[0] + new_table


if __name__ == "__main__":
    PAGE.write_text(page_with(table(importlib.import_module(f"{selection.installed[0].package}._C"))), "utf-8")
