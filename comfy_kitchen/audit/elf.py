"""Reads a Linux library."""

import io

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from elftools.elf.sections import SymbolTableSection

from . import gpu_code
from .binary import Binary, UnreadableError, contains_cudart

_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


def read(data: bytes) -> Binary:
    try:
        return _read(data)
    except ELFError as error:
        raise UnreadableError(f"it is a truncated or damaged ELF file ({error})") from error


def _read(data: bytes) -> Binary:
    file = ELFFile(io.BytesIO(data))
    if file["e_type"] != "ET_DYN":
        raise UnreadableError("it is an ELF file, but not a shared library")
    if file["e_shoff"] + file["e_shnum"] * file["e_shentsize"] > len(data):
        raise ELFError("the section table lies past the end")
    needed: list[str] = []
    rpath: list[str] = []
    exports: list[str] = []
    versions: list[str] = []
    code: set[str] = set()
    for section in file.iter_sections():
        if section["sh_type"] != "SHT_NOBITS" and section["sh_offset"] + section["sh_size"] > len(data):
            raise ELFError(f"section {section.name} lies past the end")
        if isinstance(section, DynamicSection):
            for kind in ("needed", "rpath", "runpath"):
                for tag in section.iter_tags(f"DT_{kind.upper()}"):
                    (needed if kind == "needed" else rpath).extend(getattr(tag, kind).split(":"))
        elif isinstance(section, GNUVerNeedSection):
            if section.num_versions() > section["sh_size"]:
                raise ELFError("it claims more symbol versions than it has room for")
            versions += [version.name for _, of_library in section.iter_versions() for version in of_library]
        elif isinstance(section, SymbolTableSection) and section["sh_type"] == "SHT_DYNSYM":
            exports += [
                symbol.name
                for symbol in section.iter_symbols()
                if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
            ]
        elif section["sh_type"] == "SHT_PROGBITS":
            code |= gpu_code.in_section(section.name, section.data())
    machine = _MACHINES.get(file["e_machine"], str(file["e_machine"]))
    return Binary("linux", machine, needed, exports, code, contains_cudart(data), rpath, versions)
