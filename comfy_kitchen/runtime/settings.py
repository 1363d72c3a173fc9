"""Every environment variable that the package reads when it runs, and the one parser of their values."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from comfy_kitchen.runtime.notice import warn
from comfy_kitchen.runtime.variants import MANIFEST

Value = TypeVar("Value")


@dataclass(frozen=True)
class Setting(Generic[Value]):
    """`parse` gets the value without quotes or spaces around it, and raises ValueError if it is none."""

    name: str
    meaning: str
    default: Value
    expected: str
    parse: Callable[[str], Value]
    keeps_case: bool = False  # otherwise `parse` gets lower case

    def interpret(self, typed: str) -> tuple[Value, str | None]:
        """The value, and what to tell the user if the default had to take its place."""
        # cmd.exe keeps the quotes and trailing spaces of a `set`, and an env file from Windows its carriage returns.
        word = typed.strip(" \t\r\n\"'")
        word = word if self.keeps_case else word.lower()
        try:
            return self.default if word.lower() in ("", "auto") else self.parse(word), None
        except ValueError:
            return self.default, f"{self.name}={typed!r} is ignored: use {self.expected}."

    @property
    def typed(self) -> str:
        return os.environ.get(self.name, "")

    def read(self) -> Value:
        value, problem = self.interpret(self.typed)
        if problem:
            warn(problem)
        return value


def _one_of(spellings: Mapping[str, Value]) -> Callable[[str], Value]:
    def parse(word: str) -> Value:
        if word not in spellings:
            raise ValueError(word)
        return spellings[word]

    return parse


def _digits_of(pattern: str) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not (match := re.fullmatch(pattern, word)):
            raise ValueError(word)
        return int("".join(match.groups()))

    return parse


_SWITCH = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(("0", "off", "false", "no"), False)


def is_triton_interpreted() -> bool:
    """Triton's own variable, so no `Setting`."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _user_cache() -> Path | None:
    """None for a user without a home."""
    named = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
    base = Path(named if os.path.isabs(named) else os.path.expanduser("~/.cache"))
    return base / "comfy-kitchen" if base.is_absolute() else None


def _cache_folder(word: str) -> Path | None:
    if word.lower() in (*_SWITCH, "none"):
        return _user_cache() if _SWITCH.get(word.lower()) else None
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(word))))


VARIANT: Setting[str | None] = Setting(
    "COMFY_KITCHEN_VARIANT",
    "The native variant to load. By default, the one that matches torch.",
    None,
    f"{', '.join(MANIFEST)} or none",
    _one_of({name: name for name in (*MANIFEST, "none")}),
)
ARCH: Setting[int | None] = Setting(
    "COMFY_KITCHEN_ARCH",
    "Choose kernels as on this NVIDIA architecture. By default, the GPU's own.",
    None,
    "an architecture from 61 on, such as 86",
    _digits_of(r"(?:sm_?|compute_)?(6(?!\.?0)|[7-9]|1\d)\.?(\d)[af]?"),
)
SELF_CHECK: Setting[bool | None] = Setting(
    "COMFY_KITCHEN_SELF_CHECK",
    "Whether kernels are checked at their first use. By default, except for ours on Hopper under Linux.",
    None,
    "on, off or auto",
    _one_of(_SWITCH),
)
SCRATCH_MB: Setting[int] = Setting(
    "COMFY_KITCHEN_SCRATCH_MB",
    "The temporary memory, in MiB, that an op which works in chunks may hold.",
    64,
    "a positive whole number of MiB, such as 64",
    _digits_of(r"0*([1-9]\d{0,6})\s*(?:mi?b?)?"),
)
TUNE: Setting[bool] = Setting(
    "COMFY_KITCHEN_TUNE",
    "Whether GEMMs take the kernel that was timed as the fastest on this card. Otherwise an estimate chooses.",
    True,
    "on or off",
    _one_of(_SWITCH),
)
CACHE: Setting[Path | None] = Setting(
    "COMFY_KITCHEN_CACHE",
    "The folder that keeps the tuned choices. By default, comfy-kitchen in the user's cache folder.",
    _user_cache(),
    "a folder or off",
    _cache_folder,
    keeps_case=True,
)
SETTINGS: tuple[Setting[Any], ...] = VARIANT, ARCH, SELF_CHECK, SCRATCH_MB, TUNE, CACHE
