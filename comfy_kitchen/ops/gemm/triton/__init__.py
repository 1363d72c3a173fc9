"""Triton kernels for the INT8 and W4A8 linears. Only the modules beside this one import Triton."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.common.integer_rows import MAX_NATIVE_GROUP
from comfy_kitchen.ops.gemm.activations import INPUT_WIDTHS
from comfy_kitchen.ops.gemm.int_mm import INT32_TERMS
from comfy_kitchen.runtime.rules import row_limits_rule
from comfy_kitchen.runtime.triton_backend import implement


def _layer_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    name = "x" if "x" in kwargs else "codes"
    if (x := kwargs.get(name)) is not None and not 0 < x.shape[-1] // INPUT_WIDTHS[
        kwargs.get("input_act")
    ] <= INT32_TERMS:
        return ValidationResult.fail(name, f"must have 1 to {INT32_TERMS:,} columns")
    if kwargs.get("correction") is not None:
        return ValidationResult.fail("correction", "is no whole number of INT8 steps")
    if kwargs.get("convrot", "qdata" in kwargs) and kwargs.get("convrot_groupsize", 1) > MAX_NATIVE_GROUP:
        return ValidationResult.fail("convrot_groupsize", f"is above {MAX_NATIVE_GROUP}")
    return ValidationResult.ok()


for _name in (
    "int8_linear",
    "int8_linear_modulated",
    "int8_linear_rms_modulated",
    "int8_linear_prequantized",
    "w4a8_int8_linear",
    "w4a8_int8_linear_prequantized",
):
    implement(_name, f"comfy_kitchen.ops.quant.triton.linear:{_name}", [row_limits_rule, _layer_rule], takes_out=True)
