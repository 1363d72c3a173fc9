"""Seeded, unbiased rounding for FP8, whose quantizer rounds to nearest.

A LoRA's change to a weight is often under half a step, and rounding to nearest would lose it.
"""

from __future__ import annotations

from typing import TypeGuard

import torch
from torch import Tensor

from comfy_kitchen.ops import stochastic_rounding_fp8
from comfy_kitchen.ops.common.chunking import matrix_chunks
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
