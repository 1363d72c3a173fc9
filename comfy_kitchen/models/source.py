"""What a checkpoint holds under a prefix, with the parts of each quantized weight taken as one."""

from __future__ import annotations

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.models import stored
from comfy_kitchen.models.formats import outline
from comfy_kitchen.models.header import CheckpointError, require_small_json
from comfy_kitchen.models.reader import Checkpoint, PathLike
from comfy_kitchen.tensor import QuantizedTensor
from comfy_kitchen.tensor.registration import registered_formats

_MAX_CONFIG_BYTES = 1 << 16
_NIBBLES_PER_BYTE, _PROBE_SIDE = 2, 256
# ComfyUI's oldest FP8 files have this tensor at the model's root, and other names for the scales.
_SCALED_FP8, _OLD_SCALES = "scaled_fp8", {"scale_weight": "weight_scale", "scale_input": stored.INPUT_SCALE}
# What ComfyUI, GPTQ, AWQ, bitsandbytes, quanto and compressed-tensors put beside a weight or in its place.
_QUANTIZER_KEY = re.compile(
    r"(?:^|\.)(scale_weight|pre_quant_scale|qweight|qzeros|SCB|weight_(scale\w*|packed|zero_point|s_rel|s_channel)"
    r"|weight\.(absmax|quant_map|quant_state\.\w+|_data|_scale))$"
)
_OTHER_SCALE = re.compile(r"(?!.*(input|output|act|[qkv]_scale)).*scale", re.IGNORECASE)


def _is_fp8(dtype: str) -> bool:
    return dtype.startswith("F8")


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in (first, second)))


def refuse_nunchaku(file: Checkpoint, prefix: str = "") -> None:
    for name in file.entries:
        layer, _, last = name.rpartition(".")
        if last == "wscales" and name.startswith(prefix) and stored.key_in(layer, "qweight") in file.entries:
            raise CheckpointError(
                f"{file.path} is a file of Nunchaku, as {name!r} shows. Its codes and scales are in the order of "
                "Nunchaku's own kernels, which is not ComfyUI's format svdquant_w4a4. "
                "Run it with Nunchaku, or start from the float model."
            )


