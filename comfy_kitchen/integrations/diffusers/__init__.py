"""Quantized models and attention for diffusers. Importing this package does not import diffusers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from comfy_kitchen.integrations.diffusers.comfyui_files import from_comfyui

if TYPE_CHECKING:
    from comfy_kitchen.integrations.diffusers.config import KitchenConfig

__all__ = ["KitchenConfig", "from_comfyui", "register"]


def register() -> None:
    """Makes "comfy_kitchen" known to diffusers, as a method of quantization and as an attention backend."""
    from comfy_kitchen.integrations.diffusers import attention, config, internals, quantizer

    name = config.Method.KITCHEN.value
    internals.add_quantizer(name, config.KitchenConfig, quantizer.KitchenQuantizer)
    internals.add_attention_backend(name, attention.attention)


def __getattr__(name: str) -> Any:
    if name != "KitchenConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from comfy_kitchen.integrations.diffusers.config import KitchenConfig

    register()
    return KitchenConfig
