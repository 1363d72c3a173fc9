"""Clients ask these whether a fused attention or decoding kernel exists, ComfyUI at import. None does yet."""

from __future__ import annotations

import torch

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


def int8_attention_is_available(device: Device = None) -> bool:
    return False


def sol_attn_is_available(device: Device = None, head_dim: int = 128) -> bool:
    return False


def vsa2_attn_is_available(device: Device = None) -> bool:
    return False


def flash_attention_decode_is_available(device: Device = None) -> bool:
    return False


def flash_attention_decode_gqa_is_available(device: Device = None, dtype: torch.dtype = torch.bfloat16) -> bool:
    return False


def gated_delta_decode_is_available(device: Device = None, key_head_dim: int = 128, value_head_dim: int = 128) -> bool:
    return False


def gated_delta_deferred_is_available(
    device: Device = None, key_head_dim: int = 128, value_head_dim: int = 128
) -> bool:
    return False
