"""Cases of the quantizers and dequantizers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.checks.case import Case, Inputs, eager
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE


def amax(inputs: Inputs) -> Iterator[Case]:
    yield Case("scale_to_fit", (inputs.floats(9000), 448.0))


def fp8(inputs: Inputs) -> Iterator[Case]:
    # A power of two, since the PyTorch version rounds the scale and the quotient to the dtype of x.
    x, scale = inputs.floats(20, 256), inputs.scales().fill_(2**-7)
    for label, dtype in (("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)):
        codes = eager("quantize_per_tensor_fp8", x, scale, dtype)
        yield Case("quantize_per_tensor_fp8", (x, scale, dtype), label=label)
        yield Case("quantize_fp8_with_scale", (x, scale, dtype), label=label)
        yield Case("dequantize_per_tensor_fp8", (codes, scale, inputs.dtype), label=label)
        yield Case("stochastic_rounding_fp8", (x, inputs.codes(20, 256).view(torch.uint8), dtype), label=label)


def int8(inputs: Inputs) -> Iterator[Case]:
    for width in (256, 3072):
        yield Case("quantize_int8_rowwise", (inputs.floats(5, width),), label=f"width {width}")
    codes, scales = inputs.codes(20, 256), inputs.scales(20, 1)
    yield Case("quantize_int8_tensorwise", (inputs.floats(20, 256),))
    yield Case("dequantize_int8_simple", (codes, scales))
    yield Case("dequantize_int8_simple_dtype", (codes, scales, DTYPE_TO_CODE[inputs.dtype]))


def convrot(inputs: Inputs) -> Iterator[Case]:
    codes, scales, code = inputs.codes(20, 512), inputs.scales(20, 1), DTYPE_TO_CODE[inputs.dtype]
    yield Case("quantize_int8_convrot_weight", (inputs.floats(20, 512), 256))
    yield Case("dequantize_int8_convrot_weight", (codes, scales, 64))
    yield Case("dequantize_int8_convrot_weight_dtype", (codes, scales, 256, code))
    yield Case("dequantize_int8_embedding", (codes, scales, inputs.order(20)[:7].long(), 256, code))


def _twice(first: tuple[Any, ...], second: tuple[Any, ...]) -> list[Any]:
    return [part for pair in zip(first, second, strict=True) for part in pair]


def nvfp4(inputs: Inputs) -> Iterator[Case]:
    x, weight, scale = inputs.floats(32, 256), inputs.floats(128, 256), inputs.scales(size=0.004)
    a, b = ((codes, scale, blocks) for codes, blocks in (eager("quantize_nvfp4", y, scale) for y in (x, weight)))
    yield Case("quantize_nvfp4", (x, scale))
    yield Case("quantize_nvfp4_stochastic", (x, scale, False, 7))
    yield Case("dequantize_nvfp4", (*a, inputs.dtype))
    yield Case("scaled_mm_nvfp4", (*_twice(a, b), inputs.floats(128), inputs.dtype))


def mxfp8(inputs: Inputs) -> Iterator[Case]:
    if not hasattr(torch, "float8_e8m0fnu"):
        return
    x, weight = inputs.floats(32, 256), inputs.floats(128, 256)
    a, b = (eager("quantize_mxfp8", y) for y in (x, weight))
    yield Case("quantize_mxfp8", (x,))
    yield Case("quantize_mxfp8_stochastic", (x, False, 7))
    yield Case("dequantize_mxfp8", (*a, inputs.dtype))
    yield Case("scaled_mm_mxfp8", (*_twice(a, b), inputs.floats(128), inputs.dtype))


def w4a4(inputs: Inputs) -> Iterator[Case]:
    codes = inputs.codes(20, 256)
    yield Case("quantize_convrot_w4a4_weight", (inputs.floats(20, 512),))
    yield Case("dequantize_convrot_w4a4_weight", (codes, inputs.scales(20)))
    yield Case("prepare_int4_weight_for_int8_linear", (codes,), limit=0)


def w4a8_weight(weight: Tensor, **options: Any) -> tuple[Any, ...]:
    """In the order in which the ops take it."""
    qdata, s_rel, s_channel, correction, codebook = eager("quantize_w4a8_int8_weight", weight, **options)
    return qdata, s_rel, s_channel, codebook, correction


def w4a8(inputs: Inputs) -> Iterator[Case]:
    weight = inputs.floats(16, 256)
    modes: dict[str, dict[str, Any]] = {"4 bits": {}, "6 bits": {"bits": 6}, "offsets": {"symmetric": False}}
    for label, options in modes.items():
        yield Case("quantize_w4a8_int8_weight", (weight,), options, label, limit=0.03)
        yield Case("dequantize_w4a8_int8_weight", w4a8_weight(weight, **options), {"output_dtype": inputs.dtype}, label)
