"""Seeded, unbiased rounding for FP8, whose quantizer rounds to nearest, and for AWQ and SVDQuant, which have none.

A LoRA's change to a weight is often under half a step, and rounding to nearest would lose it.
"""

from __future__ import annotations

from typing import TypeGuard

import torch
from torch import Tensor

from comfy_kitchen.ops import stochastic_rounding_fp8
from comfy_kitchen.ops.common import random
from comfy_kitchen.ops.common.chunking import matrix_chunks
from comfy_kitchen.ops.common.nibbles import pack_nibbles
from comfy_kitchen.ops.common.random import noise_key


def is_seed(seed: int | None) -> TypeGuard[int]:
    return noise_key(seed) is not None


def round_stochastically(codes: Tensor, values: Tensor, scales: Tensor, seed: int) -> None:
    """Overwrites the FP8 matrix `codes`. `scales` is a column of float32."""
    if values.is_meta:
        return
    generator = torch.Generator(values.device).manual_seed(noise_key(seed) or 0)
    for rows in matrix_chunks(values):
        ratios = (values[rows].float() / scales[rows]).masked_fill_(scales[rows] == 0, 0)
        noise = torch.randint(256, ratios.shape, generator=generator, dtype=torch.uint8, device=values.device)
        codes.view(torch.uint8)[rows] = stochastic_rounding_fp8(ratios, noise, codes.dtype).view(torch.uint8)


def round_groups(groups: Tensor, scales: Tensor, seed: int | None, offset: int = 0) -> Tensor:
    """Packs `offset` plus the multiple of its scale, from -8 to 7, for each value of `groups` (N, K / G, G)."""
    ratios = (groups / scales).masked_fill_(scales == 0, 0).flatten(1)
    if (key := noise_key(seed)) is not None and not ratios.is_meta:
        numbers = torch.arange(len(ratios), device=ratios.device).unsqueeze(1)
        for rows in matrix_chunks(ratios):
            ratios[rows] = random.round_stochastically(ratios[rows], key, numbers[rows])
    return pack_nibbles(ratios.round_().nan_to_num_().clamp_(-8, 7).add_(offset))
