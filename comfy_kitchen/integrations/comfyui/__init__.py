"""The node pack for ComfyUI, which imports this file by its path and under another name. So imports are absolute."""

import importlib.util
import logging
from pathlib import Path


def _library_is_ours() -> bool:
    try:
        import comfy_kitchen
    except Exception:  # ComfyUI has reported it
        return False
    # Upstream's package may have been written over ours, which leaves our folders in it.
    has_our_version = "+" in getattr(comfy_kitchen, "__version__", "")
    return has_our_version and importlib.util.find_spec("comfy_kitchen.integrations") is not None


NODE_CLASS_MAPPINGS: dict[str, type] = {}
NODE_DISPLAY_NAME_MAPPINGS = {
    "KitchenAccelerate": "Kitchen Accelerate",
    "KitchenLoraLoader": "Kitchen LoRA Loader",
    "KitchenQuantizedLoader": "Kitchen Quantized Loader",
}

if _library_is_ours():
    from comfy_kitchen.integrations.comfyui.accelerate import KitchenAccelerate
    from comfy_kitchen.integrations.comfyui.loader import KitchenQuantizedLoader
    from comfy_kitchen.integrations.comfyui.lora import KitchenLoraLoader

    NODE_CLASS_MAPPINGS |= {
        node.__name__: node for node in (KitchenAccelerate, KitchenLoraLoader, KitchenQuantizedLoader)
    }
elif not Path(__file__).with_name("library").exists():  # otherwise prestartup_script.py has said why
    logging.warning(
        "comfy-kitchen: the nodes in %s are off, because the installed comfy_kitchen is upstream's or does not import. "
        "Install ours again, then run `comfy-kitchen install-comfyui` on ComfyUI's folder to make it last.",
        Path(__file__).parent,
    )
