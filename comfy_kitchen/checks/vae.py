"""Cases of the VAE's steps."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from comfy_kitchen.checks.case import Case, Inputs
from comfy_kitchen.checks.gemm import with_fp16_accumulation
from comfy_kitchen.runtime import devices


def fp16_accumulated_conv(inputs: Inputs) -> Iterator[Case]:
    if devices.device_info(inputs.device).has_fast_fp16_accumulation:
        halves = Inputs(torch.float16, inputs.device)
        x, residual = halves.floats(2, 4, 9, 11, 24).movedim(4, 1), halves.floats(2, 2, 4, 9, 72).movedim(4, 1)
        terms = x, halves.floats(72, 24, 3, 3, 3, std=0.1), halves.floats(72), residual, (1, 2, 1)
        yield with_fp16_accumulation("fp16_conv3d", *terms)


def steps(inputs: Inputs) -> Iterator[Case]:
    info = devices.device_info(inputs.device)
    # cuDNN may have no bfloat16 convolution before Ampere.
    if inputs.dtype == torch.bfloat16 and info.arch and not info.has_bf16:
        inputs = Inputs(torch.float16, inputs.device)
    # With vectors of channels, and without.
    for channels in (48, 6):
        x, (weight, bias) = (inputs.floats(2, 2, 5, 45, channels) + 3).movedim(4, 1), inputs.floats(2, channels)
        label, out = f"{channels} channels", inputs.floats(2, 3, 7, 48, channels).movedim(4, 1)
        yield Case("group_norm_stats3d", (x, 3), label=label)
        yield Case("group_norm_silu_pad3d", (x, weight, bias, 3, 1e-6, (1, 2, 2, 0, 1)), label=label)
        yield Case(
            "group_norm_silu_pad3d_out", (x, None, None, 3, 1e-6, (1, 2, 1, 1, 1), True, True, out, None), label=label
        )
        terms = x, inputs.floats(channels, channels, 1, 1, 1, std=0.1), bias, x.flip(0), (1, 1, 1)
        yield Case("fp16_conv3d", terms, label=label)
        yield Case("fp16_conv3d_out", (*terms, torch.zeros_like(x)), label=label)
