"""The 4-bit storage of the integer formats: int8 bytes with the even column in the low half."""

import torch
from torch import Tensor


def pack_nibbles(codes: Tensor) -> Tensor:
    """Halves the last axis. `codes` holds whole numbers from -8 to 15, in any dtype."""
    codes = codes.to(torch.int8)
    return codes[..., 0::2] & 0xF | codes[..., 1::2] << 4


def shift_right(data: Tensor, bits: int) -> Tensor:
    """`data >> bits` for uint8 and 1 to 7 bits, which MPS gets wrong in torch 2.5."""
    return (data.view(torch.int8) >> bits & 0xFF >> bits).view(torch.uint8)


def unpack_nibbles(packed: Tensor, signed: bool = True) -> Tensor:
    """Doubles the last axis of int8 or uint8 bytes. The result is int8: from -8 to 7, or from 0 to 15."""
    packed = packed.view(torch.int8)
    halves = (packed << 4 >> 4, packed >> 4) if signed else (packed & 0xF, packed >> 4 & 0xF)
    return torch.stack(halves, -1).flatten(-2)
