"""The pairs of factors in a LoRA file or state dict, as kohya, ComfyUI, diffusers and peft name and scale them."""

from __future__ import annotations

import json
import math
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from comfy_kitchen.adapters.carrying import Factors
from comfy_kitchen.models.header import CheckpointError
from comfy_kitchen.models.reader import Checkpoint, PathLike

# peft may put an adapter's name after A and B.
_FACTOR = re.compile(
    r"(?P<stem>.+?)(?:(?:\.lora_|[._]lora\.|\.lora_linear_layer\.)(?P<side>up|down)\.weight"
    r"|\.lora_(?P<letter>[AB])(?:(?:\.[^.]+)?\.weight)?)"
)
# With one of these, a layer's factors mean something else than their product.
_NOT_PLAIN = re.compile(r"(.+?)\.(dora_scale|lora_magnitude_vector|lora_mid|reshape_weight)(?:\..+)?")
_DIFFUSERS_CONFIG, _PEFT_CONFIG = "lora_adapter_metadata", "adapter_config.json"


def _parsed(text: str | bytes, where: Path) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"the LoRA's settings in {where} are not JSON: {error}") from None
    if not isinstance(config, dict):
        raise CheckpointError(f"the LoRA's settings in {where} are no JSON object")
    return config


def _read(source: PathLike | Mapping[str, Tensor]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The tensors, and peft's settings. diffusers puts a component's name before each of those."""
    if isinstance(source, Mapping):
        return source, {}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source: must be a path or a state dict, not {type(source).__name__}")
    file = Checkpoint(source)
    tensors, beside = {key: file.tensor(key) for key in file.entries}, file.path.with_name(_PEFT_CONFIG)
    if _DIFFUSERS_CONFIG in file.metadata:
        return tensors, _parsed(file.metadata[_DIFFUSERS_CONFIG], file.path)
    is_pefts = file.path.name.startswith("adapter_model.") and beside.is_file()
    return tensors, _parsed(beside.read_bytes(), beside) if is_pefts else {}


def _scale(stem: str, rank: int, alpha: Any, config: Mapping[str, Any]) -> float:
    """NaN if alpha is no number."""
    component = stem.partition(".")[0]

    def setting(name: str) -> Any:
        return config.get(f"{component}.{name}", config.get(name))

    if alpha is None:
        patterns = (setting("alpha_pattern") or {}).items()
        found = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", stem))
        alpha = next(found, setting("lora_alpha"))
    if alpha is None:
        return 1.0
    if not (alpha.numel() == 1 if isinstance(alpha, Tensor) else isinstance(alpha, numbers.Real)):
        return math.nan
    return float(alpha) / (math.sqrt(rank) if setting("use_rslora") else rank)


def read_lora(
    source: PathLike | Mapping[str, Tensor], alpha: float | None
) -> tuple[dict[str, Factors], dict[str, str]]:
    """The factors by their layer's name in the file, and the reason for each layer or key that gives none."""
    tensors, config = _read(source)
    pairs: dict[str, tuple[list[Tensor], list[Tensor]]] = {}
    others = []
    for key, tensor in tensors.items():
        if not isinstance(key, str):
            raise TypeError(f"source: its keys must be str, not {type(key).__name__}")
        if (match := _FACTOR.fullmatch(key)) and isinstance(tensor, Tensor):
            is_down = (match["side"] or match["letter"]) in ("down", "A")
            pairs.setdefault(match["stem"], ([], []))[is_down].append(tensor.detach())
        else:
            others.append(key)
    found, skipped = {}, {}
    for key in others:
        if (match := _NOT_PLAIN.fullmatch(key)) and match[1] in pairs:
            skipped[match[1]] = f"it has {match[2]}, so it is no plain LoRA"
        elif not (key.endswith(".alpha") and key.removesuffix(".alpha") in pairs):
            skipped[key] = "it is no factor of a plain LoRA"
    for stem, (ups, downs) in pairs.items():
        if stem in skipped:
            continue
        if not len(ups) == len(downs) == 1:
            skipped[stem] = f"it has {len(ups)} up and {len(downs)} down factors, not one of each"
            continue
        # Some trainers store a linear layer as a 1x1 convolution.
        up, down = (x.flatten(1) if x.ndim > 2 and x.shape[2:].numel() == 1 else x for x in (*ups, *downs))
        if not (down.ndim and down.numel()):
            skipped[stem] = "its factors are empty"
        elif math.isfinite(scale := _scale(stem, len(down), tensors.get(f"{stem}.alpha", alpha), config)):
            found[stem] = Factors(up, down, scale)
        else:
            skipped[stem] = "its alpha is not one finite number"
    return found, skipped
