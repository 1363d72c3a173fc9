"""The files that `from_pretrained` has found, read a tensor at a time."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable

import safetensors
import torch
from torch import Tensor

from comfy_kitchen.models import stored
from comfy_kitchen.models.header import PRIVATE_PREFIX, CheckpointError
from comfy_kitchen.tensor import QuantizedTensor


class Shards:
    """The codes and scales of one weight may lie in different files."""

    def __init__(self, files: Iterable[str]) -> None:
        self._pickled: dict[str, Tensor] = {}
        self._places: dict[str, tuple[str, str]] = {}
        for file in map(str, files):
            if file.endswith(".safetensors"):
                with safetensors.safe_open(file, "pt") as opened:
                    names = opened.keys()
            else:
                self._pickled |= (tensors := torch.load(file, "cpu", weights_only=True, mmap=True))
                names = list(tensors)
            self._places |= {name.removeprefix(PRIVATE_PREFIX): (file, name) for name in names}
        layers = {stored.layer_of(key) for key in self._places if key.rpartition(".")[2] == stored.CONFIG}
        self.quantized = {stored.key_in(layer, stored.WEIGHT) for layer in layers}
        # Of each quantized weight, the keys of its scales by what follows `weight_`.
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        self.keys = set(self._places)
        for key in self._places:
            layer, _, name = key.rpartition(".")
            if layer in layers and name.startswith(f"{stored.WEIGHT}_"):
                self._parts[layer][name.removeprefix(f"{stored.WEIGHT}_")] = key
            if layer in layers and name.startswith((f"{stored.WEIGHT}_", stored.CONFIG)):
                self.keys.remove(key)

    def tensor(self, key: str) -> Tensor:
        """From a mapping of its own, which goes with it. In a shared one, all pages that were read would stay."""
        file, name = self._places[key]
        if name in self._pickled:
            return self._pickled[name]
        with safetensors.safe_open(file, "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
        return tensor

    def quantized_weight(self, key: str, like: Tensor) -> QuantizedTensor:
        """In the shape and dtype of `like`, and still mapped from the files."""
        layer = stored.layer_of(key)
        try:
            config = json.loads(bytes(self.tensor(stored.key_in(layer, stored.CONFIG)).tolist()))
            parts = {name: self.tensor(part) for name, part in self._parts[layer].items()}
            weight = stored.from_stored(config, self.tensor(key), parts, like)
            empty: QuantizedTensor = weight.to("meta")  # type: ignore[assignment]
            shape = tuple(empty.layout_cls.dequantize(empty._qdata, empty.params).shape)
            if shape != stored.padded_shape(weight):
                raise ValueError(f"its shape is {shape}, and the module's {tuple(like.shape)}")
        except (ValueError, TypeError, RuntimeError, IndexError, AttributeError) as error:
            raise CheckpointError(f"{self._places[key][0]} has {key!r} in a form that does not fit: {error}") from None
        return weight
