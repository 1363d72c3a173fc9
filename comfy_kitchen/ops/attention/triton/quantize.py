"""The operands of the attention kernel. Codes are laid out as in `attention.quantize`, so any backend reads them."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention import layout
from comfy_kitchen.ops.attention.quantize import LOG2_E, with_zero_on_a_code
from comfy_kitchen.ops.common.strides import with_contiguous_rows

_BLOCK = tl.constexpr(layout.BLOCK)
_META_WORDS = tl.constexpr(layout.KEY_META_WORDS)
# The channels that one product of the rotation takes, which bounds its shared memory.
_SLICE = tl.constexpr(32)
_SIZES = ["heads", "tokens", "blocks"]
_LEAST_RANGE = 1e-30


@triton.jit
def tiled_offsets(rows, columns, WIDTH: tl.constexpr):
    """In a matrix of tiles of 8 rows by 16 bytes."""
    return (rows // 8 * (8 * WIDTH) + rows % 8 * 16) + (columns // 16 * 128 + columns % 16)


@triton.jit
def _value_offsets(DIM: tl.constexpr):
    """A block of v is transposed, and the four keys that a lane takes of each 16 lie together."""
    keys = tl.arange(0, _BLOCK)
    places = (keys & 0x31) | ((keys & 6) << 1) | ((keys & 8) >> 2)
    return tl.program_id(0).to(tl.int64) * _BLOCK * DIM + tiled_offsets(
        tl.arange(0, DIM)[None, :], places[:, None], _BLOCK
    )


@triton.jit
def _sign_of_parity(bits):
    bits ^= bits >> 4
    bits ^= bits >> 2
    return 1 - 2 * ((bits ^ (bits >> 1)) & 1)


@triton.jit
def _locate(x, heads, tokens, blocks, batch_stride, head_stride, token_stride):
    """This program's head among those of the batch, its rows in x, which of them exist, and its rows in the result."""
    program = tl.program_id(0).to(tl.int64)
    head, rows = program // blocks, program % blocks * _BLOCK + tl.arange(0, _BLOCK)
    starts = x + head // heads * batch_stride + head % heads * head_stride + rows * token_stride
    return head, starts[:, None], (rows < tokens)[:, None], program * _BLOCK + tl.arange(0, _BLOCK)


@triton.jit
def _load_centered(starts, is_live, means, head, channels, HEAD_DIM: tl.constexpr):
    is_inside = is_live & (channels < HEAD_DIM)[None, :]
    values = tl.load(starts + channels[None, :], mask=is_inside, other=0).to(tl.float32)
    if means is not None:
        mean = tl.load(means + head * HEAD_DIM + channels, mask=channels < HEAD_DIM, other=0)
        values = tl.where(is_inside, values - mean[None, :], 0.0)
    return values


