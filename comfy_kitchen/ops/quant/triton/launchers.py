"""The ops' launchers. Most are an op's native path, given Triton's kernels under the names of the native bindings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from comfy_kitchen.ops.common.integer_rows import Quantized
from comfy_kitchen.ops.quant.triton import block_scaled, fp8, int8_scaled, w4a8, w4a8_quantize
from comfy_kitchen.ops.quant.triton.int8_rows import quantize_input
from comfy_kitchen.runtime.op import OPS

# They ignore the arguments for noise, nibbles and indices: no call that has any is declared for them.
_BINDINGS = SimpleNamespace(
    quantize_fp8=fp8.quantize_fp8,
    dequantize_fp8=fp8.dequantize_fp8,
    quantize_nvfp4=block_scaled.quantize_nvfp4,
    dequantize_nvfp4=block_scaled.dequantize_nvfp4,
    quantize_mxfp8=block_scaled.quantize_mxfp8,
    dequantize_mxfp8=block_scaled.dequantize_mxfp8,
    int8_amax_scale=int8_scaled.int8_amax_scale,
    quantize_int8_scaled=int8_scaled.quantize_int8_scaled,
    dequantize_rows=int8_scaled.dequantize_rows,
    quantize_w4a8=w4a8_quantize.quantize_w4a8,
    dequantize_w4a8=w4a8.dequantize_w4a8,
)


def __getattr__(name: str) -> Callable[..., Any]:
    if name in OPS and (native := OPS[name].native):
        return partial(native, _BINDINGS)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def quantize_int8_rowwise(x: Tensor, seed: int | None) -> Quantized:
    return quantize_input(x)


def quantize_int8_convrot_weight(weight: Tensor, group_size: int, seed: int | None) -> Quantized:
    return quantize_input(weight, group_size)


def quantize_linear_input(x: Tensor, convrot: bool, group_size: int, *activation: Any) -> Quantized:
    return quantize_input(x, group_size if convrot else 1, *activation)
