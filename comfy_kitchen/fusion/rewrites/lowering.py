"""Gives each fused step the ranks and the order of arguments that its op takes."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from comfy_kitchen.fusion import steps
from comfy_kitchen.fusion.graph import Graph, Node
from comfy_kitchen.fusion.host import Uncapturable
from comfy_kitchen.fusion.rewrites.matching import MIN_ROWS_OF_A_GEMM, are_alike, has_fused_kernels
from comfy_kitchen.fusion.rewrites.rowwise import describe
from comfy_kitchen.fusion.views import One, View, as_batches
from comfy_kitchen.ops.rowwise.fused import FUSED_ROWWISE
from comfy_kitchen.ops.rowwise.norm_rope import NORM_ROPE

_TERMS = {"multiplier", "weight", "bias", "scale", "shift", "table"}
_LINEAR_ROWS = ("x", "x_scales", "hidden", "residual", "gate", "out")


def _in_batches(node: Node, names: list[str], min_tokens: int = 1) -> tuple[list[Node], dict[str, Any], list[Node]]:
    """The node's arguments with those views as (batch, tokens, columns), and the copies before and after it."""
    views, before, after = {name: node.kwargs[name] for name in names}, [], []
    batches = as_batches(list(views.values()))
    if batches is None or (batches[0].shape[0] > 1 and batches[0].shape[1] < min_tokens):
        for name, view in views.items():
            if not view.is_contiguous and name != "gate":
                views[name] = apart = View.new(view.shape, view.dtype, view.device)
                if view in node.writes and name in ("out", "row_scales"):
                    after.append(Node.flexible(steps.copy, x=apart, out=view))
                else:
                    before.append(Node.flexible(steps.copy, x=view, out=apart))
        batches = as_batches(list(views.values()))
    if batches is None:
        raise Uncapturable("a gate does not follow the rows of its layer")
    return before, node.kwargs | dict(zip(names, batches, strict=True)), after


def _as_call(node: Node, arguments: dict[str, Any], fusion: list[str]) -> Node:
    arguments = {name: item.unexpanded() if name in _TERMS else item for name, item in arguments.items()}
    writes = [arguments[name] for name in ("out", "row_scales") if name in arguments]
    fusions = node.fusions | ({" + ".join(fusion)} if len(fusion) > 1 else set())
    return Node(steps.Resolved(node.op), node.op.bind(**arguments), writes=writes, fusions=fusions)


def _rowwise(graph: Graph, node: Node) -> list[Node]:
    names = [name for name, item in node.kwargs.items() if isinstance(item, View) and name != "fp8_scale"]
    before, arguments, after = _in_batches(node, names)
    rotation = ["rotation"] * (arguments.get("group_size", 1) > 1)
    quantizer = {torch.int8: [*rotation, "INT8"], torch.float8_e4m3fn: ["FP8"]}.get(arguments["out"].dtype, [])
    return [*before, _as_call(node, arguments, describe(node.kwargs) + quantizer), *after]


def _norm_rope(graph: Graph, node: Node) -> list[Node]:
    norm = "norm across heads" if node.kwargs.get("across_heads") else "QK norm"
    is_part = not node.kwargs["out"].covers_buffer
    fusion = [norm] * ("norm" in node.kwargs) + ["RoPE"] * ("table" in node.kwargs) + ["cat"] * is_part
    return [_as_call(node, node.kwargs, fusion)]


def _linear(graph: Graph, node: Node) -> list[Node]:
    given, out = node.kwargs, node.kwargs["out"]
    # Allocating its own result spares an op the checks of `out`.
    is_fresh = (
        out.covers_buffer and out.is_contiguous and graph.is_private(out.buffer) and graph.writers(out.buffer) == [node]
    )
    if is_fresh and not given.keys() & {"x_scales", "residual"}:
        return [
            Node(functional.linear, (given["x"], given["weight"], given["bias"]), results=[out], fusions=node.fusions)
        ]
    before, arguments, after = _in_batches(node, [name for name in _LINEAR_ROWS if name in given], MIN_ROWS_OF_A_GEMM)
    (batch, tokens, columns), gate = arguments["out"].shape, arguments.get("gate")
    if gate is not None and tokens > 1 and gate.strides[1]:
        raise Uncapturable("a gate does not follow the rows of its layer")
    if gate is not None:
        arguments["gate"] = replace(gate, shape=(batch, columns), strides=(gate.strides[0], 1))
        arguments["gate"] = arguments["gate"] if batch > 1 else arguments["gate"].unexpanded()
    elif "residual" in given:
        arguments["gate"] = One(out.dtype, out.device)
    op, target, results = steps.linear_by_batch if batch > 1 else steps.linear, arguments["out"], []
    if is_fresh and batch == 1:
        results, arguments["out"] = [target], None
    args = tuple((arguments | {"dtype": out.dtype}).get(name) for name in inspect.signature(op).parameters)
    return [
        *before,
        Node(op, args, results=[*results], writes=[] if results else [target], fusions=node.fusions),
        *after,
    ]


def _copy(graph: Graph, node: Node) -> list[Node]:
    """Torch copies rows with gaps an element at a time, which takes twice as long."""
    x, out = node.kwargs["x"], node.kwargs["out"]
    order = [*sorted(range(len(out.shape) - 1), key=lambda axis: -out.strides[axis]), len(out.shape) - 1]
    batches = as_batches([x.permute(order), out.permute(order)]) if are_alike(out, x) else None
    if batches is None or not has_fused_kernels(out.device):
        return [node]
    return [_as_call(Node(FUSED_ROWWISE), {"x": batches[0], "out": batches[1]}, [])]


_LOWERINGS = {FUSED_ROWWISE: _rowwise, NORM_ROPE: _norm_rope, steps.linear: _linear, steps.copy: _copy}


def lower(graph: Graph) -> None:
    for node in graph:
        if node.is_flexible and node.op in _LOWERINGS:
            graph.replace(node, *_LOWERINGS[node.op](graph, node))
        elif isinstance(node.op, steps.Attention) and node.op.kernel != "exact":
            node.fusions |= {f"{node.op.kernel} attention"}
