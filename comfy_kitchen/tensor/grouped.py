"""Several projections of one input, which is quantized once for all the weights that take it in the same form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch.nn.functional as F
from torch import Tensor

from comfy_kitchen.ops import quantize_linear_input
from comfy_kitchen.runtime.derivatives import needs_derivative
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.torch_compat import is_autocast_enabled
from comfy_kitchen.tensor.quantized import QuantizedTensor, dequantize_args


def prequantized_rotation(weight: Tensor) -> int | None:
    """Says which quantized input a weight takes in `QuantizedTensor.linear_prequantized`. It reads no values.

    Args:
        weight: Any tensor, as the (N, K) weight of a linear.

    Returns:
        The `convrot_groupsize` for `quantize_linear_input`, 1 for no rotation, or None if it takes no INT8 input.
    """
    return weight._prequantized_rotation() if isinstance(weight, QuantizedTensor) else None


def grouped_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    """Runs `F.linear` with each weight. Those that take the same INT8 input share its quantization.

    Args:
        x: Float (..., K).
        weights: Weights (N_i, K), quantized in any layout or plain.
        biases: A float (N_i,) or None for each.

    Returns:
        A result (..., N_i) for each weight.
    """
    if biases is not None and len(biases) != len(weights):
        raise ValueError(f"biases: must have an entry for each of the {len(weights)} weights, not {len(biases)}")
    x, results = dequantize_args(x), []
    inputs: dict[int, tuple[Tensor, Tensor]] = {}
    for index, weight in enumerate(weights):
        bias = None if biases is None else dequantize_args(biases[index])
        rotation = prequantized_rotation(weight)
        if rotation is None or needs_torch(x, weight, bias):
            results.append(F.linear(x, weight, bias))
            continue
        if rotation not in inputs:
            inputs[rotation] = quantize_linear_input(x, rotation > 1, rotation)
        (codes, scales), quantized = inputs[rotation], cast(QuantizedTensor, weight)
        layout, qdata, params = quantized.layout_cls, quantized._qdata, quantized._params
        results.append(layout.linear_prequantized(codes, scales, qdata, params, x.dtype, bias))
    return tuple(results)


def needs_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """For a gradient, for autocast, or for torch's own error."""
    fits = x.dtype in FLOATS and x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return not fits or needs_derivative(x, weight, bias) or is_autocast_enabled()
