"""Quantizing and dequantizing blocks in PyTorch, a head at a time. Either backend reads what the other wrote."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention.eager import matmul
from comfy_kitchen.ops.attention.layout import BLOCK

LOG2_E = math.log2(math.e)


def _padded(x: Tensor, blocks: int, dim: int) -> Tensor:
    return functional.pad(x, (0, dim - x.shape[1], 0, blocks * BLOCK - len(x))).view(blocks, BLOCK, dim)


def _rotated(x: Tensor) -> Tensor:
    """By a Hadamard matrix, with signs that keep a row of like values from ending up in one channel."""
    matrix, index = x.new_ones(1, 1), torch.arange(x.shape[-1], device=x.device)
    while len(matrix) < len(index):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    pairs = index & index >> 1
    signs = 1 - 2 * ((pairs ^ pairs >> 2 ^ pairs >> 4 ^ pairs >> 6) & 1)
    return matmul(x, signs[:, None] * matrix / math.sqrt(len(index)))


def _to_tiles(codes: Tensor) -> Tensor:
    """(blocks, rows, bytes) as tiles of 8 rows by 16 bytes."""
    return codes.reshape(len(codes), codes.shape[1] // 8, 8, -1, 16).transpose(2, 3).reshape(len(codes), BLOCK, -1)


def _from_tiles(tiles: Tensor, rows: int) -> Tensor:
    return tiles.reshape(len(tiles), rows // 8, -1, 8, 16).transpose(2, 3).reshape(len(tiles), rows, -1)


def _codes(x: Tensor, scales: Tensor) -> Tensor:
    return _to_tiles((x / scales).nan_to_num_(0, 0, 0).round_().to(torch.int8))


def _key_scales(key_meta: Tensor) -> Tensor:
    """A lane's keys share one: two neighbors in every eight."""
    return key_meta[:, :4].repeat_interleave(2, 1).repeat(1, BLOCK // 8).unsqueeze(2)


def quantize_queries(q: Tensor, scale: float, codes: Tensor, scales: Tensor) -> None:
    rows = _rotated(_padded(q.float(), len(codes), codes.shape[2])) * math.copysign(1, scale)
    steps = rows.abs().amax(2, keepdim=True) / 127
    codes.copy_(_codes(rows, steps))
    scales.copy_(steps.squeeze(2) * (abs(scale) * LOG2_E))


def dequantize_queries(codes: Tensor, scales: Tensor) -> Tensor:
    """Rotated, and with the softmax's scale."""
    return (_from_tiles(codes, BLOCK) * (scales.unsqueeze(2) / LOG2_E)).flatten(0, 1)


def quantize_keys(k: Tensor, codes: Tensor, key_meta: Tensor) -> None:
    rows = _rotated(_padded(k.float() - k.float().mean(0), len(codes), codes.shape[2]))
    key_meta.zero_()[:, :4] = rows.abs().view(len(codes), BLOCK // 8, 4, -1).amax((1, 3)) / 127
    firsts = torch.arange(0, len(k), BLOCK, device=k.device)
    key_meta.view(torch.int32)[:, 4:6] = torch.stack([(len(k) - firsts).clamp_max(BLOCK), firsts], 1)
    codes.copy_(_codes(rows, _key_scales(key_meta)))


def dequantize_keys(codes: Tensor, key_meta: Tensor) -> Tensor:
    """Rotated and smoothed."""
    return (_from_tiles(codes, BLOCK) * _key_scales(key_meta)).flatten(0, 1)


def with_zero_on_a_code(below: Tensor, above: Tensor) -> Tensor:
    """For the ranges that hold zero. csrc/attention/quantize.cuh says why."""
    step = (above + below) / 253.9
    steps = (below / step).ceil_()
    moved = torch.stack([steps, 255 - steps]) * step
    return moved.where((below > 0) & (above > 0) & (step > 0), torch.stack([below, above]))


def quantize_values(v: Tensor, codes: Tensor, value_ranges: Tensor) -> None:
    rows = _padded(v.float(), len(codes), codes.shape[2])
    live = rows.flatten(0, 1)[: len(v)]
    below, above = value_ranges.copy_(with_zero_on_a_code(-live.amin(0), live.amax(0)))
    steps = ((rows + below) / (above + below)).nan_to_num_(0).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    by_lane = steps.mT.unflatten(2, (-1, 2, 4, 2)).transpose(3, 4).flatten(2)
    codes.copy_(_to_tiles(by_lane).view(torch.int8))


def dequantize_values(codes: Tensor, value_ranges: Tensor) -> Tensor:
    by_lane, (below, above) = _from_tiles(codes.view(torch.uint8), codes.shape[2]), value_ranges
    steps: Tensor = by_lane.unflatten(2, (-1, 4, 2, 2)).transpose(3, 4).flatten(2).mT.flatten(0, 1)
    return steps.mul((above + below) / 255).sub_(below)
