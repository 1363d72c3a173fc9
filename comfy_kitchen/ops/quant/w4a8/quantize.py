"""The W4A8 quantizer in PyTorch. Groups are shaped [rows, groups, group size]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.ops.common.chunking import matrix_chunks
from comfy_kitchen.ops.common.float8 import decode_float8, encode_float8
from comfy_kitchen.ops.common.hadamard import rotate_saturating
from comfy_kitchen.ops.common.random import round_stochastically
from comfy_kitchen.ops.common.rounding import round_in_range, saturate
from comfy_kitchen.ops.quant.w4a8.format import LARGEST_STEP, Stored, pack_planes, to_steps

MIN_SCALE = 1e-8
REFITS = 2
_E4M3_MAX_BYTE = 0x7E
# A power of two, which changes no rounding. It keeps the sums of the largest weights finite.
HEADROOM = 2.0**-20

# Takes [rows, groups, group size] to integers.
Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Fit:
    codes: Tensor
    s_rel: Tensor  # float32, but rounded to the stored dtype
    s_channel: Tensor
    offsets: Tensor | None = None


def rotated_groups(weight: Tensor, group_size: int, convrot_groupsize: int) -> Tensor:
    rotated = round_in_range(rotate_saturating(weight, convrot_groupsize), weight.dtype)
    return torch.unflatten(rotated, 1, (-1, group_size))


def _divide(values: Tensor, divisor: float) -> Tensor:
    """A GPU would multiply by the reciprocal of a Python number."""
    return (values / values.new_full((), divisor)).clamp_min_(MIN_SCALE)


def _amax(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _split_scales(sigma: Tensor, levels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = (_amax(levels) * sigma).amax(1, keepdim=True).clamp_max_(torch.finfo(torch.float32).max)
    s_channel = _divide(amax, LARGEST_STEP)
    s_rel = (sigma / s_channel).clamp_max_(torch.finfo(torch.float32).max)
    return s_rel if dtype == torch.float32 else decode_float8(encode_float8(s_rel, dtype).view(dtype)), s_channel


def _plain(groups: Tensor, scale_dtype: torch.dtype, rounding: Rounding | None) -> _Fit:
    sigma = _divide(_amax(groups), 7)
    nearest = (groups / sigma).round_().clamp_(-8, 7)
    levels = rounding(groups / sigma).clamp_(-8, 7) if rounding else nearest
    return _Fit(levels + 8, *_split_scales(sigma, nearest, scale_dtype))


def _offset(groups: Tensor, scale_dtype: torch.dtype, rounding: Rounding | None) -> _Fit:
    # In halves, because the range of finite values need not be finite.
    halves = groups / 2
    least, most = halves.amin(-1, keepdim=True), halves.amax(-1, keepdim=True)
    sigma = _divide(most - least, 7.5)
    # Zeros get the middle code and no offset, so that they dequantize exactly.
    least = torch.where((least == 0) & (most == 0), -4 * sigma, least)
    position = (halves - least) / (sigma / 2)
    nearest = position.round().clamp_(0, 15)
    codes = rounding(position).clamp_(0, 15) if rounding else nearest
    return _Fit(codes, *_split_scales(sigma, nearest - 8, scale_dtype), (4 * sigma + least) * 2)


def _fit_scales(
    groups: Tensor, sigma: Tensor, nearest_level: Callable[[Tensor], Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Takes turns at choosing the levels, and the scale of least squared error for them."""
    levels, shrunk = nearest_level(groups / sigma), groups * HEADROOM
    for _ in range(REFITS):
        energy = levels.square().sum(-1, keepdim=True).clamp_min_(MIN_SCALE)
        sigma = (shrunk * levels).sum(-1, keepdim=True) / (energy * HEADROOM)
        sigma.clamp_(MIN_SCALE, torch.finfo(torch.float32).max)
        levels = nearest_level(groups / sigma)
    return _split_scales(sigma, levels, dtype)


def _choose(targets: Tensor, levels: Tensor, s_rel: Tensor, rounding: Rounding | None) -> tuple[Tensor, Tensor]:
    """For each target, the index of a level next to it once dequantized, and what that dequantizes to."""
    steps = to_steps(levels, s_rel)
    below = torch.searchsorted(steps, targets)
    lower, upper = (below - 1).clamp_min_(0), below.clamp_max_(len(levels) - 1)
    low, high = steps.gather(-1, lower), steps.gather(-1, upper)
    past_low = targets - low
    goes_up = rounding(past_low / (high - low).clamp_min_(1)) > 0 if rounding else high - targets < past_low
    return torch.where(goes_up, upper, lower), torch.where(goes_up, high, low)


