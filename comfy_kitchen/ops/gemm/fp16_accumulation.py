"""When the kernels with float16 accumulation serve a product. Ask on every call, since the flag may change."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from comfy_kitchen.ops.gemm.heuristics import Tile, fill
from comfy_kitchen.runtime import devices

# They give the same bits. The wide one reads a quarter less from L2, which can barely feed the other at the full rate.
TILES = SQUARE, WIDE = (128, 128), (128, 256)
_WIDE_SPEED = 1.1  # an estimate

_forced_tile = ContextVar[Tile | None]("fp16_accumulation_tile", default=None)


@contextmanager
def forced(tile: Tile) -> Iterator[None]:
    """In this thread the tile serves any size, flag or not. So a check need not change what other threads compute."""
    token = _forced_tile.set(tile)
    try:
        yield
    finally:
        _forced_tile.reset(token)


def can_gain(x: Tensor) -> bool:
    return x.dtype == torch.float16 and devices.device_info(x.device).has_fast_fp16_accumulation


def _fill(x: Tensor, m: int, n: int, tile: Tile) -> float:
    return fill(tile, devices.device_info(x.device), m, n)


def why_not(x: Tensor, m: int, n: int, least_fill: float) -> str | None:
    """For an x that `can_gain`, and a result that is not empty."""
    if _forced_tile.get():
        return None
    if not getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):  # which came with torch 2.7
        return "torch.backends.cuda.matmul.allow_fp16_accumulation is not set"
    if _fill(x, m, n, SQUARE) < least_fill:
        return f"a result of {m} x {n} would leave too much of the GPU idle"
    return None


def tile_for(x: Tensor, m: int, n: int) -> Tile:
    return _forced_tile.get() or (WIDE if _WIDE_SPEED * _fill(x, m, n, WIDE) > _fill(x, m, n, SQUARE) else SQUARE)
