"""Sol-Attn on the kernels. Blocks are routed for as many heads at a time as the scratch memory holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention import layout, native
from comfy_kitchen.ops.attention.eager import default_scale, matmul, score_chunks
from comfy_kitchen.ops.attention.layout import BLOCK, KVBlocks, Sparsity
from comfy_kitchen.ops.attention.sol.bias import apply_key_bias
from comfy_kitchen.ops.attention.sol.options import Options, add_coarse_branch
from comfy_kitchen.ops.common.chunking import ceil_div, roundup, scratch_chunks
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernel_table import Kernel, KernelTable
from comfy_kitchen.runtime.kernels import Kernels

_TINY = 1e-30

# The signature of `Kernels.promote_keys_simt`.
_Promote = Callable[
    [Tensor, float, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None], None
]

PROMOTE_KEYS: KernelTable[[], Callable[[Kernels], _Promote]] = KernelTable(
    Kernel("promote_keys_mma", lambda info: info.has_mma, lambda kernels: kernels.promote_keys_mma),
    Kernel("promote_keys_simt", lambda info: True, lambda kernels: kernels.promote_keys_simt),
)


class _HeadStats(NamedTuple):
    """What routing and attention need to know of some heads, which are on the first axis of each."""

    query_means: Tensor
    key_means: Tensor  # smoothed
    variances: Tensor
    value_means: Tensor
    value_ranges: Tensor
    kv: KVBlocks
    summaries: KVBlocks | None = None
    entropies: Tensor | None = None
    bias_flags: Tensor | None = None  # from `apply_key_bias`


def _slice(tensors: Any, part: slice) -> Any:
    """Those heads of each tensor in nested named tuples."""
    if isinstance(tensors, tuple):
        return type(tensors)(*(_slice(item, part) for item in tensors))
    return None if tensors is None else tensors[part]


def _summary_probabilities(q: Tensor, k: Tensor, scale: float, order: Tensor) -> Tensor:
    """The mean query's softmax within each block."""
    heads, tokens = order.shape
    mean_query, scores = q.mean(2, dtype=torch.float32) * scale, k.new_empty(k.shape[:3], dtype=torch.float32)
    for part in score_chunks(tokens, heads * k.shape[3] // 2):
        scores[:, :, part] = matmul(k[:, :, part].float(), mean_query.unsqueeze(3)).squeeze(3)
    scores = functional.pad(scores.flatten(0, 1).gather(1, order.long()), (0, -tokens % BLOCK), value=-math.inf)
    return scores.view(heads, -1, BLOCK).softmax(2)


class _Call:
    """The float tensors are (batch, heads, tokens, head_dim)."""

    def __init__(self, kernels: Kernels, options: Options, scale: float, order: Tensor | None) -> None:
        self.kernels, self.options, self.scale = kernels, options, scale
        self.rows = layout.Rows(order, None if options.block_len is None else options.block_len.clamp_min(1))

    def prepare(self, q: Tensor, k: Tensor, v: Tensor) -> _HeadStats:
        kernels, rows = self.kernels, self.rows
        key_means = native.block_means(kernels, k, rows)
        heads, count, dim = key_means.shape
        variances = key_means.new_empty(heads, dim)
        mean_key = native.smooth_k(kernels, key_means, variances)
        value_means = torch.empty_like(key_means)
        kv, value_ranges, value_bounds, _ = native.quantize_kv(kernels, k, v, rows, mean_key, value_means=value_means)
        stats = _HeadStats(native.block_means(kernels, q, rows), key_means, variances, value_means, value_ranges, kv)
        if rows.order is None or not self.options.tail:
            return stats
        probabilities = _summary_probabilities(q, k, self.scale, rows.order)
        summaries = KVBlocks.empty(k, heads, layout.count_blocks(count), dim)
        key_sums, value_sums = (native.block_means(kernels, x, rows, probabilities)[None] for x in (k, v))
        every = *layout.IN_ORDER, *layout.ALL_KEYS
        kernels.quantize_keys(summaries.keys, summaries.key_meta, mean_key, None, None, key_sums, *every, value_sums)
        kernels.quantize_values(summaries.values, value_ranges, value_bounds, value_sums, *every)
        return stats._replace(summaries=summaries, entropies=-torch.xlogy(probabilities, probabilities).sum(2))

    def head_chunks(self, stats: _HeadStats) -> list[tuple[int, _HeadStats]]:
        """Each with its first head."""
        (heads, rows, dim), count = stats.query_means.shape, stats.key_means.shape[1]
        head_bytes = 4 * rows * count + ceil_div(rows, 2) * self.options.token_aug * 2 * dim
        parts = scratch_chunks(heads, head_bytes, even=True)
        return [(0, stats)] if len(parts) == 1 else [(part.start, _slice(stats, part)) for part in parts]

    def route(self, stats: _HeadStats) -> Sparsity:
        options, means, kv = self.options, stats.query_means, stats.kv
        (heads, rows, dim), count = means.shape, stats.key_means.shape[1]
        words, pairs = ceil_div(count, 32), ceil_div(rows, 2)
        # The summaries' bias has whole blocks of columns.
        whole = means.new_empty(heads, rows, roundup(count, BLOCK) if stats.summaries else count)
        # Autocast leaves calls with `out` alone.
        scores = torch.bmm(means, stats.key_means.mT, out=whole[..., :count] if stats.summaries else whole)
        scale = self.scale
        if stats.bias_flags is not None:
            # Out of the routing and the tail. The kernel multiplies by the scale, and that must leave -inf.
            scale = scale if abs(scale) > _TINY else _TINY
            scores.masked_fill_(stats.bias_flags[:, :1], math.copysign(math.inf, -scale))
        block_mask = means.new_empty(heads, rows, words, dtype=torch.int32)
        tail_stats = means.new_empty(heads, rows, 2) if options.tail and not stats.summaries else None
        candidates = block_mask.new_empty(heads, pairs, words) if options.token_aug else None
        references = means.new_empty(heads, rows) if options.token_aug else None
        sink_start, sink_end, sink_q_start, sink_q_end = options.sinks(count)
        band_start, band_end = options.band(self.rows.order is not None)
        self.kernels.route_blocks(
            scores,
            means,
            stats.variances,
            kv.key_meta,
            scale,
            options.finite_tau(),
            options.top_count(count),
            sink_start,
            sink_end,
            sink_q_start,
            sink_q_end,
            band_start,
            band_end,
            block_mask,
            tail_stats,
            stats.entropies,
            candidates,
            references,
        )
        if stats.bias_flags is not None:
            biased, attended = native.pack_bits(stats.bias_flags).split(1, 1)
            block_mask |= attended
            if candidates is not None:
                candidates &= ~biased
        if stats.summaries:
            return Sparsity(block_mask, extra=stats.summaries, extra_bias=whole)
        tail_acc = torch.bmm(scores, stats.value_means, out=torch.empty_like(means)) if options.tail else None
        if candidates is None or references is None:
            return Sparsity(block_mask, tail_stats, tail_acc)
        del scores, whole
        promoted = block_mask.new_empty(heads, pairs, options.token_aug)
        PROMOTE_KEYS.select(devices.device_info(means.device)).run(self.kernels)(
            means,
            self.scale,
            kv.keys,
            kv.key_meta,
            kv.values,
            stats.value_ranges,
            references,
            candidates,
            promoted,
            tail_stats,
            tail_acc,
        )
        extra = KVBlocks.empty(means, heads, pairs * options.token_aug // BLOCK, dim)
        self.kernels.gather_keys(kv.keys, kv.key_meta, kv.values, extra.keys, extra.key_meta, extra.values, promoted)
        return Sparsity(block_mask, tail_stats, tail_acc, extra, extra_for_each_pair=True)


def sol_native(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, options: Options, order: Tensor | None) -> Tensor:
    """`order` is int32 (all heads, tokens), or None."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    call, shape, output = _Call(kernels, options, default_scale(options.scale, q.shape[3]), order), q.shape, None
    q, bias = native.readable(q), native.as_bias(options.bias_rows(), (*shape[:3], k.shape[2]))
    k, v, bias_flags = apply_key_bias(k, v, options)
    stats = call.prepare(q, native.readable(k), native.readable(v))._replace(bias_flags=bias_flags)
    del k, v
    for first, part in call.head_chunks(stats):
        sparsity = call.route(part)
        # Only now, so that the scores of a single part never exist beside it.
        output = output or layout.Output.empty(q, shape, q.dtype, tokens_first=True)
        heads, count, _ = part.query_means.shape
        queries = layout.FloatQueries(q, call.scale, count, heads)
        native.attend(
            kernels,
            queries,
            part.kv,
            part.value_ranges,
            output,
            bias=bias,
            sparsity=sparsity,
            rows=call.rows,
            first_head=first,
        )
        del sparsity
    assert output is not None
    out = output.finished()
    if options.coarse_gate is not None:
        add_coarse_branch(out, options.coarse_gate, (stats.query_means, stats.key_means, stats.value_means), call.scale)
    return out
