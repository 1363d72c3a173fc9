"""Fills a module from a checkpoint, float or quantized, a tensor at a time."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from comfy_kitchen.models import stored
from comfy_kitchen.models.header import CheckpointError
from comfy_kitchen.models.modules import require_module
from comfy_kitchen.models.reader import Checkpoint, PathLike
from comfy_kitchen.runtime import devices
from comfy_kitchen.tensor import QuantizedTensor

_MAX_CONFIG_BYTES = 1 << 16
# ComfyUI quantizes the input by this. Here the input stays as it is, so the scale is only kept, for saving.
_INPUT_SCALE = "input_scale"


class _Source:
    """A checkpoint's tensors, with the parts of each quantized weight taken as one."""

    def __init__(self, path: PathLike, prefix: str) -> None:
        self._file, self._prefix = Checkpoint(path), prefix
        self.path = self._file.path
        self.keys = {key.removeprefix(prefix) for key in self._file.entries if key.startswith(prefix)}
        try:
            self.configs = self._read_configs()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{self.path} has a damaged description of a quantized layer: {error}") from None
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(self.keys):
            layer, _, name = key.rpartition(".")
            if layer in self.configs and name.startswith(f"{stored.WEIGHT}_"):
                self._parts[layer][name.removeprefix(f"{stored.WEIGHT}_")] = key
            if layer in self.configs and name.startswith((f"{stored.WEIGHT}_", stored.CONFIG)):
                self.keys.remove(key)

    def _read_configs(self) -> dict[str, dict[str, Any]]:
        old = json.loads(self._file.metadata.get(stored.OLD_CONFIGS, '{"layers": {}}'))["layers"]
        configs = {layer.removeprefix(self._prefix): dict(config) for layer, config in old.items()}
        for key in self.keys:
            if key.rpartition(".")[2] == stored.CONFIG:
                if self._file.entries[self._prefix + key].size > _MAX_CONFIG_BYTES:
                    raise ValueError(f"{key} has more than {_MAX_CONFIG_BYTES} bytes")
                configs[stored.layer_of(key)] = dict(json.loads(b"".join(self._file.chunks(self._prefix + key))))
        return configs

    def is_quantized(self, key: str) -> bool:
        return stored.is_weight(key) and stored.layer_of(key) in self.configs

    def placeholder(self, key: str) -> Tensor:
        return self._file.placeholder(self._prefix + key)

    def _build(self, key: str, like: Tensor, read: Callable[[str], Tensor]) -> Tensor:
        values, layer = read(self._prefix + key), stored.layer_of(key)
        if not self.is_quantized(key):
            return values
        parts = {name: read(self._prefix + part) for name, part in self._parts[layer].items()}
        return stored.from_stored(self.configs[layer], values, parts, like)

    def require_fit(self, key: str, like: Tensor) -> None:
        """Reads no values."""
        try:
            found, wanted = self._build(key, like, self._file.placeholder), tuple(like.shape)
            if isinstance(found, QuantizedTensor):
                wanted = (*wanted[:-2], *getattr(found.layout_cls, "get_padded_shape", tuple)(wanted[-2:]))
                found = found.layout_cls.dequantize(found._qdata, found.params)
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            raise CheckpointError(f"{self.path} has {key!r} in a form that does not fit the module: {error}") from None
        if found.shape != wanted:
            raise CheckpointError(f"{self.path} has {key!r} in shape {tuple(found.shape)}, and the module in {wanted}")

    def read(self, key: str, like: Tensor) -> Tensor:
        return self._build(key, like, self._file.tensor)


def _some(keys: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(keys)[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _replacement(old: Tensor, values: Tensor, device: torch.device | str) -> Tensor:
    if isinstance(values, QuantizedTensor):
        return nn.Parameter(values.to(device), False) if isinstance(old, nn.Parameter) else values.to(device)
    values = values.to(device, old.dtype)
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


@torch.no_grad()
def load_model(
    module: nn.Module,
    path: PathLike,
    *,
    prefix: str = "",
    strict: bool = True,
    device: torch.device | str | None = None,
) -> tuple[list[str], list[str]]:
    """Loads the tensors whose names start with `prefix`. Each gets the dtype and device of the one it replaces.

    Those on the meta device go to `device`, by default the CPU. Gives the keys that the file lacks and those that the
    module lacks; with `strict` there must be none. A file that does not fit is refused before anything changes.
    """
    require_module(module)
    device = devices.usable(device) or torch.device("cpu")
    source, tied = _Source(path, prefix), defaultdict(list)
    state = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    for key in source.keys & {stored.key_in(layer, _INPUT_SCALE) for layer in source.configs}:
        if key not in state and (weight := state.get(stored.key_in(stored.layer_of(key), stored.WEIGHT))) is not None:
            state[key] = torch.empty_like(source.placeholder(key), device=weight.device)
    for key, value in state.items():
        tied[id(value)].append(key)
    groups = [(next((key for key in keys if key in source.keys), None), keys) for keys in tied.values()]
    missing, unexpected = [keys[0] for key, keys in groups if key is None], sorted(source.keys - state.keys())
    if strict and (missing or unexpected):
        faults = [
            f"{who} lacks {_some(keys)}" for who, keys in (("the file", missing), ("the module", unexpected)) if keys
        ]
        raise CheckpointError(f"{source.path} does not fit the module: {'; '.join(faults)}")
    present = [(key, keys) for key, keys in groups if key is not None]
    for key, _ in present:
        source.require_fit(key, state[key])

    for key, keys in present:
        old, *_ = (state.pop(name) for name in keys)
        values = source.read(key, old)
        stays = not (old.is_meta or isinstance(old, QuantizedTensor) or source.is_quantized(key))
        new = old.copy_(values) if stays else _replacement(old, values, device if old.is_meta else old.device)
        for layer, _, name in (name.rpartition(".") for name in keys):
            owner = module.get_submodule(layer)
            setattr(owner, name, new) if hasattr(owner, name) else owner.register_buffer(name, new)
    return missing, unexpected
