"""Run a Flux or Wan block in plain PyTorch and with this library, also with quantized layers and attention."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import comfy_kitchen as ck
from comfy_kitchen.cli import plain
from comfy_kitchen.cli.block import Block
from comfy_kitchen.cli.layers import FORMATS
from comfy_kitchen.cli.measure import median_seconds, peak_bytes
from comfy_kitchen.cli.workload import Workload, add_workload_arguments

add_arguments = add_workload_arguments

# label, ops, the layers' op, the attention's op
_RUNS: list[tuple[str, Any, str | None, str | None]] = [
    ("plain PyTorch", plain, None, None),
    ("comfy-kitchen", ck, None, None),
    *((f"comfy-kitchen, {name}", ck, op, None) for name, op in FORMATS.items()),
    *((f"INT8, {op}", ck, FORMATS["INT8"], op) for op in ("int8_attention", "sol_attn")),
]


class _Witness:
    """The library's ops, noting who serves each."""

    def __init__(self) -> None:
        self.servers: dict[str, str] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            self.servers[name] = ck.explain(name, *arguments, **options).server
            return getattr(ck, name)(*arguments, **options)

        return call


@torch.inference_mode()
def _compare(workload: Workload) -> None:
    block, x = Block.random(workload), workload.picture()
    print(f"One transformer block: {workload}\n", flush=True)
    reference = block.in_float32()(plain, x.float())

    print(f"{'':22}{'time':>10}{'speed-up':>10}{'weights':>13}{'peak memory':>15}{'error against fp32':>21}")
    witness, seconds = _Witness(), []
    for label, ops, layer_op, attention in _RUNS:
        form = replace(block.quantized(layer_op) if layer_op else block, attention=attention)
        call = partial(form, ops, x)
        error = ((form(witness if ops is ck else ops, x).float() - reference).norm() / reference.norm()).item()
        seconds.append(median_seconds(call, workload.device, budget_seconds=0.5))
        weights, peak = sum(layer.nbytes for layer in form.layers.values()), peak_bytes(call, workload.device)
        memory = f"{weights / 2**20:9.1f} MiB{peak / 2**20:11.1f} MiB"
        print(f"{label:22}{seconds[-1] * 1e3:7.2f} ms{seconds[0] / seconds[-1]:9.2f}x{memory}{error:21.2e}", flush=True)
    print("\nLayers and attention are torch's unless named. Attention counts for most in video: try --shape wan.")
    print("Peak memory is what a call holds besides the weights and its input.\n")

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
