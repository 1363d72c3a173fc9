"""Spots a half-written Linux library. The loader would map it regardless, and the process would die of SIGBUS."""

import struct
from pathlib import Path

_ELF64_MAGIC = b"\x7fELF\x02"
_HEADER = struct.Struct("<5s27xQ14xHH")  # magic, offset of the segment table, size of an entry, number of entries
_SEGMENT = struct.Struct("<8xQ16xQ")  # offset and size in the file


def _ends_inside_a_segment(library: Path) -> bool:
    with library.open("rb") as file:
        magic, table, entry_size, count = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _ELF64_MAGIC:
            return False
        file.seek(table)
        ends = [sum(_SEGMENT.unpack_from(file.read(entry_size))) for _ in range(count)]
    return max(ends, default=0) > library.stat().st_size


def truncated_library(folder: str) -> Path | None:
    library = Path(folder, "_C.abi3.so")
    try:
        return library if _ends_inside_a_segment(library) else None
    except (OSError, ValueError, struct.error):  # absent or damaged in a way that the loader reports itself
        return None
