"""The W4A8 quantizer, which is ops/quant/w4a8/quantize.py but for the order of its sums. Groups are (groups, size)."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.common.triton.formats import (
    INFINITY_BITS,
    clamp,
    decode_float8,
    encode_float8,
    is_finite,
    largest,
    magnitude_bits,
    rint,
    round_in_range,
    widen,
)
from comfy_kitchen.ops.common.triton.hadamard import restore, rotate_reduced
from comfy_kitchen.ops.quant.triton.w4a8 import scale_operand, words_of
from comfy_kitchen.ops.quant.w4a8.format import Stored
from comfy_kitchen.ops.quant.w4a8.quantize import HEADROOM, MIN_SCALE, REFITS

_MIN_SCALE, _HEADROOM, _REFITS = tl.constexpr(MIN_SCALE), tl.constexpr(HEADROOM), tl.constexpr(REFITS)
_BLOCK = 1024


@triton.jit
def _load_groups(x, start, columns, group_size: tl.constexpr, rotation: tl.constexpr, block: tl.constexpr):
    at = start + tl.arange(0, block)
    rotated = restore(rotate_reduced(widen(tl.load(x + at, at < columns, 0.0)), rotation), rotation, tl.float32)
    return tl.reshape(round_in_range(rotated, x.dtype.element_ty), (block // group_size, group_size))


@triton.jit
def _amax(groups):
    return tl.max(tl.abs(groups), 1, keep_dims=True)


@triton.jit
def _scale(values, divisor):
    return tl.minimum(tl.maximum(tl.div_rn(values, divisor), _MIN_SCALE), largest(tl.float32))


@triton.jit
def _nearest_level(position, codebook, bits: tl.constexpr):
    if codebook is None:
        levels = rint(clamp(position, (1 << bits - 1) - 1.0))
    else:
        index = tl.zeros(position.shape, tl.int32)
        for bit in tl.static_range(bits - 1, -1, -1):
            above = index + (1 << bit)
            index = tl.where((tl.load(codebook + above - 1) + tl.load(codebook + above)) * 0.5 < position, above, index)
        levels = tl.load(codebook + index)
    return levels


@triton.jit
def _fit(groups, codebook, bits: tl.constexpr, has_offsets: tl.constexpr):
    """Each group's scale, its levels, and its offset if it has one."""
    offsets = 0.0
    if has_offsets:
        # In halves, because the range of finite values need not be finite.
        halves = groups * 0.5
        least, most = tl.min(halves, 1, keep_dims=True), tl.max(halves, 1, keep_dims=True)
        sigma = _scale(most - least, 7.5)
        least = tl.where((least == 0) & (most == 0), -4.0 * sigma, least)
        levels = rint(clamp(tl.div_rn(halves - least, sigma * 0.5), 15.0)) - 8.0
        offsets = (4.0 * sigma + least) * 2.0
    else:
        sigma = _scale(_amax(groups), (1 << bits - 1) - 1.0 if codebook is None else 1.0)
        levels = _nearest_level(tl.div_rn(groups, sigma), codebook, bits)
        if codebook is not None or bits > 4:
            for _ in range(_REFITS):
                energy = tl.maximum(tl.sum(levels * levels, 1, keep_dims=True), _MIN_SCALE)
                sigma = _scale(tl.sum(groups * _HEADROOM * levels, 1, keep_dims=True), energy * _HEADROOM)
                levels = _nearest_level(tl.div_rn(groups, sigma), codebook, bits)
    return sigma, levels, offsets


@triton.jit
def _step(code, codebook, s_rel, bits: tl.constexpr):
    level = (code - (1 << bits - 1)).to(tl.float32) if codebook is None else tl.load(codebook + code)
    return rint(clamp(level * s_rel, 127.0))


@triton.jit
def _choose(targets, codebook, s_rel, bits: tl.constexpr):
    """The codes that dequantize nearest to the targets, and each group's squared error."""
    first: tl.constexpr = 1 if codebook is None else 0
    upper = tl.zeros(targets.shape, tl.int32)
    for bit in tl.static_range(bits - 1, -1, -1):
        upper = tl.where(_step(upper + ((1 << bit) - 1), codebook, s_rel, bits) < targets, upper + (1 << bit), upper)
    lower, upper = tl.maximum(upper - 1, first), tl.maximum(upper, first)
    below, above = targets - _step(lower, codebook, s_rel, bits), _step(upper, codebook, s_rel, bits) - targets
    error = tl.where(above < below, above, below)
    return tl.where(above < below, upper, lower), tl.sum(error * error, 1, keep_dims=True)


