"""Writes a safetensors file a tensor at a time. It appears whole, or not at all."""

from __future__ import annotations

import errno
import json
import math
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from comfy_kitchen.models.header import DTYPES, LENGTH_BYTES, MAX_HEADER_BYTES, METADATA, CheckpointError
from comfy_kitchen.models.reader import CHUNK_BYTES, PathLike

_ALIGNMENT, _LARGEST_OFFSET = 16, 10**15
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def _encode(header: Mapping[str, Any]) -> bytes:
    return json.dumps(header, separators=(",", ":")).encode()


def header_room(name: str, shape: Sequence[int], dtype: str = "F8_E4M3") -> int:
    """The most that a tensor adds to the header."""
    return len(_encode({name: {"dtype": dtype, "shape": shape, "data_offsets": [_LARGEST_OFFSET] * 2}}))


class Writer:
    """The format allows no gaps. So that each tensor is aligned, those of odd sizes wait in `spare` and come last."""

    def __init__(self, file: IO[bytes], spare: IO[bytes]) -> None:
        self._file, self._spare, self._base = file, spare, file.tell()
        self._waiting: list[tuple[str, str, Sequence[int], int, int]] = []
        self.header: dict[str, Any] = {}

    def add_bytes(self, name: str, dtype: str, shape: Sequence[int], size: int, chunks: Iterable[Any]) -> None:
        if size % _ALIGNMENT:
            self._waiting.append((name, dtype, shape, size, self._spare.tell()))
            self._spare.writelines(chunks)
        else:
            self._append(name, dtype, shape, size, chunks)

    def add(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in _CODES:
            raise CheckpointError(f"{name!r} is {tensor.dtype}, which safetensors cannot hold")
        memory = tensor.detach().cpu().resolve_conj().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        self.add_bytes(name, _CODES[tensor.dtype], tuple(tensor.shape), len(memory), [memory.numpy().data])

    def finish(self) -> None:
        for name, dtype, shape, size, start in sorted(self._waiting, key=lambda item: -math.gcd(item[3], _ALIGNMENT)):
            self._spare.seek(start)
            chunks = (self._spare.read(min(CHUNK_BYTES, left)) for left in range(size, 0, -CHUNK_BYTES))
            self._append(name, dtype, shape, size, chunks)

    def _append(self, name: str, dtype: str, shape: Sequence[int], size: int, chunks: Iterable[Any]) -> None:
        if name in self.header or name == METADATA:
            raise CheckpointError(f"{name!r} would be written twice")
        start = self._file.tell() - self._base
        self.header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}
        self._file.writelines(chunks)


def _exists(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "File exists, and is replaced only on request", str(path))


def _publish(partial: Path, path: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            # Unlike a rename, this cannot replace a file that has appeared in the meantime.
            return os.link(partial, path)
        except OSError:  # also where the file system has no links
            if os.path.lexists(path):
                raise _exists(path) from None
    return os.replace(partial, path)


@contextmanager
def writing(target: PathLike, room: int, metadata: Mapping[str, str], overwrite: bool) -> Iterator[Writer]:
    """The header is known last but stands first. It gets `room` bytes, and what it does not need stays blank."""
    path, head = Path(os.path.realpath(Path(target).expanduser())), {METADATA: dict(metadata)} if metadata else {}
    room = math.ceil((LENGTH_BYTES + room + len(_encode(head))) / _ALIGNMENT) * _ALIGNMENT - LENGTH_BYTES
    if path.exists() and not path.is_file():
        raise CheckpointError(
            f"{path} is {'a folder' if path.is_dir() else 'no ordinary file'}. Name the file to write."
        )
    if not path.parent.is_dir():
        raise CheckpointError(f"{path} cannot be written, since its folder does not exist")
    if path.exists() and not overwrite:
        raise _exists(path)
    if room > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} would need a header of {room:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    partial = path.with_name(f"{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file, tempfile.TemporaryFile(dir=path.parent) as spare:
            file.seek(LENGTH_BYTES + room)
            yield (writer := Writer(file, spare))
            writer.finish()
            if len(header := _encode(head | writer.header)) > room:
                raise CheckpointError(f"{path} needs a header of {len(header)} bytes, and has room for {room}")
            file.seek(0)
            file.write(room.to_bytes(LENGTH_BYTES, "little") + header.ljust(room))
            file.flush()
            os.fsync(file.fileno())
        _publish(partial, path, overwrite)
    finally:
        partial.unlink(missing_ok=True)
