"""Which calls of the row-wise ops have Triton kernels. The modules beside this one import Triton."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.rowwise import fused, norm, norm_rope, rope
from comfy_kitchen.runtime.rules import row_limits_rule
from comfy_kitchen.runtime.triton_backend import implement

# A program holds in registers a row that it normalizes, quantizes or rotates.
MAX_COLUMNS = 32768


def _width_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    for name, tensor in kwargs.items():
        if isinstance(tensor, Tensor) and tensor.ndim and tensor.shape[-1] > MAX_COLUMNS:
            return ValidationResult.fail(name, f"has more than {MAX_COLUMNS} columns")
    return ValidationResult.ok()


RULES = {
    **{name: [row_limits_rule, _width_rule] for name in (*norm.__all__, *rope.__all__)},
    "fused_rowwise": [row_limits_rule, _width_rule, fused.kernel_rule],
    "norm_rope": [row_limits_rule, norm_rope.kernel_rule],
}

for _name, _rules in RULES.items():
    implement(_name, f"{__name__}.launchers:{_name}", _rules)
