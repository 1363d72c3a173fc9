"""Cases of the quantized linear layers. Few rows and many take different kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from comfy_kitchen.checks.case import Case, Inputs, eager
from comfy_kitchen.checks.gemm import DEEP_K, DEEP_M, DEEP_N, EVERY_TILE, LIMIT, K, N, every_launch, gated_residual
from comfy_kitchen.checks.quant.quantizers import w4a8_weight
from comfy_kitchen.ops.common.chunking import roundup
from comfy_kitchen.runtime import devices

_NIBBLE_LIMIT = 2 * LIMIT


def _rows(inputs: Inputs) -> Iterator[tuple[str, torch.Tensor]]:
    for rows in (3, 20, 70):
        yield f"{rows} rows", inputs.floats(rows, K)


def _int8_layer(inputs: Inputs, n: int = N, k: int = K) -> tuple[Any, ...]:
    return inputs.codes(n, k), inputs.scales(n, size=1e-3), inputs.floats(n), inputs.dtype


def int8(inputs: Inputs) -> Iterator[Case]:
    layer, gain = _int8_layer(inputs), inputs.floats(K, std=0.3)
    for label, x in _rows(inputs):
        yield Case("int8_linear", (x, *layer), gated_residual(inputs, len(x)), label, LIMIT)
    yield Case("int8_linear", (x, *layer, True, 64, "gelu_tanh"), label="rotated", limit=LIMIT)
    yield Case("int8_linear_modulated", (x, gain, *layer), limit=LIMIT)
    yield Case("int8_linear_rms_modulated", (x, gain + 1, 1e-6, gain, *layer), limit=LIMIT)
    if launches := every_launch(inputs, "int8"):
        deep = inputs.floats(DEEP_M, DEEP_K), *_int8_layer(inputs, DEEP_N, DEEP_K)
        yield Case("int8_linear", deep, gated_residual(inputs, DEEP_M, DEEP_N), EVERY_TILE, LIMIT, contexts=launches)


def prequantized(inputs: Inputs) -> Iterator[Case]:
    layer, weight = _int8_layer(inputs), w4a8_weight(inputs.floats(N, K, std=0.1))[:4]
    for label, x in _rows(inputs):
        rows = eager("quantize_linear_input", x)
        yield Case("int8_linear_prequantized", (*rows, *layer), label=label)
        yield Case("w4a8_int8_linear_prequantized", (*rows, *weight, 16, *layer[2:]), label=label)
    if launches := every_launch(inputs, "int8"):
        deep = *eager("quantize_linear_input", inputs.floats(DEEP_M, DEEP_K)), *_int8_layer(inputs, DEEP_N, DEEP_K)
        yield Case("int8_linear_prequantized", deep, label=EVERY_TILE, contexts=launches)
        n = roundup(DEEP_N, 32)  # which Hopper's kernel needs
        term = {"low_rank_input": inputs.floats(DEEP_M, 40), "low_rank_up": inputs.floats(n, 40, std=0.2)}
        deep = *deep[:2], *_int8_layer(inputs, n, DEEP_K)
        options = term | gated_residual(inputs, DEEP_M, n)
        yield Case("int8_linear_prequantized", deep, options, "low rank", contexts=launches)


def fp8(inputs: Inputs) -> Iterator[Case]:
    a, b = (inputs.floats(rows, K).to(torch.float8_e4m3fn) for rows in (32, 128))
    yield Case("scaled_mm_fp8", (a, b, inputs.scales(size=0.1), inputs.scales(), inputs.floats(128), inputs.dtype))


def w4a4(inputs: Inputs) -> Iterator[Case]:
    layer = inputs.codes(N, K // 2), inputs.scales(N, size=0.02), inputs.floats(N)
    expected = {"linear_dtype": "int8"} if devices.device_info(inputs.device).prefers_int8 else {}
    for label, x in _rows(inputs):
        yield Case("convrot_w4a4_linear", (x, *layer), {}, label, _NIBBLE_LIMIT, expected)
    deep = inputs.floats(DEEP_M, DEEP_K), inputs.codes(DEEP_N, DEEP_K // 2), inputs.scales(DEEP_N, size=0.02)
    for gemm in ["int8"] if expected else ["int8", "int4"]:
        if launches := every_launch(inputs, gemm):
            label, options = f"{EVERY_TILE} of {gemm}", {"linear_dtype": gemm}
            yield Case("convrot_w4a4_linear", deep, options, label, _NIBBLE_LIMIT, contexts=launches)


def w4a8(inputs: Inputs) -> Iterator[Case]:
    layer = *w4a8_weight(inputs.floats(N, K, std=0.1)), inputs.floats(N)
    for label, x in _rows(inputs):
        yield Case(
            "w4a8_int8_linear", (x, *layer), {"out_dtype": inputs.dtype, **gated_residual(inputs, len(x))}, label, LIMIT
        )
    if launches := every_launch(inputs, "int8"):
        # Any bytes are codes, and quantizing a weight of this size would take long.
        scales = layer[1].float().repeat(2, DEEP_K // K)[:DEEP_N].to(layer[1].dtype)
        weight = inputs.codes(DEEP_N, DEEP_K // 2), scales, inputs.scales(DEEP_N, size=1e-3), layer[3]
        deep = inputs.floats(DEEP_M, DEEP_K), *weight
        yield Case("w4a8_int8_linear", deep, {"out_dtype": inputs.dtype}, EVERY_TILE, LIMIT, contexts=launches)


def _groups(inputs: Inputs, k: int = K) -> tuple[torch.Tensor, torch.Tensor]:
    return inputs.codes(N, k // 2), inputs.scales(k // 64, N, size=0.02, dtype=inputs.dtype)


def awq(inputs: Inputs) -> Iterator[Case]:
    weight = *_groups(inputs), inputs.floats(K // 64, N, std=0.03)
    yield Case("dequantize_awq_w4a16", weight)
    for label, x in [("1 row", inputs.floats(1, K)), *_rows(inputs)]:
        yield Case("gemv_awq_w4a16", (x, *weight, inputs.floats(N)), label=label)


def svdquant(inputs: Inputs) -> Iterator[Case]:
    (codes, scales), x, bias = _groups(inputs), inputs.floats(70, K), inputs.floats(N)
    smooth, down, up = (
        inputs.scales(K, dtype=inputs.dtype),
        *(inputs.floats(n, 16, std=0.1) for n in (K, N)),
    )
    tokens, token_scales, low_rank = eager("quantize_svdquant_w4a4", x, smooth, down, 16)
    yield Case("quantize_svdquant_w4a4", (x, smooth, down, 16))
    yield Case("scaled_mm_svdquant_w4a4", (tokens, codes, token_scales, scales, low_rank, up, bias), limit=LIMIT)
    unsigned = tokens, codes, token_scales, scales, low_rank, up, bias, True
    yield Case("scaled_mm_svdquant_w4a4", unsigned, label="unsigned", limit=LIMIT)
    yield Case("dequantize_svdquant_w4a4", (codes, scales, smooth, down, up))
    yield Case("svdquant_w4a4_linear", (x, codes, scales, smooth, down, up, bias), limit=_NIBBLE_LIMIT)
    if devices.device_info(inputs.device).has_mma:
        (tokens, token_scales), (codes, scales) = _groups(inputs, DEEP_K), _groups(inputs, DEEP_K)
        deep = tokens, codes, token_scales, scales, inputs.floats(N, 16, dtype=low_rank.dtype), up, bias
        yield Case("scaled_mm_svdquant_w4a4", deep, label="deep", limit=LIMIT)


def weight_only(inputs: Inputs) -> Iterator[Case]:
    """Deep enough for the kernel's stages to be used twice."""
    weight, bias, scale = inputs.floats(80, 640, std=0.1), inputs.floats(80), inputs.scales().fill_(2**-8)
    codes, blocks = eager("quantize_nvfp4", weight, scale)
    formats = {
        "FP8": (5, eager("quantize_per_tensor_fp8", weight, scale), scale, None),
        "NVFP4": (40, codes, scale, blocks.view(torch.uint8)),
    }
    for label, (rows, *stored) in formats.items():
        yield Case("weight_only_linear", (inputs.floats(rows, 640), *stored, bias), label=label)
