"""Ties our own backends to their modules and ranks them, and gives a reason for each that is absent."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from comfy_kitchen.runtime import triton_support
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.registry import DEFAULT_PRIORITY, BackendRegistry
from comfy_kitchen.runtime.selector import Selection
from comfy_kitchen.runtime.variants import MANIFEST, remedy

_PLATFORM_BACKENDS = {"cuda": "CUDA", "hip": "ROCm"}


def loaded_for(platform: str, selection: Selection) -> str | None:
    """The name of the loaded backend, if it is one for "cuda" or for "hip"."""
    variant = selection.chosen and selection.chosen.variant
    return selection.backend if variant and MANIFEST[variant]["platform"] == platform else None


def backend_functions(backend: str) -> dict[str, Callable[..., Any]]:
    """The attributes of a module under `comfy_kitchen.backends`."""
    return {name: op.backend_function(backend) for name, op in OPS.items() if backend == "eager" or op.native}


def _why_absent(platform: str, selection: Selection) -> str:
    build = selection.torch_build
    if selection.backend and loaded_for(platform, selection):
        return f"the loaded variant is the backend '{selection.backend}'; asking for '{platform}' reaches it"
    if build.platform != platform:
        return f"torch is built for {build}, not for {_PLATFORM_BACKENDS[platform]}"
    return selection.why_not_loaded() + ("" if selection.requested else f" {remedy(build)}")


def register_builtin(registry: BackendRegistry, selection: Selection, modules: Mapping[str, object]) -> None:
    """`modules` holds the backend modules for "eager", "cuda", "hip" and "triton"."""
    registry.attach_module("eager", modules["eager"])
    for absent in ("ascend", "tilelang"):
        registry.mark_unavailable(absent, "not implemented")
    if reason := triton_support.why_absent():
        registry.mark_unavailable("triton", reason)
    else:
        registry.attach_module("triton", modules["triton"])
    for platform in _PLATFORM_BACKENDS:
        name = loaded_for(platform, selection)
        if name != platform:
            registry.mark_unavailable(platform, _why_absent(platform, selection))
        if name:
            registry.attach_module(name, modules[platform])
            # Clients disable "cuda" below CUDA 13, where upstream has no build. That must leave cu12 on.
            if name != platform:
                registry.add_alias(platform, name)
                registry.set_priority([name if entry == platform else entry for entry in DEFAULT_PRIORITY])
    if "hip" in (selection.torch_build.platform, selection.backend):
        registry.set_priority(["hip", "triton", "eager"])
