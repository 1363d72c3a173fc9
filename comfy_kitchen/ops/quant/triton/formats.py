"""Float formats inside a kernel. Values are float32, and float8 is bytes, since many cards lack its types."""

from __future__ import annotations

import triton
import triton.language as tl

FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
INFINITY_BITS = tl.constexpr(0x7F800000)
# Added to a smaller float32, it leaves the nearest integer in the low bits.
_INTEGER_SHIFT = tl.constexpr(1.5 * 2**23)


@triton.jit
def to_bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values):
    """In the order of the magnitudes, with NaN last: a maximum of floats would drop it."""
    return to_bits(values) & 0x7FFFFFFF


@triton.jit
def is_finite(values):
    return magnitude_bits(values) < INFINITY_BITS


@triton.jit
def largest(dtype: tl.constexpr):
    limit: tl.constexpr = (
        65504.0 if dtype == tl.float16 else 3.3895313892515355e38 if dtype == tl.bfloat16 else FLOAT32_MAX
    )
    return tl.full((), limit, tl.float32)


@triton.jit
def is_normal(values, dtype: tl.constexpr):
    smallest: tl.constexpr = (113 if dtype == tl.float16 else 1) << 23
    return (magnitude_bits(values) >= smallest) & (tl.abs(values) <= largest(dtype))


@triton.jit
def widen(values):
    if values.dtype == tl.bfloat16:
        wide = from_bits(values.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def round_to(values, dtype: tl.constexpr):
    return widen(values.to(dtype))


@triton.jit
def round_if_normal(values, dtype: tl.constexpr):
    """Stored checkpoints were made with scales in the input's dtype. One that it cannot hold stays in float32."""
    return tl.where(is_normal(values, dtype), round_to(values, dtype), values)


@triton.jit
def clamp(values, limit):
    """NaN stays NaN."""
    return tl.minimum(tl.maximum(values, -limit, tl.PropagateNan.ALL), limit, tl.PropagateNan.ALL)


@triton.jit
def saturating_product(values, factors, dtype: tl.constexpr):
    """Within the range of `dtype` where the factor is finite. `values` has no infinity."""
    return clamp(values * factors, tl.where(is_finite(factors), largest(dtype), float("inf")))


@triton.jit
def nearest_integer(values):
    """Int32, for magnitudes below 2^22. Ties go to even."""
    return to_bits(values + _INTEGER_SHIFT) - 0x4B400000


@triton.jit
def decode_float8(codes, is_e5m2: tl.constexpr):
    """Takes uint8."""
    signed = codes.to(tl.int8, bitcast=True).to(tl.int16)
    if is_e5m2:
        values = (signed << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        # Placed in a float16, the fields of e4m3 read as the value over 256.
        values = (signed << 7 & -0x4080).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        values = tl.where(tl.abs(values) == 480.0, float("nan"), values)
    return values
