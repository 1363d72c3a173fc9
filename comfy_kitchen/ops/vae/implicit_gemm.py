"""The convolution with float16 accumulation, which cuDNN does not give torch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from comfy_kitchen.ops.common.strides import aligned, has_aligned_rows
from comfy_kitchen.ops.gemm import fp16_accumulation
from comfy_kitchen.ops.gemm.epilogue import epilogue_for
from comfy_kitchen.runtime.kernels import Kernels

KERNEL = "fp16_conv3d_mma"

# The tensor cores run at twice cuDNN's rate, so somewhat more than half of them must have work.
_LEAST_FILL = 0.6
_VECTOR_CHANNELS = 8
_MAX_SPAN, _MAX_PATCH = 1 << 34, 1 << 21  # in elements, for the kernel's 32-bit offsets


def why_not(x: Tensor, weight: Tensor, result_shape: Sequence[int]) -> str | None:
    """For an x that `fp16_accumulation.can_gain`."""
    if x.shape[1] % _VECTOR_CHANNELS:
        return f"the channels of x are not a multiple of {_VECTOR_CHANNELS}"
    span = sum((extent - 1) * step for extent, step in zip(x.shape, x.stride(), strict=True))
    if max(span, x.numel()) >= _MAX_SPAN or not 0 < weight.numel() <= _MAX_PATCH * len(weight):
        return "x or a filter is too large, or there is no filter"
    batch, channels, *extents = result_shape
    return fp16_accumulation.why_not(x, batch * math.prod(extents), channels, _LEAST_FILL)


def convolve(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    out: Tensor,
) -> Tensor:
    """`out` is packed with the channels last, and overlaps nothing."""
    pixels, filters, rows = (tensor.movedim(1, -1) for tensor in (x, weight, out))
    if residual is not None:
        residual = residual.view(residual.shape[-5:]).expand_as(out).movedim(1, -1)
    epilogue = epilogue_for(rows, bias, residual)
    frames, height, width = map(int, stride)
    pixels = pixels if has_aligned_rows(pixels) else aligned(pixels)
    tile_m, tile_n = fp16_accumulation.tile_for(x, rows.shape[:-1].numel(), len(weight))
    kernels.fp16_conv3d_mma(pixels, aligned(filters), frames, height, width, tile_m, tile_n, *epilogue)
    return out
