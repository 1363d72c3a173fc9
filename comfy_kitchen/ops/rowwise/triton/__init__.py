"""Which calls of the row-wise ops have Triton kernels. The modules beside this one import Triton."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.rowwise import fused, norm, norm_rope, rope
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.triton_backend import implement

# A program holds in registers a row that it normalizes, quantizes or rotates.
MAX_COLUMNS = 32768


def _width_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    for name, tensor in kwargs.items():
        if isinstance(tensor, Tensor) and tensor.ndim and tensor.shape[-1] > MAX_COLUMNS:
            return ValidationResult.fail(name, f"has more than {MAX_COLUMNS} columns")
    return ValidationResult.ok()


NAMES = (*norm.__all__, *rope.__all__, fused.FUSED_ROWWISE.name, norm_rope.NORM_ROPE.name)

for _name in NAMES:
    implement(_name, f"{__name__}.launchers:{_name}", [*OPS[_name].native_rules, _width_rule])
