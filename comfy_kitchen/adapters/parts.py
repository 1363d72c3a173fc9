"""Work on a weight in parts of its rows, so that no temporary has its size."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from comfy_kitchen.runtime import scratch
from comfy_kitchen.runtime.autocast import concatenate

# Of a part's temporaries, for each element, if all are float32.
ELEMENT_BYTES = 12


def row_parts(rows: int, columns: int, element_bytes: int = ELEMENT_BYTES) -> list[slice]:
    """A compiler fuses the temporaries away, so it gets the whole."""
    if torch.compiler.is_compiling() or rows * columns * element_bytes == 0:
        return [slice(0, rows)]
    step = max(1, scratch.scratch_bytes() // (element_bytes * columns))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def is_plain_call(*tensors: Tensor) -> bool:
    """Whether nothing records or transforms the steps, which may then write their results through `out=`."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    records = torch.is_grad_enabled()
    return all(type(x) in (Tensor, torch.nn.Parameter) and not (records and x.requires_grad) for x in tensors)


def assemble(make: Callable[[slice], Tensor], parts: list[slice], dtype: torch.dtype, axis: int = 0) -> Tensor:
    """The parts one after the other. Writing them into one tensor would make backward copy it for each."""
    first = make(parts[0]).to(dtype)
    if len(parts) == 1:
        return first
    if first.requires_grad:
        return concatenate([first, *(make(part).to(dtype) for part in parts[1:])], axis)
    shape = list(first.shape)
    shape[axis] = parts[-1].stop
    whole = first.new_empty(shape)
    for part in parts:
        whole.narrow(axis, part.start, part.stop - part.start).copy_(make(part) if part.start else first)
    return whole
