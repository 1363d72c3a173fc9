"""Which layers are quantized, and why the others are not."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from comfy_kitchen.models import comfyui
from comfy_kitchen.models.blocks import Blocks, Shapes
from comfy_kitchen.models.formats import find_format, format_names, unsupported_reason
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.tensor import Format
from comfy_kitchen.tensor.registration import RegisteredFormat

Patterns = str | Iterable[str] | None
LayerFormats = Mapping[str, str] | None

MIN_SIZE = 128

# A file does not say what a matrix is for, so its name has to.
_BY_NAME = {
    "an embedding": re.compile(r"embed|(^|[._])emb($|[._])|(^|\.)(wte|wpe|shared|lm_head|relative_attention_bias)$"),
    "a norm": re.compile(r"(norm[^.]*|(^|\.)ln(_[^.]*|\d*))$"),
    "an adapter": re.compile(r"(^|[._])lora[._]?(up|down|[ab])($|\.)"),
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


def _require_match(name: str, pattern: str, layers: Shapes) -> None:
    if not any(_matches(layer, pattern) for layer in layers):
        is_fragment = any(_matches(layer, f"*{pattern}*") for layer in layers)
        hint = f" Did you mean '*{pattern}*'?" if is_fragment else ""
        raise ValueError(f"{name}: {pattern!r} matches no layer.{hint}")


def _targets(format: Patterns, is_mixed: bool) -> list[RegisteredFormat]:
    if format is None:
        if not is_mixed:
            raise ValueError(
                f"format: is needed, unless there is a size to fit. There are {', '.join(format_names())}."
            )
        format = comfyui.MIXED_FORMATS
    given: Iterable[Any] = format if isinstance(format, list | tuple) else [format]
    names = [name for text in given for name in (re.split("[,;+]", text) if isinstance(text, str) else [text])]
    found = {target.format.name: target for target in map(find_format, names or [""])}
    if len(found) > 1 and not is_mixed:
        raise ValueError("format: names several, which needs a size to fit. Layers can also get formats by pattern.")
    return list(found.values())


def _rules(layer_formats: LayerFormats) -> list[tuple[str, RegisteredFormat]]:
    if not isinstance(layer_formats, Mapping | None):
        raise TypeError(f"layer_formats: must map patterns to formats, not {layer_formats!r}")
    rules = []
    for patterns, name in (layer_formats or {}).items():
        try:
            target = find_format(name)
        except (TypeError, ValueError) as error:
            raise type(error)(f"layer_formats:{str(error).partition(':')[2]}") from None
        rules += [(pattern, target) for pattern in _split("layer_formats", patterns)]
    return rules


class Choice:
    """The options that `quantize_checkpoint` and `quantize_model` share, checked against the layers that exist.

    `are_linear` says that the caller has seen the layers' classes, so that a model without blocks gives all of them.
    `is_mixed` says that it chooses among several formats for each layer.
    """

    def __init__(
        self,
        shapes: Shapes,
        format: Patterns,
        include: Patterns,
        exclude: Patterns,
        max_error: float | None,
        min_size: int,
        *,
        are_linear: bool = False,
        layer_formats: LayerFormats = None,
        is_mixed: bool = False,
    ) -> None:
        self._targets, self._rules = _targets(format, is_mixed), _rules(layer_formats)
        self.target, self.max_error, self._min_size = self._targets[0], max_error, min_size
        self._include, self._exclude = _split("include", include), _split("exclude", exclude)
        if max_error is not None and not (isinstance(max_error, int | float) and 0 <= max_error < 1):
            raise ValueError(f"max_error: must be a share below 1, such as 0.05 for 5%, not {max_error!r}")
        if not isinstance(min_size, int) or min_size < 1:
            raise ValueError(f"min_size: must be an int of at least 1, not {min_size!r}")
        ruled = [pattern for pattern, _ in self._rules]
        for name, patterns in (("include", self._include), ("exclude", self._exclude), ("layer_formats", ruled)):
            for pattern in patterns:
                _require_match(name, pattern, shapes)
        self._shapes, self._prefix = shapes, "" if are_linear else comfyui.model_prefix(shapes)
        own = {layer: shape for layer, shape in shapes.items() if not comfyui.is_companion(layer, self._prefix)}
        self._blocks = Blocks(own)
        self._takes_all = are_linear and not self._blocks

    def rule_for(self, layer: str) -> RegisteredFormat | None:
        """The format of the last pattern that matches."""
        return next((target for pattern, target in reversed(self._rules) if _matches(layer, pattern)), None)

    def targets_of(self, layer: str) -> list[RegisteredFormat]:
        """The formats that a layer may get, if there is no reason to keep it."""
        return [target for target, reason in self._verdicts(layer) if reason is None]

    def _verdicts(self, layer: str) -> list[tuple[RegisteredFormat, str | None]]:
        is_named = layer.lower() in (pattern.removesuffix(".weight") for pattern in self._include)
        rule = self.rule_for(layer)

        def reason(format: Format) -> str | None:
            if not is_named and format.is_packed and comfyui.may_be_measured(layer, self._blocks):
                return "ComfyUI may tell the model by its width, which packing changes"
            return unsupported_reason(format, self._shapes[layer])

        return [(target, reason(target.format)) for target in ([rule] if rule else self._targets)]

    def reason_to_keep(self, layer: str, dtype: torch.dtype | None) -> str | None:
        shape = self._shapes[layer]
        asked = [pattern.removesuffix(".weight") for pattern in self._include if _matches(layer, pattern)]
        is_named, by_name = layer.lower() in asked, self._reason_in_name(layer, asked)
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
        if min(shape) < (1 if is_named else self._min_size):
            return f"too small, with a side below {self._min_size}"
        if not (asked or self._takes_all or layer in self._blocks):
            return "not in a repeated block"
        if not is_named and comfyui.is_no_linear(layer.lower()):
            return "ComfyUI does not load it as a linear layer"
        reasons = [reason for _, reason in self._verdicts(layer)]
        return None if None in reasons else reasons[0]

    def _reason_in_name(self, layer: str, asked: list[str]) -> str | None:
        """A pattern that has the telling word itself asks for such layers on purpose."""
        words = [pattern.strip("*.") for pattern in asked]
        if comfyui.is_companion(layer, self._prefix) and layer.lower().split(".")[0] not in (
            word.split(".")[0] for word in words
        ):
            return "not part of the diffusion model"
        telling = ((reason, rule) for reason, rule in _BY_NAME.items() if rule.search(layer.lower()))
        return next((reason for reason, rule in telling if not any(map(rule.search, words))), None)
