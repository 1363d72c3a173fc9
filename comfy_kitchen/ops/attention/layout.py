"""The quantized blocks of q, k and v, as csrc/attention/layout.cuh describes them, and the kernels' other operands.

Float tensors here are (batch, heads, tokens, head_dim). In all others the first axis counts the batch's heads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.common.chunking import ceil_div, roundup

BLOCK = 64
MAX_HEAD_DIM = 256
KEY_META_WORDS = 8
# The kernels read and write a head in vectors of so many elements.
VECTOR = 8


def count_blocks(tokens: int) -> int:
    return ceil_div(tokens, BLOCK)


def padded_head_dim(head_dim: int) -> int:
    return 64 if head_dim <= 64 else 128 if head_dim <= 128 else MAX_HEAD_DIM


def head_dim_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    q = kwargs.get("q")
    if isinstance(q, Tensor) and q.shape[-1] > MAX_HEAD_DIM:
        return ValidationResult.fail("q", f"has a head_dim above {MAX_HEAD_DIM}")
    return ValidationResult.ok()


class Rows(NamedTuple):
    """Which tokens make up the blocks: int32 (1 or heads, positions), and how many of each block's are live."""

    order: Tensor | None = None
    block_lengths: Tensor | None = None

    def blocks_of(self, x: Tensor) -> int:
        return count_blocks(x.shape[2] if self.order is None else self.order.shape[1])


IN_ORDER = Rows()


class Attended(NamedTuple):
    """The keys that a mask leaves, as a list or as flags. csrc/attention/attended.cuh describes both."""

    kept: Tensor | None = None
    flags: Tensor | None = None


ALL_KEYS = Attended()


class Queries(NamedTuple):
    codes: Tensor
    scales: Tensor

    @staticmethod
    def empty(like: Tensor, heads: int, blocks: int, dim: int) -> Queries:
        codes = like.new_empty(heads, blocks, BLOCK, dim, dtype=torch.int8)
        return Queries(codes, like.new_empty(heads, blocks, BLOCK, dtype=torch.float32))


class FloatQueries(NamedTuple):
    """For the attention kernel to quantize. `x` has all heads, of which it takes so many."""

    x: Tensor
    scale: float
    blocks: int
    heads: int

    @staticmethod
    def of(x: Tensor, scale: float, rows: Rows = IN_ORDER) -> FloatQueries:
        batch, heads, _, _ = x.shape
        return FloatQueries(x, scale, rows.blocks_of(x), batch * heads)


class KVBlocks(NamedTuple):
    """The codes of k and v. `key_meta` has each block's K scales, length and first position, and the live blocks."""

    keys: Tensor
    key_meta: Tensor
    values: Tensor

    @staticmethod
    def empty(like: Tensor, heads: int, blocks: int, dim: int) -> KVBlocks:
        codes = like.new_empty(heads, blocks, BLOCK, dim, dtype=torch.int8)
        return KVBlocks(
            codes, like.new_empty(heads, blocks, KEY_META_WORDS, dtype=torch.float32), torch.empty_like(codes)
        )


class Output(NamedTuple):
    """Where the kernels write, which has whole vectors, and what the caller gets."""

    written: Tensor
    head_dim: int
    tokens_first: bool

    @staticmethod
    def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype, tokens_first: bool = False) -> Output:
        batch, heads, tokens, head_dim = shape
        axes = (tokens, heads) if tokens_first else (heads, tokens)
        whole = like.new_empty(batch, *axes, roundup(head_dim, VECTOR), dtype=dtype)
        return Output(whole, head_dim, tokens_first)

    def finished(self) -> Tensor:
        is_padded = self.written.shape[3] != self.head_dim
        return self.written[..., : self.head_dim].contiguous() if is_padded else self.written


class Sparsity(NamedTuple):
    """The KV block list of each query block, as bits, and what it attends to besides.

    The fields are those of csrc/attention/problem.cuh.
    """

    block_mask: Tensor | None = None
    tail_stats: Tensor | None = None
    tail_acc: Tensor | None = None
    extra: KVBlocks | None = None
    extra_for_each_pair: bool = False
    extra_bias: Tensor | None = None


DENSE = Sparsity()
