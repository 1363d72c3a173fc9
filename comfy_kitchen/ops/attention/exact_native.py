"""Dense attention by our own float16 and bfloat16 kernel, which Hopper has."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from comfy_kitchen.ops.attention.layout import VECTOR
from comfy_kitchen.ops.common.chunking import ceil_div
from comfy_kitchen.ops.common.strides import has_aligned_rows
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels

_MAX_HEAD_DIM = 128
_WARPGROUP_QUERIES = 64
_MIN_KEYS_TO_SPLIT = 2048
# The time of a tile on an H100, by the number of warpgroups that share it.
_TILE_TIMES = {3: 3.0, 2: 2.3, 1: 1.8}


def supports(q: Tensor, mask: Tensor | None) -> bool:
    head_dim = q.shape[-1]
    return (
        mask is None
        and q.dtype != torch.float32
        and head_dim <= _MAX_HEAD_DIM
        and head_dim % VECTOR == 0
        and devices.device_info(q.device).has_wgmma
    )


def is_preferred(q: Tensor, k: Tensor) -> bool:
    """cuDNN splits the keys of a single query among the SMs. With grouped heads, torch would need copies of k and v."""
    return q.shape[2] > 1 or k.shape[2] < _MIN_KEYS_TO_SPLIT or q.shape[1] != k.shape[1]


@lru_cache(256)
def count_consumers(heads: int, queries: int, multiprocessors: int) -> int:
    """The warpgroups of a tile. Fewer use an SM less well, but can fill the last wave better."""

    def time(consumers: int) -> float:
        tiles = heads * ceil_div(queries, consumers * _WARPGROUP_QUERIES)
        return ceil_div(tiles, multiprocessors) * _TILE_TIMES[consumers]

    return min(_TILE_TIMES, key=time)


def _for_tma(x: Tensor) -> Tensor:
    return x if has_aligned_rows(x) and 0 not in x.stride() else x.clone(memory_format=torch.contiguous_format)


def attend(
    kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool, out: Tensor, lse: Tensor | None
) -> None:
    """Fills `out`, which has the shape of q, and `lse`."""
    if scale < 0:  # the kernel takes the maximum before it scales
        q, scale = -q, -scale
    batch, heads, queries, _ = q.shape
    sms = devices.device_info(q.device).multiprocessors
    consumers = count_consumers(batch * heads, queries, sms)
    kernels.exact_attention_sm90(_for_tma(q), _for_tma(k), _for_tma(v), out, lse, scale, is_causal, consumers, sms)
