"""Any checkpoint as a float one: FP8, the registered formats and GGUF are decoded a tensor at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.models import stored
from comfy_kitchen.models.gguf_file import GGUFFile
from comfy_kitchen.models.header import DTYPES, CheckpointError, Entry
from comfy_kitchen.models.reader import Checkpoint
from comfy_kitchen.models.source import Source
from comfy_kitchen.tensor import Format, QuantizedTensor
from comfy_kitchen.tensor.registration import registered_formats

_FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
# What GPTQ, AWQ and compressed-tensors have in place of a weight.
_PACKED = (".qweight", ".weight_packed")
_OF_INPUTS = (stored.INPUT_SCALE, stored.PRE_QUANT_SCALE)


class Origin(NamedTuple):
    """How the file holds a quantized tensor."""

    format: str
    size: int  # with its scales


class Dequantized:
    """Reads like a `Checkpoint` of what `file` has under `prefix`.

    A quantized tensor is copied as bfloat16, which holds every FP8 value and is much finer than the steps between
    scaled codes. `tensor` gives it in float32, so that quantizing it again does not round it a third time.
    """

    def __init__(self, file: Checkpoint, prefix: str = "") -> None:
        self._file, self._source = file, Source(file, prefix)
        self.path, self.files = file.path, file.files
        self.metadata = {name: text for name, text in file.metadata.items() if name != stored.OLD_CONFIGS}
        source = self._source
        of_inputs = {stored.key_in(layer, name) for layer in source.configs for name in _OF_INPUTS}
        self._names = {key: name for key, name in source.names.items() if key in source.keys and key not in of_inputs}
        self.entries: dict[str, Entry] = {key: file.entries[name] for key, name in self._names.items()}
        self._refuse_unreadable()
        self.origins = {key: origin for key in self.entries if (origin := self._origin(key))}
        self._decoded = self.origins.keys() | source.factors.keys()
        for key in self._decoded:
            shape = source.shape(key)
            self.entries[key] = self.entries[key]._replace(dtype="BF16", shape=shape, size=2 * math.prod(shape))
        for key in filter(source.is_quantized, self.entries):
            source.fitted(key, self.placeholder(key))

    def refuse(self, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is already quantized, as {evidence}, in a way that cannot be read here. "
            "Start from the float model, or from a file in FP8, GGUF or one of ComfyUI's formats."
        )

    def _refuse_unreadable(self) -> None:
        source, formats = self._source, registered_formats()
        if packed := next((key for key in self.entries if key.endswith(_PACKED)), None):
            raise self.refuse(f"{packed!r} shows")
        for key in filter(source.is_quantized, self.entries):
            config = self._source.config_of(key)
            if not isinstance(name := config.get("format"), str) or name not in formats:
                raise self.refuse(f"{key!r} is {name!r:.100}")
            if config.get("act_unsigned"):
                raise self.refuse(f"{key!r} has a bias that is made for quantized inputs")
        matrices = {key: entry for key, entry in self.entries.items() if stored.is_weight(key) and len(entry.shape) > 1}
        bare = [key for key, entry in matrices.items() if entry.dtype in ("I8", "U8") and not source.is_quantized(key)]
        if 2 * len(bare) > len(matrices):
            raise self.refuse(f"{bare[0]!r} is {DTYPES[matrices[bare[0]].dtype]}")
        source.refuse_stray_scales(matrices, [key for key in self.entries if key not in matrices])

    def _origin(self, key: str) -> Origin | None:
        entry = self.entries[key]
        if self._source.is_quantized(key):
            return Origin(self._source.config_of(key)["format"], entry.size + self._source.bytes_beside(key))
        if entry.dtype in _FP8:
            return Origin(_FP8[entry.dtype], entry.size)
        is_ggml = isinstance(self._file, GGUFFile) and entry.dtype not in DTYPES
        return Origin(f"GGUF {entry.dtype}", entry.size) if is_ggml else None

    def placeholder(self, key: str) -> Tensor:
        """What `tensor` gives, without its values."""
        if key in self._decoded:
            return torch.empty(self.entries[key].shape, dtype=torch.float32, device="meta")
        return self._source.placeholder(key)

    def room_bytes(self, key: str) -> int:
        """What `tensor` needs of its `room`."""
        return self._source.placeholder(key).nbytes

    def tensor(self, key: str, room: Tensor | None = None, device: torch.device | None = None) -> Tensor:
        """What the layer multiplies its input by. Codes are decoded on `device` and stay there, unless it is full."""
        weight = self._source.read(key, self.placeholder(key), room)
        if key not in self._decoded:
            return weight
        with suppress(torch.OutOfMemoryError):
            return self._values(key, weight.to(device or weight.device))
        return self._values(key, weight)

    def _values(self, key: str, weight: Tensor) -> Tensor:
        values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight.float()
        if (smoothing := self._beside(key, stored.PRE_QUANT_SCALE)) is None:
            return values
        if smoothing.numel() not in (1, values.shape[-1]):
            raise CheckpointError(f"{self.path} has a {stored.PRE_QUANT_SCALE} that does not fit the inputs of {key!r}")
        return values * smoothing.reshape(-1).to(values.device)

    def copy(self, key: str) -> Tensor:
        """As `entries` describes it."""
        return self.tensor(key).bfloat16() if key in self._decoded else self.tensor(key)

    def chunks(self, key: str) -> Iterator[Any]:
        """The bytes of `copy`."""
        if key in self._decoded:
            yield self.copy(key).contiguous().view(-1).view(torch.uint8).numpy().data
        else:
            yield from self._file.chunks(self._names[key])

    def _beside(self, key: str, name: str) -> Tensor | None:
        beside = stored.key_in(stored.layer_of(key), name)
        is_there = self._source.is_quantized(key) and beside in self._source.keys
        return self._source.tensor(beside).float() if is_there else None

    def has_format(self, key: str, format: Format) -> bool:
        """Whether `recoded` can stand for quantizing it."""
        is_alike = key in self.origins and self.origins[key].format == format.name
        return is_alike and self._beside(key, stored.PRE_QUANT_SCALE) is None

    def _codes(self, key: str, is_outline: bool) -> Tensor:
        return (self._source.outline if is_outline else self._source.read)(key, self.placeholder(key))

    def recoded(self, key: str, name: str, fp8_inputs: bool, is_outline: bool = False) -> dict[str, Tensor]:
        """The tensors, under the key `name`, of a layer that keeps its codes and the calibrated scale of its input."""
        weight, format = self._codes(key, is_outline), registered_formats()[self.origins[key].format].format
        if not isinstance(weight, QuantizedTensor):
            scale = torch.ones((), dtype=torch.float32, device=weight.device)
            weight = stored.from_stored({"format": format.name}, weight, {"scale": scale}, self.placeholder(key))
        input_scale, full_precision = self._beside(key, stored.INPUT_SCALE), self._source.is_full_precision(key)
        if format.clips_inputs:
            # Files that were never calibrated have a scale of 1.
            input_scale = None if input_scale is None or bool((input_scale == 1).all()) else input_scale
            full_precision = not fp8_inputs and (full_precision or input_scale is None)
        parts = stored.to_stored(name, weight, full_precision=full_precision)
        if input_scale is not None:
            parts[stored.key_in(stored.layer_of(name), stored.INPUT_SCALE)] = input_scale
        return parts

    def can_stay(self, key: str) -> bool:
        """Whether safetensors can hold it as it is quantized now."""
        return key in self.origins and self.origins[key].format in registered_formats()

    def unchanged(self, key: str, name: str, is_outline: bool = False) -> dict[str, Tensor]:
        """The tensors, under the key `name`, of a layer that stays as it is."""
        weight = self._codes(key, is_outline)
        if not isinstance(weight, QuantizedTensor):
            return {name: weight}
        scales = {stored.key_in(stored.layer_of(name), last): self._beside(key, last) for last in _OF_INPUTS}
        parts = stored.to_stored(name, weight, full_precision=self._source.is_full_precision(key))
        return parts | {scale_key: scale for scale_key, scale in scales.items() if scale is not None}
