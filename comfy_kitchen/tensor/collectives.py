"""Quantized tensors in `torch.distributed`: a broadcast sends codes and scales, and nothing else may write to one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.tensor.quantized import COMMON_OPS, QuantizedTensor, refuse_write, run_decoded

# Their schemas do not say that they write to their first argument.
_WRITING = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "recv_", "recv_any_source_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_"),
)


def _broadcast(tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> tuple[Sequence[Tensor], Any]:
    """Every rank must hold the same format already, as it must the same shape."""
    (tensor,) = tensors
    assert isinstance(tensor, QuantizedTensor)
    for part in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
        packed = part.to(tensor.device).contiguous()
        # As bytes, since not every backend knows 8-bit floats.
        _, handle = torch.ops.c10d.broadcast_.default([packed.view(-1).view(torch.uint8)], *arguments, **options)
        # A backend that has finished already may give no work.
        if handle is not None and (work := torch.distributed.Work.unbox(handle)) is not None:
            work.wait()
        if packed is not part:
            part.copy_(packed)
    return tensors, handle


def _guarded(func: Any, *arguments: Any, **options: Any) -> Any:
    if any(isinstance(target, QuantizedTensor) for target in torch.utils._pytree.tree_leaves(arguments[0])):
        refuse_write(str(func))
    return run_decoded(func, arguments, options)


if torch.distributed.is_available():
    COMMON_OPS[torch.ops.c10d.broadcast_.default] = _broadcast
    for _func in (getattr(torch.ops.c10d, name).default for name in _WRITING if hasattr(torch.ops.c10d, name)):
        COMMON_OPS[_func] = partial(_guarded, _func)
