"""LayerNorm and RMSNorm in float32, over the whole range of float32."""

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.common.shortcuts import surely_within

_TINY = torch.finfo(torch.float32).tiny
_ORDINARY = 2.0**40
_EXPONENT_BITS = 0x7F800000


def _row_units(x: Tensor, eps: float) -> Tensor:
    """Powers of two to divide rows by so that their squares neither overflow nor vanish: 1 for ordinary rows."""
    amax = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
    # Beside what is left of a huge row, eps still counts for nothing. Infinity gives NaN.
    unit = ((amax / _ORDINARY).clamp_min(1).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return torch.where(amax < 2.0**-32, 2.0**-80, unit) if eps == 0 else unit


def _in_range(x: Tensor, eps: float) -> Tensor:
    # The squares of float16 cannot leave the range.
    is_narrow, x = x.dtype == torch.float16, x.float()
    return x if is_narrow or (eps > 0 and surely_within(x, _ORDINARY)) else x / _row_units(x.detach(), eps)


def layer_norm(x: Tensor, eps: float, weight: Tensor, bias: Tensor) -> Tensor:
    """`normalize` with the mean subtracted, then a float32 weight and bias of one row, in the same pass."""
    return functional.layer_norm(_in_range(x, eps), weight.shape, weight, bias, max(eps, _TINY))


def normalize(x: Tensor, eps: float, subtract_mean: bool = False) -> Tensor:
    """A row that holds NaN or infinity becomes NaN throughout. With eps = 0, a row without spread gives zeros."""
    if x.numel() == 0:
        return x.float()
    if subtract_mean:
        # On a CPU, torch vectorizes it only with a weight and a bias.
        ones = torch.ones(x.shape[-1], dtype=torch.float32, device=x.device)
        return layer_norm(x, eps, ones, torch.zeros_like(ones))
    y = _in_range(x, eps)
    mean_square = y.square().mean(-1, keepdim=True)
    if x.dtype == torch.float16:
        mean_square = mean_square.masked_fill(mean_square.isinf(), torch.nan)
    return y * (mean_square + max(eps, _TINY)).rsqrt()
