"""When dense attention is computed in 8 bits, and when exactly."""

from __future__ import annotations

import math

from torch import Tensor

from comfy_kitchen.ops.attention import exact, exact_native, masks
from comfy_kitchen.ops.attention.layout import padded_head_dim
from comfy_kitchen.runtime import devices

PRECISIONS = ("auto", "int8", "exact")
# By padded head_dim, from sweeps on an H100.
_MIN_TOKENS_ON_HOPPER: dict[str, dict[int, float]] = {
    "plain": {64: 3584, 128: 3584, 256: 4096},
    "padded": dict.fromkeys((64, 128, 256), 1024),
    "causal": {64: 12288, 128: 6144, 256: 8192},
    "biased": dict.fromkeys((64, 128, 256), math.inf),
}
_MIN_TOKENS_ELSEWHERE = {"plain": 1024, "padded": 1024, "causal": 2048, "biased": 1024}


def min_keys(mask: Tensor | None) -> int:
    """Fewer are always exact.

    The first token of a prompt can take nearly all the weight and have a value near zero, which 8 bits render with an
    error of a third. With a mask, the prompt may be much shorter than the keys.
    """
    return 1024 if mask is None else 3072


def min_tokens(is_hopper: bool, head_dim: int, form: str = "plain") -> float:
    """The queries and keys from which 8 bits beat fused exact attention."""
    return _MIN_TOKENS_ON_HOPPER[form][padded_head_dim(head_dim)] if is_hopper else _MIN_TOKENS_ELSEWHERE[form]


def _form(mask: Tensor | None, is_causal: bool) -> str:
    if mask is None:
        return "causal" if is_causal else "plain"
    return "padded" if masks.without_repeats(mask).shape[1:3] == (1, 1) else "biased"


def few_keys_reason(q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool) -> str | None:
    keys, least = min(q.shape[2], k.shape[2]) if is_causal else k.shape[2], min_keys(mask)
    return f"exact attention is faster and safer with fewer than {least:,} keys" if keys < least else None


def exact_reason(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, precision: str) -> str | None:
    """Why the call is computed exactly, or None if the 8-bit kernel takes it."""
    if precision != "auto":
        return "precision is 'exact'" if precision == "exact" else None
    if reason := few_keys_reason(q, k, mask, is_causal):
        return reason
    tokens, form = min(q.shape[2], k.shape[2]), _form(mask, is_causal)
    least = min_tokens(devices.device_info(q.device).has_wgmma, q.shape[3], form)
    if tokens >= least:
        return None
    if not exact_native.supports(q, mask):
        kernel = exact.fused_kernel(q, k, v, mask, is_causal)
        least = min_tokens(kernel == exact.CUDNN, q.shape[3], form)
        if kernel is None or tokens >= least:
            return None
    where = f"below {least:,} queries or keys" if least < math.inf else "with a mask other than key padding"
    return f"exact attention is faster on this card {where}"
