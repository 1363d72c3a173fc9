"""Reads a checkpoint of one file or of shards, a tensor at a time. Nothing is mapped, so memory stays that small.

The safetensors library reads only whole tensors of dtypes that torch has, so it cannot copy a file in little memory.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from comfy_kitchen.models.header import (
    DTYPES,
    PRIVATE_PREFIX,
    CheckpointError,
    Entry,
    read_header,
    require_few_tensors,
    require_small_json,
)

PathLike = str | os.PathLike[str]
CHUNK_BYTES, MAX_INDEX_BYTES = 1 << 22, 32_000_000

# A variant, such as fp16, stands before ".json".
_INDEX = re.compile(r"\.safetensors\.index(?P<variant>.*)\.json$", re.IGNORECASE)
_DENOISER = re.compile(r"(transformer|unet)(_\d)?")
_SHARD = re.compile(r"(?<!\d)\d+[-_]of[-_]0*([2-9]|[1-9]\d+)(?!\d)", re.IGNORECASE)


def _read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    if (size := path.stat().st_size) > MAX_INDEX_BYTES:
        raise CheckpointError(f"{path} is larger than an index may be, which is {MAX_INDEX_BYTES:,} bytes")
    with path.open("rb") as file:
        require_small_json(path, file, size)
        try:
            index = json.load(file)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    match index:
        case {"weight_map": dict(places)} if places and all(isinstance(name, str) for name in places.values()):
            require_few_tensors(path, len(places))
            return places
    raise CheckpointError(f"{path} is not an index of shards: it has no weight_map from tensors to files")


def _shards(index: Path, places: dict[str, str]) -> list[Path]:
    files = sorted(set(map(Path, set(places.values()))))
    for file in files:
        if file.anchor or ".." in file.parts:
            raise CheckpointError(f"{index} names a shard outside its folder: {str(file)!r:.300}")
        if not os.path.isfile(index.parent / file):
            raise CheckpointError(f"{index} names a shard that is missing: {str(file)!r:.300}")
    return [index.parent / file for file in files]


def _visible(folder: Path) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def _denoiser_in(folder: Path) -> Path | None:
    """The diffusion model's folder, if this is the root of a diffusers pipeline."""
    if not (folder / "model_index.json").is_file():
        return None
    names = [name for name in _visible(folder) if _DENOISER.fullmatch(name) and (folder / name).is_dir()]
    if len(names) > 1:
        raise CheckpointError(f"{folder} holds several diffusion models. Name one of its folders: {', '.join(names)}")
    return folder / names[0] if names else None


def _find_in(folder: Path) -> Path:
    names = _visible(folder)
    files = [name for name in names if name.lower().endswith(".safetensors")]
    variants = {name: match["variant"] for name in names if (match := _INDEX.search(name))}
    plain = [name for name, variant in variants.items() if not variant]
    others = [name for name in variants if variants[name]] + [name for name in files if not _SHARD.search(name)]
    twins = [name for name in others if len(plain) == 1 and name.split(".")[0] == plain[0].split(".")[0]]
    # A download of one variant often brings every JSON file along.
    if twins and set(files).isdisjoint(_read_index(folder / plain[0]).values()):
        plain = twins
    if len(found := plain or others or files[:1]) != 1 and (denoiser := _denoiser_in(folder)):
        return _find_in(denoiser)
    if len(found) > 1:
        raise CheckpointError(f"{folder} holds several checkpoints. Name one: {', '.join(found[:5])}")
    if not found:
        inner = sorted({path.parent.name for path in folder.glob("*/*.safetensors")})
        advice = f". Name one of its folders: {', '.join(inner[:8])}" if inner else ""
        raise CheckpointError(f"{folder} holds no safetensors file{advice}")
    return folder / found[0]


def _refuse_shard(path: Path) -> None:
    """A shard is known by its name, or by an index beside it."""
    with suppress(OSError):
        for name in filter(_INDEX.search, _visible(path.parent)):
            files: set[str] = set()
            with suppress(CheckpointError):
                files = set(_read_index(path.parent / name).values()) if (path.parent / name).is_file() else files
            if path.name in files and len(files) > 1:
                raise CheckpointError(f"{path} is one shard of several. Name their index, {name}")
    if any(_SHARD.search(name) for name in (path.name, path.resolve().name)):
        raise CheckpointError(
            f"{path} is one shard of several, by its name. Name their index, such as model.safetensors.index.json, "
            "or rename the file if it is a whole model."
        )


def _shortened(entry: Entry) -> CheckpointError:
    return CheckpointError(f"{entry.path} became shorter while it was read")


class Checkpoint:
    """`source` is a safetensors file, an index of shards, or a folder with one of those."""

    def __init__(self, source: PathLike) -> None:
        path = Path(os.path.expanduser(source))
        self.path = path = _find_in(path) if path.is_dir() else path
        if not path.is_file():
            raise CheckpointError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        if path.suffix.lower() == ".json":
            places = _read_index(path)
            self.files = _shards(path, places)
        else:
            _refuse_shard(path)
            places, self.files = {}, [path]
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for file in self.files:
            entries, metadata = read_header(file)
            if repeated := entries.keys() & self.entries.keys():
                raise CheckpointError(f"{file} repeats {min(repeated)!r} from another shard")
            self.entries |= entries
            self.metadata |= {name: text for name, text in metadata.items() if name not in self.metadata}
            require_few_tensors(path, len(self.entries))
        if missing := places.keys() - self.entries.keys():
            name = min(missing)
            raise CheckpointError(f"{path.parent / places[name]} lacks {name!r:.300}, which the index places there")
        if all(name.startswith(PRIVATE_PREFIX) for name in self.entries):
            self.entries = {name.removeprefix(PRIVATE_PREFIX): entry for name, entry in self.entries.items()}

    def chunks(self, name: str, step: int = CHUNK_BYTES) -> Iterator[bytes]:
        entry = self.entries[name]
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            for done in range(0, entry.size, step):
                if len(chunk := file.read(wanted := min(step, entry.size - done))) < wanted:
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
