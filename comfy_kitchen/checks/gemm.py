"""Cases of the GEMMs and their prologue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from comfy_kitchen.checks.case import Case, Contexts, Inputs
from comfy_kitchen.ops.gemm import fp16_accumulation
from comfy_kitchen.ops.gemm.heuristics import SPLIT_K_TILES, Launch, candidates
from comfy_kitchen.ops.gemm.tuning import forcing
from comfy_kitchen.runtime import devices

N, K = 136, 256
# A code that rounds the other way moves a result by a step of the input's grid.
LIMIT = 0.02
# More than one of the largest tile each way. The depth wraps every pipeline: 13 stages of 128 bytes on Hopper, and 4
# for half of a row of nibbles.
DEEP_M, DEEP_N, DEEP_K = 136, 264, 2560
EVERY_TILE = "every tile"
# Layers of models, as M, N and K, for launches that only some sizes get.
_MODEL_SIZES = [(m, n, k) for m in (40, 512, 32768) for n, k in ((1024, 1024), (3072, 12288), (12288, 3072))]


def every_launch(inputs: Inputs, gemm: str) -> Contexts:
    """Forces each launch with a tile that the estimate or the timing could give to a model on this device."""
    info, contexts = devices.device_info(inputs.device), {}
    for binding, options in (launch for size in _MODEL_SIZES for launch in candidates(gemm, info, *size)):
        # Any count of splits runs the same kernel, and two leave each the deepest.
        launch = Launch(binding, (*options[:-1], 2) if binding in SPLIT_K_TILES else options)
        if options:
            contexts[str(launch)] = partial(forcing, gemm, launch)
    return contexts


def gated_residual(inputs: Inputs, rows: int, columns: int = N) -> dict[str, Any]:
    return {"residual": inputs.floats(rows, columns), "residual_scale": inputs.floats(columns)}


def prologue(inputs: Inputs) -> Iterator[Case]:
    x, gain = inputs.floats(5, 2 * K), inputs.floats(2 * K)
    steps: dict[str, tuple[Any, ...]] = {"gelu_tanh": (), "swiglu": (), "rms_norm": (gain, 1e-6, gain / 4)}
    for name, others in steps.items():
        yield Case(
            "quantize_linear_input",
            (x, True, 64, name, *others),
            label=name,
            limit=LIMIT,
            decode=lambda codes, scales: [codes * scales.view(-1, 1)],
        )


def mm_int8(inputs: Inputs) -> Iterator[Case]:
    for rows in (3, 70):
        yield Case("mm_int8", (inputs.codes(rows, K), inputs.codes(K, N)), label=f"{rows} rows", limit=0)
    if launches := every_launch(inputs, "int8"):
        operands = inputs.codes(DEEP_M, DEEP_K), inputs.codes(DEEP_K, DEEP_N)
        yield Case("mm_int8", operands, label=EVERY_TILE, limit=0, contexts=launches)


def with_fp16_accumulation(op: str, *arguments: Any) -> Case:
    """The products must be more than 512, to wrap the pipeline and to end a run of float16 sums."""
    tiles = {f"tiles of {m} x {n}": partial(fp16_accumulation.forced, (m, n)) for m, n in fp16_accumulation.TILES}
    return Case(op, arguments, label="float16 accumulation", contexts=tiles)


def fp16_accumulated_linear(inputs: Inputs) -> Iterator[Case]:
    if devices.device_info(inputs.device).has_fast_fp16_accumulation:
        halves, depth = Inputs(torch.float16, inputs.device), 600
        layer = halves.floats(70, depth), halves.floats(N, depth, std=0.1), halves.floats(N)
        yield with_fp16_accumulation("fp16_linear", *layer, *gated_residual(halves, 70).values())


def float_linear(inputs: Inputs) -> Iterator[Case]:
    layer = inputs.floats(N, K, std=0.1), inputs.floats(N)
    yield Case("fp16_linear", (inputs.floats(70, K), *layer), gated_residual(inputs, 70))
    if launches := every_launch(inputs, "float"):
        depth = DEEP_K // 2  # as many bytes, since a CPU is slow at these dtypes
        operands = inputs.floats(DEEP_M, depth), inputs.floats(DEEP_N, depth, std=0.05)
        yield Case("fp16_linear", operands, gated_residual(inputs, DEEP_M, DEEP_N), EVERY_TILE, contexts=launches)


def merges(inputs: Inputs) -> Iterator[Case]:
    weight = inputs.floats(70, N)
    first, second = ((inputs.floats(70, rank), inputs.floats(rank, N, std=0.2)) for rank in (72, 4))
    yield Case("merge_low_rank", (weight, *first, None, None, 0.5), label="LoRA")
    yield Case("merge_low_rank", (weight, *first, *second, 0.5), label="LoHa")
