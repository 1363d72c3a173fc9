"""The FlashAttention loop, on INT8 q and k and float16 v."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from comfy_kitchen.ops.attention import layout
from comfy_kitchen.ops.attention.quantize import LOG2_E
from comfy_kitchen.ops.attention.triton.quantize import tiled_offsets
from comfy_kitchen.ops.attention.triton.tiles import Tile
from comfy_kitchen.ops.common.chunking import ceil_div

_BLOCK = tl.constexpr(layout.BLOCK)
_META_WORDS = tl.constexpr(layout.KEY_META_WORDS)
_LOG2_E = tl.constexpr(LOG2_E)
# The largest probability is 2 to this power, so that float16 keeps the small ones beside a sink.
_HEADROOM = tl.constexpr(8.0)


@triton.jit
def _attend_to_blocks(
    acc,
    row_max,
    row_sum,
    q,
    q_scales,
    k,
    key_meta,
    v,
    mask_rows,
    last_keys,
    keys,
    start,
    stop,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IS_PLAIN: tl.constexpr,
):
    """Scores are natural logarithms: in base 2, a mask of float32's minimum would become -inf."""
    within, channels = tl.arange(0, BLOCK_N), tl.arange(0, DIM)
    k += tl.cast(start, tl.int64) * DIM
    v += tl.cast(start, tl.int64) * DIM
    for first in range(start, stop, BLOCK_N):
        columns = first + within
        products = tl.dot(q, tl.load(k + tiled_offsets(within[None, :], channels[:, None], DIM)), out_dtype=tl.int32)
        scores = products.to(tl.float32) * tl.load(key_meta + first // _BLOCK * _META_WORDS + within % 8 // 2)[None, :]
        if IS_PLAIN:
            new_max = tl.maximum(row_max, tl.max(scores, 1) * q_scales)
            shift = new_max
            exponents = scores * (q_scales * _LOG2_E)[:, None] - (shift * _LOG2_E - _HEADROOM)[:, None]
        else:
            scores *= q_scales[:, None]
            if mask_rows is not None:
                bias = tl.load(mask_rows + columns[None, :], mask=columns[None, :] < keys, other=0)
                if bias.dtype == tl.uint8:
                    scores = tl.where(bias != 0, scores, -float("inf"))
                else:
                    scores += bias.to(tl.float32)
            scores = tl.where(columns[None, :] <= last_keys, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            shift = tl.where(new_max == -float("inf"), 0.0, new_max)
            exponents = (scores - shift[:, None]) * _LOG2_E + _HEADROOM
        probabilities = tl.exp2(exponents)
        decay = tl.exp2((row_max - shift) * _LOG2_E)
        row_sum = row_sum * decay + tl.sum(probabilities, 1)
        values = tl.load(v + (within[:, None] * DIM + channels[None, :]))
        acc = tl.dot(probabilities.to(tl.float16), values, acc * decay[:, None])
        row_max = new_max
        k += BLOCK_N * DIM
        v += BLOCK_N * DIM
    return acc, row_max, row_sum


@triton.jit(
    do_not_specialize=[
        "heads",
        "group",
        "queries",
        "keys",
        "mask_batch_stride",
        "mask_head_stride",
        "mask_row_stride",
    ]
)
def attention_kernel(
    q,
    q_scales,
    k,
    key_meta,
    v,
    ranges,
    mask,
    out,
    lse,
    heads,
    group,
    queries,
    keys,
    mask_batch_stride,
    mask_head_stride,
    mask_row_stride,
    out_batch_stride,
    out_head_stride,
    out_row_stride,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    MASK_HAS_ROWS: tl.constexpr,
):
    blocks = tl.cdiv(queries, BLOCK_M)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    # The last queries come first, since they have the most keys if the attention is causal.
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M
    rows, channels = first_row + tl.arange(0, BLOCK_M), tl.arange(0, DIM)
    query_blocks, first_key_block = tl.cdiv(queries, _BLOCK), head // group * tl.cdiv(keys, _BLOCK)
    stored_rows, head_start = tl.minimum(rows, queries - 1).to(tl.int64), head * query_blocks * _BLOCK
    codes = tl.load(q + head_start * DIM + tiled_offsets(stored_rows[:, None], channels[None, :], DIM))
    scales = tl.load(q_scales + head_start + stored_rows) / _LOG2_E
    k += first_key_block * _BLOCK * DIM
    v += first_key_block * _BLOCK * DIM
    key_meta += first_key_block * _META_WORDS

    if IS_CAUSAL:
        last_keys = tl.minimum(rows, keys - 1)[:, None]
        plain_stop, stop = tl.minimum(first_row, keys) // BLOCK_N * BLOCK_N, tl.minimum(first_row + BLOCK_M, keys)
    else:
        last_keys = keys - 1
        plain_stop, stop = keys // BLOCK_N * BLOCK_N, keys
    acc = tl.zeros((BLOCK_M, DIM), tl.float32)
    row_max, row_sum = tl.full((BLOCK_M,), -float("inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if mask is None:
        acc, row_max, row_sum = _attend_to_blocks(
            acc, row_max, row_sum, codes, scales, k, key_meta, v, None, 0, keys, 0, plain_stop, DIM, BLOCK_N, True
        )
    else:
        plain_stop = 0
        mask += head // heads * mask_batch_stride + head % heads * mask_head_stride
        if MASK_HAS_ROWS:
            mask += stored_rows[:, None] * mask_row_stride
    acc, row_max, row_sum = _attend_to_blocks(
        acc,
        row_max,
        row_sum,
        codes,
        scales,
        k,
        key_meta,
        v,
        mask,
        last_keys,
        keys,
        plain_stop,
        stop,
        DIM,
        BLOCK_N,
        False,
    )

    largest = tl.load(ranges + head // group * HEAD_DIM + channels, mask=channels < HEAD_DIM, other=0)
    result = tl.where((row_sum == 0)[:, None], 0.0, acc * (1 / row_sum)[:, None])
    # Rounding must not take a mean of the values out of their range, which may end where the dtype's does.
    result = tl.where(result > 1, 1.0, tl.where(result < -1, -1.0, result)) * largest[None, :]
    out += head // heads * out_batch_stride + head % heads * out_head_stride
    tl.store(
        out + rows.to(tl.int64)[:, None] * out_row_stride + channels[None, :],
        result.to(out.dtype.element_ty),
        mask=(rows < queries)[:, None] & (channels < HEAD_DIM)[None, :],
    )
    if lse is not None:
        tl.store(lse + head * queries + rows, row_max + (tl.log2(row_sum) - _HEADROOM) / _LOG2_E, mask=rows < queries)


def attend_quantized(
    q: tuple[Tensor, Tensor],
    k: tuple[Tensor, Tensor],
    v: tuple[Tensor, Tensor],
    keys: int,
    mask: Tensor | None,
    is_causal: bool,
    out: Tensor,
    lse: Tensor | None,
    tile: Tile,
) -> None:
    """The operands are from `quantize`, and the mask from `masks.for_kernels`. `lse` is contiguous."""
    batch, heads, queries, head_dim = out.shape
    mask_strides = (0, 0, 0) if mask is None else mask.expand(batch, heads, queries, keys).stride()[:3]
    attention_kernel[(batch * heads * ceil_div(queries, tile.queries),)](
        *q,
        *k,
        *v,
        mask,
        out,
        lse,
        heads,
        len(q[0]) // len(k[0]),
        queries,
        keys,
        *mask_strides,
        *out.stride()[:3],
        head_dim,
        q[0].shape[3],
        tile.queries,
        tile.keys,
        is_causal,
        mask is not None and mask.shape[2] > 1,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
