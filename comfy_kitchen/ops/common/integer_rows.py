"""Rows of integer codes with one scale each: quantizing and dequantizing for INT8, ConvRot and W4A4.

`kernels` is the extension module, or None for PyTorch. Both give the same bits, unless `any_order` is set.
A group size of 1 means no rotation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.float8 import is_normal
from comfy_kitchen.ops.common.hadamard import rotate, rotate_saturating
from comfy_kitchen.ops.common.nibbles import pack_nibbles, unpack_nibbles
from comfy_kitchen.ops.common.random import noise_key, round_stochastically
from comfy_kitchen.ops.common.shortcuts import surely
from comfy_kitchen.ops.common.strides import with_contiguous_rows
from comfy_kitchen.runtime.kernels import Kernels

# Contiguous codes (..., K), and float32 scales (..., 1).
Quantized = tuple[Tensor, Tensor]

MIN_SCALE = 1e-30
MAX_NATIVE_GROUP = 1024
CODE_RANGES = {8: (-128, 127), 4: (-7, 7)}


def scale_for(amax: Tensor, bits: int = 8) -> Tensor:
    # A tensor, because a GPU would turn division by a Python number into multiplication by its reciprocal.
    return (amax.float() / amax.new_full((), CODE_RANGES[bits][1], dtype=torch.float32)).clamp_min(MIN_SCALE)


def _rounded_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Stored checkpoints were made by dividing in the input's dtype. A scale that it cannot hold stays in float32."""
    return torch.where(is_normal(scale, dtype), scale.to(dtype).float(), scale)


def _row_amax(x: Tensor) -> Tensor:
    """Float32 (..., 1), by the quickest reduction that the device has."""
    if not x.is_cpu:
        amax: Tensor = torch.linalg.vector_norm(x, math.inf, -1, keepdim=True) if x.is_cuda else x.abs().amax(-1, True)
        return amax.float()
    if x.dtype == torch.float32:
        return torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_()).abs_()
    # Magnitudes are in the order of their bits, with NaN last.
    return x.abs().view(torch.int16).amax(-1, keepdim=True).view(x.dtype).float()


def to_codes(
    values: Tensor, dtype: torch.dtype, scale: Tensor, bits: int, key: int | None, rows: Tensor, *, fitted: bool = False
) -> Tensor:
    """The codes of `values`, which have or came from `dtype`, as floats. `rows` numbers the rows for the noise.

    `fitted` says that the scale is `scale_for` these values.
    """
    lowest, highest = CODE_RANGES[bits]
    is_ordinary = surely(partial(is_normal, dtype=dtype), scale)
    if key is not None:
        steps = round_stochastically(values.float() / scale, key, rows)
    elif is_ordinary:
        steps = (values / scale.to(dtype)).to(dtype).float().round_()
        if fitted:
            # Nothing is NaN, and only a quotient rounded to 16 bits can pass the last code.
            return steps if dtype == torch.float32 else steps.clamp_(lowest, highest)
    else:
        # Torch promotes as it reads, unless the scale has no axes.
        steps = (values / torch.atleast_1d(_rounded_scale(scale, dtype))).to(dtype).round_()
    steps.clamp_(lowest, highest).nan_to_num_(lowest)
    return steps if is_ordinary else steps.masked_fill_(~scale.isfinite(), 0)


def row_numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)