def _table(groups: Tensor, codebook: Tensor, scale_dtype: torch.dtype, rounding: Rounding | None) -> _Fit:
    borders = (codebook[:-1] + codebook[1:]) / 2
    s_rel, s_channel = _fit_scales(
        groups, _amax(groups).clamp_min_(MIN_SCALE), lambda z: codebook[torch.bucketize(z, borders)], scale_dtype
    )
    return _Fit(_choose(groups / s_channel, codebook, s_rel, rounding)[0], s_rel, s_channel)


def _neighbours(s_rel: Tensor, dtype: torch.dtype) -> list[Tensor]:
    if dtype == torch.float32:
        return [s_rel * 0.97, s_rel * 1.03]
    byte = encode_float8(s_rel, dtype)
    return [decode_float8(near.view(dtype)) for near in (byte.clamp_min(2) - 1, (byte + 1).clamp_max(_E4M3_MAX_BYTE))]


def _uniform(
    groups: Tensor, bits: int, scale_search: bool, scale_dtype: torch.dtype, rounding: Rounding | None
) -> _Fit:
    top = 2 ** (bits - 1) - 1
    s_rel, s_channel = _fit_scales(
        groups, _divide(_amax(groups), top), lambda z: z.round_().clamp_(-top, top), scale_dtype
    )
    targets, levels = groups / s_channel, torch.arange(-top, top + 1, dtype=torch.float32, device=groups.device)

    def error(scale: Tensor) -> Tensor:
        return (_choose(targets, levels, scale, None)[1] - targets).square_().sum(-1, keepdim=True)

    if scale_search:
        least = error(s_rel)
        for candidate in _neighbours(s_rel, scale_dtype):
            found = error(candidate)
            s_rel, least = torch.where(found < least, candidate, s_rel), torch.minimum(found, least)
    return _Fit(_choose(targets, levels, s_rel, rounding)[0] + 1, s_rel, s_channel)


def _round_at_random(key: int, rows: slice, values: Tensor) -> Tensor:
    numbers = torch.arange(rows.start, rows.stop, device=values.device).unsqueeze(1)
    return round_stochastically(values.flatten(1), key, numbers).view(values.shape)


def _quantize_chunk(out: Stored, groups: Tensor, scale_search: bool, rounding: Rounding | None) -> _Fit:
    if out.bits > 4:
        return _uniform(groups, out.bits, scale_search, out.s_rel.dtype, rounding)
    if out.codebook is not None:
        return _table(groups, out.codebook, out.s_rel.dtype, rounding)
    return (_plain if out.correction is None else _offset)(groups, out.s_rel.dtype, rounding)


def quantize_into(out: Stored, weight: Tensor, scale_search: bool, key: int | None) -> None:
    """The mode follows from the width of `out.qdata`, and from which of its optional tensors exist."""
    out.s_channel.fill_(MIN_SCALE)
    for rows in matrix_chunks(weight):
        groups = rotated_groups(weight[rows], out.group_size, out.convrot_groupsize)
        # A row with NaN or infinity has NaN as its scale, and zeros for all the rest.
        spoiled = ~_amax(groups.flatten(1)).isfinite()
        rounding = None if key is None else partial(_round_at_random, key, rows)
        fit = _quantize_chunk(out, groups.masked_fill_(spoiled.unsqueeze(-1), 0), scale_search, rounding)
        out.qdata[rows] = pack_planes(fit.codes.flatten(1).to(torch.uint8).masked_fill_(spoiled, 0), out.bits)
        out.s_channel[rows] = fit.s_channel.flatten(1).masked_fill_(spoiled, torch.nan).squeeze(1)
        s_rel = fit.s_rel.flatten(1).masked_fill_(spoiled, 0)
        if out.s_rel.dtype == torch.float32:
            out.s_rel[rows] = s_rel
        else:
            out.s_rel.view(torch.uint8)[rows] = encode_float8(s_rel, out.s_rel.dtype)
        if out.correction is not None and fit.offsets is not None:
            out.correction[:, rows] = saturate(fit.offsets.flatten(1), weight.dtype).t()
