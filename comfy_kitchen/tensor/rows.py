"""Some rows of a weight without the rest, for a layout that declares its `ROW_AXES`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.float_utils import TILE_ROWS, from_blocked, to_blocked
from comfy_kitchen.ops.common.chunking import roundup
from comfy_kitchen.tensor.dispatch import aten
from comfy_kitchen.tensor.params import map_tensors, tensors_of
from comfy_kitchen.tensor.quantized import QuantizedTensor, dequantize_to
from comfy_kitchen.tensor.views import dequantized_view


class RowStructure(NamedTuple):
    """The axis of each tensor in the params that follows the rows, and the number of rows that are stored together."""

    axes: dict[str, int]
    tile: int


def row_structure(tensor: QuantizedTensor) -> RowStructure | None:
    """None if its rows are not stored one by one."""
    layout, qdata, params = tensor.layout_cls, tensor._qdata, tensor._params
    row_axes, is_rearranged = layout.ROW_AXES, getattr(params, "transposed", False) or getattr(params, "tiled", False)
    if row_axes is None or qdata.ndim != 2 or is_rearranged:
        return None
    axes, tile = {}, TILE_ROWS if layout.SWIZZLED_SCALES else 1
    for name, field in tensors_of(params).items():
        if name not in row_axes:
            return None
        if (axis := row_axes[name]) is not None and field.numel() != 1:
            if field.ndim <= axis or field.shape[axis] != roundup(qdata.shape[0], tile):
                return None
            axes[name] = axis % field.ndim
    return RowStructure(axes, tile)


def dequantize_row_range(tensor: QuantizedTensor, rows: slice, dtype: torch.dtype) -> Tensor | None:
    """None if these rows cannot be dequantized alone."""
    if rows.start >= rows.stop or (structure := row_structure(tensor)) is None:
        return None
    (axes, tile), params = structure, tensor._params
    first, last = rows.start // tile * tile, roundup(rows.stop, tile)
    cut = {name: getattr(params, name).narrow(axis, first, last - first) for name, axis in axes.items()}
    shape = min(last, tensor.shape[0]) - first, tensor.shape[1]
    part = tensor._copy_with(tensor._qdata[first:last], dataclasses.replace(params, orig_shape=shape, **cut))
    return dequantize_to(part, dtype)[rows.start - first : rows.stop - first].contiguous()


def _joined(tensor: Tensor, axis: int, spans: Sequence[range], unit: int = 1) -> Tensor:
    """One step along `axis` holds `unit` rows."""
    return torch.cat([tensor.narrow(axis, span.start // unit, len(span) // unit) for span in spans], axis).contiguous()


def take_rows(tensor: QuantizedTensor, spans: Sequence[range]) -> QuantizedTensor | None:
    """These rows one after the other, with their codes and scales unchanged, in memory of their own.

    None if the layout does not store them apart from the others.
    """
    layout, qdata, params = tensor.layout_cls, tensor._qdata, tensor._params
    shape = sum(map(len, spans)), tensor.shape[1]
    if (structure := row_structure(tensor)) is not None:
        axes, unit = structure.axes, 1
    elif qdata.ndim == 4 and layout.ROW_AXES and len(qdata) * TILE_ROWS == tensor.shape[0]:
        # SVDQuant's tile-packed form: all that follows the rows has their tiles as its first axis.
        axes, unit = {name: 0 for name, axis in layout.ROW_AXES.items() if axis is not None}, TILE_ROWS
    else:
        return None
    is_padded = getattr(layout, "get_padded_shape", tuple)(shape)[0] != shape[0]
    if is_padded or any(span.start % unit or span.stop % unit for span in spans):
        return None
    cut = {}
    for name, axis in axes.items():
        field = getattr(params, name)
        if layout.SWIZZLED_SCALES:
            rows = from_blocked(field.view(torch.uint8), *field.shape)
            cut[name] = to_blocked(_joined(rows, 0, spans), flatten=False).view(field.dtype)
        else:
            cut[name] = _joined(field, axis, spans, unit)
    # A write to one part must not reach the others through a scale that they share.
    own = map_tensors(dataclasses.replace(params, orig_shape=shape, **cut), torch.clone)
    return tensor._copy_with(_joined(qdata, 0, spans, unit), own)


def _view_of_rows(tensor: QuantizedTensor, start: int, stop: int, select: Callable[[Tensor], Tensor]) -> Any:
    def dequantize(base: QuantizedTensor) -> Tensor:
        part = dequantize_row_range(base, slice(start, stop), base.dtype)
        return base.dequantize().contiguous()[start:stop] if part is None else part

    return dequantized_view(tensor, dequantize, select)


def _indexes_rows(tensor: QuantizedTensor, dim: int, *numbers: Any) -> bool:
    is_concrete = all(isinstance(number, int | None) for number in (*tensor.shape, *numbers))
    return is_concrete and tensor.ndim == 2 and dim in (0, -2)


def _slice(tensor: QuantizedTensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    if not _indexes_rows(tensor, dim, start, end, step) or step != 1:
        return None
    first, last, _ = slice(start, end).indices(tensor.shape[0])
    return _view_of_rows(tensor, first, last, lambda part: part)


def _select(tensor: QuantizedTensor, dim: int, index: int) -> Any:
    if not _indexes_rows(tensor, dim, index) or not -tensor.shape[0] <= index < tensor.shape[0]:
        return None
    row = index % tensor.shape[0]
    return _view_of_rows(tensor, row, row + 1, lambda part: part[0])


SHORTCUTS: dict[Any, Callable[..., Any]] = {aten.slice.Tensor: _slice, aten.select.int: _select}
