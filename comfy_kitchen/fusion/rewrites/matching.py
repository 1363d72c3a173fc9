"""What the rewrites share: reading a node's arguments, and the conditions of the fused kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from comfy_kitchen.fusion.graph import Node
from comfy_kitchen.fusion.views import View, compose
from comfy_kitchen.ops.rowwise.fused import FUSED_ROWWISE, VECTOR
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.explain import serving_backend
from comfy_kitchen.runtime.implementation import EAGER

aten = torch.ops.aten

# Below this, a GEMM for each image of a batch wastes more than a pass over the rows costs.
MIN_ROWS_OF_A_GEMM = 256


def arguments_of(node: Node, **defaults: Any) -> list[Any]:
    """The parameters that `defaults` names, which are the op's first, in order."""
    return [*node.args, *(node.kwargs.get(name, value) for name, value in list(defaults.items())[len(node.args) :])][
        : len(defaults)
    ]


def our_op(node: Node) -> str | None:
    """The name of the op, if it is one of this package's and no backend was asked for."""
    is_ours = getattr(node.op, "namespace", None) == "comfy_kitchen"
    return node.op.overloadpacket.__name__ if is_ours and not any(isinstance(item, str) for item in node.args) else None


def has_vectors(view: View) -> bool:
    """Whether its rows are whole, aligned vectors of floats."""
    if not (view.shape and view.numel and view.dtype in FLOATS and view.buffer.quantized is None):
        return False
    *leading, last = view.axes or [(1, 0)]
    is_whole = last == (view.shape[-1], 1) and view.shape[-1] % VECTOR == 0
    return is_whole and all(step % VECTOR == 0 for step in (view.offset, *(stride for _, stride in leading)))


def is_reshaped(view: View, whole: View) -> bool:
    """Whether the two differ at most in their leading axes."""
    return view.covers_buffer and view.is_contiguous and whole.is_contiguous and view.shape[-1] == whole.shape[-1]


def are_alike(out: View, *operands: View) -> bool:
    return all(has_vectors(view) and (view.dtype, view.device) == (out.dtype, out.device) for view in (out, *operands))


def has_fused_kernels(device: torch.device) -> bool:
    """On a GPU, their PyTorch versions would be slower than what they replace."""
    x = torch.empty(1, VECTOR, device=device)
    return device.type == "cpu" or serving_backend(FUSED_ROWWISE.name, x, x) not in (None, EAGER)


def seen_through(view: View, producer: Node) -> dict[str, Any] | None:
    """The arguments of an elementwise producer, for the elements that `view` takes of its result."""
    out, given = producer.kwargs["out"], {name: item for name, item in producer.kwargs.items() if name != "out"}
    moved = {name: compose(view, out, item) for name, item in given.items() if isinstance(item, View)}
    return given | moved if all(item is not None and has_vectors(item) for item in moved.values()) else None


def keeps_rows(view: View, columns: int) -> bool:
    """Whether it takes whole rows of a contiguous buffer that has so many columns."""
    steps = view.offset, *(stride for _, stride in view.axes[:-1])
    return view.shape[-1] == columns and view.strides[-1] == 1 and all(step % columns == 0 for step in steps)


def views_of(arguments: Mapping[str, Any]) -> list[View]:
    return [item for item in arguments.values() if isinstance(item, View)]
