"""A launcher under each op's name: the op's native path, with Triton's kernels in place of the module's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from comfy_kitchen.ops.rowwise.triton import RULES, rotary, rows
from comfy_kitchen.runtime.op import OPS

_KERNELS = SimpleNamespace(
    adaln=rows.adaln,
    rms_gated_residual=rows.rms_gated_residual,
    fused_rowwise=rows.fused_rowwise,
    rope=rotary.rope,
    norm_rope=rotary.norm_rope,
)


def __getattr__(name: str) -> Callable[..., Any]:
    native = OPS[name].native if name in RULES else None
    if native is None:
        raise AttributeError(name)
    return partial(native, _KERNELS)
