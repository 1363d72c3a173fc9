"""The kernels that timing chose on one kind of card, in a file that may be missing, damaged, read-only or shared."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from comfy_kitchen._version import __version__
from comfy_kitchen.runtime import devices, settings
from comfy_kitchen.runtime.driver import driver_version
from comfy_kitchen.runtime.selector import selection

_LABEL = re.compile(r"[a-z0-9_ ]{1,80}")
_MAX_SIZE = 2**28


class Problem(NamedTuple):
    """A GEMM of (m, k) by (n, k)."""

    gemm: str
    m: int
    n: int
    k: int

    @property
    def bucket(self) -> Problem:
        """The problems that share a choice: m is rounded up to a multiple of 8, and to four steps in an octave."""
        step = max(8, (1 << (self.m - 1).bit_length()) // 8)
        return self._replace(m=-(-self.m // step) * step)


class Choice(NamedTuple):
    problem: Problem
    launch: str
    microseconds: Mapping[str, float]  # of each launch that competed, the estimate's first

    def as_json(self) -> dict[str, Any]:
        return {**self.problem._asdict(), "launch": self.launch, "microseconds": dict(self.microseconds)}


def _parse_choice(entry: Any) -> Choice | None:
    try:
        problem = Problem(*(entry[name] for name in Problem._fields))
        choice = Choice(problem, entry["launch"], entry["microseconds"])
        is_sound = (
            all(type(size) is int and 0 < size < _MAX_SIZE for size in problem[1:])
            and all(_LABEL.fullmatch(label) for label in (problem.gemm, *choice.microseconds))
            and all(0 <= time < _MAX_SIZE for time in choice.microseconds.values())
            and choice.launch in choice.microseconds
        )
    except (LookupError, TypeError, AttributeError):
        return None
    return choice if is_sound else None


class TuningCache:
    """A choice is only a name. Whoever uses it looks it up among the launches that are right for the call."""

    def __init__(self, folder: Path | None, identity: Mapping[str, str | None]) -> None:
        self.identity = dict(identity)
        card = re.sub(r"[^a-z0-9]+", "-", str(identity["card"]).lower())
        digest = hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()[:12]
        self.path = folder and folder / "tuning" / f"{card}-{digest}.json"
        self.choices = self._read()

    def _read(self) -> dict[Problem, Choice]:
        if self.path is None:
            return {}
        try:
            stored = json.loads(self.path.read_bytes())
            entries = list(stored["choices"]) if stored["identity"] == self.identity else []
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            logging.getLogger("comfy_kitchen").debug("No tuned kernels from %s: %r", self.path, error)
            return {}
        return {choice.problem.bucket: choice for choice in map(_parse_choice, entries) if choice}

    def as_json(self) -> list[dict[str, Any]]:
        return [choice.as_json() for _, choice in sorted(self.choices.items())]

    def add(self, choice: Choice) -> None:
        """Also takes in what other processes have stored. Raises OSError if the choice is kept in memory only."""
        self.choices = {**self.choices, **self._read(), choice.problem.bucket: choice}
        if self.path is None:
            return
        # Of two writers one may lose its choice, which is then timed again. No reader sees half a file.
        draft = self.path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"identity": self.identity, "choices": self.as_json()}, indent=1), "utf-8")
            draft.replace(self.path)
        finally:
            with suppress(OSError):
                draft.unlink()


@functools.cache
def _cache_for(card: str, info: devices.DeviceInfo) -> TuningCache:
    identity = {
        "card": card,
        "kernels": f"{info.gfx or info.arch} from {info.compiled}, {info.multiprocessors} multiprocessors",
        "driver": driver_version(),
        "variant": selection.chosen.variant if selection.chosen else None,
        "comfy_kitchen": __version__,
    }
    return TuningCache(settings.CACHE.read(), identity)


def cache_of(device: torch.device) -> TuningCache:
    """GPUs of one kind share theirs."""
    return _cache_for(devices.name_of(device), devices.device_info(device))
