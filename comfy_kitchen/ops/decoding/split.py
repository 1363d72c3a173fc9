"""Attention to a cache by the kernels, which split its slots among enough blocks to fill the GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.matrices import with_aligned_rows
from comfy_kitchen.runtime import devices

# As in csrc/decoding/.
MAX_CHANNELS, _MAX_SLOTS, _ROWS_PER_BLOCK = 256, 2**29, 4
# Whole waves, whether the registers allow two blocks at a time or three.
_BLOCKS_PER_MULTIPROCESSOR = 6
_LEAST_SLOTS, _MAX_SPLITS = 128, 128


def rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    for name in ("q", "k", "query"):
        x = kwargs.get(name)
        if x is not None and (x.shape[3] % 8 or x.shape[3] > MAX_CHANNELS):
            return ValidationResult.fail(
                name, f"the kernel takes head sizes that are multiples of 8, up to {MAX_CHANNELS}"
            )
        if x is not None and not 0 < x.shape[:3].numel() <= _MAX_SLOTS:
            return ValidationResult.fail(name, "is empty, or has more than 2^29 rows")
    return ValidationResult.ok()


def attend_in_parts(
    kernels: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    causal: bool = False,
    mask: Tensor | None = None,
    grids: tuple[Tensor | None, Tensor | None] = (None, None),
) -> tuple[Tensor, Tensor]:
    """Gives the first two arguments of `join_parts`."""
    (batch, heads, steps, channels), (groups, capacity) = q.shape, k.shape[1:3]
    blocks = batch * groups * -(-(heads // groups * steps) // _ROWS_PER_BLOCK)
    room = _BLOCKS_PER_MULTIPROCESSOR * devices.card(q.device).multiprocessors
    splits = max(1, min(room // blocks, capacity // _LEAST_SLOTS, _MAX_SPLITS))
    sums, scales = (q.new_empty(batch, heads, steps, splits, last, dtype=torch.float32) for last in (channels, 2))
    lengths, mask = (None if values is None else values.contiguous() for values in (lengths, mask))
    kernels.attend_in_parts(sums, scales, *map(with_aligned_rows, (q, k, v)), *grids, lengths, causal, mask)
    return sums, scales


def new_results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, heads, steps, channels = q.shape
    return q.new_empty(batch, steps, heads * channels), q.new_empty(batch, heads, steps, dtype=torch.float32)


def attend(kernels: Any, q: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    results = new_results(q)
    kernels.join_parts(*attend_in_parts(kernels, q, *arguments, **options), None, None, *results)
    return results
