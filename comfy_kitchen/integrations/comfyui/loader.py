"""The node that quantizes a diffusion model while it is loaded."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

import torch

from comfy_kitchen.models import comfyui
from comfy_kitchen.models.header import CheckpointError
from comfy_kitchen.models.quantizing_reader import QuantizingReader
from comfy_kitchen.models.reader import Checkpoint
from comfy_kitchen.models.source import refuse_nunchaku
from comfy_kitchen.tensor.registration import registered_formats

logger = logging.getLogger(__name__)

_DEFAULT_FORMAT, _FAST = "int8", "_fast"
_CHECKPOINTS = "checkpoints/"


def _formats() -> list[str]:
    """Those that we can make and this ComfyUI can run, the default first."""
    from comfy.quant_ops import QUANT_ALGOS

    names = []
    for name, (format, *_) in registered_formats().items():
        if name in QUANT_ALGOS and not (format.needs_calibration or format.unavailable_reason):
            names += [format.short_name, format.short_name + _FAST] if format.clips_inputs else [format.short_name]
    return sorted(names, key=lambda name: (name != _DEFAULT_FORMAT, name.replace(_FAST, "")))


def _files() -> list[str]:
    import folder_paths

    checkpoints = [_CHECKPOINTS + name for name in folder_paths.get_filename_list("checkpoints")]
    names = dict.fromkeys([*folder_paths.get_filename_list("diffusion_models"), *checkpoints])
    return [name for name in names if name.lower().endswith((".safetensors", ".sft"))]


def _path_of(name: str) -> str:
    import folder_paths

    if name.startswith(_CHECKPOINTS) and folder_paths.get_full_path("diffusion_models", name) is None:
        return str(folder_paths.get_full_path_or_raise("checkpoints", name.removeprefix(_CHECKPOINTS)))
    return str(folder_paths.get_full_path_or_raise("diffusion_models", name))


def _model_prefix(path: str) -> str:
    """Where the file keeps its diffusion model. Raises unless ComfyUI loads that under the names that it has."""
    from comfy import model_detection

    file = Checkpoint(path)
    refuse_nunchaku(file)
    prefix = str(model_detection.unet_prefix_from_state_dict(file.entries))
    prefix = prefix if any(key.startswith(prefix) for key in file.entries) else ""
    shapes = {key: entry.shape for key, entry in file.entries.items() if key.startswith(prefix)}
    kind = comfyui.kind_without_scales(shapes)
    if kind and kind.is_renamed:
        raise CheckpointError(
            f"{path} is {kind.description}. ComfyUI renames and joins those while loading, and would lose the scales. "
            "Use ComfyUI's own file of this model, or make one with its nodes Load Diffusion Model and ModelSave."
        )
    if kind:
        raise CheckpointError(f"{path} is {kind.description}, not a diffusion model.")
    # Detection reads the shapes of matrices, but the values of some vectors.
    outline = {
        key.removeprefix(prefix): file.placeholder(key) if len(shape) > 1 else file.tensor(key).float()
        for key, shape in shapes.items()
        if not key.endswith(".comfy_quant")
    }
    if model_detection.model_config_from_unet(outline, "", metadata=file.metadata) is None:
        raise CheckpointError(f"{path} holds no diffusion model that this ComfyUI knows by its key names.")
    return prefix


def _log(path: str, format: str, reasons: list[str | None]) -> None:
    kept = Counter(filter(None, reasons))
    logger.info(
        "comfy-kitchen: %d of %d layers of %s are %s.%s",
        reasons.count(None),
        len(reasons),
        path,
        format,
        "".join(f" {count} in float: {reason}." for reason, count in kept.most_common()),
    )


def load_quantized(path: str, format: str, exclude: str = "", *, disable_dynamic: bool = False) -> Any:
    """A `ModelPatcher`. ComfyUI calls this again for a copy on another GPU, or for one without DynamicVRAM."""
    import comfy.sd
    import comfy.utils
    from comfy import model_management

    if format not in _formats():
        raise ValueError(f"format: this ComfyUI cannot run {format!r}. There are {', '.join(_formats())}.")
    reader = QuantizingReader(
        path,
        _model_prefix(path),
        format.removesuffix(_FAST),
        exclude=exclude.strip() or None,
        fp8_inputs=format.endswith(_FAST),
    )
    device = model_management.get_torch_device()
    if device.type == "cuda":
        model_management.free_memory(reader.working_bytes, device)
    else:
        device = torch.device("cpu")
    bar = comfy.utils.ProgressBar(1)

    def progress(done: int, total: int) -> None:
        model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    tensors, reasons = reader.read(device, progress)
    model = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=reader.metadata, disable_dynamic=disable_dynamic)
    if model is None:
        raise CheckpointError(f"ComfyUI does not know the model in {path} once it is {format}. Choose another format.")
    model.cached_patcher_init = (load_quantized, (path, format, exclude))
    _log(path, format, reasons)
    return model


class KitchenQuantizedLoader:
    DESCRIPTION = (
        "Loads a float or quantized diffusion model and quantizes the linear layers of its blocks on the way, "
        "a layer at a time. The file is not changed."
    )
    CATEGORY = "model/loaders"
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The quantized diffusion model. It takes LoRAs, and ModelSave writes it to a file.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        file = (
            "A safetensors file in models/diffusion_models, in float, FP8 or another of ComfyUI's formats. "
            "Names that start with checkpoints/ are all-in-one files, of which only the diffusion model is loaded."
        )
        format = (
            "int8 is the most exact, and the only fast one on an RTX 30. "
            "fp8 saves memory and computes in float. "
            "fp8_fast also casts inputs to FP8 without a scale: faster from RTX 40 on, but wrong where they are large. "
            "mxfp8 and nvfp4 are fast from RTX 50 on. The 4-bit formats halve the memory again, and lose visibly more."
        )
        exclude = (
            "Layers that stay in float: parts of their names, separated by commas, where * stands for any text. "
            "For example: double_blocks.0, *_mod"
        )
        return {
            "required": {
                "unet_name": (_files(), {"tooltip": file}),
                "format": (_formats(), {"default": _DEFAULT_FORMAT, "tooltip": format}),
                "exclude": ("STRING", {"default": "", "tooltip": exclude}),
            }
        }

    def load(self, unet_name: str, format: str = _DEFAULT_FORMAT, exclude: str = "") -> tuple[Any]:
        return (load_quantized(_path_of(unet_name), format, exclude),)
