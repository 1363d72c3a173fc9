"""A linear layer whose integer weight has low-rank factors beside it, which its GEMM adds in the epilogue."""

from __future__ import annotations

import functools
import inspect

from torch import Tensor

from comfy_kitchen.ops import quantize_linear_input
from comfy_kitchen.ops.gemm.layer import float_linear
from comfy_kitchen.tensor.grouped import needs_torch, prequantized_rotation
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.quantized import QuantizedTensor


@functools.cache
def takes_low_rank(layout: type[QuantizedLayout]) -> bool:
    """In `linear_prequantized`, which a user's layout need not."""
    return "low_rank_up" in inspect.signature(layout.linear_prequantized).parameters


def linear_with_low_rank(x: Tensor, weight: Tensor, bias: Tensor | None, up: Tensor, down: Tensor) -> Tensor | None:
    """`F.linear(x, weight, bias) + x @ (up @ down).T` for frozen factors. None leaves the two to the caller."""
    if not isinstance(weight, QuantizedTensor) or isinstance(bias, QuantizedTensor):
        return None
    layout, rotation = weight.layout_cls, prequantized_rotation(weight)
    is_alike = x.dtype == up.dtype == weight.dtype and x.device == up.device == weight.device
    if rotation is None or not (is_alike and takes_low_rank(layout)) or needs_torch(x, weight, bias):
        return None
    codes, scales = quantize_linear_input(x, rotation > 1, rotation)
    term = {"low_rank_input": float_linear(x, down), "low_rank_up": up}
    return layout.linear_prequantized(codes, scales, weight._qdata, weight._params, x.dtype, bias, **term)
