"""Which layers are quantized, and why the others are not."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable

import torch

from comfy_kitchen.models.formats import find_format
from comfy_kitchen.runtime.dtypes import FLOATS

Patterns = str | Iterable[str] | None

MIN_SIZE = 128

# A file does not say what a matrix is for, so its name has to.
_BY_NAME = {
    "not part of the diffusion model": re.compile(
        r"^(vae|first_stage_model|cond_stage_model|conditioner|text_encoders?(_\d)?)(\.|$)"
    ),
    "an embedding": re.compile(r"embed|(^|[._])emb($|[._])|(^|\.)(wte|wpe|shared|lm_head|relative_attention_bias)$"),
    "a norm": re.compile(r"(norm[^.]*|(^|\.)ln(_[^.]*|\d*))$"),
}


def _split(name: str, patterns: Patterns) -> list[str]:
    given = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if patterns is None or not given:
        return []
    if not all(isinstance(text, str) for text in given):
        raise TypeError(f"{name}: must be a str or several, not {patterns!r}")
    words = [word.strip("\"'.") for text in given for word in re.split(r"[\s,;]+", str(text).lower())]
    if not any(words):
        raise ValueError(f"{name}: is empty")
    return [word for word in words if word]


def _matches(layer: str, pattern: str) -> bool:
    """Whole parts of the name, so that `blocks.1` does not match `blocks.10`."""
    return fnmatch.fnmatchcase(f".{layer.lower()}.weight.", f"*.{pattern}.*")


def _reason_in_name(layer: str, asked: list[str]) -> str | None:
    """A pattern that has the telling word itself asks for such layers on purpose."""
    for reason, words in _BY_NAME.items():
        if words.search(layer) and not any(words.search(pattern.strip("*.")) for pattern in asked):
            return reason
    return None


class Choice:
    """The options that `quantize_checkpoint` and `quantize_model` share, checked against the `layers` that exist."""

    def __init__(
        self,
        layers: Collection[str],
        format: str,
        include: Patterns,
        exclude: Patterns,
        max_error: float | None,
        min_size: int,
    ) -> None:
        self.format, self.max_error, self._min_size = find_format(format), max_error, min_size
        self._include, self._exclude = _split("include", include), _split("exclude", exclude)
        if max_error is not None and not (isinstance(max_error, int | float) and 0 <= max_error < 1):
            raise ValueError(f"max_error: must be a share below 1, such as 0.05 for 5%, not {max_error!r}")
        if not isinstance(min_size, int) or min_size < 1:
            raise ValueError(f"min_size: must be an int of at least 1, not {min_size!r}")
        for name, patterns in (("include", self._include), ("exclude", self._exclude)):
            for pattern in patterns:
                if not any(_matches(layer, pattern) for layer in layers):
                    hint = (
                        f" Did you mean '*{pattern}*'?"
                        if any(_matches(layer, f"*{pattern}*") for layer in layers)
                        else ""
                    )
                    raise ValueError(f"{name}: {pattern!r} matches no layer.{hint}")

    def objection(self, layer: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> str | None:
        asked = [pattern.removesuffix(".weight") for pattern in self._include if _matches(layer, pattern)]
        by_name = _reason_in_name(layer.lower(), asked)
        if len(shape) != 2:
            return "a convolution, or a stack of matrices" if len(shape) > 2 else by_name or "not a matrix"
        if any(_matches(layer, pattern) for pattern in self._exclude):
            return "excluded"
        if self._include and not asked:
            return "not included"
        if dtype not in FLOATS:
            return "not float32, float16 or bfloat16"
        if by_name:
            return by_name
        if min(shape) < (1 if layer.lower() in asked else self._min_size):
            return f"too small, with a side below {self._min_size}"
        return self.format.obstacle(shape)
