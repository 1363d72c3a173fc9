"""A cache of keys and values in 8 bits, for text generation. No call reads a value on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_kitchen.ops.decoding.pages import CHANNELS, PAGE_ROWS, attend_to_int8_cache, update_int8_cache
from comfy_kitchen.ops.probes import flash_attention_decode_is_available


def is_available(device: torch.device | None = None) -> bool:
    """Whether kernels serve the cache. It works without them, but slowly."""
    return flash_attention_decode_is_available(device)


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

    @torch.no_grad()
    def update(
        self, key: Tensor, value: Tensor, length: Tensor, initialize: bool = False, *, backend: str | None = None
    ) -> None:
        """Quantizes the last two pages of `length` rows, or with `initialize` all of them.

        `key` and `value` are (batch, heads, rows, 256). Row i is read from `i % rows`, so they may be rings.
        """
        update_int8_cache(key, value, length, bool(initialize), *self._tensors(), backend=backend)

    def attend(self, query: Tensor, length: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
        """`query` (batch, H, S, 256) sees `length` rows. Gives (batch, S, H * 256) and the lse, (batch, H, S)."""
        return attend_to_int8_cache(query, length, *self._tensors(), backend=backend)

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.key, self.key_scale, self.value, self.value_scale
