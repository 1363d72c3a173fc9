"""Conversion to and from float8 that also serves devices, such as MPS, that can only hold and view those dtypes."""

from __future__ import annotations

import torch
from torch import Tensor

DEVICES_WITH_FLOAT8 = frozenset({"cpu", "cuda", "meta", "xpu"})

# dtype: bits of fraction, exponent of the smallest normal number
FIELDS = {torch.float8_e4m3fn: (3, -6), torch.float8_e5m2: (2, -14)}

_EXPONENT_MASK = 0x7F800000


def step_at(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of the format's values just above each float32 magnitude."""
    fraction_bits, min_exponent = FIELDS[dtype]
    power = (magnitudes.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
    return power.clamp_min_(2.0**min_exponent).mul_(2.0**-fraction_bits)


def decode_float8(x: Tensor) -> Tensor:
    """As float32."""
    if x.device.type in DEVICES_WITH_FLOAT8:
        return x.float()
    codes = x.view(torch.uint8).to(torch.int16)
    if x.dtype == torch.float8_e5m2:
        return (codes << 8).view(torch.float16).float()
    # Placed in a float16, the fields of e4m3 read as the value over 256.
    magnitudes = codes & 0x7F
    values = ((codes & 0x80) << 8 | magnitudes << 7).view(torch.float16).float() * 256
    return values.masked_fill_(magnitudes == 0x7F, torch.nan)


def encode_float8(values: Tensor, dtype: torch.dtype, *, overwrite: bool = False) -> Tensor:
    """The bytes of the nearest values, as uint8. Ties go to even, infinity saturates and NaN stays NaN."""
    limit = torch.finfo(dtype).max
    # A CPU clamps and converts float32 quickest.
    if values.is_cpu and values.dtype != torch.float32:
        values, overwrite = values.float(), True
    values = values.clamp_(-limit, limit) if overwrite else values.clamp(-limit, limit)
    if values.device.type in DEVICES_WITH_FLOAT8:
        return values.to(dtype).view(torch.uint8)
    values = values.float()
    fraction_bits, min_exponent = FIELDS[dtype]
    magnitudes = values.abs()
    step = step_at(magnitudes, dtype)
    binades = (step.view(torch.int32) >> 23) - (127 + min_exponent - fraction_bits)
    codes = (binades << fraction_bits) + (magnitudes / step).round_().int()
    codes |= values.view(torch.int32) >> 24 & 0x80
    return codes.masked_fill_(values.isnan(), 0x7F).to(torch.uint8)


def is_normal(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether `dtype` holds each value at its full precision."""
    limits = torch.finfo(dtype)
    return (values.abs() >= limits.tiny) & (values.abs() <= limits.max)


def saturating_product(values: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """In float32, kept within the range of `dtype` where the factor is finite. `values` has no infinity."""
    limit = torch.where(factors.isfinite(), factors.new_full((), torch.finfo(dtype).max), torch.inf)
    return (values * factors).clamp_(-limit, limit)
