"""Dense attention on the 8-bit kernels."""

from __future__ import annotations

from torch import Tensor

from comfy_kitchen.ops.attention import layout, native, native_masks
from comfy_kitchen.ops.attention.eager import score_chunks
from comfy_kitchen.ops.attention.layout import BLOCK
from comfy_kitchen.runtime.kernels import Kernels


def restore_key_means(lse: Tensor, q: Tensor, key_means: Tensor, scale: float) -> None:
    """Smoothing K lowered all scores of a query alike."""
    batch, heads, queries, head_dim = q.shape
    means = key_means[:, :head_dim].repeat_interleave(batch * heads // len(key_means), 0).view(batch, heads, 1, -1)
    for rows in score_chunks(queries, batch * heads * head_dim):
        lse[:, :, rows].add_((q[:, :, rows] * means).sum(3), alpha=scale)


def attend(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    mask: Tensor | None,
    is_causal: bool,
    tokens_first: bool,
    lse: Tensor | None,
) -> Tensor:
    """`mask` is from `masks.compact`. Fills `lse`, which is (batch, heads, queries), if there is one."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    attended, bias, sparsity = native_masks.prepared(kernels, mask, (batch, heads, queries, keys), k.shape[1])
    kv = native.quantize_kv(kernels, native.readable(k), native.readable(v), attended=attended)
    floats = layout.FloatQueries.of(native.readable(q), scale)
    output = layout.Output.empty(q, q.shape, q.dtype, tokens_first)
    by_block = None if lse is None else lse.new_empty(floats.heads, floats.blocks, BLOCK)
    native.attend(
        kernels,
        floats,
        kv.blocks,
        kv.value_ranges,
        output,
        bias=bias,
        sparsity=sparsity,
        lse=by_block,
        is_causal=is_causal,
    )
    del floats
    if lse is not None and by_block is not None:
        lse.copy_(by_block.view(batch, heads, -1)[..., :queries])
        restore_key_means(lse, q, kv.key_means, scale)
    return output.finished()
