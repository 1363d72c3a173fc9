"""Time each op against plain PyTorch and against the memory bandwidth of this machine."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import comfy_kitchen as ck
from comfy_kitchen.cli import plain
from comfy_kitchen.cli.layers import LAYERS
from comfy_kitchen.cli.measure import copy_bytes_per_second, median_seconds
from comfy_kitchen.cli.workload import HEAD_WIDTH, Workload, add_workload_arguments
from comfy_kitchen.runtime import settings
from comfy_kitchen.runtime.tuning_cache import cache_of


def _tokens(work: Workload) -> Tensor:
    return work.randn(1, work.shape.tokens, work.shape.width)


def _channels(work: Workload) -> Tensor:
    return work.randn(work.shape.width)


def _scale(work: Workload) -> Tensor:
    return torch.tensor(0.02, device=work.device)


def _modulated(work: Workload) -> tuple[Any, ...]:
    return _tokens(work), _channels(work), _channels(work)


def _rotated(work: Workload) -> tuple[Any, ...]:
    return *(_tokens(work).unflatten(-1, (-1, HEAD_WIDTH)) for _ in range(2)), work.rope_table()


def _normalized_and_rotated(work: Workload) -> tuple[Any, ...]:
    return *_rotated(work), work.randn(HEAD_WIDTH), work.randn(HEAD_WIDTH)


ARGUMENTS: dict[str, Callable[[Workload], tuple[Any, ...]]] = {
    "apply_rope": _rotated,
    "rms_rope": _normalized_and_rotated,
    "rms_rope_split_half": _normalized_and_rotated,
    "adaln": _modulated,
    "rms_adaln": _modulated,
    "rms_gated_residual": lambda work: (_tokens(work), _channels(work), _tokens(work), _channels(work)),
    "quantize_per_tensor_fp8": lambda work: (_tokens(work), _scale(work)),
    "dequantize_per_tensor_fp8": lambda work: (_tokens(work).to(torch.float8_e4m3fn), _scale(work), work.dtype),
    "quantize_int8_rowwise": lambda work: (_tokens(work),),
}


def _heads(work: Workload) -> tuple[Tensor, ...]:
    return tuple(_tokens(work).unflatten(-1, (-1, HEAD_WIDTH)) for _ in range(3))


ATTENTIONS = ("int8_attention", "sol_attn")


def _bytes_in(values: Any) -> int:
    values = values if isinstance(values, tuple) else (values,)
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def _measure(name: str, work: Workload, bandwidth: float) -> dict[str, Any]:
    """A linear layer is the MLP's first. It and attention are bound by arithmetic, so get no share of the bandwidth."""
    theirs: Callable[[], object]
    if name in ARGUMENTS:
        arguments = ARGUMENTS[name](work)
        theirs = partial(getattr(plain, name), *arguments)
    elif name in ATTENTIONS:
        by_token = _heads(work)
        q, k, v = (x.transpose(1, 2) for x in by_token)
        arguments = by_token if name == "sol_attn" else (q, k, v)
        theirs = partial(functional.scaled_dot_product_attention, q, k, v)
    else:
        x, weight = _tokens(work), work.randn(work.shape.mlp_width, work.shape.width, std=0.02)
        arguments, theirs = (x, *LAYERS[name](weight)), partial(functional.linear, x, weight)
    ours = partial(getattr(ck, name), *arguments)
    moved = _bytes_in(arguments) + _bytes_in(ours())
    seconds, plain_seconds = median_seconds(ours, work.device), median_seconds(theirs, work.device)
    return {
        "op": name,
        "served_by": ck.explain(name, *arguments).server,
        "microseconds": seconds * 1e6,
        "share_of_limit": moved / seconds / bandwidth if name in ARGUMENTS else None,
        "plain_microseconds": plain_seconds * 1e6,
        "speed_up": plain_seconds / seconds,
    }


def _matching_ops(text: str) -> list[str]:
    known = [*ARGUMENTS, *LAYERS, *ATTENTIONS]
    names = [name for name in known if text.strip().lower().replace("-", "_") in name]
    if not names:
        raise argparse.ArgumentTypeError(f"no op's name contains {text!r}; there are {', '.join(known)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("-k", dest="ops", metavar="TEXT", type=_matching_ops, default="", help="only ops named so")


@torch.inference_mode()
def run(arguments: argparse.Namespace) -> int:
    work = Workload(arguments)
    rows = []
    try:
        bandwidth = copy_bytes_per_second(work.device)
        for number, name in enumerate(arguments.ops, 1):
            print(f"[{number}/{len(arguments.ops)}] {name}", file=sys.stderr, flush=True)
            rows.append(_measure(name, work, bandwidth))
    except torch.OutOfMemoryError:
        print("comfy-kitchen bench: the GPU has too little free memory. Try a smaller --shape.", file=sys.stderr)
        return 1
    if arguments.json:
        tuned = cache_of(work.device).as_json() if work.device.type == "cuda" and settings.TUNE.read() else []
        report = {**work.describe(), "copy_bytes_per_second": bandwidth, "ops": rows, "tuned": tuned}
        print(json.dumps(report, indent=2))
        return 0
    print(f"\n{work}\nThe limit is this device's copy bandwidth, {bandwidth / 1e9:,.0f} GB/s.\n")
    print(f"{'op':27}{'time':>11}{'of limit':>10}{'plain PyTorch':>15}{'speed-up':>10}  served by")
    for row in rows:
        share = "" if row["share_of_limit"] is None else f"{row['share_of_limit']:.0%}"
        print(
            f"{row['op']:27}{row['microseconds']:8.1f} us{share:>10}"
            f"{row['plain_microseconds']:12.1f} us{row['speed_up']:9.2f}x  {row['served_by']}"
        )
    if work.device.type == "cpu":
        print("\nA CPU runs each op's PyTorch version, which is written for accuracy. The fast kernels need a GPU.")
    return 0
