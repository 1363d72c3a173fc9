"""LayerNorm and RMSNorm in float32, over the whole range of float32."""

import math

import torch
from torch import Tensor

_TINY = torch.finfo(torch.float32).tiny
_EXPONENT_BITS = 0x7F800000


def normalize(x: Tensor, eps: float, subtract_mean: bool = False) -> Tensor:
    """A row that holds NaN or infinity becomes NaN throughout. With eps = 0, a row without spread gives zeros."""
    x = x.float()
    if x.numel() == 0:
        return x
    # Dividing by a power of two is exact, and keeps the squares from overflowing or vanishing.
    peak = x.detach().abs().amax(-1, keepdim=True).clamp_min(max(math.sqrt(eps), _TINY))
    unit = (peak.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    x = x / unit
    if subtract_mean:
        x = x - x.mean(-1, keepdim=True)
    variance = x.square().mean(-1, keepdim=True) + eps / unit / unit
    return x * variance.clamp_min(_TINY).rsqrt()
