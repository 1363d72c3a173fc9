"""Attention in float32 and in bounded memory: what the PyTorch versions share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from comfy_kitchen.runtime import scratch

# A softmax holds about this many float32 copies of its scores.
_COPIES = 4


def default_scale(scale: float | None, channels: int) -> float:
    return channels**-0.5 if scale is None else float(scale)


def row_chunks(rows: int, scores_in_row: int, multiple: int = 1) -> list[slice]:
    """Even parts that fit into the scratch memory, or else have `multiple` rows."""
    fitting = max(1, scratch.scratch_bytes() // (4 * _COPIES * max(1, scores_in_row) * multiple)) * multiple
    step = -(-rows // (-(-rows // fitting) * multiple)) * multiple
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def product(a: Tensor, b: Tensor) -> Tensor:
    with torch._C._DisableAutocast():
        return a @ b


def with_bias(scores: Tensor, bias: Tensor | None) -> Tensor:
    """In place."""
    if bias is None:
        return scores
    return scores.masked_fill_(~bias, -math.inf) if bias.dtype == torch.bool else scores.add_(bias.float())


def mix(terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """One softmax over the scores of all terms, applied to their values. A row without any weight gives zeros."""
    top = terms[0][0].amax(-1, keepdim=True).clamp_min_(torch.finfo(torch.float32).min)
    for scores, _ in terms[1:]:
        top = top.maximum(scores.amax(-1, keepdim=True))
    weights = [(scores - top).exp_() for scores, _ in terms]
    total = sum((part.sum(-1, keepdim=True) for part in weights), top.new_zeros(())).clamp_min_(1)
    return sum(
        (product(part.div_(total), term[1]) for part, term in zip(weights, terms, strict=True)), top.new_zeros(())
    )


def attend_head(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias_of: Callable[[slice], Tensor | None], out: Tensor
) -> None:
    """Matrices of one head. `bias_of` gives the mask of some rows."""
    k, v = k.float(), v.float()
    for rows in row_chunks(len(q), len(k)):
        out[rows] = mix([(with_bias(product(q[rows].float() * scale, k.t()), bias_of(rows)), v)])
