"""The node Kitchen LoRA Loader."""

from __future__ import annotations

import functools
import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from comfy_kitchen.adapters import carrying
from comfy_kitchen.adapters.carrying import Factors
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.transfer import is_8_bit_float

_KEY = "comfy_kitchen.lora"


class _WithoutWeight:
    """A layer that can only be called."""

    weight = None

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


@functools.cache
def _calling_carriers(linear_input_act: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ComfyUI's function multiplies by an INT8 weight itself, which would leave the factors out."""

    def stand_in(linear: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return linear_input_act(_WithoutWeight(linear) if carrying.owners_of(linear) else linear, *args, **kwargs)

    vars(stand_in)[_KEY] = linear_input_act
    return stand_in


def _replace_linear_input_act(is_on: bool) -> None:
    import comfy.ops

    if current := getattr(comfy.ops, "linear_input_act", None):
        original = getattr(current, _KEY, current)
        comfy.ops.linear_input_act = _calling_carriers(original) if is_on else original


def _before_sampling(patcher: Any) -> None:
    """Clones of a model share its modules, so the layers carry the factors only while this one samples."""
    model = patcher.model
    for name, factors in patcher.get_attachment(_KEY).items():
        layer = model.get_submodule(name)
        # Factors follow an offloaded weight. DynamicVRAM's weights never move, and it makes room by itself.
        device = patcher.load_device if patcher.is_dynamic() else None
        carrying.carry(layer, _KEY, factors, device, model.get_dtype_inference())
    _replace_linear_input_act(True)


def _after_sampling(patcher: Any) -> None:
    _replace_linear_input_act(False)
    for layer in patcher.model.modules():
        carrying.drop(layer, _KEY)


def _as_factors(model: nn.Module, target: Any, patch: Any) -> tuple[str, Factors] | None:
    """The layer's name and its factors, if the patch is a plain LoRA for a quantized linear layer."""
    from comfy.weight_adapter import LoRAAdapter

    # A target is a key, or a key with (axis, start, length) and perhaps a function of the product.
    key, part, function = (target, None, None) if isinstance(target, str) else (*target, None)[:3]
    name, _, parameter = str(key).rpartition(".")
    if type(patch) is not LoRAAdapter or function is not None or parameter != "weight":
        return None
    up, down, alpha, *extras = patch.weights
    try:
        layer = model.get_submodule(name)
    except AttributeError:
        return None
    weight = getattr(layer, "weight", None)
    is_quantized = isinstance(weight, QuantizedTensor) or (isinstance(weight, Tensor) and is_8_bit_float(weight))
    if not (is_quantized and carrying.is_linear(layer) and weight.ndim == 2) or any(x is not None for x in extras):  # type: ignore[union-attr]
        return None
    if min(up.ndim, down.ndim) < 2 or not len(down):
        return None
    start, size = [0, 0], list(weight.shape)  # type: ignore[union-attr]
    if part is not None:
        axis, start[axis], size[axis] = part
    factors = Factors(up.flatten(1), down.flatten(1), 1.0 if alpha is None else alpha / len(down), *start)
    fits = [len(factors.up), factors.down.shape[1]] == size and not carrying.misfit(layer, factors, is_part=True)
    return (name, factors) if fits else None


def with_lora(model: Any, tensors: Mapping[str, Tensor], strength: float, title: str = "the LoRA") -> Any:
    """A clone of the patcher. ComfyUI's own loader warns of each key that it does not know."""
    import comfy.lora
    import comfy.lora_convert
    from comfy.patcher_extension import CallbacksMP

    keys = comfy.lora.model_lora_keys_unet(model.model, {})
    patches = comfy.lora.load_lora(comfy.lora_convert.convert_lora(tensors), keys)
    clone, others = model.clone(), {}
    carried = dict(clone.get_attachment(_KEY) or {})
    for target, patch in patches.items():
        if found := _as_factors(model.model, target, patch):
            name, factors = found
            carried[name] = (*carried.get(name, ()), factors._replace(scale=factors.scale * strength))
        else:
            others[target] = patch
    # Even without a patch, this would make ComfyUI load the weights again.
    merged = set(clone.add_patches(others, strength)) if others else set()
    for target in others.keys() - merged:
        logging.warning("Kitchen LoRA Loader: %s patches %s, which the model lacks", title, target)
    if carried:
        clone.set_attachments(_KEY, carried)
        for event, callback in ((CallbacksMP.ON_PRE_RUN, _before_sampling), (CallbacksMP.ON_CLEANUP, _after_sampling)):
            clone.remove_callbacks_with_key(event, _KEY)
            clone.add_callback_with_key(event, _KEY, callback)
    if count := len(patches) - len(others):
        logging.info(
            "Kitchen LoRA Loader: %s: %d beside quantized weights, %d merged by ComfyUI", title, count, len(merged)
        )
    elif merged:
        logging.info("Kitchen LoRA Loader: %s has no plain LoRA for a quantized layer, so ComfyUI merges it", title)
    else:
        logging.warning("Kitchen LoRA Loader: nothing in %s fits this model", title)
    return clone


class KitchenLoraLoader:
    CATEGORY = "model/loaders"
    DESCRIPTION = (
        "Applies a LoRA to a quantized model without rounding its weights again: each layer adds it to its result. "
        "Chain several to stack them. Float layers, and what is no plain LoRA, are merged as usual."
    )
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model with the LoRA, for sampling. ModelSave and model merges do not see the LoRA.",)

    def __init__(self) -> None:
        # So that another strength does not read the file again.
        self._latest: tuple[object, dict[str, Tensor], Any] = None, {}, None

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        import folder_paths

        file = "A file in models/loras. Its part for the text encoder is not used."
        strength = "Multiplies the LoRA. It may be negative, and 0 leaves the model as it is."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "A quantized diffusion model, which may have other LoRAs."}),
                "lora_name": (folder_paths.get_filename_list("loras"), {"tooltip": file}),
                "strength": ("FLOAT", {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01, "tooltip": strength}),
            }
        }

    def load(self, model: Any, lora_name: str, strength: float = 1.0) -> tuple[Any]:
        import comfy.utils
        import folder_paths

        if not math.isfinite(strength):
            raise ValueError(f"strength: must be finite, not {strength}")
        if strength == 0:
            return (model,)
        path = folder_paths.get_full_path_or_raise("loras", lora_name)
        if self._latest[0] != (version := (path, os.stat(path).st_mtime_ns)):
            tensors, metadata = comfy.utils.load_torch_file(path, safe_load=True, return_metadata=True)
            self._latest = version, tensors, metadata
        _, tensors, metadata = self._latest
        clone = with_lora(model, tensors, strength, lora_name)
        if metadata:  # other nodes read a LoRA's settings from there
            clone.set_attachments("lora_metadata", metadata)
        return (clone,)
