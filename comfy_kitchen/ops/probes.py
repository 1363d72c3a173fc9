"""Clients ask these whether a fused attention or decoding kernel exists, ComfyUI at import."""

from __future__ import annotations

import torch

from comfy_kitchen.ops.attention.blocks import MAX_CHANNELS
from comfy_kitchen.ops.decoding.layer import MAX_KEY_WIDTH, MAX_VALUE_WIDTH
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.rules import hardware_obstacle

__all__ = [
    "flash_attention_decode_gqa_is_available",
    "flash_attention_decode_is_available",
    "gated_delta_decode_is_available",
    "gated_delta_deferred_is_available",
    "int8_attention_is_available",
    "sol_attn_is_available",
    "vsa2_attn_is_available",
]

Device = torch.device | str | int | None


def _serves(family: str, device: Device) -> bool:
    if not torch.cuda.is_available():
        return False
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    index = torch.cuda.current_device() if found.index is None and found.type == "cuda" else found.index
    if found.type != "cuda" or index >= torch.cuda.device_count():
        return False
    return hardware_obstacle(family, torch.device("cuda", index)) is None


def int8_attention_is_available(device: Device = None) -> bool:
    """Whether kernels serve that GPU, by default the current one. Elsewhere the op works too, but slowly."""
    return _serves("attention", device)


def sol_attn_is_available(device: Device = None, head_dim: int = 128) -> bool:
    """Also for `sol_attn_chunked`, whose head size is a multiple of 16."""
    return 0 < head_dim <= MAX_CHANNELS and head_dim % 16 == 0 and int8_attention_is_available(device)


def vsa2_attn_is_available(device: Device = None) -> bool:
    return int8_attention_is_available(device)


def flash_attention_decode_is_available(device: Device = None) -> bool:
    return _serves("decoding", device)


def flash_attention_decode_gqa_is_available(device: Device = None, dtype: torch.dtype = torch.bfloat16) -> bool:
    return dtype in FLOATS and _serves("decoding", device)


def gated_delta_decode_is_available(device: Device = None, key_head_dim: int = 128, value_head_dim: int = 128) -> bool:
    return 0 < key_head_dim <= MAX_KEY_WIDTH and 0 < value_head_dim <= MAX_VALUE_WIDTH and _serves("decoding", device)


def gated_delta_deferred_is_available(
    device: Device = None, key_head_dim: int = 128, value_head_dim: int = 128
) -> bool:
    return gated_delta_decode_is_available(device, key_head_dim, value_head_dim)
