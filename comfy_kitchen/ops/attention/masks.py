"""Masks. Keys that no query attends to, such as padding, must neither set the scales nor spread their NaNs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from comfy_kitchen.ops.attention.eager import score_chunks
from comfy_kitchen.runtime.dtypes import FLOATS

# A bias this far below its row's largest masks a key. Models use -inf, the dtype's minimum, or -10,000.
_GAP = 8192
# Added to a bias below this, all scores round to the same float32.
ABSORBING = -(2.0**40)


def without_repeats(mask: Tensor) -> Tensor:
    """A view with four axes, and a size of 1 along those that repeat."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def compact(mask: Tensor) -> Tensor:
    """Without repeats, and in a dtype that the kernels read."""
    mask = without_repeats(mask)
    if mask.dtype == torch.bool or mask.dtype in FLOATS:
        return mask
    narrow = mask.float()
    if mask.dtype != torch.float64:
        return narrow
    return narrow.masked_fill_((narrow == -math.inf) & (mask > -math.inf), torch.finfo(torch.float32).min)


def for_kernels(mask: Tensor, keys: int) -> Tensor:
    """Compact, but with a contiguous row of all keys, and a bool as uint8."""
    mask = compact(mask).expand(-1, -1, -1, keys)
    mask = mask if mask.stride(3) == 1 else mask.contiguous()
    return mask.view(torch.uint8) if mask.dtype == torch.bool else mask


def of_rows(mask: Tensor | None, is_causal: bool, rows: slice, k: Tensor) -> Tensor | None:
    """The part of a compact mask, or of the causal one, for some queries."""
    if is_causal:
        queries = torch.arange(rows.start, rows.stop, device=k.device)
        return (queries[:, None] >= torch.arange(k.shape[2], device=k.device))[None, None]
    return mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]


def attended_keys(mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """Which keys count for some query, and whether some query weighs all alike, as a row of the dtype's minimum does.

    They broadcast to (batch, heads, keys) and (batch, heads, 1). Such a row makes no key count.
    """
    mask = compact(mask)
    if mask.dtype == torch.bool:
        return mask.any(2), None
    attended, has_flat_row = (mask.new_zeros(*mask.shape[:2], size, dtype=torch.bool) for size in (mask.shape[3], 1))
    for rows in score_chunks(mask.shape[2], len(attended.flatten())):
        bias = mask[:, :, rows].float()
        least, top = bias.aminmax(dim=3, keepdim=True)
        is_flat = (least == top) & (top < ABSORBING) & (top > -math.inf)
        attended |= (~((bias - top < -_GAP) | (bias == -math.inf) | is_flat)).any(2)
        has_flat_row |= is_flat.any(2)
    return attended, has_flat_row


def _filled(x: Tensor, attended: Tensor, keeps_mean: Tensor | None = None) -> Tensor:
    """The other rows become the mean of the attended ones, or where the mean of all must stay, their own mean."""
    attended = attended.unsqueeze(3).expand(*x.shape[:3], 1)
    kept, count = x.where(attended, 0), attended.sum(2, keepdim=True)
    total = kept.sum(2, keepdim=True, dtype=torch.float32)
    fill = total / count.clamp_min(1)
    if keeps_mean is not None:
        rest = (x.sum(2, keepdim=True, dtype=torch.float32) - total) / (x.shape[2] - count).clamp_min(1)
        fill = rest.where(keeps_mean.unsqueeze(3), fill)
    return torch.where(attended, kept, fill.to(x.dtype), out=kept)


def without_masked(k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """With a mask, copies of k and v that tell nothing of the keys that no query attends to."""
    if mask is None:
        return k, v

    def by_kv_head(flags: Tensor) -> Tensor:
        return flags if flags.shape[1] == 1 else torch.unflatten(flags, 1, (k.shape[1], -1)).any(2)

    attended, has_flat_row = attended_keys(mask)
    attended = by_kv_head(attended)
    return _filled(k, attended), _filled(v, attended, None if has_flat_row is None else by_kv_head(has_flat_row))
