"""What the 8-bit kernels make of a mask. `masks.attended_keys` defines which keys count."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.ops.attention import masks
from comfy_kitchen.ops.attention.layout import ALL_KEYS, DENSE, Attended, Sparsity, count_blocks
from comfy_kitchen.ops.common.chunking import ceil_div
from comfy_kitchen.runtime.kernels import Kernels


class Masking(NamedTuple):
    """For the quantizers, and the bias and the blocks for the attention kernel."""

    attended: Attended = ALL_KEYS
    bias: Tensor | None = None
    sparsity: Sparsity = DENSE


def scanned(kernels: Kernels, mask: Tensor | None, shape: tuple[int, ...], key_heads: int | None = None) -> Masking:
    """The keys stay in place. `shape` is that of the scores. The attended keys are only found with `key_heads`."""
    if mask is None:
        return Masking()
    batch, heads, queries, keys = shape
    mask = masks.for_kernels(mask, keys)
    own_batch, own_heads, rows, _ = mask.shape
    bits = mask.new_empty(own_batch, own_heads, count_blocks(rows), ceil_div(count_blocks(keys), 32), dtype=torch.int32)
    flags = mask.new_zeros(own_batch, min(own_heads, key_heads), keys + 1, dtype=torch.uint8) if key_heads else None
    kernels.scan_mask(mask, bits.flatten(0, 1), flags)
    block_mask = bits.expand(batch, heads, count_blocks(queries), -1).contiguous().flatten(0, 1)
    return Masking(Attended(flags=flags), mask.expand(shape), Sparsity(block_mask))


def prepared(kernels: Kernels, mask: Tensor | None, shape: tuple[int, ...], key_heads: int) -> Masking:
    """As `scanned`, but the keys that a key-padding mask leaves move to the front. A bool then needs no bias."""
    keys = shape[3]
    if mask is None or mask.shape[1:] != (1, 1, keys):
        return scanned(kernels, mask, shape, key_heads)
    kept = mask.new_empty(len(mask), keys + 2, dtype=torch.int32)
    bias = None if mask.dtype == torch.bool else mask.new_empty(mask.shape, dtype=torch.float32)
    kernels.compact_keys(masks.for_kernels(mask, keys), kept, bias)
    return Masking(Attended(kept=kept), None if bias is None else bias.expand(shape))
