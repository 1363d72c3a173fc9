"""The kernels of neighborhood attention, and what they serve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.constraints import ValidationResult
from comfy_kitchen.ops.common.strides import new_like, with_aligned_rows
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels

# As in csrc/attention/neighborhood/.
MOVES, CUTS, CAUSAL = range(3)
_MAX_HEAD_DIM, _MAX_PLANES, _MAX_TOKENS = 128, 256, 2**29


def unsupported_reason(q: Tensor, k: Tensor, windows: Sequence[int] = ()) -> tuple[str, str] | None:
    """An argument, and why the kernel cannot take it."""
    info = devices.device_info(q.device)
    if not (info.has_mma or info.has_wmma):
        return "__hardware__", "neighborhood attention has kernels only for tensor cores, from RTX 20 and RDNA3 on"
    if q.dtype != torch.float16 and not (q.dtype == torch.bfloat16 and (info.has_bf16_mma or info.has_wmma)):
        return "q", "the kernel takes float16, and from RTX 30 and RDNA3 on bfloat16"
    if q.shape[5] % 8 or q.shape[5] > _MAX_HEAD_DIM:
        return "q", f"the kernel takes a head_dim that is a multiple of 8, up to {_MAX_HEAD_DIM}"
    if q.numel() == 0 or k.shape[1:4].numel() > _MAX_TOKENS or max(q.numel(), k.numel()) >> 31 >= q.shape[5]:
        return "q", "is empty, or has too many tokens"
    return ("windows", f"the kernel takes at most {_MAX_PLANES} pairs") if len(windows) > 2 * _MAX_PLANES else None


def rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    found = "q" in kwargs and unsupported_reason(kwargs["q"], kwargs.get("k", kwargs["q"]), kwargs.get("windows", ()))
    return ValidationResult.fail(*found) if found else ValidationResult.ok()


def attend(
    kernels: Kernels,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    borders: Sequence[int],
    windows: Sequence[Sequence[int]],
) -> Tensor:
    """`windows` has one size for each axis: once, or for each plane of k."""
    (_, q_planes, height, width, _, head_dim), k_planes = q.shape, k.shape[1]
    limits = [(2 if border == CUTS else 1) * length for border, length in zip(borders, k.shape[1:4], strict=True)]
    windows = [[min(int(size), limit) for size, limit in zip(window, limits, strict=True)] for window in windows]
    time_window, height_window, width_window = map(max, zip(*windows, strict=True))
    time_border, height_border, width_border = borders
    plane_windows = [size for window in windows for size in window[1:]] if len(windows) > 1 else []
    out = new_like(q)
    has_wmma = devices.device_info(q.device).has_wmma
    (kernels.neighborhood_attention_simt if has_wmma else kernels.neighborhood_attention_mma)(
        _as_tokens(q),
        _as_tokens(k),
        _as_tokens(v),
        out.flatten(1, 3),
        head_dim**-0.5 if scale is None else scale,
        q_planes,
        time_border,
        k_planes,
        time_window,
        height,
        height_border,
        height,
        height_window,
        width,
        width_border,
        width,
        width_window,
        *plane_windows,
    )
    return out


def _as_tokens(x: Tensor) -> Tensor:
    """(batch, tokens, heads, head_dim), with a stride between tokens that fits 32 bits."""
    x = with_aligned_rows(x.flatten(1, 3))
    return x if x.stride(1) < 2**31 else x.contiguous()
