"""Time the GEMM kernels at length on this GPU, and keep the fastest for each size that your models have used."""

from __future__ import annotations

import argparse
import itertools
import json
import sys

import torch

from comfy_kitchen.cli.workload import Workload, add_workload_arguments
from comfy_kitchen.ops.gemm.epilogue import Epilogue
from comfy_kitchen.ops.gemm.heuristics import GEMMS
from comfy_kitchen.ops.gemm.tuning import find_gemm
from comfy_kitchen.runtime import devices, settings
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.tuning_cache import Choice, Problem, cache_of

_SECONDS_EACH = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)


def _problems(work: Workload, used: list[Problem]) -> list[Problem]:
    """One for each bucket: those of a block of the workload's shape, and those used."""
    width, mlp_width = work.shape.width, work.shape.mlp_width
    layers = (3 * width, width), (width, width), (mlp_width, width), (width, mlp_width)
    names = ["int8"] if devices.device_info(work.device).prefers_int8 else ["int8", "int4"]
    block = [Problem(name, work.shape.tokens, *layer) for name, layer in itertools.product(names, layers)]
    return sorted({problem.bucket: problem for problem in (*block, *used) if problem.gemm in GEMMS}.values())


def _tune(problem: Problem, work: Workload) -> Choice | None:
    """None if there is nothing to choose from."""
    name, m, n, k = problem
    gemm, (_, bits) = find_gemm(name, devices.device_info(work.device), m, n, k), GEMMS[name]
    if gemm is None or len(gemm.launches) == 1 or selection.module is None:
        return None
    # Real values: a GPU multiplies zeros with less power, and so at a higher clock.
    if bits == 16:
        a, weight, row_scales, scale = work.randn(m, k), work.randn(n, k), None, None
    else:
        a, weight = (work.randn(rows, k * bits // 8, std=30).char() for rows in (m, n))
        row_scales, scale = work.randn(m, 1).float(), work.randn(n, std=1e-3).float()
    epilogue = Epilogue(row_scales, scale, work.randn(n), None, None, a.new_empty((m, n), dtype=work.dtype))
    return gemm.tune(selection.module, a, weight, epilogue, _SECONDS_EACH)


def _why_not(work: Workload) -> str | None:
    if work.device.type != "cuda":
        return "There is no GPU to tune. `comfy-kitchen doctor` says more."
    if reason := devices.unsupported_reason(work.device.index):
        return f"{reason} `comfy-kitchen doctor` says more."
    if not settings.TUNE.read():
        return f"{settings.TUNE.name} is off, so no choice would be used."
    return None if cache_of(work.device).path else f"No choice could be kept. Name a folder in {settings.CACHE.name}."


@torch.inference_mode()
def run(arguments: argparse.Namespace) -> int:
    work = Workload(arguments)
    if reason := _why_not(work):
        print(f"comfy-kitchen tune: {reason}", file=sys.stderr)
        return 2
    cache, count = cache_of(work.device), 0
    for problem in _problems(work, [choice.problem for choice in cache.choices.values()]):
        head = f"{problem.gemm:5} {problem.m:6} x {problem.n:6} x {problem.k:6}:"
        try:
            choice = _tune(problem, work)
        except (torch.OutOfMemoryError, ValueError) as error:
            print(head, "left out:", str(error).partition(". ")[0], file=sys.stderr)
            continue
        if choice is None:
            continue
        try:
            cache.add(choice)
        except OSError as error:
            print(f"comfy-kitchen tune: {error}. Name another folder in {settings.CACHE.name}.", file=sys.stderr)
            return 1
        estimate, time = next(iter(choice.microseconds.values())), choice.microseconds[choice.launch]
        line = f"{head} {time:9.1f} us with {choice.launch}, {estimate / time:.2f}x the untuned choice"
        print(line, file=sys.stderr if arguments.json else sys.stdout, flush=True)
        count += 1
    if arguments.json:
        print(json.dumps({**work.describe(), "tuned": cache.as_json()}, indent=2))
    else:
        print(f"{count} choices are kept in {cache.path}" if count else "Nothing was tuned on this GPU.")
    return 0
