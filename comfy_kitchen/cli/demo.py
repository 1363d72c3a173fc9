"""Run a Flux-shaped transformer block in plain PyTorch and with this library."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import comfy_kitchen as ck
from comfy_kitchen.cli import plain
from comfy_kitchen.cli.block import Block
from comfy_kitchen.cli.measure import median_seconds, peak_bytes
from comfy_kitchen.cli.workload import Workload, add_workload_arguments

add_arguments = add_workload_arguments


class _Witness:
    """The library's ops, noting who serves each."""

    def __init__(self) -> None:
        self.servers: dict[str, str] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            self.servers[name] = ck.explain(name, *arguments).server
            return getattr(ck, name)(*arguments)

        return call


@torch.inference_mode()
def _compare(workload: Workload) -> None:
    block, x = Block.random(workload), workload.randn(1, workload.shape.tokens, workload.shape.width)
    print(f"One transformer block: {workload}\n", flush=True)
    reference = block.in_float32()(plain, x.float())

    print(f"{'':15}{'time':>10}{'peak memory':>15}{'error against fp32':>21}")
    seconds = []
    for label, ops in (("plain PyTorch", plain), ("comfy-kitchen", ck)):
        call = partial(block, ops, x)
        error = ((call().float() - reference).norm() / reference.norm()).item()
        seconds.append(median_seconds(call, workload.device, budget_seconds=0.5))
        mebibytes = peak_bytes(call, workload.device) / 2**20
        print(f"{label:15}{seconds[-1] * 1e3:7.2f} ms{mebibytes:11.1f} MiB{error:21.2e}", flush=True)
    print(f"\nSpeed-up: {seconds[0] / seconds[1]:.2f}x. Linear layers and attention are torch's in both.\n")

    witness = _Witness()
    block(witness, x)
    for name, server in witness.servers.items():
        print(f"{name:20}{server}")
    if "eager" in witness.servers.values():
        print("\neager is the PyTorch version. `comfy-kitchen doctor` says why the GPU kernels are not used.")


def run(arguments: argparse.Namespace) -> int:
    try:
        _compare(Workload(arguments))
    except torch.OutOfMemoryError:
        print("comfy-kitchen demo: the GPU has too little free memory. Try --shape small.", file=sys.stderr)
        return 1
    return 0
