"""A GGUF file as a checkpoint. The gguf package reads its header and decodes its blocks."""

from __future__ import annotations

import importlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comfy_kitchen.models.header import DTYPES, CheckpointError, Entry, require_few_tensors, require_within_limits
from comfy_kitchen.models.reader import Checkpoint, PathLike
from comfy_kitchen.ops.common.chunking import CPU_BLOCK, chunks

_MAGIC, _TYPE_BYTES = b"GGUF", 4
_MAX_ARRAY = 1_000_000  # the longest are tokenizers' lists of merges
# ComfyUI's converter reshapes a tensor whose rows are no whole blocks, or that has over four axes, and notes it here.
_SHAPE_FIELD = "comfy.gguf.orig_shape."
_OWN_FIELDS = ("GGUF.", "general.", "tokenizer.", "comfy.gguf.")
_LLAMA_CPP_KEYS = ("token_embd.", "blk.", "enc.blk.", "v.blk.")
# Z-Image has these as one row, and ggml drops leading axes of 1.
_ROWS = ("x_pad_token", "cap_pad_token", "siglip_pad_token")


def open_checkpoint(source: PathLike) -> Checkpoint:
    """GGUF is told by its content, since a download may have any name."""
    path = Path(os.path.expanduser(source))
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) == _MAGIC:
                return GGUFFile(path)
    return Checkpoint(source)


def _package(path: Path) -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError as error:
        raise CheckpointError(
            f"{path} is a GGUF file, and reading it needs the gguf package ({error}). "
            "Install the extra comfy-kitchen[gguf], or run: pip install gguf"
        ) from None


def _read_header(gguf: Any, path: Path) -> Any:
    """This maps the file, but touches only the header."""

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get_field_parts(self, offset: int, kind: int) -> Any:
            # The package would follow a damaged length past the end of the file, until memory is full.
            if kind == gguf.GGUFValueType.ARRAY:
                length = int(self._get(offset + _TYPE_BYTES, np.uint64)[0])
                if length > min(_MAX_ARRAY, len(self.data) - offset):
                    raise ValueError(f"its header has an array of {length:,} values")
            return super()._get_field_parts(offset, kind)

    return Reader(path)


class GGUFFile(Checkpoint):
    """The entry of a quantized tensor has ggml's name of its type, such as Q4_K. Such a tensor is read as float32."""

    def __init__(self, path: Path) -> None:
        self.path, self.files, self._gguf = path, [path], _package(path)
        try:
            reader = _read_header(self._gguf, path)
            fields = {name: field for name, field in reader.fields.items() if not name.startswith(_OWN_FIELDS)}
            values = {name: field.contents() for name, field in fields.items()}
        except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is a GGUF file that is truncated, damaged, or newer than the gguf package: {error}"
            ) from None
        if reader.byte_order != "I":
            raise CheckpointError(f"{path} has the byte order of another kind of machine")
        if values.get("split.count") not in (None, 0, 1):
            raise CheckpointError(f"{path} is one shard of several. Join them with llama-gguf-split --merge.")
        require_few_tensors(path, len(reader.tensors))
        self.metadata = {name: value for name, value in values.items() if isinstance(value, str)}
        self.entries = {
            item.name: self._entry(item, reader.get_field(_SHAPE_FIELD + item.name)) for item in reader.tensors
        }
        if foreign := next((name for name in self.entries if name.startswith(_LLAMA_CPP_KEYS)), None):
            raise CheckpointError(
                f"{path} has llama.cpp's key names, such as {foreign!r}, which ComfyUI does not know. "
                "Start from the safetensors file of this text encoder or language model."
            )
        for kind in {entry.dtype for entry in self.entries.values()} - DTYPES.keys():
            try:
                self._decode(np.zeros((1, self._block(kind)[1]), np.uint8), kind)
            except NotImplementedError:
                raise CheckpointError(f"{path} has tensors in {kind}, which the gguf package cannot decode") from None

    def _entry(self, item: Any, recorded: Any) -> Entry:
        shape = recorded.contents() if recorded else item.shape.tolist()[::-1]
        is_shape = isinstance(shape, list) and all(type(extent) is int and extent >= 0 for extent in shape)
        if not is_shape or math.prod(shape) != item.n_elements:
            raise CheckpointError(
                f"{self.path} gives {item.name!r} the shape {shape!r:.100}, but has {item.n_elements:,} values of it"
            )
        if len(shape) == 1 and item.name.rpartition(".")[2] in _ROWS:
            shape = [1, *shape]
        require_within_limits(self.path, item.name, shape)
        return Entry(self.path, item.tensor_type.name, tuple(shape), int(item.data_offset), int(item.n_bytes))

    def _block(self, kind: str) -> tuple[int, int]:
        """Its values and its bytes."""
        values, size = self._gguf.GGML_QUANT_SIZES[self._gguf.GGMLQuantizationType[kind]]
        return values, size

    def _decode(self, blocks: Any, kind: str) -> Tensor:
        with np.errstate(all="ignore"):  # the converter reports a layer that has NaN
            return torch.from_numpy(self._gguf.dequantize(blocks, self._gguf.GGMLQuantizationType[kind]))

    def placeholder(self, name: str) -> Tensor:
        entry = self.entries[name]
        return torch.empty(entry.shape, dtype=DTYPES.get(entry.dtype, torch.float32), device="meta")

    def tensor(self, name: str, room: Tensor | None = None) -> Tensor:
        entry = self.entries[name]
        if entry.dtype in DTYPES:
            return super().tensor(name, room)
        (count, size), like = self._block(entry.dtype), self.placeholder(name)
        values = torch.empty_like(like, device="cpu") if room is None else room[: like.nbytes].view(like.dtype)
        by_block, step = values.view(-1, count), CPU_BLOCK // count
        for blocks, data in zip(chunks(len(by_block), step), self.chunks(name, step * size), strict=True):
            by_block[blocks] = self._decode(np.frombuffer(data, np.uint8).reshape(-1, size), entry.dtype)
        return values.view(like.shape)
