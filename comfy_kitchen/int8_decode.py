"""A cache of keys and values in 8 bits, for text generation. No call reads a value on the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from comfy_kitchen.ops.decoding.attention import attend_to_cache
from comfy_kitchen.ops.operands import INDICES, Operands

PAGE_ROWS, CHANNELS = 512, 256


def is_available(device: torch.device | None = None) -> bool:
    """Whether a kernel serves the cache. It works without one, but slowly."""
    return False


def _store(codes: Tensor, grids: Tensor, source: Tensor, pages: Tensor, length: Tensor) -> None:
    """Each channel of a page spans the range of its live rows."""
    rows = pages[:, None] * PAGE_ROWS + torch.arange(PAGE_ROWS, device=pages.device)
    x, live = source[:, :, rows % source.shape[2]].float(), (rows < length).unsqueeze(2)
    least, largest = x.where(live, math.inf).amin(3, keepdim=True), x.where(live, -math.inf).amax(3, keepdim=True)
    grid = torch.cat([least / 2 + largest / 2, largest / 254 - least / 254], 3).where(live[:, :1], 0)
    middle, step = grid.split(1, 3)
    codes.index_copy_(
        2, pages, x.sub_(middle).div_(step).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).to(torch.int8)
    )
    grids.index_copy_(2, pages, grid)


def _load(codes: Tensor, grids: Tensor, pages: slice) -> Tensor:
    middle, step = grids[:, :, pages].split(1, 3)
    return torch.addcmul(middle, codes[:, :, pages], step).flatten(2, 3)


class Int8DecodeCache:
    """For `heads` heads of keys with 256 channels, in pages of 512 rows. The tensors' layout is the library's own.

    `length` is one integer on the device, for the whole batch.
    """

    def __init__(self, batch: int, heads: int, capacity: int, device: torch.device | str) -> None:
        for name, count in (("batch", batch), ("heads", heads), ("capacity", capacity)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name}: must be an int of at least 1, not {count!r}")
        pages = batch, heads, -(-capacity // PAGE_ROWS)
        self.key, self.value = (
            torch.zeros(*pages, PAGE_ROWS, CHANNELS, dtype=torch.int8, device=device) for _ in range(2)
        )
        self.key_scale, self.value_scale = (
            self.key.new_zeros(*pages, 2, CHANNELS, dtype=torch.float32) for _ in range(2)
        )

    def _operands(self, method: str, length: Tensor) -> Operands:
        operands = Operands(f"Int8DecodeCache.{method}")
        operands.take("self.key", self.key, dtypes=[torch.int8])
        if operands.take("length", length, dtypes=INDICES).numel() != 1:
            raise ValueError(f"length: must have one element, not shape {tuple(length.shape)}")
        return operands

    @torch.no_grad()
    def update(self, key: Tensor, value: Tensor, length: Tensor, initialize: bool = False) -> None:
        """Quantizes the last two pages of `length` rows, or with `initialize` all of them.

        `key` and `value` are (batch, heads, rows, 256). Row i is read from `i % rows`, so they may be rings.
        """
        operands, (batch, heads, count) = self._operands("update", length), self.key.shape[:3]
        rows = operands.take("key", key, (batch, heads, None, CHANNELS))[2]
        operands.take("value", value, key.shape)
        if not 0 < rows <= count * PAGE_ROWS:
            raise ValueError(f"key: must have from 1 to {count * PAGE_ROWS} rows, not {rows}")
        length = length.reshape(())
        if initialize:
            pages = torch.arange(-(-rows // PAGE_ROWS), device=key.device)
        else:
            pages = ((length - 1) // PAGE_ROWS + torch.arange(-1, 1, device=key.device)).clamp(0, count - 1)
        for some in pages.split(2):
            _store(self.key, self.key_scale, key, some, length)
            _store(self.value, self.value_scale, value, some, length)

    @torch.no_grad()
    def attend(self, query: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """`query` (batch, H, S, 256) sees `length` rows. Gives (batch, S, H * 256) and the lse, (batch, H, S)."""
        batch, heads, count = self.key.shape[:3]
        if self._operands("attend", length).take("query", query, (batch, None, None, CHANNELS))[1] % heads:
            raise ValueError(f"query: its {query.shape[1]} heads must be a multiple of the cache's {heads}")

        def read(slots: slice) -> tuple[Tensor, Tensor]:
            pages = slice(slots.start // PAGE_ROWS, slots.stop // PAGE_ROWS)
            return _load(self.key, self.key_scale, pages), _load(self.value, self.value_scale, pages)

        result = attend_to_cache(
            query, read, (batch, heads, count * PAGE_ROWS, CHANNELS), length.reshape(1, 1), PAGE_ROWS
        )
        return result.by_row(query.dtype), result.lse.squeeze(3)
