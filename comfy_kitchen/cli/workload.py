"""Model shapes and seeded inputs for `demo`, `bench` and `tune`."""

from __future__ import annotations

import argparse
import platform
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen._version import __version__
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.driver import driver_version
from comfy_kitchen.runtime.selector import selection

HEAD_WIDTH = 128
_ALIKE_TOKENS = 256


@dataclass(frozen=True)
class Shape:
    tokens: int
    heads: int
    mlp_width: int

    @property
    def width(self) -> int:
        return self.heads * HEAD_WIDTH


SHAPES = {"small": Shape(256, 4, 2048), "flux": Shape(4608, 24, 12288), "wan": Shape(32760, 40, 13824)}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _word(text: str) -> str:
    return text.strip().lower()


def parse_device(text: str) -> torch.device:
    kind, _, index = _word(text).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {text!r}")
    if kind == "cuda" and not (torch.cuda.is_available() and int(index or 0) < torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"torch cannot use {text}; `comfy-kitchen doctor` says why")
    return torch.device("cpu") if kind == "cpu" else torch.device("cuda", int(index or 0))


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=parse_device, help="cpu, cuda or cuda:N (default: the first GPU, if there is one)"
    )
    parser.add_argument("--shape", type=_word, choices=SHAPES, help="default: flux on a GPU, small on a CPU")
    parser.add_argument("--dtype", type=_word, choices=DTYPES, help="default: bf16 where the device has it")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


class Workload:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.device: torch.device = arguments.device or parse_device("cuda" if torch.cuda.is_available() else "cpu")
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        has_bf16 = on_gpu and torch.cuda.get_device_capability(self.device) >= (8, 0)
        self.dtype_name: str = arguments.dtype or ("bf16" if has_bf16 else "fp16" if on_gpu else "fp32")
        self.dtype = DTYPES[self.dtype_name]
        self.shape = SHAPES[arguments.shape or ("flux" if on_gpu else "small")]
        self.hardware = torch.cuda.get_device_name(self.device) if on_gpu else "CPU"
        self._generator = torch.Generator(self.device).manual_seed(0)

    def __str__(self) -> str:
        shape = self.shape
        return (
            f"{shape.tokens:,} tokens, width {shape.width:,}, {shape.heads} heads, {self.dtype_name}, {self.hardware}"
        )

    def describe(self) -> dict[str, str | None]:
        """The hardware and versions, for the head of a JSON report. It names no user, machine or path."""
        on_gpu = self.device.type == "cuda"
        return {
            "workload": str(self),
            "gpu": self.hardware if on_gpu else "cpu",
            "tier": devices.device_info(self.device).tier if on_gpu and selection.chosen else None,
            "driver": driver_version() if on_gpu else None,
            "system": platform.system(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "comfy_kitchen": __version__,
            "variant": selection.chosen.variant if selection.chosen else None,
        }

    def randn(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(mean, std, generator=self._generator)

    def picture(self) -> Tensor:
        """Tokens (1, tokens, width) that are like their neighbours, as in an image. Sparse attention relies on that."""
        tokens, width = self.shape.tokens, self.shape.width
        knots = self.randn(1, width, tokens // _ALIKE_TOKENS + 2).float()
        smooth = functional.interpolate(knots, tokens, mode="linear", align_corners=True).mT
        return self.randn(1, tokens, width, std=0.5).add_(smooth)

    def rope_table(self) -> Tensor:
        """For tensors shaped (1, tokens, heads, HEAD_WIDTH)."""
        rates = torch.logspace(0, -4, HEAD_WIDTH // 2, device=self.device)
        angle = torch.arange(self.shape.tokens, device=self.device)[None, :, None, None] * rates
        return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).view(*angle.shape, 2, 2)
