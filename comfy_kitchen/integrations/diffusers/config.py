"""What `from_pretrained` takes as `quantization_config`, and `save_pretrained` writes into config.json."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from comfy_kitchen.models.blocks import Shapes
from comfy_kitchen.models.choice import MIN_SIZE, Choice, LayerFormats, Patterns
from comfy_kitchen.models.formats import find_format


class Method(str, enum.Enum):
    """diffusers reads `quant_method.value`. Saved models have this name, so it must stay."""

    KITCHEN = "comfy_kitchen"


def _listed(patterns: Patterns) -> Any:
    return list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else patterns


@dataclasses.dataclass(init=False, repr=False)
class KitchenConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize the layers that `quantize_model` would, one at a time.

    Args:
        format: A format of a registered layout, such as "int8", by either of its names.
        include: Patterns such as "blocks.*.mlp". Only these layers are quantized, in blocks or not.
        exclude: Patterns of layers that stay as they are. This outranks `include`.
        max_error: A layer stays as it is if its weight would lose more than this share of its norm.
        min_size: A layer stays as it is if N or K is less.
        layer_formats: Other formats for some layers, by pattern. The last that matches counts.
    """

    format: str
    include: Patterns
    exclude: Patterns
    max_error: float | None
    min_size: int
    layer_formats: LayerFormats

    def __init__(
        self,
        format: str = "int8",
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        max_error: float | None = None,
        min_size: int = MIN_SIZE,
        layer_formats: LayerFormats = None,
    ) -> None:
        self.quant_method: Any = Method.KITCHEN
        self.format = find_format(format).format.short_name
        self.include, self.exclude = _listed(include), _listed(exclude)
        self.max_error, self.min_size = max_error, min_size
        self.layer_formats = dict(layer_formats) if isinstance(layer_formats, Mapping) else layer_formats

    def choice(self, shapes: Shapes) -> Choice:
        options = self.format, self.include, self.exclude, self.max_error, self.min_size
        return Choice(shapes, *options, are_linear=True, layer_formats=self.layer_formats)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        options = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "quant_method": self.quant_method.value}

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()
