"""What a wheel's platform tag promises."""

import re
from dataclasses import dataclass

from .binary import UnreadableError

Version = tuple[int, ...]

_OLD_NAMES = {"manylinux1": "manylinux_2_5", "manylinux2010": "manylinux_2_12", "manylinux2014": "manylinux_2_17"}
# The C++ runtime that every distribution with at least this glibc has, as in the manylinux policies.
_CXX_RUNTIMES: dict[Version, dict[str, Version]] = {
    (0,): {"GLIBCXX": (3, 4, 8), "CXXABI": (1, 3, 1), "GCC": (4, 2, 0)},
    (2, 17): {"GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 7, 0)},
    (2, 27): {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    (2, 31): {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    (2, 34): {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    (2, 35): {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    (2, 39): {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


@dataclass(frozen=True)
class PlatformTag:
    name: str
    system: str
    machine: str
    glibc: Version | None = None

    def allows(self, symbol_version: str) -> bool:
        """Whether every system that takes this tag has a symbol version such as GLIBC_2.34."""
        if self.glibc is None:
            return True
        limits = {"GLIBC": self.glibc, **_CXX_RUNTIMES[max(floor for floor in _CXX_RUNTIMES if floor <= self.glibc)]}
        family, _, number = symbol_version.partition("_")
        if family not in limits:
            return True
        if not re.fullmatch(r"\d+(\.\d+)*", number):
            return symbol_version == "CXXABI_TM_1"
        return tuple(map(int, number.split("."))) <= limits[family]


def parse(name: str) -> PlatformTag:
    name = re.sub(r"[-.\s]", "_", name.strip().lower())
    prefix, _, rest = name.partition("_")
    if name == "any":
        return PlatformTag(name, "any", "any")
    if prefix in ("linux", "win") and rest:
        return PlatformTag(name, "linux" if prefix == "linux" else "windows", rest)
    if match := re.fullmatch(r"manylinux_(\d+)_(\d+)_(.+)", f"{_OLD_NAMES.get(prefix, prefix)}_{rest}"):
        return PlatformTag(name, "linux", match[3], (int(match[1]), int(match[2])))
    raise UnreadableError(
        f"'{name}' is not a Linux or Windows platform tag, such as manylinux_2_28_x86_64 or win_amd64"
    )
