"""What NVFP4 and MXFP8 share: matrices with one scale byte for each block of columns, stored swizzled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.common.chunking import block_elements, chunks, roundup, rows_within
from comfy_kitchen.ops.common.random import round_stochastically
from comfy_kitchen.ops.common.swizzle import TILE_ROWS, blocked_shape, from_blocked, to_blocked
from comfy_kitchen.runtime.rules import MAX_NATIVE_EXTENT, Refusal

# Takes blocks of float32 to whole numbers.
Rounding = Callable[[Tensor], Tensor]


def padded_shape(x: Tensor, block_size: int, pad: bool) -> tuple[int, int]:
    height, width = x.shape
    return (roundup(height, block_size), roundup(width, block_size)) if pad else (height, width)


def require_whole_blocks(name: str, width: int, multiple: int, remedy: str = "") -> None:
    if width % multiple:
        raise Refusal(name, f"the width must be a multiple of {multiple}, not {width}{remedy}")


def require_block_scales(name: str, scales: Tensor, codes: Tensor, block_bytes: int) -> None:
    shape = blocked_shape(codes.shape[0], codes.shape[1] // block_bytes)
    if scales.numel() != shape[0] * shape[1]:
        raise Refusal(name, f"must have the elements of shape {shape}, not shape {tuple(scales.shape)}")


def tile_limits_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    """The kernels number their threads in 32 bits. A thread has at least four rows of one byte or element."""
    for name, value in kwargs.items():
        if isinstance(value, Tensor) and value.ndim == 2:
            height, width = value.shape
            if max(roundup(height, TILE_ROWS) // 4 * roundup(width, 128), height + TILE_ROWS) > MAX_NATIVE_EXTENT:
                return ValidationResult.fail(name, "has 2^33 or more elements when padded, or 2^31 rows")
    return ValidationResult.ok()


def flat_bytes(scales: Tensor) -> Tensor:
    return scales.view(torch.uint8).contiguous().view(-1)


def tile_chunks(height: int, width: int, elements: int) -> list[slice]:
    """Whole rows of tiles, whose scales are contiguous, with about `elements` elements at a time."""
    return chunks(height, rows_within(elements, width, TILE_ROWS))


def scales_of(flat_scales: Tensor, chunk: slice, blocks: int) -> Tensor:
    """The swizzled scales of some rows from `tile_chunks`."""
    end, width = blocked_shape(chunk.stop, blocks)
    return flat_scales[chunk.start * width : end * width]


def _chunks(matrix: Tensor, width: int) -> list[slice]:
    return tile_chunks(matrix.shape[0] if width and not matrix.is_meta else 0, width, block_elements(matrix))


def _round_blocks(key: int, chunk: slice, blocks: Tensor) -> Tensor:
    row_numbers = torch.arange(chunk.start, chunk.stop, device=blocks.device)[:, None]
    return round_stochastically(blocks.flatten(1), key, row_numbers).view(blocks.shape)


def quantize_blocks(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    block_size: int,
    quantize: Callable[[Tensor, Rounding | None], tuple[Tensor, Tensor]],
    key: int | None,
) -> None:
    """`quantize` maps float32 (rows, blocks, size) to bytes: codes (rows, blocks, -1), scales (rows, blocks, 1).

    With a noise `key`, it is also given the stochastic rounding of those rows.
    """
    codes, scales, width = codes.view(torch.uint8), flat_bytes(scales), roundup(x.shape[1], block_size)
    for chunk in _chunks(codes, width):
        values = x[chunk].float()
        padding = (0, width - values.shape[1], 0, chunk.stop - chunk.start - values.shape[0])
        values = torch.nn.functional.pad(values, padding) if any(padding) else values
        rounding = None if key is None else partial(_round_blocks, key, chunk)
        chunk_codes, chunk_scales = quantize(values.unflatten(1, (-1, block_size)), rounding)
        codes[chunk] = chunk_codes.flatten(1)
        scales_of(scales, chunk, width // block_size).copy_(to_blocked(chunk_scales.squeeze(-1)))


def dequantize_blocks(
    codes: Tensor, scales: Tensor, out: Tensor, block_size: int, dequantize: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """`dequantize` is the inverse of `quantize_blocks`' `quantize`."""
    codes, scales, blocks = codes.view(torch.uint8), flat_bytes(scales), out.shape[1] // block_size
    for chunk in _chunks(out, out.shape[1]):
        chunk_scales = from_blocked(scales_of(scales, chunk, blocks), chunk.stop - chunk.start, blocks)
        out[chunk] = dequantize(codes[chunk].unflatten(1, (blocks, -1)), chunk_scales.unsqueeze(-1)).flatten(1)
