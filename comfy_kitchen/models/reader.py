"""Reads a checkpoint of one file or of shards, a tensor at a time. Nothing is mapped, so memory stays that small."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from comfy_kitchen.models.header import DTYPES, MAX_HEADER_BYTES, CheckpointError, Entry, read_header

PathLike = str | os.PathLike[str]
CHUNK_BYTES = 1 << 22

_INDEX, _SHARD = ".safetensors.index.json", re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$", re.IGNORECASE)


def _find_in(folder: Path) -> Path:
    for ending in (_INDEX, ".safetensors"):
        found = sorted(
            path.name for path in folder.iterdir() if path.name.lower().endswith(ending) and path.name[0] != "."
        )
        if len(found) > 1:
            raise CheckpointError(f"{folder} holds several checkpoints. Name one: {', '.join(found[:5])}")
        if found:
            return folder / found[0]
    raise CheckpointError(f"{folder} holds no safetensors file")


def _read_index(path: Path) -> dict[str, Path]:
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is larger than an index may be, which is {MAX_HEADER_BYTES:,} bytes")
    try:
        places = {name: Path(file) for name, file in json.loads(path.read_bytes())["weight_map"].items()}
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{path} is not an index of shards: it has no weight_map from tensors to files") from None
    for file in set(places.values()):
        if file.anchor or ".." in file.parts:
            raise CheckpointError(f"{path} names a shard outside its folder: {str(file)!r}")
        if not (path.parent / file).is_file():
            raise CheckpointError(f"{path} names a shard that is missing: {str(file)!r}")
    return {name: path.parent / file for name, file in places.items()}


def _shortened(entry: Entry) -> CheckpointError:
    return CheckpointError(f"{entry.path} became shorter while it was read")


class Checkpoint:
    """`source` is a safetensors file, an index of shards, or a folder with one of those."""

    def __init__(self, source: PathLike) -> None:
        path = Path(source).expanduser()
        self.path = path = _find_in(path) if path.is_dir() else path
        if not path.is_file():
            raise CheckpointError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        if _SHARD.search(path.name):
            raise CheckpointError(f"{path} is one shard of several. Name their index, which ends in {_INDEX}")
        is_index = path.suffix.lower() == ".json"
        places = _read_index(path) if is_index else {}
        self.files = sorted(set(places.values())) if is_index else [path]
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for file in self.files:
            entries, metadata = read_header(file)
            if repeated := entries.keys() & self.entries.keys():
                raise CheckpointError(f"{file} repeats {min(repeated)!r} from another shard")
            self.entries |= entries
            self.metadata = metadata | self.metadata
        if missing := places.keys() - self.entries.keys():
            raise CheckpointError(f"{places[min(missing)]} lacks {min(missing)!r}, which the index places there")

    def chunks(self, name: str) -> Iterator[bytes]:
        entry = self.entries[name]
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            for done in range(0, entry.size, CHUNK_BYTES):
                if len(chunk := file.read(wanted := min(CHUNK_BYTES, entry.size - done))) < wanted:
                    raise _shortened(entry)
                yield chunk

    def placeholder(self, name: str) -> Tensor:
        """The tensor without its values."""
        entry = self.entries[name]
        if entry.dtype not in DTYPES:
            raise CheckpointError(
                f"{entry.path} has {name!r} as {entry.dtype!r}, which torch {torch.__version__} lacks"
            )
        return torch.empty(entry.shape, dtype=DTYPES[entry.dtype], device="meta")

    def tensor(self, name: str, room: Tensor | None = None) -> Tensor:
        """`room` is bytes on the CPU to read it into, in place of new ones."""
        entry, like = self.entries[name], self.placeholder(name)
        values = torch.empty_like(like, device="cpu") if room is None else room[: entry.size].view(like.dtype)
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            if file.readinto(values.view(-1).view(torch.uint8).numpy().data) < entry.size:
                raise _shortened(entry)
        return values if room is None else values.view(like.shape)
