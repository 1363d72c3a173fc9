"""The steps before a linear layer go into its input's quantizer, and a gate and residual after it into its epilogue."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from comfy_kitchen.fusion import steps
from comfy_kitchen.fusion.graph import Graph, Node
from comfy_kitchen.fusion.rewrites.low_rank import fp8_term, take_factors
from comfy_kitchen.fusion.rewrites.matching import (
    MIN_ROWS_OF_A_GEMM,
    are_alike,
    arguments_of,
    aten,
    has_fused_kernels,
    has_vectors,
    is_reshaped,
    views_of,
)
from comfy_kitchen.fusion.rewrites.rowwise import can_absorb, chain_of
from comfy_kitchen.fusion.views import One, View, as_batches
from comfy_kitchen.ops.common.integer_rows import MAX_NATIVE_GROUP
from comfy_kitchen.ops.rowwise.fused import FUSED_ROWWISE
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.tensor.low_rank import takes_low_rank


def _prologue(graph: Graph, x: View, consumer: Node) -> dict[str, Any]:
    """The arguments of `fused_rowwise` that make the rows of x, though perhaps with other leading axes."""
    producer = graph.producer(x, consumer)
    if producer is not None and is_reshaped(x, producer.targets[0]):
        if can_absorb(graph, producer, consumer):
            return {name: item for name, item in producer.kwargs.items() if name != "out"}
        if producer.op is aten.cat.default:
            parts, axis = arguments_of(producer, tensors=(), dim=0)
            if len(parts) == 2 and axis in (-1, len(parts[0].shape) - 1) and are_alike(x, *parts):
                last = chain_of(graph, parts[1], consumer).arguments
                return (last if "activation" in last else {"x": parts[1]}) | {"prefix": parts[0]}
    return chain_of(graph, x, consumer).arguments


class _Quantizers:
    """One for all the layers that take the same input in the same form."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._made: list[tuple[dict[str, Any], Node]] = []

    def before(self, consumer: Node, x: View, dtype: torch.dtype, **form: Any) -> Node:
        graph = self._graph
        arguments = _prologue(graph, x, consumer) | form
        for known, node in self._made:
            if known == arguments and graph.keeps_inputs(node, consumer):
                node.fusions |= {"one quantized input for several layers"}
                return node
        leading = arguments["x"].shape[:-1]
        targets = {"out": View.new((*leading, x.shape[-1]), dtype, x.device)}
        if dtype == torch.int8:
            targets["row_scales"] = View.new((*leading, 1), torch.float32, x.device)
        node = Node.flexible(FUSED_ROWWISE, **arguments, **targets)
        graph.replace(consumer, node, consumer)
        self._made.append((arguments, node))
        return node


def _with_rows_of(view: View, like: View) -> View | None:
    return view.reshape((*like.shape[:-1], view.shape[-1]))


def _fuse_fp8(graph: Graph, node: Node, quantizers: _Quantizers) -> None:
    """ComfyUI quantizes the input itself, and hands it to `F.linear`."""
    (x,), (result,), scale = node.args, node.targets, node.kwargs.get("scale")
    form, layers = result.buffer.quantized, graph.readers(result.buffer)
    if not (
        form.takes_fp8 and form.codes[2] == torch.float8_e4m3fn and node.kwargs.keys() <= {"scale"} and has_vectors(x)
    ):
        return
    if len(layers) != 1 or layers[0].op is not functional.linear or not graph.is_private(result.buffer):
        return
    given, weight, bias = arguments_of(layers[0], input=None, weight=None, bias=None)
    if (
        given != result
        or not (weight.buffer.quantized and weight.buffer.quantized.takes_fp8)
        or (bias and bias.buffer.quantized)
    ):
        return
    if scale is None and node.op.has_unit_scale:
        scale = One(torch.float32, x.device)
    elif not (isinstance(scale, View) and (scale.numel, scale.dtype, scale.device) == (1, torch.float32, x.device)):
        return
    factors = take_factors(graph, layers[0], node)
    codes = quantizers.before(node, x, torch.float8_e4m3fn, fp8_scale=scale).kwargs["out"]
    layer = Node(steps.fp8_linear, (_with_rows_of(codes, x), scale, weight, bias, x.dtype), results=layers[0].results)
    graph.replace(layers[0], layer, *(fp8_term(layer, *factors) if factors else ()))


def _fuse_integer(graph: Graph, node: Node, quantizers: _Quantizers, x: View, layer: dict[str, Any]) -> None:
    form = layer["weight"].buffer.quantized
    factors = take_factors(graph, node, node) if takes_low_rank(form.layout) else None
    made = quantizers.before(node, x, torch.int8, group_size=form.rotation).kwargs
    codes, scales = _with_rows_of(made["out"], x), _with_rows_of(made["row_scales"], x)
    layer = layer | {"x": codes, "x_scales": scales, "rotation": form.rotation}
    if factors is None:
        graph.replace(node, Node.flexible(steps.linear, **layer))
        return
    up, down = factors
    hidden = View.new((*x.shape[:-1], down.shape[0]), x.dtype, x.device)
    graph.replace(
        node,
        Node(steps.low_rank_input, (codes, scales, form.rotation, down), results=[hidden]),
        Node.flexible(steps.linear, frozenset({"LoRA in the epilogue"}), hidden=hidden, up=up, **layer),
    )


