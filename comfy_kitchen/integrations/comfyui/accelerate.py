"""The node Kitchen Accelerate."""

from __future__ import annotations

import logging
import weakref
from typing import Any

import torch
from torch import nn

from comfy_kitchen.fusion.accelerator import Accelerator, checked_attention
from comfy_kitchen.fusion.host import Options
from comfy_kitchen.fusion.steps import ATTENTIONS
from comfy_kitchen.integrations.comfyui.host import OVERRIDE, attention_override, comfyui_host
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.implementation import TRITON
from comfy_kitchen.runtime.registry import registry
from comfy_kitchen.runtime.triton_backend import COMFYUI_FLAG, would_gain

_KEY = "comfy_kitchen.accelerate"
_CUDA_GRAPHS = {"auto": None, "on": True, "off": False}


def _triton_advice(device: torch.device) -> str:
    state = registry.list_backends()[TRITON]
    if not (state["available"] and state["disabled"] and would_gain(devices.usable(device) or device)):
        return ""
    return f"\nNo native kernels serve this GPU. Start ComfyUI with {COMFYUI_FLAG} to use Triton's."


class _Patch:
    """Clones of a model share its modules, so the blocks are replaced only for the length of each call."""

    def __init__(self, options: Options) -> None:
        self._options = options
        # With several GPUs, each has a copy of the model.
        self._accelerators: weakref.WeakKeyDictionary[nn.Module, Accelerator] = weakref.WeakKeyDictionary()
        self._logged: object = None

    def __deepcopy__(self, memo: dict[int, Any]) -> _Patch:
        return self

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj.diffusion_model
        if model not in self._accelerators:
            self._accelerators[model] = Accelerator(model, self._options)
        accelerator = self._accelerators[model]
        accelerator.install()
        try:
            return executor(*args, **kwargs)
        finally:
            accelerator.uninstall()

    def after_sampling(self, patcher: Any) -> None:
        accelerator = self._accelerators.get(patcher.model.diffusion_model)
        if accelerator is None:
            return
        report = accelerator.report()
        if (outcome := [(block.reason, block.fusions) for block in report.blocks]) != self._logged:
            self._logged = outcome
            logging.info("Kitchen Accelerate: %s%s", report, _triton_advice(patcher.load_device))

    def on_unload(self, patcher: Any, unpatch_all: bool) -> None:
        # Without `unpatch_all`, it only makes way for itself or a clone, and the weights stay.
        if unpatch_all:
            self._accelerators.pop(patcher.model.diffusion_model, None)


class KitchenAccelerate:
    CATEGORY = "comfy-kitchen"
    DESCRIPTION = (
        "Runs the model's blocks on fused kernels. What cannot be fused runs as before, and the log says why. "
        "It may stand before or after LoRA loaders, and gains most with an INT8 model."
    )
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, faster. The input is left as it was.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        attention = (
            "auto: 8-bit attention where it is faster, for about 1.5% of error in attention. exact: never. "
            "sparse: also skips most of long self-attention, which is much faster for video, and changes the result."
        )
        graphs = "Replays blocks whose weights stay on the GPU as CUDA graphs. auto: where the GPU waits for Python."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "Any diffusion model, in floats or quantized."}),
                "attention": (list(ATTENTIONS), {"default": "auto", "tooltip": attention}),
                "cuda_graphs": (list(_CUDA_GRAPHS), {"default": "auto", "tooltip": graphs}),
            }
        }

    def accelerate(self, model: Any, attention: str = "auto", cuda_graphs: str = "auto") -> tuple[Any]:
        from comfy.patcher_extension import CallbacksMP, WrappersMP

        if cuda_graphs not in _CUDA_GRAPHS:
            raise ValueError(f"cuda_graphs: must be one of {', '.join(_CUDA_GRAPHS)}, not {cuda_graphs!r}")
        attention, clone = checked_attention(attention), model.clone()
        patch = _Patch(Options(attention, _CUDA_GRAPHS[cuda_graphs], comfyui_host()))
        options = clone.model_options.setdefault("transformer_options", {})
        # Another node's choice of attention stands. That of an earlier one of ours does not.
        if OVERRIDE not in options or getattr(options[OVERRIDE], "__module__", None) == attention_override.__module__:
            options[OVERRIDE] = attention_override(attention)
        clone.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, _KEY)
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, patch.apply_model)
        for event, callback in (
            (CallbacksMP.ON_CLEANUP, patch.after_sampling),
            (CallbacksMP.ON_DETACH, patch.on_unload),
        ):
            clone.remove_callbacks_with_key(event, _KEY)
            clone.add_callback_with_key(event, _KEY, callback)
        return (clone,)
