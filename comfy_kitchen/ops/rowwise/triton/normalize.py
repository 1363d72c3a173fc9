"""LayerNorm and RMSNorm of rows that a program holds in two pieces, over the whole range of float32."""

import triton
import triton.language as tl

from comfy_kitchen.ops.rowwise.fused import NORMS

LAYER = tl.constexpr(NORMS["layer"])
_TINY = tl.constexpr(2.0**-126)
_LARGEST = tl.constexpr(3.4028234663852886e38)
# Below this, squares may have vanished.
_LEAST_VARIANCE = tl.constexpr(2.0**-100)


@triton.jit
def _sum(a, b, across: tl.constexpr):
    if a.shape[-1] > b.shape[-1]:
        # Within each thread, so that the warps meet only once.
        a = tl.sum(tl.reshape(a, (a.shape[0], a.shape[1] // b.shape[1], b.shape[1])), 1)
    total = tl.sum(a + b, -1, keep_dims=True)
    if across:
        total = tl.sum(total, 1, keep_dims=True)
    return total


@triton.jit
def _centered(a, b, in_a, in_b, count: tl.constexpr, norm: tl.constexpr, across: tl.constexpr):
    """The deviations, and their mean square."""
    if norm == LAYER:
        total = _sum(a, b, across)
        # A true division, so that a constant row has its own value as its mean.
        mean = tl.div_rn(total, tl.full(total.shape, count, tl.float32))
        a = tl.where(in_a, a - mean, 0.0)
        b = tl.where(in_b, b - mean, 0.0)
    return a, b, _sum(a * a, b * b, across) * (1.0 / count)


@triton.jit
def plainly_normalized(a, b, in_a, in_b, eps, count: tl.constexpr, norm: tl.constexpr, across: tl.constexpr):
    """Over the last axis, or if `across` over the last two of three. Outside their masks, a and b must be zero."""
    a, b, squares = _centered(a, b, in_a, in_b, count, norm, across)
    factor = tl.rsqrt(squares + eps)
    return a * factor, b * factor


@triton.jit
def _rescaled(a, b, in_a, in_b, eps, count: tl.constexpr, norm: tl.constexpr):
    """The deviations and the variance, with the largest element brought close to 1."""
    if a.shape[-1] == b.shape[-1]:
        amax = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), -1, keep_dims=True)
    else:
        amax = tl.maximum(tl.max(tl.abs(a), -1, keep_dims=True), tl.max(tl.abs(b), -1, keep_dims=True))
    exponent = tl.maximum(amax, tl.sqrt(tl.zeros_like(amax) + eps)).to(tl.int32, bitcast=True) >> 23
    prescale = ((254 - tl.minimum(tl.maximum(exponent, 1), 253)) << 23).to(tl.float32, bitcast=True)
    a, b, variance = _centered(a * prescale, b * prescale, in_a, in_b, count, norm, False)
    variance += eps * prescale * prescale
    # With eps = 0, a row without spread gives zeros.
    return a, b, tl.where(variance <= _LARGEST, tl.maximum(variance, _TINY), variance - variance)


@triton.jit
def normalized(a, b, in_a, in_b, eps, count: tl.constexpr, norm: tl.constexpr):
    """Over the last axis. A row that holds NaN or infinity becomes NaN throughout."""
    da, db, variance = _centered(a.to(tl.float32), b.to(tl.float32), in_a, in_b, count, norm, False)
    variance += eps
    if tl.min(((variance >= _LEAST_VARIANCE) & (variance <= _LARGEST)).to(tl.int32)) == 0:
        da, db, variance = _rescaled(a.to(tl.float32), b.to(tl.float32), in_a, in_b, eps, count, norm)
    factor = tl.rsqrt(variance)
    return da * factor, db * factor
