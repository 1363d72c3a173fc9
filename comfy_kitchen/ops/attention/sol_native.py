"""Sol-Attn on the kernels. Blocks are routed for as many heads at a time as the scratch memory holds."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention import blocks
from comfy_kitchen.ops.attention.blocks import BLOCK, Keys, Sparsity, of_heads
from comfy_kitchen.ops.attention.exact import default_scale, product, row_chunks
from comfy_kitchen.ops.attention.sol_options import Options, add_coarse_branch
from comfy_kitchen.runtime import scratch


class _Call:
    """The float tensors are (batch, heads, tokens, channels)."""

    def __init__(self, kernels: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, order: Tensor | None) -> None:
        self.kernels, self.options, self.scale = kernels, options, default_scale(options.scale, q.shape[3])
        q, k, v = blocks.readable(q), blocks.readable(k), blocks.readable(v)
        self.rows = blocks.Rows(order, None if options.block_len is None else options.block_len.clamp_min(1))
        self.context = blocks.quantize_context(kernels, k, v, self.rows)
        self.query_means = blocks.block_means(kernels, q, self.rows)
        self.queries = blocks.quantize_queries(kernels, q, self.scale, self.rows)
        self.key_means = self.context.key_means.sub_(self.context.centres.unsqueeze(1))
        self.variances = self.key_means.var(1, correction=0)
        self.summaries = self._summarize(q, k, v, order) if order is not None and options.tail else None

    def _summarize(self, q: Tensor, k: Tensor, v: Tensor, order: Tensor) -> tuple[Keys, Tensor]:
        """A key and a value for each block, as the mean query sees it, and the entropy of that view."""
        (heads, count, dim), tokens = self.key_means.shape, k.shape[2]
        mean_query, scores = q.mean(2, dtype=torch.float32) * self.scale, k.new_empty(k.shape[:3], dtype=torch.float32)
        for part in row_chunks(tokens, heads * k.shape[3] // 2):
            scores[:, :, part] = product(k[:, :, part].float(), mean_query.unsqueeze(3)).squeeze(3)
        scores = functional.pad(scores.flatten(0, 1).gather(1, order.long()), (0, -tokens % BLOCK), value=-math.inf)
        shares = scores.view(heads, count, BLOCK).softmax(2)
        summaries, context = Keys.empty(k, heads, blocks.count_blocks(count), dim), self.context
        key_sums, value_sums = (blocks.block_means(self.kernels, x, self.rows, shares)[None] for x in (k, v))
        self.kernels.quantize_keys(summaries.codes, summaries.facts, context.centres, key_sums, None, None)
        self.kernels.quantize_values(summaries.values, context.extremes, value_sums, None, None)
        return summaries, -torch.xlogy(shares, shares).sum(2)

    def head_parts(self) -> list[slice]:
        (heads, rows, dim), count = self.query_means.shape, self.key_means.shape[1]
        head_bytes = 4 * rows * count + (rows + 1) // 2 * self.options.token_aug * 2 * dim
        step = -(-heads // -(-heads // max(1, scratch.scratch_bytes() // head_bytes)))
        return [slice(start, min(start + step, heads)) for start in range(0, heads, step)]

    def route(self, part: slice) -> Sparsity:
        options, means, key_means = self.options, self.query_means[part], self.key_means[part]
        (heads, rows, dim), count = means.shape, key_means.shape[1]
        words, pairs = -(-count // 32), (rows + 1) // 2
        # The summaries' bias has whole blocks of columns.
        whole = means.new_empty(heads, rows, count + -count % BLOCK if self.summaries else count)
        # Autocast leaves calls with `out` alone.
        scores = torch.bmm(means, key_means.mT, out=whole[..., :count])
        chosen = means.new_empty(heads, rows, words, dtype=torch.int32)
        tail_weights = means.new_empty(heads, rows, 2) if options.tail and not self.summaries else None
        candidates = chosen.new_empty(heads, pairs, words) if options.token_aug else None
        references = means.new_empty(heads, rows) if options.token_aug else None
        statistics = means, self.variances[part], self.context.keys.facts[part], self.scale
        rule = (
            options.finite_tau(),
            options.top_count(count),
            *options.sinks(count),
            *options.band(self.rows.order is not None),
        )
        entropies = self.summaries[1][part] if self.summaries else None
        self.kernels.route_blocks(scores, *statistics, *rule, chosen, tail_weights, entropies, candidates, references)
        if self.summaries:
            return Sparsity(chosen, extra=of_heads(self.summaries[0], part), extra_bias=whole)
        tail_values = None
        if options.tail:
            tail_values = torch.bmm(scores, self.context.value_means[part], out=means.new_empty(heads, rows, dim))
        del scores, whole
        sparsity = Sparsity(chosen, tail_weights, tail_values)
        return (
            sparsity
            if candidates is None or references is None
            else self._promote(part, sparsity, references, candidates)
        )

    def _promote(self, part: slice, sparsity: Sparsity, references: Tensor, candidates: Tensor) -> Sparsity:
        means, keys, budget = self.query_means[part], of_heads(self.context.keys, part), int(self.options.token_aug)
        (heads, rows, dim), pairs = means.shape, candidates.shape[1]
        members = torch.cat([means, means[:, -1:]], 1) if rows % 2 else means
        pair_means = blocks.quantize_queries(self.kernels, members.view(1, heads, pairs, 2, dim).mean(3), self.scale)
        promoted, extremes = candidates.new_empty(heads, pairs, budget), self.context.extremes[part]
        self.kernels.promote_keys(*pair_means, *keys, extremes, references, candidates, promoted, *sparsity[1:3])
        extra = Keys.empty(means, heads, pairs * budget // BLOCK, dim)
        self.kernels.gather_keys(*keys, *extra, promoted)
        return sparsity._replace(extra=extra, extra_for_each_pair=True)


def sol_on_kernels(kernels: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, order: Tensor | None) -> Tensor:
    """`order` is int32 (all heads, tokens), or None."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    call, result = _Call(kernels, q, k, v, options, order), None
    context, bias = call.context, blocks.as_bias(options.bias_rows(), (*q.shape[:3], k.shape[2]))
    for part in call.head_parts():
        sparsity = call.route(part)
        # Only now, so that the scores of a single part never exist beside it.
        result = result or blocks.Result.empty(q, q.shape, q.dtype, tokens_first=True)
        operands = of_heads(call.queries, part), of_heads(context.keys, part), context.extremes[part]
        blocks.attend(kernels, *operands, result, bias, sparsity, call.rows, part.start)
        del sparsity
    assert result is not None
    out = result.finished()
    if options.coarse_gate is not None:
        add_coarse_branch(out, options.coarse_gate, (call.query_means, call.key_means, context.value_means), call.scale)
    return out
