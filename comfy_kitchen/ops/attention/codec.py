"""The quantized blocks in PyTorch, one head at a time. Either backend can read what the other has written."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention.blocks import BLOCK
from comfy_kitchen.ops.attention.exact import product

_LOG2_E = math.log2(math.e)


def _padded(x: Tensor, blocks: int, dim: int) -> Tensor:
    return functional.pad(x, (0, dim - x.shape[1], 0, blocks * BLOCK - len(x))).view(blocks, BLOCK, dim)


def _rotated(x: Tensor) -> Tensor:
    """By a Hadamard matrix, with signs that keep a row of like values from ending up in one channel."""
    matrix, index = x.new_ones(1, 1), torch.arange(x.shape[-1], device=x.device)
    while len(matrix) < len(index):
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    pairs = index & index >> 1
    signs = 1 - 2 * ((pairs ^ pairs >> 2 ^ pairs >> 4 ^ pairs >> 6) & 1)
    return product(x, signs[:, None] * matrix / math.sqrt(len(index)))


def _to_tiles(codes: Tensor) -> Tensor:
    """(blocks, rows, bytes) as tiles of 8 rows by 16 bytes."""
    return codes.reshape(len(codes), codes.shape[1] // 8, 8, -1, 16).transpose(2, 3).reshape(len(codes), BLOCK, -1)


def _from_tiles(tiles: Tensor, rows: int) -> Tensor:
    return tiles.reshape(len(tiles), rows // 8, -1, 8, 16).transpose(2, 3).reshape(len(tiles), rows, -1)


def _codes(x: Tensor, scales: Tensor) -> Tensor:
    return _to_tiles((x / scales).nan_to_num_(0, 0, 0).round_().to(torch.int8))


def _key_scales(facts: Tensor) -> Tensor:
    """A lane's keys share one: two neighbours in every eight."""
    return facts[:, :4].repeat_interleave(2, 1).repeat(1, BLOCK // 8).unsqueeze(2)


def encode_queries(q: Tensor, scale: float, codes: Tensor, scales: Tensor) -> None:
    rows = _rotated(_padded(q.float(), len(codes), codes.shape[2])) * math.copysign(1, scale)
    steps = rows.abs().amax(2, keepdim=True) / 127
    codes.copy_(_codes(rows, steps))
    scales.copy_(steps.squeeze(2) * (abs(scale) * _LOG2_E))


def decode_queries(codes: Tensor, scales: Tensor) -> Tensor:
    """Rotated, and with the softmax's scale."""
    return (_from_tiles(codes, BLOCK) * (scales.unsqueeze(2) / _LOG2_E)).flatten(0, 1)


def encode_keys(k: Tensor, codes: Tensor, facts: Tensor) -> None:
    rows = _rotated(_padded(k.float() - k.float().mean(0), len(codes), codes.shape[2]))
    facts.zero_()[:, :4] = rows.abs().view(len(codes), BLOCK // 8, 4, -1).amax((1, 3)) / 127
    firsts = torch.arange(0, len(k), BLOCK, device=k.device)
    facts.view(torch.int32)[:, 4:6] = torch.stack([(len(k) - firsts).clamp_max(BLOCK), firsts], 1)
    codes.copy_(_codes(rows, _key_scales(facts)))


def decode_keys(codes: Tensor, facts: Tensor) -> Tensor:
    """Rotated and centred."""
    return (_from_tiles(codes, BLOCK) * _key_scales(facts)).flatten(0, 1)


def _with_zero_on_a_code(below: Tensor, above: Tensor) -> Tensor:
    """For the ranges that hold zero. csrc/attention/totals.cu says why."""
    step = (above + below) / 253.9
    steps = (below / step).ceil_()
    moved = torch.stack([steps, 255 - steps]) * step
    return moved.where((below > 0) & (above > 0) & (step > 0), torch.stack([below, above]))


def encode_values(v: Tensor, codes: Tensor, extremes: Tensor) -> None:
    rows = _padded(v.float(), len(codes), codes.shape[2])
    live = rows.flatten(0, 1)[: len(v)]
    below, above = extremes.copy_(_with_zero_on_a_code(-live.amin(0), live.amax(0)))
    steps = ((rows + below) / (above + below)).nan_to_num_(0).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    by_lane = steps.mT.unflatten(2, (-1, 2, 4, 2)).transpose(3, 4).flatten(2)
    codes.copy_(_to_tiles(by_lane).view(torch.int8))


def decode_values(codes: Tensor, extremes: Tensor) -> Tensor:
    by_lane, (below, above) = _from_tiles(codes.view(torch.uint8), codes.shape[2]), extremes
    steps: Tensor = by_lane.unflatten(2, (-1, 4, 2, 2)).transpose(3, 4).flatten(2).mT.flatten(0, 1)
    return steps.mul((above + below) / 255).sub_(below)
