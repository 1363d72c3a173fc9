"""The factors that a layer carries: `y.addmm_(linear(x, down), up.T)` right on its result."""

from __future__ import annotations

from torch.nn import functional

from comfy_kitchen.fusion import steps
from comfy_kitchen.fusion.graph import Graph, Node
from comfy_kitchen.fusion.rewrites.matching import (
    MIN_ROWS_OF_A_GEMM,
    are_alike,
    arguments_of,
    aten,
    has_vectors,
    is_reshaped,
)
from comfy_kitchen.fusion.views import View
from comfy_kitchen.ops.gemm.launch import HALVES
from comfy_kitchen.runtime import devices


def take_factors(graph: Graph, layer: Node, reader: Node) -> tuple[View, View] | None:
    """`up` and `down`, whose steps are then gone. The layer takes the place of their sum, where both exist.

    `reader` takes the layer's float input: the layer itself, or its quantizer.
    """
    (y,), writers = layer.targets, graph.writers(layer.targets[0].buffer)
    if len(writers) < 2 or (added := writers[1]).op is not aten.addmm_.default or added.kwargs:
        return None
    target, hidden, transposed = added.args
    projection = graph.producer(hidden, added)
    if projection is None or projection.op is not functional.linear or not graph.is_only_for(hidden.buffer, added):
        return None
    source, down, bias = arguments_of(projection, input=None, weight=None, bias=None)
    is_whole = is_reshaped(target, y) and is_reshaped(hidden, projection.targets[0])
    is_unread = graph.readers(y.buffer)[0] is added and not y.buffer.is_aliased
    x = reader.reads[0]
    is_same = source.same_as(x) or (source.buffer is x.buffer and is_reshaped(source, x) and x.covers_buffer)
    if not (
        is_whole
        and is_unread
        and is_same
        and bias is None
        and all(graph.keeps_inputs(node, added) for node in (reader, layer))
    ):
        return None
    is_plain = not any(factor.buffer.lease or factor.buffer.quantized for factor in (down, transposed))
    if not (is_plain and len(down.shape) == 2 and has_vectors(down)):
        return None
    for node in (layer, projection):
        graph.replace(node)
    graph.replace(added, layer)
    return transposed.permute((1, 0)), down


def fp8_term(layer: Node, up: View, down: View) -> list[Node]:
    """The steps after an `fp8_linear`, whose GEMM is torch's and takes no such term."""
    (y,), (codes, scale, *_) = layer.targets, layer.args
    rows = y.numel // y.shape[-1]
    hidden, result = View.new((rows, down.shape[0]), y.dtype, y.device), y.reshape((rows, y.shape[-1]))
    assert result is not None
    fusions = frozenset({"LoRA on the FP8 input"})
    return [
        Node(steps.fp8_low_rank_input, (codes, scale, down), results=[hidden], fusions=fusions),
        Node(aten.addmm_.default, (result, hidden, up.permute((1, 0))), writes=[result]),
    ]


def add_as_residuals(graph: Graph) -> None:
    """The terms that are left. Hopper's GEMM passes over a residual in three quarters of cuBLAS's time."""
    for node in graph:
        if node.op is aten.addmm_.default and not node.kwargs:
            y, hidden, up = *node.args[:2], node.args[2].permute((1, 0))
            is_large = y.shape[0] >= MIN_ROWS_OF_A_GEMM and y.dtype in HALVES
            is_apart = y.buffer not in (hidden.buffer, up.buffer)
            if is_large and is_apart and are_alike(y, hidden, up) and devices.device_info(y.device).has_wgmma:
                graph.replace(node, Node.flexible(steps.linear, x=hidden, weight=up, bias=None, residual=y, out=y))
