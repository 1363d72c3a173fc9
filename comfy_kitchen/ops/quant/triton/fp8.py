"""FP8 with one scale per tensor, with the bits of csrc/quant/fp8/per_tensor.cuh."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.triton.formats import (
    clamp,
    decode_float8,
    divide,
    encode_float8,
    is_finite,
    is_moderate,
    saturating_product,
    widen,
)

_BLOCK = 2048
_WARPS = 4


@triton.jit
def _span(count, block: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    return at, at < count


@triton.jit
def quantize_kernel(x, scale, out, scale_copy, count, is_e5m2: tl.constexpr, block: tl.constexpr):
    at, mask = _span(count, block)
    values, divisor = widen(tl.load(x + at, mask)), tl.load(scale)
    if scale_copy is not None:
        tl.store(scale_copy, divisor, tl.program_id(0) == 0)
    if is_moderate(divisor):
        values = divide(clamp(values, divisor * 2.0**16), divisor)
    else:
        # The scale of an all-zero tensor is zero, and its zeros stay zeros.
        values = tl.div_rn(values, tl.where(divisor == 0, 2.0**-126, divisor))
    tl.store(out + at, encode_float8(values, is_e5m2), mask)


@triton.jit
def dequantize_kernel(x, scale, out, count, is_e5m2: tl.constexpr, block: tl.constexpr):
    at, mask = _span(count, block)
    values, factor = decode_float8(tl.load(x + at, mask), is_e5m2), widen(tl.load(scale))
    product = saturating_product(values, factor, out.dtype.element_ty)
    if is_e5m2:
        product = tl.where(is_finite(values), product, values * factor)
    tl.store(out + at, product, mask)


def quantize_fp8(x: Tensor, scale: Tensor, out: Tensor, scale_copy: Tensor | None) -> None:
    if count := x.numel():
        quantize_kernel[(-(-count // _BLOCK),)](
            x, scale, out.view(torch.uint8), scale_copy, count, out.dtype == torch.float8_e5m2, _BLOCK, num_warps=_WARPS
        )


def dequantize_fp8(x: Tensor, scale: Tensor, out: Tensor) -> None:
    if count := x.numel():
        dequantize_kernel[(-(-count // _BLOCK),)](
            x.view(torch.uint8), scale, out, count, x.dtype == torch.float8_e5m2, _BLOCK, num_warps=_WARPS
        )
