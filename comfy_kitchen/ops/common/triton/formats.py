"""Float formats inside a kernel. Values are float32, and float8 is bytes, since many cards lack its types."""

from __future__ import annotations

import triton
import triton.language as tl

from comfy_kitchen.ops.common.integer_rows import MIN_SCALE

_MIN_SCALE = tl.constexpr(MIN_SCALE)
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
def round_in_range(values, dtype: tl.constexpr):
    """What `dtype` cannot hold is left as it is."""
    return tl.where(tl.abs(values) > largest(dtype), values, round_to(values, dtype))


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
def rint(values):
    """As `nearest_integer`, in float32."""
    return values + _INTEGER_SHIFT - _INTEGER_SHIFT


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


@triton.jit
def encode_float8(values, is_e5m2: tl.constexpr):
    """The nearest values as uint8. Ties go to even, infinity saturates and NaN stays NaN."""
    dropped: tl.constexpr = 21 if is_e5m2 else 20
    smallest: tl.constexpr = 127 - (14 if is_e5m2 else 6)
    magnitudes = tl.minimum(tl.abs(values), 57344.0 if is_e5m2 else 448.0, tl.PropagateNan.ALL)
    # A sum with this has the format's spacing.
    shift = from_bits(tl.maximum(to_bits(magnitudes) & INFINITY_BITS, smallest << 23)) * 2.0**dropped
    # Scaled so that the subnormals of the two formats line up, a float32 has the code in its bits.
    bits = to_bits((magnitudes + shift - shift) * 2.0 ** (1 - smallest)).to(tl.uint32, bitcast=True)
    codes = tl.minimum(bits, 0x7F << dropped) << 24 - dropped
    return ((codes & 0x7FFFFFFF | values.to(tl.uint32, bitcast=True) & 0x80000000) >> 24).to(tl.uint8)


@triton.jit
def is_moderate(divisor):
    """With room for a block's scale as a further factor."""
    return (divisor >= 2.0**-50) & (divisor <= 2.0**50)


@triton.jit
def divide(values, divisor):
    """As `tl.div_rn` by a moderate divisor that many values share, in a third of the time. Overflow gives NaN."""
    reciprocal = tl.div_rn(1.0, divisor)
    estimate = values * reciprocal
    return tl.fma(tl.fma(estimate, divisor, -values), -reciprocal, estimate)


@triton.jit
def scale_for(amax):
    return tl.maximum(tl.div_rn(amax, 127.0), _MIN_SCALE, tl.PropagateNan.ALL)
