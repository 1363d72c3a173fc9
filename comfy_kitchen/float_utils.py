"""Small number formats, nibble packing, and the blocked order of NVFP4 and MXFP8 scales. All work on any device."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_kitchen.runtime.rules import require_tensor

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

# Blocked order stores tiles of this size, each as [32][4][4]: row mod 32, row div 32, column.
TILE_ROWS = 128
TILE_COLUMNS = 4


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def roundup(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def down_size(size: Sequence[int]) -> tuple[int, ...]:
    """The shape after packing two elements into each byte."""
    if not size or size[-1] % 2:
        raise ValueError(f"size: the last extent must be even, but the shape is {tuple(size)}")
    return (*size[:-1], size[-1] // 2)


def up_size(size: Sequence[int]) -> tuple[int, ...]:
    """The shape after unpacking two elements from each byte."""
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
    """Two values below 16 in each byte, along the last axis. With `hi_first` the even one is the high nibble."""
    _require_bytes("uint8_data", uint8_data)
    even, odd = uint8_data.reshape(*down_size(uint8_data.shape), 2).unbind(-1)
    return even << 4 | odd if hi_first else odd << 4 | even


def unpack_uint4(uint8_data: Tensor, hi_first: bool = True) -> Tensor:
    _require_bytes("uint8_data", uint8_data)
    high, low = uint8_data >> 4, uint8_data & 15
    return torch.stack((high, low) if hi_first else (low, high), -1).reshape(up_size(uint8_data.shape))


def swap_nibbles(packed: Tensor) -> Tensor:
    """Turns one order of packing into the other, in a new tensor of the same one-byte dtype."""
    data = _as_bytes("packed", packed)
    return (data << 4 | data >> 4).view(packed.dtype)


def fp4_x2_to_f32(a: Tensor, hi_first: bool = True) -> Tensor:
    """Unpacks and decodes E2M1: the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a sign in bit 3."""
    codes = unpack_uint4(_as_bytes("a", a), hi_first).to(torch.int16)
    # Placed in a float16, the fields read as the value over 2^14.
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14


def e8m0_to_f32(x: Tensor) -> Tensor:
    """`2^(x - 127)` for each byte, except that 0 gives zero and 255 infinity."""
    return (_as_bytes("x", x).int() << MBITS_F32).view(torch.float32)


def f32_to_e8m0(x: Tensor) -> Tensor:
    """The biased exponent of the nearest power of two, as uint8. The sign is ignored."""
    require_tensor("x", x)
    halves = x.float().view(torch.int32) >> (MBITS_F32 - 1) & 0x1FF
    return ((halves + 1) >> 1).clamp_max(255).to(torch.uint8)


def blocked_shape(rows: int, columns: int) -> tuple[int, int]:
    return roundup(rows, TILE_ROWS), roundup(columns, TILE_COLUMNS)


def _copyable(tensor: Tensor) -> Tensor:
    """Some devices can hold and view 8-bit floats, but not copy them."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _restored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def to_blocked(input_matrix: Tensor, flatten: bool = True) -> Tensor:
    """Pads a matrix with zeros to multiples of 128 by 4, and puts it in the order in which tensor cores read scales."""
    require_tensor("input_matrix", input_matrix)
    if input_matrix.ndim != 2:
        raise ValueError(f"input_matrix: must have 2 axes, not shape {tuple(input_matrix.shape)}")
    height, width = input_matrix.shape
    rows, columns = blocked_shape(height, width)
    source = _copyable(input_matrix)
    padded = source.new_zeros(rows, columns)
    padded[:height, :width] = source
    tiles = padded.reshape(rows // TILE_ROWS, 4, 32, columns // TILE_COLUMNS, TILE_COLUMNS).transpose(1, 3).contiguous()
    return _restored(tiles.view((rows * columns,) if flatten else (rows, columns)), input_matrix.dtype)


def from_blocked(blocked_matrix: Tensor, num_rows: int, num_cols: int) -> Tensor:
    """Undoes `to_blocked`, in either of its shapes."""
    require_tensor("blocked_matrix", blocked_matrix)
    for name, extent in (("num_rows", num_rows), ("num_cols", num_cols)):
        if not isinstance(extent, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"{name}: must be an int, not {type(extent).__name__}")
    rows, columns = blocked_shape(num_rows, num_cols)
    if min(num_rows, num_cols) < 0 or blocked_matrix.numel() != rows * columns:
        raise ValueError(f"blocked_matrix: shape {tuple(blocked_matrix.shape)} is not {num_rows} by {num_cols}, padded")
    tiles = _copyable(blocked_matrix).reshape(rows // TILE_ROWS, columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS)
    matrix = tiles.transpose(1, 3).reshape(rows, columns)[:num_rows, :num_cols]
    return _restored(matrix.contiguous(), blocked_matrix.dtype)
