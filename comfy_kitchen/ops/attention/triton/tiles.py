"""The tile of the attention kernel, by the card's shared memory."""

from __future__ import annotations

from typing import NamedTuple

import torch

from comfy_kitchen.ops.gemm.triton.tiles import LARGE, MEDIUM, SMALL, shared_memory


class Tile(NamedTuple):
    queries: int
    keys: int  # divides a block
    warps: int
    stages: int


# By padded head_dim.
_TILES = {
    LARGE: {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 64, 8, 2)},
    MEDIUM: {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 2), 256: Tile(64, 32, 8, 2)},
    SMALL: {64: Tile(128, 32, 8, 1), 128: Tile(128, 32, 8, 1), 256: Tile(64, 32, 8, 1)},
}


def tile_for(device: torch.device, dim: int) -> Tile:
    return _TILES[shared_memory(device)][dim]
