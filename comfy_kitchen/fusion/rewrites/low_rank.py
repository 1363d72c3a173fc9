"""Finds the factors that a layer carries: `y.addmm_(linear(x, down), up.T)` right on its result."""

from __future__ import annotations

from torch.nn import functional

from comfy_kitchen.fusion.graph import Graph, Node
from comfy_kitchen.fusion.rewrites.matching import arguments_of, aten, has_vectors, is_reshaped
from comfy_kitchen.fusion.views import View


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
