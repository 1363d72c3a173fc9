"""Quantizing the linear layers of a module in place."""

from __future__ import annotations

from collections import Counter

import torch
from torch import nn

from comfy_kitchen.models import stored
from comfy_kitchen.models.choice import MIN_SIZE, Choice, LayerFormats, Patterns
from comfy_kitchen.models.layers import LayerReport, quantize_layer
from comfy_kitchen.models.state import own_parameters
from comfy_kitchen.runtime import devices
from comfy_kitchen.tensor import QuantizedTensor


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module: must be a torch.nn.Module, not {type(module).__name__}")


def _has_weight(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or own_parameters(layer).get(stored.WEIGHT) is not None


def _shape_of(layer: nn.Module) -> tuple[int, ...]:
    weight = own_parameters(layer).get(stored.WEIGHT)
    return () if weight is None or nn.parameter.is_lazy(weight) else tuple(weight.shape)


def _unsupported_reason(layer: nn.Module, owners: Counter[int]) -> str | None:
    weight = layer.get_parameter(stored.WEIGHT)
    if isinstance(weight, QuantizedTensor):
        return "already quantized"
    if not isinstance(layer, nn.Linear):
        return f"{type(layer).__name__} is not nn.Linear"
    if type(weight) is not nn.Parameter or weight.is_meta:
        return "its weight is not an ordinary tensor with values"
    return "its weight is tied to another" if owners[id(weight)] > 1 else None


def quantize_model(
    module: nn.Module,
    format: str,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    layer_formats: LayerFormats = None,
    max_error: float | None = None,
    min_size: int = MIN_SIZE,
    device: torch.device | str | None = None,
) -> list[LayerReport]:
    """Replaces the weight of each chosen `nn.Linear` by a frozen QuantizedTensor on the same device.

    Args:
        module: The model, which is changed in place.
        format: A format of a registered layout, such as "int8", by either of its names.
        include: Patterns such as "blocks.*.mlp". Only these layers are quantized, in blocks or not.
        exclude: Patterns of layers that stay as they are. This outranks `include`.
        layer_formats: Other formats for the chosen layers that match a pattern, as in {"mlp": "nvfp4"}. The last wins.
        max_error: A layer stays as it is if its weight would lose more than this share of its norm.
        min_size: A layer stays as it is if N or K is less.
        device: Where to work. By default where each weight is.

    Returns:
        A report for each layer that has a weight.
    """
    require_module(module)
    device = devices.usable(device)
    layers = {name: layer for name, layer in module.named_modules() if _has_weight(layer)}
    shapes = {name: _shape_of(layer) for name, layer in layers.items()}
    choice = Choice(shapes, format, include, exclude, max_error, min_size, are_linear=True, layer_formats=layer_formats)
    reports = []
    owners = Counter(id(tensor) for layer in module.modules() for tensor in own_parameters(layer).values())
    for name, layer in layers.items():
        if (weight := own_parameters(layer).get(stored.WEIGHT)) is None:
            reports.append(LayerReport(name, (), 0, 0, skipped="its weight is no parameter, as under weight_norm"))
            continue
        shape, size = shapes[name], 0 if nn.parameter.is_lazy(weight) else weight.nbytes
        if reason := _unsupported_reason(layer, owners) or choice.reason_to_keep(name, weight.dtype):
            reports.append(LayerReport(name, shape, size, size, skipped=reason))
            continue
        quantized, report = quantize_layer(name, weight.detach(), choice, device or weight.device)
        if quantized is not None:
            layer.weight = nn.Parameter(quantized, requires_grad=False)
        reports.append(report)
    return reports
