"""Quantizing one layer, and what is reported of it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import cast

import torch
from torch import Tensor

from comfy_kitchen.models.choice import Choice
from comfy_kitchen.models.formats import find_format, quantize_weight
from comfy_kitchen.ops.common.chunking import matrix_chunks
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.registration import RegisteredFormat


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """What quantizing did to one layer.

    Args:
        name: The layer's name, without `.weight`.
        shape: That of its weight.
        bytes_before: The size of the weight.
        bytes_after: That of its codes and scales, or of the weight as it is kept if it was skipped.
        error: The norm of what the weight loses over its own norm, also where that was too much.
        skipped: Why it stays as it was, or None if it was quantized.
        format: The name in the file of the format that it got, or None if it was skipped.
        source_format: How a checkpoint had it quantized already. `error` then comes on top of what it had lost there.
    """

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    error: float | None = None
    skipped: str | None = None
    format: str | None = None
    source_format: str | None = None


def stored_bytes(weight: QuantizedTensor) -> int:
    return sum(part.nbytes for part in weight.state_dict().values())


def _relative_error(quantized: QuantizedTensor, weight: Tensor) -> float:
    size, lost, whole = torch.stack(weight.aminmax()).abs().max().float(), 0.0, 0.0
    # In place, and summed as numbers: a tensor kept from each block would pin its temporaries' room in the heap.
    for rows in matrix_chunks(weight):
        exact = weight[rows].to(torch.float32, copy=True)
        lost += (quantized[rows] - exact).div_(size).square_().sum().item()
        whole += exact.div_(size).square_().sum().item()
    return 0.0 if size == 0 else math.sqrt(lost / whole)


def _attempt(weight: Tensor, target: RegisteredFormat) -> tuple[QuantizedTensor | None, float | None]:
    if not torch.stack(weight.aminmax()).isfinite().all():
        return None, None
    quantized = quantize_weight(weight, target)
    return quantized, _relative_error(quantized, weight)


@functools.cache
def typical_error(format: str) -> float:
    """That of normally distributed weights."""
    target, generator = find_format(format), torch.Generator().manual_seed(0)
    shape = [math.lcm(multiple, 256) for multiple in target.format.multiples]
    weight = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return _relative_error(quantize_weight(weight, target), weight)


@torch.no_grad()
def quantize_layer(
    name: str, weight: Tensor, choice: Choice, device: torch.device, target: RegisteredFormat | None = None
) -> tuple[QuantizedTensor | None, LayerReport]:
    """Works on `device`, or on the CPU if that is full. The result is where the weight is, or None."""
    target = target or choice.rule_for(name) or choice.target
    try:
        outcome = _attempt(weight.to(device), target)
    except torch.OutOfMemoryError:
        outcome = None
    quantized, error = outcome or _attempt(weight.cpu(), target)
    report = LayerReport(name, tuple(weight.shape), weight.nbytes, weight.nbytes, error)
    if quantized is None or error is None or not math.isfinite(error):
        return None, dataclasses.replace(report, error=None, skipped="it has NaN or infinity")
    if choice.max_error is not None and error > choice.max_error:
        return None, dataclasses.replace(report, skipped=f"it would lose more than {100 * choice.max_error:g}%")
    report = dataclasses.replace(report, bytes_after=stored_bytes(quantized), format=target.format.name)
    return cast(QuantizedTensor, quantized.to(weight.device)), report
