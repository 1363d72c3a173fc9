"""Each op on one backend, bypassing the choice among backends. All these modules import on any machine."""

from comfy_kitchen import ops as _ops  # noqa: F401 (declares every op)
from comfy_kitchen.backends import cuda, eager, hip, triton
from comfy_kitchen.runtime.builtin import register_builtin
from comfy_kitchen.runtime.registry import registry
from comfy_kitchen.runtime.selector import selection

__all__ = ["cuda", "eager", "hip", "triton"]

register_builtin(registry, selection, {"eager": eager, "cuda": cuda, "hip": hip, "triton": triton})
