"""INT8 quantization."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.ops.noise import noise_key, round_stochastically
from comfy_kitchen.ops.rows import new_like, row_blocks, with_packed_rows
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["quantize_int8_rowwise"]

MIN_SCALE = 1e-30


def quantize_int8_rowwise(
    x: Tensor, stochastic_rounding: int | None = 0, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """INT8 codes, and a float32 scale `max|row| / 127` shaped (..., 1) for each run along the last axis.

    A positive `stochastic_rounding` is the seed of an unbiased rounding. A row with NaN or infinity has that as its
    scale, and zero codes.
    """
    return _ROWWISE(backend, x, stochastic_rounding)


def _rowwise_results(x: Tensor, seed: int | None = None) -> tuple[Tensor, Tensor]:
    return new_like(x, torch.int8), x.new_empty((*x.shape[:-1], 1) if x.ndim else (), dtype=torch.float32)


def _nearest_steps(x: Tensor, scale: Tensor) -> Tensor:
    # Stored checkpoints were made by dividing in x's dtype. A scale too small for that dtype stays in float32.
    divisor = torch.where(scale >= torch.finfo(x.dtype).tiny, scale.to(x.dtype).float(), scale)
    return (x.float() / divisor).to(x.dtype).round_()


def _rowwise_eager(x: Tensor, seed: int | None) -> tuple[Tensor, Tensor]:
    results = _rowwise_results(x)
    x, codes, scales = torch.atleast_1d(x, *results)
    scales.fill_(MIN_SCALE)
    key = noise_key(seed)
    row_numbers = None if key is None else torch.arange(scales.numel(), device=x.device).view(scales.shape)
    # A tensor, because a GPU would turn division by a Python number into multiplication by its reciprocal.
    largest_code = scales.new_full((), 127)
    for block in row_blocks(x):
        rows = block.of(x)
        scale = block.of(scales).copy_((rows.abs().amax(-1, keepdim=True).float() / largest_code).clamp_min(MIN_SCALE))
        if key is None or row_numbers is None:
            steps = _nearest_steps(rows, scale)
        else:
            steps = round_stochastically(rows.float() / scale, key, block.of(row_numbers))
        block.of(codes).copy_(steps.clamp_(-128, 127).nan_to_num_(0))
    return results


def _rowwise_native(kernels: Any, x: Tensor, seed: int | None) -> tuple[Tensor, Tensor]:
    codes, scales = results = _rowwise_results(x)
    if x.ndim == 0:
        x, codes = x[None], codes[None]
    if x.numel() == 0:
        scales.fill_(MIN_SCALE)
    key = noise_key(seed)
    kernels.quantize_int8_rowwise(with_packed_rows(x), codes, scales, key is not None, key or 0)
    return results


_ROWWISE = Op(
    quantize_int8_rowwise,
    schema="quantize_int8_rowwise(Tensor x, SymInt? stochastic_rounding=0) -> (Tensor, Tensor)",
    params={"x": floats()},
    eager=_rowwise_eager,
    native=_rowwise_native,
    native_rules=[row_limits_rule],
    fake=_rowwise_results,
)
