"""Lists the GPU architectures in a library's CUDA and HIP sections, as 86-real, 120-virtual or gfx1100."""

import re
import struct
from collections.abc import Iterator

from .binary import UnreadableError

_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_FATBIN_HEADER = struct.Struct("<6xHQ")  # header size, size of the entries
_FATBIN_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
_KINDS = {1: "virtual", 2: "real"}
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}

_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_BUNDLE_COUNT = struct.Struct("<Q")
_BUNDLE_ENTRY = struct.Struct("<QQQ")  # offset, size, length of the name that follows


def in_section(name: str, data: bytes) -> set[str]:
    # PE cuts a section's name to eight characters.
    if name in (".nv_fatbin", ".nv_fatb"):
        return set(_cuda_architectures(data))
    if name in (".hip_fatbin", ".hip_fat"):
        return set(_hip_architectures(data))
    return set()


def expected_from(architectures: list[str]) -> set[str]:
    """Expands CMake's spelling, in which a bare 120 stands for both machine code and PTX."""
    code = set()
    for name in architectures:
        code |= {f"{name}-real", f"{name}-virtual"} if re.fullmatch(r"\d+[af]?", name) else {name}
    return code


def _cuda_architectures(data: bytes) -> Iterator[str]:
    start = data.find(_FATBIN_MAGIC)
    while start >= 0:
        header_size, entries_size = _FATBIN_HEADER.unpack_from(data, start)
        position = start + max(header_size, _FATBIN_HEADER.size)
        end = position + entries_size
        while position < end:
            kind, header_size, payload_size, number, flags = _FATBIN_ENTRY.unpack_from(data, position)
            position += header_size + payload_size
            if header_size < _FATBIN_ENTRY.size or position > len(data):
                raise UnreadableError("its CUDA code is damaged")
            if kind in _KINDS:
                suffix = "".join(letter for flag, letter in _SUFFIX_FLAGS.items() if flags & flag)
                yield f"{number}{suffix}-{_KINDS[kind]}"
        start = data.find(_FATBIN_MAGIC, end)


def _hip_architectures(data: bytes) -> Iterator[str]:
    if data.startswith(b"CCOB"):
        raise UnreadableError("its HIP code is compressed; build it without --offload-compress")
    for bundle in re.finditer(_BUNDLE_MAGIC, data):
        (count,) = _BUNDLE_COUNT.unpack_from(data, bundle.end())
        position = bundle.end() + _BUNDLE_COUNT.size
        for _ in range(count):
            _, size, name_length = _BUNDLE_ENTRY.unpack_from(data, position)
            position += _BUNDLE_ENTRY.size + name_length
            target = re.search(rb"gfx.*", data[position - name_length : position])
            if target and size:
                yield target[0].decode(errors="replace")
