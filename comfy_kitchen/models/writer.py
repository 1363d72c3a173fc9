"""Writes a safetensors file a tensor at a time. It appears whole, or not at all."""

from __future__ import annotations

import errno
import json
import math
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from comfy_kitchen.models.header import (
    DTYPES,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    METADATA,
    CheckpointError,
    require_few_tensors,
    require_within_limits,
)
from comfy_kitchen.models.reader import CHUNK_BYTES, PathLike
from comfy_kitchen.ops.common.chunking import roundup

_ALIGNMENT, _LARGEST_OFFSET = 16, 10**15
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def _encode(header: Mapping[str, Any]) -> bytes:
    return json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()


def header_room(name: str, shape: Sequence[int], dtype: str = "F8_E4M3") -> int:
    """The most that a tensor adds to the header."""
    return len(_encode({name: {"dtype": dtype, "shape": shape, "data_offsets": [_LARGEST_OFFSET] * 2}}))


def _head(metadata: Mapping[str, str]) -> dict[str, Any]:
    return {METADATA: dict(metadata)} if metadata else {}


def header_bytes(room: int, metadata: Mapping[str, str]) -> int:
    """All that stands before the first tensor, given the room for the tensors' entries."""
    return roundup(LENGTH_BYTES + room + len(_encode(_head(metadata))), _ALIGNMENT)


class Writer:
    """The format allows no gaps. So that each tensor is aligned, those of odd sizes wait in `spare` and come last."""

    def __init__(self, file: IO[bytes], spare: IO[bytes], path: Path) -> None:
        self._file, self._spare, self._path, self._base = file, spare, path, file.tell()
        self._waiting: list[tuple[str, str, Sequence[int], int, int]] = []
        self.header: dict[str, Any] = {}

    def add_bytes(self, name: str, dtype: str, shape: Sequence[int], size: int, chunks: Iterable[Any]) -> None:
        # What is written can be read again.
        require_within_limits(self._path, name, shape)
        require_few_tensors(self._path, len(self.header) + len(self._waiting) + 1)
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

    def size(self) -> int:
        """Of the file, with all that was added so far."""
        return self._file.tell() + self._spare.tell()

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


def checked_target(target: PathLike, overwrite: bool, inputs: Collection[Path] = ()) -> Path:
    """The file that `writing` would make, or the error that it would raise for it. Nothing is written."""
    # Every check is of the resolved path: "absent/../a" does not exist, but resolves to a file that may.
    path = Path(os.path.realpath(os.path.expanduser(target)))
    # Windows would say so only after all the work, or, for a colon, write into a hidden stream of another file.
    if sys.platform == "win32" and not re.fullmatch(r'[^<>:"|?*]{0,255}', path.name):
        raise CheckpointError(f'{path} cannot be written: a name has at most 255 characters, and none of <>:"|?*')
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "no ordinary file"
        raise CheckpointError(f"{path} is {kind}. Name the file to write.")
    if not path.parent.is_dir():
        raise CheckpointError(f"{path} cannot be written, since its folder does not exist")
    if path.exists() and any(map(path.samefile, inputs)):
        raise CheckpointError(f"{path} is the input itself. Quantizing cannot be undone, so name another file.")
    if os.path.lexists(path) and not overwrite:
        raise _exists(path)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "Its folder cannot be written to", str(path))
    return path


def _create(partial: Path, replaced: Path) -> IO[bytes]:
    """Nobody can ever open it who cannot open the file that it replaces."""
    if sys.platform == "win32" or not replaced.exists():
        return partial.open("xb")
    old = replaced.stat()
    file = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, old.st_mode & 0o600))  # noqa: SIM115
    # Where the file system or the user's groups forbid a step, the file stays private.
    with suppress(OSError):
        if partial.stat().st_gid != old.st_gid:
            os.chown(partial, -1, old.st_gid)
        shutil.copystat(replaced, partial)  # the mode and any access list
        os.chown(partial, old.st_uid, -1)
    return file


@contextmanager
def writing(
    target: PathLike, room: int, metadata: Mapping[str, str], overwrite: bool, inputs: Collection[Path] = ()
) -> Iterator[Writer]:
    """The header is known last but stands first. It gets `room` bytes, and what it does not need stays blank."""
    path, head = checked_target(target, overwrite, inputs), _head(metadata)
    room = header_bytes(room, metadata) - LENGTH_BYTES
    if room > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} would need a header of {room:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    partial = path.with_name(f"{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with _create(partial, path) as file, tempfile.TemporaryFile(dir=path.parent) as spare:
            file.seek(LENGTH_BYTES + room)
            yield (writer := Writer(file, spare, path))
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
