"""Reads a Windows library."""

import pefile

from . import gpu_code
from .binary import Binary, UnreadableError, contains_cudart

_MACHINES = {0x8664: "amd64", 0xAA64: "arm64", 0x14C: "x86"}


def read(data: bytes) -> Binary:
    try:
        return _read(data)
    except pefile.PEFormatError as error:
        raise UnreadableError(f"it is a truncated or damaged PE file ({error.value})") from error


def _read(data: bytes) -> Binary:
    file = pefile.PE(data=data, fast_load=True)
    # pefile passes over what a truncated file lacks, which would then look clean.
    ends = [section.PointerToRawData + section.SizeOfRawData for section in file.sections]
    if len(ends) != file.FILE_HEADER.NumberOfSections or max(ends, default=0) > len(data):
        raise pefile.PEFormatError("a section lies past the end")
    if not file.is_dll():
        raise UnreadableError("it is a PE file, but not a DLL")
    tables = [f"IMAGE_DIRECTORY_ENTRY_{name}" for name in ("IMPORT", "DELAY_IMPORT", "EXPORT")]
    file.parse_data_directories([pefile.DIRECTORY_ENTRY[table] for table in tables])

    imports = getattr(file, "DIRECTORY_ENTRY_IMPORT", []) + getattr(file, "DIRECTORY_ENTRY_DELAY_IMPORT", [])
    needed = [_text(entry.dll).lower() for entry in imports]
    symbols = file.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(file, "DIRECTORY_ENTRY_EXPORT") else []
    exports = [_text(symbol.name) if symbol.name else f"#{symbol.ordinal}" for symbol in symbols]
    code: set[str] = set()
    for section in file.sections:
        code |= gpu_code.in_section(_text(section.Name), section.get_data())
    machine = _MACHINES.get(file.FILE_HEADER.Machine, hex(file.FILE_HEADER.Machine))
    return Binary("windows", machine, needed, exports, code, contains_cudart(data))


def _text(name: bytes) -> str:
    return name.rstrip(b"\0").decode(errors="replace")
