"""Quantized models and attention for diffusers. Importing this package does not import diffusers."""

from comfy_kitchen.integrations.diffusers.comfyui_files import from_comfyui

__all__ = ["from_comfyui"]
