"""Triton kernels for the quantized formats. Only the modules beside this one import Triton."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from comfy_kitchen.constraints import CallRule, ValidationResult
from comfy_kitchen.ops.quant.fp8 import ONE_SCALE_RULE
from comfy_kitchen.ops.quant.int8.convrot import NATIVE_ROTATION_RULES
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.triton_backend import implement


def _nearest_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    if (kwargs.get("stochastic_rounding") or 0) > 0:
        return ValidationResult.fail("stochastic_rounding", "is a seed, and these kernels round to nearest")
    return ValidationResult.ok()


def _rotation_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    _, group_rule = NATIVE_ROTATION_RULES
    return group_rule(kwargs) if kwargs.get("convrot") else ValidationResult.ok()


# What each op demands beyond the limits of its native kernel.
_RULES: dict[str, list[CallRule]] = {
    "quantize_per_tensor_fp8": [],
    "quantize_fp8_with_scale": [],
    "dequantize_per_tensor_fp8": [ONE_SCALE_RULE],
    "quantize_nvfp4": [],
    "dequantize_nvfp4": [],
    "quantize_mxfp8": [],
    "dequantize_mxfp8": [],
    "quantize_int8_rowwise": [_nearest_rule],
    "quantize_int8_tensorwise": [_nearest_rule],
    "quantize_int8_convrot_weight": [_nearest_rule],
    "quantize_linear_input": [_rotation_rule],
    "dequantize_int8_simple": [],
    "dequantize_int8_simple_dtype": [],
    "dequantize_int8_convrot_weight": [],
    "dequantize_int8_convrot_weight_dtype": [],
    "quantize_w4a8_int8_weight": [_nearest_rule],
    "dequantize_w4a8_int8_weight": [],
}
for _name, _rules in _RULES.items():
    implement(_name, f"{__name__}.launchers:{_name}", [*OPS[_name].native_rules, *_rules])
