"""The launches that all INT8 attention shares: smooth K, quantize, and the FlashAttention loop of the GPU's tier."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention import masks
from comfy_kitchen.ops.attention.layout import (
    ALL_KEYS,
    DENSE,
    IN_ORDER,
    VECTOR,
    Attended,
    FloatQueries,
    KVBlocks,
    Output,
    Queries,
    Rows,
    Sparsity,
    count_blocks,
    padded_head_dim,
)
from comfy_kitchen.ops.common.strides import has_aligned_rows
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernel_table import Kernel, KernelTable
from comfy_kitchen.runtime.kernels import Kernels

_NO_EXTRA_BLOCKS = None, None, None

_Optional = Tensor | None
# The signature of `Kernels.int8_attention_simt`, which every tier shares.
_Attend = Callable[
    [
        Tensor,
        _Optional,
        float,
        int,
        int,
        Tensor,
        Tensor,
        Tensor,
        Tensor,
        Tensor,
        _Optional,
        _Optional,
        int,
        _Optional,
        _Optional,
        _Optional,
        _Optional,
        _Optional,
        _Optional,
        _Optional,
        bool,
        _Optional,
        _Optional,
        bool,
    ],
    None,
]

INT8_ATTENTION: KernelTable[[], Callable[[Kernels, devices.DeviceInfo], _Attend]] = KernelTable(
    Kernel(
        "int8_attention_sm90",
        lambda info: info.has_wgmma,
        lambda kernels, info: partial(kernels.int8_attention_sm90, info.multiprocessors),
    ),
    Kernel("int8_attention_mma", lambda info: info.has_mma, lambda kernels, info: kernels.int8_attention_mma),
    Kernel("int8_attention_simt", lambda info: True, lambda kernels, info: kernels.int8_attention_simt),
)


class QuantizedKV(NamedTuple):
    blocks: KVBlocks
    value_ranges: Tensor  # (heads, 2, dim): for each channel of v, the value of code 0, negated, and that of code 255
    value_bounds: Tensor  # from which `quantize_values` derives them
    key_means: Tensor  # (heads, dim): what smoothing subtracted


def readable(x: Tensor) -> Tensor:
    """A copy unless each head consists of whole, aligned vectors."""
    if missing := -x.shape[3] % VECTOR:
        return functional.pad(x, (0, missing)).contiguous()
    return x if has_aligned_rows(x) else x.clone(memory_format=torch.contiguous_format)


def block_means(kernels: Kernels, x: Tensor, rows: Rows, weights: Tensor | None = None) -> Tensor:
    """Float32 (heads, blocks, dim), over the live rows. With `weights` (heads, blocks, 64), their weighted sums."""
    batch, heads, _, head_dim = x.shape
    means = x.new_empty(batch * heads, rows.blocks_of(x), padded_head_dim(head_dim), dtype=torch.float32)
    kernels.block_means(means, weights, x, rows.order, rows.block_lengths)
    return means


def quantize_queries(kernels: Kernels, q: Tensor, scale: float) -> Queries:
    queries = Queries.empty(q, q.shape[0] * q.shape[1], count_blocks(q.shape[2]), padded_head_dim(q.shape[3]))
    kernels.quantize_queries(queries.codes, queries.scales, scale, q, None, None)
    return queries


def smooth_k(kernels: Kernels, means: Tensor, variances: Tensor | None = None) -> Tensor:
    """The mean (heads, dim) of the blocks' means. With `variances` to fill, it is also subtracted from them."""
    heads, _, dim = means.shape
    key_means = means.new_empty(heads, dim)
    kernels.smooth_k(means, key_means, variances)
    return key_means


def quantize_kv(
    kernels: Kernels,
    k: Tensor,
    v: Tensor,
    rows: Rows = IN_ORDER,
    key_means: Tensor | None = None,
    *,
    attended: Attended = ALL_KEYS,
    value_means: Tensor | None = None,
) -> QuantizedKV:
    """K is smoothed: `key_means` are subtracted. A softmax allows any, so by default a sample of k gives them.

    Fills `value_means`, which is as from `block_means`, if there is one.
    """
    heads, dim = k.shape[0] * k.shape[1], padded_head_dim(k.shape[3])
    value_bounds = k.new_empty(heads, 3, dim, dtype=torch.int32)
    if key_means is None:
        key_means = k.new_empty(heads, dim, dtype=torch.float32)
        kernels.sample_keys(k, *attended, v, key_means, value_bounds)
    else:
        value_bounds.zero_()
    kv, value_ranges = KVBlocks.empty(k, heads, rows.blocks_of(k), dim), key_means.new_empty(heads, 2, dim)
    kernels.quantize_keys(kv.keys, kv.key_meta, key_means, value_bounds, value_means, k, *rows, *attended, v)
    kernels.quantize_values(kv.values, value_ranges, value_bounds, v, *rows, *attended)
    return QuantizedKV(kv, value_ranges, value_bounds, key_means)


def as_bias(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """A mask that broadcasts to (batch, heads, queries, keys), as the kernels read it."""
    return None if mask is None else masks.for_kernels(mask, shape[3]).expand(shape)


def attend(
    kernels: Kernels,
    queries: Queries | FloatQueries,
    kv: KVBlocks,
    value_ranges: Tensor,
    output: Output,
    *,
    bias: Tensor | None = None,
    sparsity: Sparsity = DENSE,
    rows: Rows = IN_ORDER,
    first_head: int = 0,
    lse: Tensor | None = None,
    is_causal: bool = False,
) -> None:
    """Float queries, `output`, `bias` and `rows` cover all heads, and the others those from `first_head` on."""
    if isinstance(queries, FloatQueries):
        q, query_scales, scale, blocks, heads = queries.x, None, queries.scale, queries.blocks, queries.heads
    else:
        q, query_scales, scale, (heads, blocks, _, _) = queries.codes, queries.scales, 1.0, queries.codes.shape
    out = output.written.transpose(1, 2) if output.tokens_first else output.written
    extra_keys, extra_key_meta, extra_values = sparsity.extra or _NO_EXTRA_BLOCKS
    info = devices.device_info(out.device)
    INT8_ATTENTION.select(info).run(kernels, info)(
        q,
        query_scales,
        scale,
        blocks,
        heads,
        kv.keys,
        kv.key_meta,
        kv.values,
        value_ranges,
        out,
        rows.order,
        rows.block_lengths,
        first_head,
        bias,
        sparsity.block_mask,
        sparsity.tail_stats,
        sparsity.tail_acc,
        extra_keys,
        extra_key_meta,
        extra_values,
        sparsity.extra_for_each_pair,
        sparsity.extra_bias,
        lse,
        is_causal,
    )


def pack_bits(flags: Tensor) -> Tensor:
    """Bool (..., n) as int32 (..., ceil(n / 32)), the first flag lowest."""
    flags = functional.pad(flags, (0, -flags.shape[-1] % 32)).unflatten(-1, (-1, 8)).to(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=flags.device)
    return (flags << shifts).sum(-1, dtype=torch.uint8).view(torch.int32)
