"""A small call of one op, and the inputs that such calls are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.runtime.op import OPS

Contexts = Mapping[str, Callable[[], AbstractContextManager[None]]]


@dataclass(frozen=True)
class Case:
    """Its tensors are on the CPU. The limit lies well above what rounding does, and well below what a fault does.

    expected: options that the PyTorch version gets instead, where the kernels may compute more exactly than asked.
    decode: turns results that need not agree into tensors that must.
    known: the result, where the PyTorch version needs a package that the kernels do not.
    contexts: by name. The kernels run once in each, to reach those that so small a call would not get.
    """

    op: str
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""
    limit: float = 0.01
    expected: Mapping[str, Any] = field(default_factory=dict)
    decode: Callable[..., Sequence[Tensor | None]] = lambda *results: results
    known: Tensor | None = None
    contexts: Contexts = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.op}, {self.label}" if self.label else self.op


def eager(name: str, *arguments: Any, **options: Any) -> Any:
    """An op's PyTorch version, whatever the registry prefers or has disabled."""
    return OPS[name].implementations["eager"].run(*OPS[name].bind(*arguments, **options))


class Inputs:
    """Seeded CPU tensors that leave torch's own generators alone. `device` is where the kernels will run."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self._generator = dtype, device, torch.Generator("cpu").manual_seed(0)

    def floats(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.mul_(std).to(dtype or self.dtype)

    def scales(self, *shape: int, size: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return values.add_(0.5).mul_(size).to(dtype)

    def codes(self, *shape: int) -> Tensor:
        return torch.randint(-127, 128, shape, generator=self._generator, dtype=torch.int8, device="cpu")

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32, device="cpu")
