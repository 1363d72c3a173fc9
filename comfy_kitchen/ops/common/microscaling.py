"""The element types of the block-scaled formats: E2M1, packed two to a byte, and E8M0."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_kitchen.ops.common.nibbles import shift_right
from comfy_kitchen.ops.common.validation import require_tensor

F4_E2M1_MAX = 6.0
F4_E2M1_EPS = 0.5
F8_E4M3_MAX = 448.0
F8_E4M3_EPS = 0.125
F8_E5M2_MAX = 57344.0
F8_E5M2_EPS = 0.0625
E8M0_BIAS = 127
EBITS_F32 = 8
MBITS_F32 = 23
F32_EXP_BIAS = 127


def down_size(size: Sequence[int]) -> tuple[int, ...]:
    """The shape after packing two elements into each byte.

    Args:
        size: A shape whose last extent is even.

    Returns:
        `size` with its last extent halved.
    """
    if not size or size[-1] % 2:
        raise ValueError(f"size: the last extent must be even, but the shape is {tuple(size)}")
    return (*size[:-1], size[-1] // 2)


def up_size(size: Sequence[int]) -> tuple[int, ...]:
    """The shape after unpacking two elements from each byte.

    Args:
        size: A shape of at least one axis.

    Returns:
        `size` with its last extent doubled.
    """
    if not size:
        raise ValueError("size: must have at least one axis")
    return (*size[:-1], size[-1] * 2)


def _require_bytes(name: str, tensor: Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.dtype != torch.uint8:
        raise TypeError(f"{name}: dtype must be torch.uint8, not {tensor.dtype}")


def _as_bytes(name: str, tensor: Tensor) -> Tensor:
    require_tensor(name, tensor)
    if tensor.element_size() != 1:
        raise TypeError(f"{name}: dtype must be of one byte, not {tensor.dtype}")
    return tensor.view(torch.uint8)


def pack_uint4(uint8_data: Tensor, hi_first: bool = True) -> Tensor:
    """Packs two values into each byte, along the last axis.

    Args:
        uint8_data: Uint8 (..., K), with K even and values below 16.
        hi_first: Whether the even element is the high nibble.

    Returns:
        Uint8 (..., K / 2).
    """
    _require_bytes("uint8_data", uint8_data)
    even, odd = uint8_data.reshape(*down_size(uint8_data.shape), 2).unbind(-1)
    return even << 4 | odd if hi_first else odd << 4 | even


def unpack_uint4(uint8_data: Tensor, hi_first: bool = True) -> Tensor:
    """Undoes `pack_uint4`.

    Args:
        uint8_data: Uint8 (..., K / 2).
        hi_first: Whether the even element is the high nibble.

    Returns:
        Uint8 (..., K).
    """
    _require_bytes("uint8_data", uint8_data)
    high, low = shift_right(uint8_data, 4), uint8_data & 15
    return torch.stack((high, low) if hi_first else (low, high), -1).reshape(up_size(uint8_data.shape))


def swap_nibbles(packed: Tensor) -> Tensor:
    """Turns one order of packing into the other.

    Args:
        packed: Any shape, in a dtype of one byte.

    Returns:
        A new tensor of the same shape and dtype.
    """
    data = _as_bytes("packed", packed)
    return (data << 4 | shift_right(data, 4)).view(packed.dtype)


def fp4_x2_to_f32(a: Tensor, hi_first: bool = True) -> Tensor:
    """Unpacks E2M1: the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a sign in bit 3.

    Args:
        a: (..., K / 2), in a dtype of one byte.
        hi_first: Whether the even element is the high nibble.

    Returns:
        Float32 (..., K).
    """
    codes = unpack_uint4(_as_bytes("a", a), hi_first).to(torch.int16)
    # Placed in a float16, the fields read as the value over 2^14.
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14


def e8m0_to_f32(x: Tensor) -> Tensor:
    """Converts E8M0 to `2^(x - 127)`, except that 0 gives zero and 255 infinity.

    Args:
        x: Any shape, in a dtype of one byte.

    Returns:
        Float32 in x's shape.
    """
    return (_as_bytes("x", x).int() << MBITS_F32).view(torch.float32)


def f32_to_e8m0(x: Tensor) -> Tensor:
    """The biased exponent of the nearest power of two. The sign is ignored.

    Args:
        x: Float, of any shape.

    Returns:
        Uint8 in x's shape.
    """
    require_tensor("x", x)
    halves = x.float().view(torch.int32) >> (MBITS_F32 - 1) & 0x1FF
    return ((halves + 1) >> 1).clamp_max(255).to(torch.uint8)