def _fuse_linear(graph: Graph, node: Node, quantizers: _Quantizers) -> None:
    x, weight, bias = arguments_of(node, input=None, weight=None, bias=None)
    (out,), form = node.targets, weight.buffer.quantized
    if (
        x.buffer.quantized
        or len(weight.shape) != 2
        or not (out.numel and out.is_contiguous and x.dtype == out.dtype in FLOATS)
    ):
        return
    if bias is not None and (bias.shape != weight.shape[:1] or bias.buffer.quantized or bias.dtype != x.dtype):
        return
    layer = {"weight": weight, "bias": bias, "out": out}
    if form is None and weight.dtype == x.dtype:
        graph.replace(node, Node.flexible(steps.linear, x=x, **layer))
    elif form is not None and 0 < (form.rotation or 0) <= MAX_NATIVE_GROUP and has_vectors(x):
        _fuse_integer(graph, node, quantizers, x, layer)


def fuse_prologues(graph: Graph) -> None:
    quantizers = _Quantizers(graph)
    for node in graph:
        if node.op is functional.linear and has_fused_kernels(node.targets[0].device):
            _fuse_linear(graph, node, quantizers)
        elif isinstance(node.op, steps.Quantize) and has_fused_kernels(node.targets[0].device):
            _fuse_fp8(graph, node, quantizers)


def _with_epilogue(graph: Graph, node: Node, y: View, residual: View) -> Node | None:
    layer, out, gate = graph.producer(y, node), node.kwargs["out"], node.kwargs.get("scale")
    if layer is None or layer.op is not steps.linear or "residual" in layer.kwargs or residual.is_broadcast:
        return None
    if not (
        is_reshaped(y, layer.kwargs["out"]) and graph.is_only_for(y.buffer, node) and residual.buffer is not y.buffer
    ):
        return None
    inputs = {
        name: _with_rows_of(layer.kwargs[name], y) for name in ("x", "x_scales", "hidden") if name in layer.kwargs
    }
    if not all(view and view.buffer is not out.buffer for view in inputs.values()):
        return None
    terms = {"residual": residual, "out": out} | ({"gate": gate} if gate else {})
    batches = as_batches(views_of(inputs | terms))
    if batches is None:
        return None
    batch, tokens, _ = batches[0].shape
    if (batch > 1 and tokens < MIN_ROWS_OF_A_GEMM) or (gate and tokens > 1 and batches[-1].strides[1]):
        return None
    fusion = "gate + residual in the epilogue" if gate else "residual in the epilogue"
    return Node.flexible(steps.linear, layer.fusions | {fusion}, **layer.kwargs | inputs | terms)


def _with_gelu(graph: Graph, node: Node) -> Node | None:
    """cuBLAS has the tanh form as an epilogue, after a bias."""
    y, out = node.kwargs["x"], node.kwargs["out"]
    layer = graph.producer(y, node)
    if layer is None or layer.op is not steps.linear or layer.kwargs.keys() != {"x", "weight", "bias", "out"}:
        return None
    x, weight, bias = (layer.kwargs[name] for name in ("x", "weight", "bias"))
    is_whole = is_reshaped(y, layer.kwargs["out"]) and is_reshaped(out, y) and graph.is_only_for(y.buffer, node)
    is_fresh = graph.is_private(out.buffer) and graph.writers(out.buffer) == [node]
    rows, result = (
        x.reshape((x.numel // x.shape[-1], x.shape[-1])),
        out.reshape((out.numel // out.shape[-1], out.shape[-1])),
    )
    if not (is_whole and is_fresh and bias and rows and steps.has_gelu_epilogue(out.device, out.dtype)):
        return None
    return Node(steps.linear_gelu, (rows, weight, bias), results=[result], fusions=frozenset({"GELU in the epilogue"}))


def fuse_epilogues(graph: Graph) -> None:
    for node in graph:
        given = node.kwargs
        is_gelu = given.keys() == {"x", "activation", "out"} and given["activation"] == "gelu_tanh"
        if node.op is FUSED_ROWWISE and is_gelu and (activated := _with_gelu(graph, node)):
            graph.replace(node, activated)
        if node.op is FUSED_ROWWISE and given.keys() - {"scale"} == {"x", "shift", "out"}:
            orders = [(given["x"], given["shift"]), *[(given["shift"], given["x"])] * ("scale" not in given)]
            if fused := next(filter(None, (_with_epilogue(graph, node, *order) for order in orders)), None):
                graph.replace(node, fused)
                graph.remove_dead_nodes()
