"""The input of a layer with integer products: activated or modulated, rotated, and quantized row by row."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from comfy_kitchen.ops.integer_rows import quantize_rows
from comfy_kitchen.ops.layer import activate, as_row, with_headroom


class InputPass(NamedTuple):
    """The steps, in the order of the fields. A group size of 1 means no rotation; only rotated rows may have 4 bits."""

    act: str | None = None
    act_weight: Tensor | None = None
    act_eps: float = 0.0
    modulation: Tensor | None = None
    group_size: int = 1
    bits: int = 8
    nibbles: bool = False

    def floats(self, x: Tensor, kernels: Any = None) -> Tensor:
        """Before the rotation. Differentiable unless `kernels` is given."""
        x = activate(x, self.act, self.act_weight, self.act_eps, kernels)
        if self.modulation is None:
            return x
        return with_headroom(x) * (1 + with_headroom(as_row(self.modulation, x)))

    def quantize(self, kernels: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """Contiguous codes (M, K) and float32 scales (M, 1) of a matrix. Checks nothing."""
        return quantize_rows(kernels, self.floats(x, kernels), self.group_size, bits=self.bits, nibbles=self.nibbles)
