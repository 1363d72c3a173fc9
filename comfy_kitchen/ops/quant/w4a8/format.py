"""How W4A8 weights are stored, and their dequantization."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common.chunking import matrix_chunks
from comfy_kitchen.ops.common.float8 import decode_float8
from comfy_kitchen.ops.common.hadamard import require_rotation_group, rotate_saturating
from comfy_kitchen.ops.common.nibbles import shift_right
from comfy_kitchen.ops.common.rounding import round_in_range
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.common.validation import INT8_MATRIX, require_shape
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.rules import floats

# The widths of a row's planes. The first has the low bits of the codes.
PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
SCALE_DTYPES = frozenset({torch.float8_e4m3fn, torch.float32})
LARGEST_STEP = 127
MAX_NATIVE_ROTATION = 256

_FLOAT32_VECTOR = ParamConstraint(frozenset({torch.float32}), shape_rules=(ExactDims(1),))
STORED_PARAMS = {
    "qdata": INT8_MATRIX,
    "s_rel": ParamConstraint(SCALE_DTYPES, shape_rules=(ExactDims(2),)),
    "s_channel": _FLOAT32_VECTOR,
    "codebook": _FLOAT32_VECTOR,
    "correction": floats(ExactDims(2)),
}
STORED_SCHEMA = "Tensor qdata, Tensor s_rel, Tensor s_channel, Tensor? codebook=None, Tensor? correction=None"
GROUPS_SCHEMA = "SymInt group_size=16, SymInt convrot_groupsize=256"


def check_groups(columns: int, group_size: int, convrot_groupsize: int, bits: int = 4) -> None:
    if bits not in PLANES:
        raise ValueError(f"bits: must be 3, 4, 5 or 6, not {bits}")
    if group_size not in (4, 8) and (group_size < 16 or group_size % 16):
        raise ValueError(f"group_size: must be 4, 8 or a multiple of 16, not {group_size}")
    if bits != 4 and group_size < 16:
        raise ValueError(f"group_size: must be a multiple of 16 at {bits} bits, not {group_size}")
    if columns % group_size:
        raise ValueError(f"group_size: must divide the weight's {columns} columns, which {group_size} does not")
    multiple = {4: 16, 6: 32}.get(bits, 64)
    if columns % multiple:
        raise ValueError(f"weight: at {bits} bits the columns must be a multiple of {multiple}, not {columns}")
    require_rotation_group("convrot_groupsize", convrot_groupsize, columns)


def stored_bits(qdata: Tensor, s_rel: Tensor, group_size: int) -> int:
    """The width of the codes, which only the shapes tell."""
    columns = s_rel.shape[-1] * group_size
    for bits in (4, 3, 5, 6):
        if qdata.shape[-1] * 8 == columns * bits:
            return bits
    raise ValueError(
        f"qdata: rows of {qdata.shape[-1]} bytes are not 3, 4, 5 or 6 bits for each of the {columns} columns "
        "that s_rel and group_size give"
    )


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int8, device=device)


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [N, K] as int8 [N, K * bits / 8]."""
    planes = []
    for width in PLANES[bits]:
        fields = (codes & (2**width - 1)).unflatten(1, (-1, 8 // width))
        planes.append((fields << _shifts(width, codes.device).view(torch.uint8)).sum(-1, dtype=torch.uint8))
        codes = shift_right(codes, width)
    return torch.cat(planes, 1).view(torch.int8)


def unpack_planes(qdata: Tensor, bits: int) -> Tensor:
    widths, columns = PLANES[bits], qdata.shape[1] * 8 // bits
    # Signed, for the reason that `shift_right` gives.
    planes = qdata.view(torch.int8).split([columns * width // 8 for width in widths], 1)
    low, *high = (
        (plane.unsqueeze(-1) >> _shifts(width, qdata.device)).flatten(1) & (2**width - 1)
        for plane, width in zip(planes, widths, strict=True)
    )
    codes: Tensor = low | high[0] << widths[0] if high else low
    return codes.view(torch.uint8)


def scales_as_floats(s_rel: Tensor) -> Tensor:
    return s_rel if s_rel.dtype == torch.float32 else decode_float8(s_rel)


def to_steps(levels: Tensor, s_rel: Tensor) -> Tensor:
    """What a level stands for in a group, in the INT8 steps of its row."""
    return (levels * s_rel).round_().clamp_(-LARGEST_STEP, LARGEST_STEP)


class Stored(NamedTuple):
    """A weight's tensors and group sizes. `kernels` is the extension module, or None for PyTorch."""

    qdata: Tensor
    s_rel: Tensor
    s_channel: Tensor
    codebook: Tensor | None
    correction: Tensor | None
    group_size: int
    convrot_groupsize: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.qdata.shape[0], self.s_rel.shape[1] * self.group_size

    @property
    def bits(self) -> int:
        return stored_bits(self.qdata, self.s_rel, self.group_size)

    def check(self) -> None:
        (rows, columns), groups = self.shape, self.s_rel.shape[1]
        # First without the bits, which a wrong group size would obscure.
        check_groups(columns, self.group_size, self.convrot_groupsize)
        bits = self.bits
        check_groups(columns, self.group_size, self.convrot_groupsize, bits)
        if bits == 3 and self.codebook is None:
            raise ValueError("codebook: 3-bit weights need one")
        if bits > 4 and self.codebook is not None:
            raise ValueError(f"codebook: {bits}-bit weights have none")
        if bits != 4 and self.correction is not None:
            raise ValueError(f"correction: {bits}-bit weights have none")
        require_shape("s_rel", self.s_rel, (rows, groups), ValueError)
        require_shape("s_channel", self.s_channel, (rows,), ValueError)
        require_shape("correction", self.correction, (groups, rows), ValueError)
        if columns:  # without any, every width of code fits
            require_shape("codebook", self.codebook, (2**bits,), ValueError)

    def of_rows(self, chunk: slice) -> Stored:
        if chunk.stop - chunk.start == self.qdata.shape[0]:
            return self
        correction = None if self.correction is None else self.correction[:, chunk]
        return self._replace(
            qdata=self.qdata[chunk], s_rel=self.s_rel[chunk], s_channel=self.s_channel[chunk], correction=correction
        )

    def for_kernels(self) -> Stored:
        """In the order of the bindings."""
        return Stored(
            aligned(self.qdata),
            self.s_rel.contiguous(),
            self.s_channel.contiguous(),
            None if self.codebook is None else self.codebook.contiguous(),
            None if self.correction is None else self.correction.contiguous(),
            int(self.group_size),
            int(self.convrot_groupsize),
        )

    def _steps(self, rows: slice) -> Tensor:
        codes = unpack_planes(self.qdata[rows], self.bits)
        levels = codes.float() - 2 ** (self.bits - 1) if self.codebook is None else self.codebook[codes.long()]
        return to_steps(levels.unflatten(1, (-1, self.group_size)), scales_as_floats(self.s_rel[rows]).unsqueeze(-1))

    def to_int8(self, kernels: Kernels | None) -> tuple[Tensor, Tensor]:
        """The steps and their scales. INT8 has no NaN, so one in s_rel moves to the scale of its row."""
        out = self.qdata.new_empty(self.shape)
        if kernels and out.numel():
            scales = self.s_channel.new_empty(len(out))
            kernels.unpack_w4a8(out, scales, *self.for_kernels()[:-1])
            return out, scales
        scales = self.s_channel.clone(memory_format=torch.contiguous_format)
        for rows in matrix_chunks(out):
            out[rows] = self._steps(rows).flatten(1).nan_to_num_(0)
            scales[rows].masked_fill_(scales_as_floats(self.s_rel[rows]).isnan().any(1), torch.nan)
        return out, scales

    def values(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """What `to_floats` rounds: float32, and differentiable."""
        s_channel = self.s_channel[rows, None, None]
        rotated, is_finite = self._steps(rows) * s_channel, s_channel.isfinite()
        if self.correction is not None:
            offsets = self.correction[:, rows].t().unsqueeze(-1)
            rotated, is_finite = rotated + offsets, is_finite & offsets.isfinite()
        limit = torch.finfo(torch.float32).max
        rotated = torch.where(is_finite, rotated.clamp(-limit, limit), rotated).flatten(1)
        return rotate_saturating(round_in_range(rotated, dtype), self.convrot_groupsize, dtype)

    def to_floats(self, kernels: Kernels | None, dtype: torch.dtype) -> Tensor:
        out = self.qdata.new_empty(self.shape, dtype=dtype)
        if kernels and out.numel() and self.convrot_groupsize <= MAX_NATIVE_ROTATION:
            kernels.dequantize_w4a8(out, *self.for_kernels())
            return out
        for rows in matrix_chunks(out):
            out[rows] = self.values(dtype, rows)
        return out
