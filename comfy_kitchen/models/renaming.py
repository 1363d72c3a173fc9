"""A diffusers checkpoint, read as if it were ComfyUI's file of the same model."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.models import families
from comfy_kitchen.models.dequantized import Dequantized, Origin
from comfy_kitchen.models.families import ZERO_TIMESTEP, Family, Joined
from comfy_kitchen.models.header import DTYPES, CheckpointError, Entry
from comfy_kitchen.tensor import Format

# Wan's older folders have this norm, which no model uses.
_UNUSED = re.compile(r"blocks\.\d+\.attn2\.norm_added_q\.weight")
# This only bounds the positions, and ComfyUI has no such bound.
_FREE_SETTINGS = {"axes_lens"}


def _read_config(path: Path) -> Mapping[str, Any]:
    """Empty if the folder has none of diffusers'."""
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    return config if isinstance(config, dict) and "_class_name" in config else {}


class Renamed(Dequantized):
    """Its tensors have ComfyUI's names, and the projections that ComfyUI fuses are one."""

    def __init__(self, source: Dequantized, family: Family) -> None:
        self._original = source
        self.path, self.files, self.metadata = source.path, source.files, source.metadata
        self._joined = {families.original_key(key): item for key, item in family.comfyui_keys(source.entries).items()}
        placed = {part for joined in self._joined.values() for part in joined.parts}
        if strays := [key for key in source.entries if key not in placed and not _UNUSED.fullmatch(key)]:
            raise CheckpointError(f"{self.path} has {strays[0]!r}, which ComfyUI's {family.name} has no place for")
        if missing := placed - source.entries.keys():
            raise CheckpointError(f"{self.path} lacks {min(missing)!r}, which {family.name} needs")
        self.entries = {key: self._joined_entry(joined) for key, joined in self._joined.items()}
        self.origins = {key: origin for key, item in self._joined.items() if (origin := self._joined_origin(item))}
        config = _read_config(config_path := self.path.parent / "config.json")
        if config.get("zero_cond_t"):
            self.entries[ZERO_TIMESTEP] = Entry(self.path, "F32", (0,), 0, 0)
            self._joined[ZERO_TIMESTEP] = Joined((), False)
        shapes = {key: entry.shape for key, entry in self.entries.items()}
        for name, assumed in family.config_of(shapes, self.path).items():
            if config.get(name) not in (None, assumed) and name not in _FREE_SETTINGS:
                raise CheckpointError(
                    f"{config_path} sets {name} to {config[name]!r}, but ComfyUI would run the file with {assumed!r}"
                )

    def _joined_entry(self, joined: Joined) -> Entry:
        first, *others = entries = [self._original.entries[part] for part in joined.parts]
        if not (others or joined.is_swapped):
            return first
        if not all(entry.shape and entry.shape[1:] == first.shape[1:] and entry.dtype in DTYPES for entry in entries):
            found = " and ".join(f"{entry.dtype} {entry.shape}" for entry in entries)
            raise CheckpointError(f"{self.path} has {', '.join(joined.parts)} in forms that do not join: {found}")
        code = first.dtype if all(entry.dtype == first.dtype for entry in others) else "F32"
        shape = (sum(entry.shape[0] for entry in entries), *first.shape[1:])
        return first._replace(dtype=code, shape=shape, size=math.prod(shape) * DTYPES[code].itemsize)

    def _joined_origin(self, joined: Joined) -> Origin | None:
        origins, entries = self._original.origins, self._original.entries
        formats = [origins[part].format for part in joined.parts if part in origins]
        size = sum((origins.get(part) or entries[part]).size for part in joined.parts)
        return Origin(formats[0], size) if formats else None

    def _only_renamed(self, key: str) -> str | None:
        """The source's key of a tensor that is neither fused nor swapped."""
        parts, is_swapped = self._joined[key]
        return parts[0] if len(parts) == 1 and not is_swapped else None

    def placeholder(self, key: str) -> Tensor:
        if part := self._only_renamed(key):
            return self._original.placeholder(part)
        dtype = torch.float32 if key in self.origins else DTYPES[self.entries[key].dtype]
        return torch.empty(self.entries[key].shape, dtype=dtype, device="meta")

    def room_bytes(self, key: str) -> int:
        return self._original.room_bytes(part) if (part := self._only_renamed(key)) else self.placeholder(key).nbytes

    def tensor(self, key: str, room: Tensor | None = None, device: torch.device | None = None) -> Tensor:
        if part := self._only_renamed(key):
            return self._original.tensor(part, room, device)
        (parts, is_swapped), like = self._joined[key], self.placeholder(key)
        if not parts:
            return torch.empty_like(like, device="cpu")
        values = torch.empty_like(like, device="cpu") if room is None else room[: like.nbytes].view(like.dtype)
        values, heights = values.view(like.shape), [self._original.entries[part].shape[0] for part in parts]
        for part, rows in zip(parts, values.split(heights), strict=True):
            rows.copy_(self._original.tensor(part, device=device))
        return values.roll(len(values) // 2, 0) if is_swapped else values

    def copy(self, key: str) -> Tensor:
        return self.tensor(key).to(DTYPES[self.entries[key].dtype])

    def chunks(self, key: str) -> Iterator[Any]:
        parts, is_swapped = self._joined[key]
        if is_swapped or any(self._original.entries[part].dtype != self.entries[key].dtype for part in parts):
            yield self.copy(key).view(-1).view(torch.uint8).numpy().data
        else:
            for part in parts:
                yield from self._original.chunks(part)

    def has_format(self, key: str, format: Format) -> bool:
        """Parts may differ in the scales that all rows share, so a fused layer is quantized again."""
        return bool((part := self._only_renamed(key)) and self._original.has_format(part, format))

    def recoded(self, key: str, name: str, fp8_inputs: bool, is_outline: bool = False) -> dict[str, Tensor]:
        return self._original.recoded(self._joined[key].parts[0], name, fp8_inputs, is_outline)

    def can_stay(self, key: str) -> bool:
        return False


def needs_renaming(keys: Collection[str]) -> bool:
    """Whether `with_comfyui_names` would give ComfyUI a model that it does not find in these keys."""
    return bool(families.in_diffusers(keys)) and not families.in_comfyui(keys)


def with_comfyui_names(source: Dequantized) -> Dequantized:
    family = families.in_diffusers(source.entries)
    # Qwen-Image has the same names in both, so this may be ComfyUI's file of it.
    if family and ZERO_TIMESTEP not in source.entries:
        return Renamed(source, family)
    if families.in_comfyui(source.entries):
        return source
    raise ValueError(f"for_comfyui: {source.path} is none of the models that can be renamed: {families.NAMES}")
