"""From a captured graph to one on fused kernels. A step that no rewrite knows stays as it was."""

from __future__ import annotations

from comfy_kitchen.fusion.graph import Graph
from comfy_kitchen.fusion.rewrites import layouts, linear, low_rank, lowering, norm_rope, rowwise


def rewrite(graph: Graph) -> None:
    for step in (
        layouts.put_attention_results_by_token,
        layouts.remove_copies,
        rowwise.fuse,
        norm_rope.fuse,
        linear.fuse_prologues,
        linear.fuse_epilogues,
        layouts.remove_concatenations,
        low_rank.add_as_residuals,
        lowering.lower,
    ):
        graph.remove_dead_nodes()
        step(graph)
