"""A size to fit: reading it as people type it, and spending it where it removes the most error."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from comfy_kitchen.tensor.registration import RegisteredFormat

_SIZE = re.compile(r"(?P<number>\d+[.,]?\d*|[.,]\d+)(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?P<unit>b|o|bytes?)?")
_PREFIXES = {"kilo": "k", "mega": "m", "giga": "g", "tera": "t", "kibi": "ki", "mebi": "mi", "gibi": "gi", "tebi": "ti"}
# A smaller number without a unit is hardly meant as bytes.
_LEAST_BARE = 100_000


class Option(NamedTuple):
    """One way to store a layer."""

    target: RegisteredFormat | None  # None is float
    size: int
    error: float = 0.0


def parse_size(size: int | float | str) -> int:
    """In bytes. A GB is 10^9 of them, and a GiB 2^30."""
    if isinstance(size, bool) or not isinstance(size, int | float | str):
        raise TypeError(f"fit: must be a number of bytes or a str such as '12GB', not {size!r}")
    if isinstance(size, str):
        text = re.sub(r"[\s_\"']", "", size.lower())
        found = _SIZE.fullmatch(re.sub("|".join(_PREFIXES), lambda word: _PREFIXES[word[0]], text))
        if not found:
            raise ValueError(f"fit: must be a size such as 12GB, 11.5GiB or 800MB, not {size!r}")
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", found["number"]):
            raise ValueError(f"fit: the comma in {size!r} may group thousands or not. Drop it, or write a point.")
        number = Decimal(found["number"].replace(",", "."))
        if not (found["prefix"] or found["unit"]) and number < _LEAST_BARE:
            raise ValueError(f"fit: {size!r} needs a unit, as in {text}GB")
        power = "kmgt".index(found["prefix"]) + 1 if found["prefix"] else 0
        count: float = int(number * (1024 if found["binary"] else 1000) ** power)
    else:
        count = size
    if not 1 <= count < math.inf:
        raise ValueError(f"fit: must be at least one byte, and finite, not {size!r}")
    return int(count)


def size_text(size: int) -> str:
    """Rounded up, so that it works as a size to fit."""
    unit, name = (10**9, "GB") if size >= 10**9 else (10**6, "MB")
    return f"{-(-100 * size // unit) / 100:.2f}{name}"


def allot(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, Option]:
    """An option for each layer, of `budget` bytes at most if the smallest ones allow that.

    Every layer starts at its smallest. Then the step that removes the most squared error for each byte is taken, while
    any fits. Independent errors add up in squares, so this is the greedy answer to a multiple-choice knapsack.
    """
    taken = {key: min(found, key=lambda option: (option.size, option.error)) for key, found in options.items()}
    left = budget - sum(option.size for option in taken.values())
    steps: list[tuple[float, str, int]] = []

    def offer(key: str) -> None:
        now = taken[key]
        gains = [
            ((option.error**2 - now.error**2) / (option.size - now.size), key, index)
            for index, option in enumerate(options[key])
            if option.error < now.error and 0 < option.size - now.size <= left
        ]
        if gains:
            heapq.heappush(steps, min(gains))

    for key in options:
        offer(key)
    while steps:
        _, key, index = heapq.heappop(steps)
        if (cost := options[key][index].size - taken[key].size) <= left:
            taken[key], left = options[key][index], left - cost
        offer(key)
    return taken
