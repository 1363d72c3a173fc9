"""The header of a safetensors file: its length in 8 bytes, then JSON that places each tensor in the rest."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LENGTH_BYTES, METADATA = 8, "__metadata__"

_TORCH_NAMES = {
    **{"BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64"},
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
}
# Tensors of any other dtype can still be copied.
DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)
}

_FOREIGN = {
    b"PK\x03\x04": "a zip archive, such as a .ckpt, .pt or .bin of torch",
    b"GGUF": "a GGUF file",
    b"version https://git-lfs": "a Git LFS pointer, whose real file was never fetched",
    b"<": "a web page, as a failed download leaves",
}


class CheckpointError(ValueError):
    """A file that cannot be used as asked. The message names it, and says why."""


class Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # within the file
    size: int


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) != len(pairs):
        raise ValueError("a name appears twice")
    return members


def _parse(file: BinaryIO, path: Path, size: int) -> dict[str, Any]:
    start = file.read(32)
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if size <= LENGTH_BYTES:
        raise CheckpointError(f"{path} is {'truncated' if size else 'empty'}")
    if not start[LENGTH_BYTES:].lstrip().startswith(b"{") or start.startswith(b"GGUF"):
        kind = next((f" but {kind}" for magic, kind in _FOREIGN.items() if start.startswith(magic)), "")
        raise CheckpointError(f"{path} is not a safetensors file{kind}")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} claims a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if LENGTH_BYTES + length > size:
        raise CheckpointError(f"{path} is truncated within its header. Download it again.")
    file.seek(LENGTH_BYTES)
    try:
        return dict(json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header: {error}") from None


def _entry(path: Path, name: str, facts: Any, base: int) -> Entry:
    match facts:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(end)]}:
            if 0 <= first <= end and all(type(extent) is int and 0 <= extent < 2**63 for extent in shape):
                entry = Entry(path, code, tuple(shape), base + first, end - first)
                if code not in DTYPES or math.prod(shape) * DTYPES[code].itemsize == entry.size:
                    return entry
    raise CheckpointError(f"{path} has a damaged header: the dtype, shape and offsets of {name!r} do not fit together")


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors in the order of their bytes, and the metadata."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        header, end = _parse(file, path, size), file.tell()
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise CheckpointError(f"{path} has a damaged header: its metadata is not an object")
    found = {name: _entry(path, name, facts, end) for name, facts in header.items()}
    entries = dict(sorted(found.items(), key=lambda item: (item[1].start, item[1].size)))
    for name, entry in entries.items():
        if entry.start != end:
            raise CheckpointError(f"{path} has a damaged header: {name!r} does not start where the last tensor ends")
        end += entry.size
    if end > size:
        raise CheckpointError(f"{path} is truncated: it has {size:,} of {end:,} bytes. Download it again.")
    return entries, metadata