@triton.jit
def _search_scale(targets, s_rel, bits: tl.constexpr, is_float8: tl.constexpr):
    best, least = s_rel, _choose(targets, None, s_rel, bits)[1]
    for side in range(2):
        if is_float8:
            byte = encode_float8(s_rel, False).to(tl.int32)
            near = tl.where(side == 0, tl.maximum(byte, 2) - 1, tl.minimum(byte + 1, 0x7E))
            candidate = decode_float8(near.to(tl.uint8), False)
        else:
            candidate = s_rel * tl.where(side == 0, 0.97, 1.03)
        found = _choose(targets, None, candidate, bits)[1]
        best, least = tl.where(found < least, candidate, best), tl.minimum(found, least)
    return best


@triton.jit
def _store_plane(plane, codes, octets, mask, width: tl.constexpr):
    words = tl.sum((codes & (1 << width) - 1) << tl.arange(0, 8)[None, :] * width, 1)
    tl.store(words_of(plane, width) + octets, words, mask)


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x,
    qdata,
    s_rel,
    s_channel,
    codebook,
    correction,
    rows,
    columns,
    row_stride,
    bits: tl.constexpr,
    group_size: tl.constexpr,
    rotation: tl.constexpr,
    scale_search: tl.constexpr,
    block: tl.constexpr,
):
    """A program fits its row twice: for the row's scale, and then for all that is relative to it."""
    is_float8: tl.constexpr = s_rel.dtype.element_ty == tl.uint8
    low: tl.constexpr = 2 if bits == 3 else 4
    row = tl.program_id(0).to(tl.int64)
    x += row * row_stride
    qdata += row * (columns // 8) * bits
    amax, widest = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    for start in range(0, columns, block):
        groups = _load_groups(x, start, columns, group_size, rotation, block)
        sigma, levels, offsets = _fit(groups, codebook, bits, correction is not None)
        amax = tl.maximum(amax, tl.max(magnitude_bits(groups)))
        widest = tl.maximum(widest, tl.max(_amax(levels) * sigma))
    # A row with NaN or infinity has NaN as its scale, and zeros for all the rest.
    is_sound = amax < INFINITY_BITS
    scale = _scale(tl.minimum(widest, largest(tl.float32)), 127.0)
    tl.store(s_channel + row, tl.where(is_sound, scale, float("nan")))
    for start in range(0, columns, block):
        groups = tl.where(is_sound, _load_groups(x, start, columns, group_size, rotation, block), 0.0)
        sigma, levels, offsets = _fit(groups, codebook, bits, correction is not None)
        relative = tl.where(is_sound, tl.minimum(tl.div_rn(sigma, scale), largest(tl.float32)), 0.0)
        if is_float8:
            relative = decode_float8(encode_float8(relative, False), False)
        if codebook is not None or bits > 4:
            targets = tl.div_rn(groups, scale)
            if scale_search:
                relative = tl.where(is_sound, _search_scale(targets, relative, bits, is_float8), 0.0)
            codes = _choose(targets, codebook, relative, bits)[0]
        else:
            codes = levels.to(tl.int32) + 8
        number = start // group_size + tl.arange(0, block // group_size)[:, None]
        stored = encode_float8(relative, False) if is_float8 else relative
        tl.store(s_rel + row * (columns // group_size) + number, stored, number < columns // group_size)
        if correction is not None:
            offsets = tl.where(is_finite(offsets), clamp(offsets, largest(x.dtype.element_ty)), offsets)
            tl.store(correction + number.to(tl.int64) * rows + row, offsets, number < columns // group_size)
        codes = tl.reshape(tl.where(is_sound, codes, 0), (block // 8, 8))
        octets = start // 8 + tl.arange(0, block // 8)
        _store_plane(qdata, codes, octets, octets < columns // 8, low)
        if bits > low:
            _store_plane(qdata + columns // 8 * low, codes >> low, octets, octets < columns // 8, bits - low)


def quantize_w4a8(x: Tensor, *arguments: Any) -> None:
    """`arguments` are the fields of the `Stored` to fill, whether to search for scales, and the noise."""
    *fields, scale_search, _, _ = arguments
    out, (rows, columns) = Stored(*fields), x.shape
    quantize_kernel[(rows,)](
        x,
        out.qdata,
        scale_operand(out.s_rel),
        out.s_channel,
        out.codebook,
        out.correction,
        rows,
        columns,
        x.stride(0),
        out.bits,
        out.group_size,
        out.convrot_groupsize,
        bool(scale_search) and out.bits > 4,
        _BLOCK,
        enable_fp_fusion=False,
    )
