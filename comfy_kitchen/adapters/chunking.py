"""Work on a weight in chunks of its rows, so that no temporary has its size."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from comfy_kitchen.ops.common.chunking import scratch_chunks
from comfy_kitchen.ops.gemm.merge import ELEMENT_BYTES
from comfy_kitchen.runtime import torch_compat
from comfy_kitchen.runtime.autocast import concatenate


def weight_chunks(rows: int, columns: int, element_bytes: int = ELEMENT_BYTES) -> list[slice]:
    """A compiler fuses the temporaries away, so it gets the whole."""
    if torch.compiler.is_compiling() or rows * columns * element_bytes == 0:
        return [slice(0, rows)]
    return scratch_chunks(rows, element_bytes * columns)


def is_plain_call(*tensors: Tensor) -> bool:
    """Whether nothing records or transforms the steps, which may then write their results through `out=`."""
    if torch.compiler.is_compiling() or torch_compat.has_func_transform() or torch_compat.in_dual_level():
        return False
    records = torch.is_grad_enabled()
    return all(type(x) in (Tensor, torch.nn.Parameter) and not (records and x.requires_grad) for x in tensors)


def assemble(make: Callable[[slice], Tensor], chunks: list[slice], dtype: torch.dtype, axis: int = 0) -> Tensor:
    """The chunks one after the other. Writing them into one tensor would make backward copy it for each."""
    first = make(chunks[0]).to(dtype)
    if len(chunks) == 1:
        return first
    if first.requires_grad:
        return concatenate([first, *(make(chunk).to(dtype) for chunk in chunks[1:])], axis)
    shape = list(first.shape)
    shape[axis] = chunks[-1].stop
    whole = first.new_empty(shape)
    for chunk in chunks:
        whole.narrow(axis, chunk.start, chunk.stop - chunk.start).copy_(make(chunk) if chunk.start else first)
    return whole