@triton.jit(do_not_specialize=_SIZES)
def quantize_rotated_kernel(
    x,
    means,
    codes,
    scales,
    factor,
    heads,
    tokens,
    blocks,
    batch_stride,
    head_stride,
    token_stride,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    head, starts, is_live, rows = _locate(x, heads, tokens, blocks, batch_stride, head_stride, token_stride)
    channels, within = tl.arange(0, DIM), tl.arange(0, _SLICE)
    # The rotation is a product in float16, so each row is brought into its range first.
    norms = tl.maximum(tl.max(tl.abs(_load_centered(starts, is_live, means, head, channels, HEAD_DIM)), 1), 1e-30)
    first_rows = _sign_of_parity(within[:, None] & channels[None, :]).to(tl.float16)
    rotated = tl.zeros((_BLOCK, DIM), tl.float32)
    for first in range(0, HEAD_DIM, _SLICE):
        part = first + within
        # These signs keep a row of like values from ending up in one channel.
        signs = _sign_of_parity(part & (part >> 1) & 0x55)
        values = _load_centered(starts, is_live, means, head, part, HEAD_DIM) * signs[None, :] * (1 / norms)[:, None]
        hadamard = first_rows * _sign_of_parity(first & channels).to(tl.float16)[None, :]
        rotated = tl.dot(values.to(tl.float16), hadamard, rotated)
    # A NaN has spread over its row, and the sum takes it into the scale.
    steps = tl.max(tl.abs(rotated), 1) / 127 + tl.sum(rotated, 1) * 0
    inverses = tl.where(factor < 0, -1.0, 1.0) / tl.maximum(steps, 1e-30)
    own_scales = steps * tl.abs(factor) * norms
    program, in_block = tl.program_id(0).to(tl.int64), tl.arange(0, _BLOCK)
    if means is None:
        tl.store(scales + rows, own_scales)
    else:
        # Keys: two neighbors in every eight share a scale. The block's length and first position follow those four.
        words, first_key = tl.arange(0, _META_WORDS), tl.program_id(0) % blocks * _BLOCK
        is_mine = (in_block % 8 // 2)[:, None] == words[None, :]
        by_word = tl.where(is_mine, own_scales[:, None], 0.0)
        shared = tl.max(by_word, 0) + tl.sum(by_word * 0, 0)
        inverses *= tl.where(own_scales > 0, own_scales / tl.sum(tl.where(is_mine, shared[None, :], 0.0), 1), 0.0)
        meta = tl.where(words == 5, first_key, shared.to(tl.int32, bitcast=True))
        meta = tl.where(words == 4, tl.minimum(tokens - first_key, _BLOCK), meta)
        tl.store(scales + program * _META_WORDS + words, meta.to(tl.float32, bitcast=True))
    rounded = tl.floor(rotated * inverses[:, None] + 0.5)
    offsets = tiled_offsets(in_block[:, None], channels[None, :], DIM)
    tl.store(codes + program * _BLOCK * DIM + offsets, rounded.to(tl.int8))


@triton.jit(do_not_specialize=_SIZES)
def normalize_values_kernel(
    x,
    ranges,
    out,
    heads,
    tokens,
    blocks,
    batch_stride,
    head_stride,
    token_stride,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    head, starts, is_live, rows = _locate(x, heads, tokens, blocks, batch_stride, head_stride, token_stride)
    channels = tl.arange(0, DIM)
    largest = tl.load(ranges + head * HEAD_DIM + channels, mask=channels < HEAD_DIM, other=1)
    values = _load_centered(starts, is_live, None, head, channels, HEAD_DIM) / largest[None, :]
    tl.store(out + rows[:, None] * DIM + channels[None, :], values.to(tl.float16))


@triton.jit(do_not_specialize=_SIZES)
def quantize_values_kernel(
    x,
    value_ranges,
    codes,
    heads,
    tokens,
    blocks,
    batch_stride,
    head_stride,
    token_stride,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
):
    head, starts, is_live, _ = _locate(x, heads, tokens, blocks, batch_stride, head_stride, token_stride)
    channels = tl.arange(0, DIM)
    below = tl.load(value_ranges + 2 * head * DIM + channels)[None, :]
    width = below + tl.load(value_ranges + (2 * head + 1) * DIM + channels)[None, :]
    shares = (_load_centered(starts, is_live, None, head, channels, HEAD_DIM) + below) / width
    steps = tl.where(shares > 0, tl.minimum(shares, 1.0), 0.0) * 255 + 0.5
    tl.store(codes + _value_offsets(DIM), steps.to(tl.int32).to(tl.int8))


@triton.jit(do_not_specialize=["blocks"])
def dequantize_values_kernel(codes, value_ranges, ranges, out, blocks, HEAD_DIM: tl.constexpr, DIM: tl.constexpr):
    program, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    head = program // blocks
    largest = tl.load(ranges + head * HEAD_DIM + channels, mask=channels < HEAD_DIM, other=1)
    below = tl.load(value_ranges + 2 * head * DIM + channels) / largest
    step = (below + tl.load(value_ranges + (2 * head + 1) * DIM + channels) / largest) / 255
    steps = (tl.load(codes + _value_offsets(DIM)).to(tl.int32) & 255).to(tl.float32)
    rows = program * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(out + rows[:, None] * DIM + channels[None, :], (steps * step[None, :] - below[None, :]).to(tl.float16))


def _blocks_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    shape = batch * heads, layout.count_blocks(tokens), layout.BLOCK, layout.padded_head_dim(head_dim)
    return x.new_empty(shape, dtype=dtype)


def _warps(dim: int) -> int:
    return max(4, dim // 32)


def _launch(kernel: triton.JITFunction, x: Tensor, result: Tensor, *operands: Tensor | float | None) -> None:
    x, (all_heads, blocks, _, dim) = with_contiguous_rows(x), result.shape
    _, heads, tokens, head_dim = x.shape
    kernel[(all_heads * blocks,)](
        x, *operands, heads, tokens, blocks, *x.stride()[:3], head_dim, dim, num_warps=_warps(dim), num_stages=1
    )


def quantize_queries(q: Tensor, scale: float) -> layout.Queries:
    codes = _blocks_like(q, torch.int8)
    scales = q.new_empty(codes.shape[:3], dtype=torch.float32)
    _launch(quantize_rotated_kernel, q, codes, None, codes, scales, scale * LOG2_E / math.sqrt(codes.shape[3]))
    return layout.Queries(codes, scales)


def quantize_keys(k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, `key_meta`, and the mean key of each head, which they leave out."""
    codes, means = _blocks_like(k, torch.int8), k.mean(2, dtype=torch.float32).flatten(0, 1).contiguous()
    key_meta = k.new_empty((*codes.shape[:2], layout.KEY_META_WORDS), dtype=torch.float32)
    _launch(quantize_rotated_kernel, k, codes, means, codes, key_meta, 1 / math.sqrt(codes.shape[3]))
    return codes, key_meta, means


def quantize_values(v: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and `value_ranges`."""
    codes = _blocks_like(v, torch.int8)
    least, most = (end.flatten(0, 1).float() for end in v.aminmax(dim=2))
    value_ranges = functional.pad(with_zero_on_a_code(-least, most), (0, codes.shape[3] - v.shape[3]))
    value_ranges = value_ranges.transpose(0, 1).contiguous()
    _launch(quantize_values_kernel, v, codes, value_ranges, codes)
    return codes, value_ranges


def normalize_values(v: Tensor) -> tuple[Tensor, Tensor]:
    """Float16 blocks between -1 and 1, and each channel's largest magnitude, by which they were divided."""
    ranges = torch.linalg.vector_norm(v, math.inf, 2).float().clamp_min_(_LEAST_RANGE).contiguous()
    values = _blocks_like(v, torch.float16)
    _launch(normalize_values_kernel, v, values, ranges, values)
    return values, ranges


def dequantize_values(codes: Tensor, value_ranges: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As from `normalize_values`, of values that had this dtype. Both tensors are contiguous."""
    heads, blocks, _, dim = codes.shape
    ranges = value_ranges[..., :head_dim].abs().amax(1).clamp_(_LEAST_RANGE, torch.finfo(dtype).max)
    values = torch.empty_like(codes, dtype=torch.float16)
    dequantize_values_kernel[(heads * blocks,)](
        codes, value_ranges, ranges, values, blocks, head_dim, dim, num_warps=_warps(dim)
    )
    return values, ranges