def quantized_rows_like(x: Tensor, nibbles: bool = False, columns: int | None = None) -> Quantized:
    if x.ndim == 0:
        return x.new_empty((), dtype=torch.int8), x.new_empty((), dtype=torch.float32)
    *leading, width = x.shape
    width = width if columns is None else columns
    codes = x.new_empty(*leading, width // 2 if nibbles else width, dtype=torch.int8)
    return codes, x.new_empty(*leading, 1, dtype=torch.float32)


def quantize_transformed_rows(
    x: Tensor, transform: Callable[[Tensor], Tensor] | None, seed: int | None, bits: int = 8, nibbles: bool = False
) -> Quantized:
    """In PyTorch. `transform` maps rows to float32, which is rounded to x's dtype unless that would overflow."""
    results = quantized_rows_like(x, nibbles)
    x, codes, scales = torch.atleast_1d(x, *results)
    scales.fill_(MIN_SCALE)
    key, numbers = noise_key(seed), row_numbers(x)
    for block in row_blocks(x):
        rows = transform(block.of(x)) if transform else block.of(x)
        amax = _row_amax(rows)
        if rows.dtype != x.dtype:
            fits = amax.to(x.dtype).isfinite()
            rows = rows.to(x.dtype) if surely(torch.all, fits) else torch.where(fits, rows.to(x.dtype), rows)
            amax = torch.where(fits, amax.to(x.dtype), amax)
        scale = scale_for(amax, bits)
        # W4A4 stores the scale that it divides by.
        scale = block.of(scales).copy_(_rounded_scale(scale, x.dtype) if bits == 4 else scale)
        steps = to_codes(rows, x.dtype, scale, bits, key, block.of(numbers), fitted=True)
        block.of(codes).copy_(pack_nibbles(steps) if nibbles else steps)
    return results


def plan_quantizer(
    kernels: Kernels | None,
    like: Tensor,
    group_size: int = 1,
    seed: int | None = None,
    bits: int = 8,
    nibbles: bool = False,
    *,
    any_order: bool = False,
) -> Callable[[Tensor], Quantized]:
    """For tensors with the shape and device of `like`. Only rotated rows may have 4 bits. `any_order` is `rotate`'s."""
    if kernels is None or group_size > MAX_NATIVE_GROUP:
        rotation = partial(rotate_saturating, group_size=group_size, any_order=any_order) if group_size > 1 else None
        return partial(quantize_transformed_rows, transform=rotation, seed=seed, bits=bits, nibbles=nibbles)
    if like.ndim == 0:
        one_row = plan_quantizer(kernels, like[None], seed=seed)
        return lambda x: _without_axis(*one_row(x[None]))
    *leading, columns = like.shape
    codes_shape, scales_shape = (*leading, columns // 2 if nibbles else columns), (*leading, 1)
    device, is_empty, group_size, key = like.device, like.numel() == 0, int(group_size), noise_key(seed)
    rows, needs_matrix = like.shape[:-1].numel(), group_size > 1 and like.ndim != 2

    def quantize(x: Tensor) -> Quantized:
        codes = torch.empty(*codes_shape, dtype=torch.int8, device=device)
        scales = torch.empty(*scales_shape, dtype=torch.float32, device=device)
        if is_empty:
            scales.fill_(MIN_SCALE)
        if not x.is_contiguous():
            x = with_contiguous_rows(x.reshape(rows, columns) if needs_matrix else x)
        elif needs_matrix:
            x = x.view(rows, columns)
        if group_size > 1:
            kernels.quantize_rotated_rows(x, group_size, bits, nibbles, codes, scales, key is not None, key or 0)
        else:
            kernels.quantize_int8_rowwise(x, codes, scales, key is not None, key or 0)
        return codes, scales

    return quantize


def _without_axis(codes: Tensor, scales: Tensor) -> Quantized:
    # In place, because autograd takes a view for an alias of something else.
    return codes.squeeze_(0), scales.squeeze_(0)


def quantize_rows(
    kernels: Kernels | None,
    x: Tensor,
    group_size: int = 1,
    seed: int | None = None,
    bits: int = 8,
    nibbles: bool = False,
) -> Quantized:
    return plan_quantizer(kernels, x, group_size, seed, bits, nibbles)(x)


def dequantized(codes: Tensor, scale: Tensor, group_size: int = 1) -> Tensor:
    """Float32 and differentiable. Rotating the codes is exact, so the product is the only rounding."""
    return _steps(codes, group_size) * scale.to(codes.device, torch.float32)


def _steps(codes: Tensor, group_size: int) -> Tensor:
    return rotate(codes, group_size, any_order=True) if group_size > 1 else codes.float()


def dequantize_rows(
    kernels: Kernels | None, codes: Tensor, scale: Tensor, out: Tensor, group_size: int = 1, nibbles: bool = False
) -> None:
    """All three are matrices on one device, and `scale` broadcasts. A product with a finite scale saturates."""
    scale = scale.float()
    if kernels is not None and group_size <= MAX_NATIVE_GROUP:
        kernels.dequantize_rows(
            with_contiguous_rows(codes), nibbles, False, scale.contiguous(), None, int(group_size), out
        )
        return
    largest, scale = torch.finfo(out.dtype).max, scale.to(codes.device)
    is_in_range = surely(lambda scale: scale.abs() * (128 * group_size**0.5) <= largest, scale)
    limit = None if is_in_range else torch.where(scale.isfinite(), scale.new_full((), largest), scale.abs())
    for block in row_blocks(out):
        rows, target = unpack_nibbles(block.of(codes)) if nibbles else block.of(codes), block.of(out)
        is_direct = group_size == 1 and out.dtype == torch.float32
        values = (target.copy_(rows) if is_direct else _steps(rows, group_size)).mul_(block.of(scale))
        target.copy_(values if limit is None else values.clamp_(-block.of(limit), block.of(limit)))
