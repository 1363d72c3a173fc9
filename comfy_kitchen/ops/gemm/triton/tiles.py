"""The tile of the INT8 GEMM, by the card's shared memory and the size of the result."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from comfy_kitchen.ops.common.chunking import ceil_div
from comfy_kitchen.runtime import devices

# Kilobytes for a block: of cards for data centres, of RTX cards from the 30 series on, and of all others.
LARGE, MEDIUM, SMALL = 227, 99, 64
_FEW_ROWS = 32


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


class _Tiles(NamedTuple):
    """Only three, since each is compiled at its first use. Those for LARGE were timed on an H100, and no others."""

    few_rows: Tile
    small: Tile
    large: Tile


_TILES = {
    LARGE: _Tiles(Tile(16, 32, 512, 2, 4), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 4, 3)),
    MEDIUM: _Tiles(Tile(16, 32, 256, 2, 4), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 4, 4)),
    SMALL: _Tiles(Tile(16, 32, 256, 2, 2), Tile(64, 64, 64, 4, 2), Tile(128, 128, 64, 8, 2)),
}


def shared_memory(device: torch.device) -> int:
    arch = devices.device_info(device).arch
    return LARGE if arch // 10 in (9, 10) else MEDIUM if arch >= 80 else SMALL


@functools.lru_cache(1024)
def tile_for(device: torch.device, m: int, n: int) -> Tile:
    few_rows, small, large = _TILES[shared_memory(device)]
    if m <= _FEW_ROWS:
        return few_rows
    fills_the_gpu = ceil_div(m, large.m) * ceil_div(n, large.n) >= devices.device_info(device).multiprocessors
    return large if m > small.m and fills_the_gpu else small