class Source:
    def __init__(self, path: PathLike | Checkpoint, prefix: str) -> None:
        self._file, self._prefix = path if isinstance(path, Checkpoint) else Checkpoint(path), prefix
        refuse_nunchaku(self._file, prefix)
        self.path, self.metadata = self._file.path, self._file.metadata
        # The file's own name for each key.
        self.names = {self._key(name): name for name in self._file.entries if name.startswith(prefix)}
        try:
            self.configs = self._read_configs()
        except CheckpointError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{self.path} has a damaged description of a quantized layer: {error}") from None
        # The scales of weights that a scaled_fp8 file has in 16 or 32 bits.
        self.factors: dict[str, str] = {}
        self._read_scaled_fp8()
        self.keys = set(self.names)
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.names:
            layer, _, name = key.rpartition(".")
            if layer in self.configs and name.startswith(f"{stored.WEIGHT}_"):
                self._parts[layer][name.removeprefix(f"{stored.WEIGHT}_")] = key
            if layer in self.configs and name.startswith((f"{stored.WEIGHT}_", stored.CONFIG)):
                self.keys.remove(key)

    def _key(self, name: str) -> str:
        return stored.plain_key(name.removeprefix(self._prefix))

    def _read_configs(self) -> dict[str, dict[str, Any]]:
        text = self._file.metadata.get(stored.OLD_CONFIGS, '{"layers": {}}').encode()
        require_small_json(self.path, io.BytesIO(text), len(text))
        configs = {}
        for layer, config in json.loads(text)["layers"].items():
            # These names may lack the prefix that the tensors have.
            name = stored.key_in(layer, stored.WEIGHT)
            if name.startswith(self._prefix) or name not in self._file.entries:
                configs[stored.layer_of(self._key(name))] = (
                    {"format": config} if isinstance(config, str) else {**config}
                )
        for key, name in self.names.items():
            layer, _, last = key.rpartition(".")
            if last == stored.CONFIG:
                if self._file.entries[name].size > _MAX_CONFIG_BYTES:
                    raise ValueError(f"{key} has more than {_MAX_CONFIG_BYTES} bytes")
                config, old = {**json.loads(b"".join(self._file.chunks(name)))}, configs.get(layer, {})
                if old.get(stored.FULL_PRECISION) and old.get("format") == config.get("format"):
                    config[stored.FULL_PRECISION] = True
                configs[layer] = config
        return configs

    def _read_scaled_fp8(self) -> None:
        entries = self._file.entries
        roots = {stored.layer_of(name): name for name in entries if name.rpartition(".")[2] == _SCALED_FP8}
        for key, name in list(self.names.items()) if roots else ():
            layer, _, last = key.rpartition(".")
            weight, root = stored.key_in(layer, stored.WEIGHT), stored.layer_of(name)
            if last == _SCALED_FP8:
                del self.names[key]
            if last not in _OLD_SCALES or weight not in self.names:
                continue
            while root and root not in roots:
                root = stored.layer_of(root)
            if root not in roots:
                continue
            del self.names[key]
            dtype = entries[self.names[weight]].dtype
            if dtype in ("F16", "BF16", "F32"):
                if last == "scale_weight":
                    self.factors[weight] = name
                continue
            self.names[stored.key_in(layer, _OLD_SCALES[last])] = name
            if last == "scale_weight":
                # A marker of two elements asks for float inputs.
                flag, marker = entries[roots[root]].shape == (2,), entries[roots[root]].dtype
                is_e5m2 = (dtype if _is_fp8(dtype) else marker) == "F8_E5M2"
                config = {"format": "float8_e5m2" if is_e5m2 else "float8_e4m3fn", stored.FULL_PRECISION: flag}
                self.configs.setdefault(layer, config)

    def is_quantized(self, key: str) -> bool:
        return stored.is_weight(key) and stored.layer_of(key) in self.configs

    def is_full_precision(self, key: str) -> bool:
        return self.is_quantized(key) and bool(self.configs[stored.layer_of(key)].get(stored.FULL_PRECISION))

    def bytes_beside(self, key: str) -> int:
        """Those of a quantized weight's scales."""
        return sum(self._file.entries[self.names[part]].size for part in self._parts[stored.layer_of(key)].values())

    def config_of(self, key: str) -> dict[str, Any]:
        config = self.configs[stored.layer_of(key)]
        return {**config["params"], **config} if isinstance(config.get("params"), dict) else config

    def shape(self, key: str) -> tuple[int, ...]:
        """A file has the shape of the codes, which are narrower than their values if they are packed."""
        shape = self._file.entries[self.names[key]].shape
        if not self.is_quantized(key):
            return shape
        config, codes = self.config_of(key), self.placeholder(key)
        if recorded := config.get(stored.SHAPE):
            # Padding only adds to the codes, and a byte has at most 8 of them.
            counts = isinstance(recorded, list) and all(type(extent) is int and extent > 0 for extent in recorded)
            if not counts or math.prod(recorded) > 8 * codes.nbytes:
                raise CheckpointError(
                    f"{self.path} gives {key!r} a shape that its codes do not have: {recorded!r:.100}"
                )
            return tuple(recorded)
        name = config.get("format")
        if not isinstance(name, str) or (found := registered_formats().get(name)) is None:
            raise CheckpointError(f"{self.path} has {key!r} in a format that is unknown: {name!r:.100}")
        if not found.format.is_packed or len(shape) < 2 or 0 in shape:
            return shape
        if found.format.needs_calibration:
            rows = getattr(found.layout, "get_out_features_from_storage", len)(codes)
            return rows, codes.nbytes * _NIBBLES_PER_BYTE // rows
        rows, columns = (math.lcm(multiple, _PROBE_SIDE) for multiple in found.format.multiples)
        return *shape[:-1], shape[-1] * columns // outline((rows, columns), torch.float32, found)._qdata.shape[-1]

    def placeholder(self, key: str) -> Tensor:
        return self._file.placeholder(self.names[key])

    def tensor(self, key: str) -> Tensor:
        """As it is stored."""
        return self._file.tensor(self.names[key])

    def _build(self, key: str, like: Tensor, read: Callable[[str], Tensor]) -> Tensor:
        values, layer = read(self.names[key]), stored.layer_of(key)
        if key in self.factors:
            return values.float() * read(self.factors[key]).float().reshape(())
        if not self.is_quantized(key):
            return values
        parts = {name: read(self.names[part]) for name, part in self._parts[layer].items()}
        return stored.from_stored(self.configs[layer], values, parts, like)

    def read(self, key: str, like: Tensor, room: Tensor | None = None) -> Tensor:
        """`room` is bytes on the CPU to read its values or codes into, in place of new ones."""
        return self._build(key, like, lambda name: self._file.tensor(name, room if name == self.names[key] else None))

    def outline(self, key: str, like: Tensor) -> Tensor:
        """What `read` would give, without its values."""
        return self._build(key, like, self._file.placeholder)

    def fitted(self, key: str, like: Tensor) -> Tensor:
        """The outline. Raises if that cannot take the place of `like`."""
        try:
            found = dequantized = self.outline(key, like)
            wanted = tuple(like.shape)
            if isinstance(found, QuantizedTensor):
                wanted, dequantized = (
                    stored.padded_shape(found),
                    found.layout_cls.dequantize(found._qdata, found.params),
                )
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            raise CheckpointError(f"{self.path} has {key!r} in a form that does not fit the module: {error}") from None
        if dequantized.shape != wanted or (wanted != like.shape and self._has_values_in_padding(key, like)):
            shapes = f"in shape {tuple(dequantized.shape)}, and the module in {tuple(like.shape)}"
            raise CheckpointError(f"{self.path} has {key!r} {shapes}")
        # Masks and positions are buffers, and are saved in all sorts of dtypes.
        is_learned = isinstance(like, torch.nn.Parameter) or stored.is_weight(key)
        is_other_kind = found.is_floating_point() != like.is_floating_point()
        if (is_learned and is_other_kind and not like.is_complex()) or (found.is_complex() and not like.is_complex()):
            raise CheckpointError(
                f"{self.path} has {key!r} as {found.dtype}, and the module as {like.dtype}. "
                "Codes are read only with a comfy_quant entry that gives their format."
            )
        return found

    def _has_values_in_padding(self, key: str, like: Tensor) -> bool:
        """Where a file does not record the shape, only this tells a larger weight from a padded one."""
        if stored.SHAPE in self.configs[stored.layer_of(key)]:
            return False
        weight: Any = self.read(key, torch.empty(like.shape, dtype=torch.float32, device="meta"))
        values, (rows, columns) = weight.layout_cls.dequantize(weight._qdata, weight.params), like.shape[-2:]
        return bool(values[..., rows:, :].any() or values[..., columns:].any())

    def refuse_stray_scales(self, wanted: Collection[str], unused: Collection[str]) -> None:
        """A tensor means something else without its scales, so those cannot be left out as other keys can."""
        layers = {stored.layer_of(key) for key in wanted if stored.is_weight(key)}
        fp8 = {key for key in wanted if key in self.keys and not self.is_quantized(key)}
        fp8 = {key for key in fp8 if _is_fp8(self._file.entries[self.names[key]].dtype)}
        fp8_owners = fp8 | {stored.layer_of(key) for key in fp8 if stored.is_weight(key)}
        for key in unused:
            known, (layer, _, name) = _QUANTIZER_KEY.search(key), key.rpartition(".")
            scales_fp8 = key.rpartition("_scale")[0] in fp8 or (layer in fp8_owners and _OTHER_SCALE.match(name))
            if scales_fp8 or (known and key[: known.start()] in layers):
                raise CheckpointError(
                    f"{self.path} has {key!r}, which belongs to a quantization that cannot be read here: "
                    "its layer would be wrong without it. Load the float model, or a file in one of ComfyUI's formats."
                )

    def are_equal(self, first: str, second: str, like: Tensor) -> bool:
        one, other = self.read(first, like), self.read(second, like)
        if isinstance(one, QuantizedTensor) and isinstance(other, QuantizedTensor):
            ours, theirs = (stored.to_stored(stored.WEIGHT, weight) for weight in (one, other))
            return ours.keys() == theirs.keys() and all(_same_bytes(ours[name], theirs[name]) for name in ours)
        if isinstance(one, QuantizedTensor) or isinstance(other, QuantizedTensor):
            return False
        return _same_bytes(one.to(like.dtype), other.to(like.dtype))
