"""Whole models: quantizing a checkpoint or a module, and the files that ComfyUI loads."""

from comfy_kitchen.models.convert import quantize_checkpoint
from comfy_kitchen.models.header import CheckpointError
from comfy_kitchen.models.layers import LayerReport
from comfy_kitchen.models.loading import load_model
from comfy_kitchen.models.lora import Lora, load_lora, remove_loras
from comfy_kitchen.models.modules import quantize_model
from comfy_kitchen.models.saving import save_model

__all__ = [
    "CheckpointError",
    "LayerReport",
    "Lora",
    "load_lora",
    "load_model",
    "quantize_checkpoint",
    "quantize_model",
    "remove_loras",
    "save_model",
]
