"""A diffusers model from ComfyUI's file of it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from comfy_kitchen.models import families, inputs, stored
from comfy_kitchen.models.families import Joined
from comfy_kitchen.models.header import CheckpointError
from comfy_kitchen.models.loading import load_model
from comfy_kitchen.models.reader import Checkpoint, PathLike
from comfy_kitchen.models.source import Source
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.rows import take_rows

# What ComfyUI keeps among a model's tensors that is no weight.
_NO_WEIGHTS = (families.ZERO_TIMESTEP, "model_sampling.")


def _place(root: nn.Module, key: str, tensor: Tensor, is_linear: bool = False) -> None:
    *path, name = key.split(".")
    for depth, part in enumerate(path, 1):
        if not hasattr(root, part):
            is_layer = is_linear and depth == len(path)
            root.add_module(part, nn.Linear(1, 1, bias=False, device="meta") if is_layer else nn.Module())
        root = root.get_submodule(part)
    root.register_parameter(name, nn.Parameter(tensor, requires_grad=False))


def _fused_twin(model: Any, keys: Mapping[str, Joined], dtype: torch.dtype) -> nn.Module:
    """An empty module with the names and shapes that the file should have, for `load_model` to check and fill."""
    twin, in_float32 = nn.Module(), set(model._keep_in_fp32_modules or ())
    for key, (parts, _) in keys.items():
        likes = [model.get_parameter(part) for part in parts]
        shape = sum(map(len, likes)), *likes[0].shape[1:]
        own_dtype = dtype if in_float32.isdisjoint(parts[0].split(".")) else torch.float32
        is_linear = isinstance(model.get_submodule(stored.layer_of(parts[0])), nn.Linear)
        _place(twin, key, torch.empty(shape, dtype=own_dtype, device="meta"), is_linear)
    return twin


def _split(whole: Tensor, heights: list[int], is_swapped: bool) -> list[Tensor | None]:
    if len(heights) == 1 and not is_swapped:
        return [whole]
    edges, half = itertools.pairwise([0, *itertools.accumulate(heights)]), len(whole) // 2
    parts = [[range(half, len(whole)), range(half)]] if is_swapped else [[range(*edge)] for edge in edges]
    if isinstance(whole, QuantizedTensor):
        return [take_rows(whole, spans) for spans in parts]
    return [torch.cat([whole[span.start : span.stop] for span in spans]) for spans in parts]


def _hand_over(twin: nn.Module, model: nn.Module, key: str, joined: Joined, source: Source) -> None:
    layer, _, name = key.rpartition(".")
    fused, heights = twin.get_submodule(layer), [len(model.get_parameter(part)) for part in joined.parts]
    whole, rules = getattr(fused, name), inputs.rules_of(fused)
    delattr(fused, name)  # frees it once it is split
    for part, values in zip(joined.parts, _split(whole.detach(), heights, joined.is_swapped), strict=True):
        if values is None:
            raise CheckpointError(f"{source.path} has {key!r} in a layout whose rows cannot be taken apart")
        owner, attribute = model.get_submodule(stored.layer_of(part)), part.rpartition(".")[2]
        setattr(owner, attribute, nn.Parameter(values, requires_grad=not isinstance(values, QuantizedTensor)))
        if rules and name == stored.WEIGHT:
            inputs.set_rules(owner, rules.full_precision, rules.scales)


@torch.no_grad()
def from_comfyui(
    path: PathLike, *, dtype: torch.dtype = torch.bfloat16, device: torch.device | str | None = None
) -> Any:
    """Builds diffusers' model from ComfyUI's file of Flux, Wan, Qwen-Image or Z-Image. No code or scale changes.

    Args:
        path: A safetensors file, quantized or not. Of an all-in-one checkpoint, only the diffusion model is read.
        dtype: What the model computes in. The layers that diffusers keeps in float32 have that.
        device: Where the model goes. By default the CPU.

    Returns:
        The transformer in eval mode, with a config that is derived from the file's shapes.
    """
    import diffusers
    from accelerate import init_empty_weights

    if dtype not in FLOATS:
        raise ValueError(f"dtype: must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    device, file = devices.usable(device) or torch.device("cpu"), Checkpoint(path)
    if (found := families.in_comfyui(file.entries)) is None:
        if families.in_diffusers(file.entries):
            raise CheckpointError(f"{file.path} has diffusers' key names. Build the model, and call load_model.")
        raise CheckpointError(f"{file.path} is not ComfyUI's file of one of these models: {families.NAMES}")
    family, prefix = found
    source = Source(file, prefix)
    config = family.config_of({key: source.shape(key) for key in source.keys}, file.path)
    with init_empty_weights(include_buffers=False):
        model = getattr(diffusers, config.pop("_class_name"))(**config)
    keys = {
        key if key in source.keys else families.original_key(key): joined
        for key, joined in family.comfyui_keys(model.state_dict()).items()
    }
    twin = _fused_twin(model, keys, dtype)
    for key in source.keys:
        if key.startswith(_NO_WEIGHTS):
            _place(twin, key, source.placeholder(key))
    load_model(twin, path, prefix=prefix, device=device)
    for key, joined in keys.items():
        _hand_over(twin, model, key, joined, source)
    return model.to(device).eval()
