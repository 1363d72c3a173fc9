"""What the queries of a BVH share: its arguments, and its traversal in PyTorch for the triangle of least cost."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from comfy_kitchen.constraints import ParamConstraint
from comfy_kitchen.ops.common.chunking import rows_within
from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.geometry.arguments import float32, require_range
from comfy_kitchen.ops.geometry.bvh import MeshBVH
from comfy_kitchen.runtime import devices, scratch

BVH_SCHEMA = "Tensor triangles, Tensor index, Tensor child, Tensor box"
_INT32 = ParamConstraint(frozenset({torch.int32}))
BVH_PARAMS = {"triangles": float32(3), "index": _INT32, "child": _INT32, "box": float32(2)}

# Takes the indices of queries, and for each a box (6) or a triangle (3, 3).
Cost = Callable[[Tensor, Tensor], Tensor]

_LEVELS, _BEAM, _PAIR_BYTES = 64, 4, 1024


def require_bvh(bvh: MeshBVH) -> MeshBVH:
    """Any sequence of its four tensors will do."""
    if not isinstance(bvh, (tuple, list)) or len(bvh) != len(MeshBVH._fields):
        raise TypeError(f"bvh: must be what mesh_bvh returns, not {type(bvh).__name__}")
    return bvh


def check_bvh(triangles: Tensor, index: Tensor, child: Tensor, box: Tensor) -> None:
    count = max(1, len(triangles))
    require_shape("bvh.triangles", triangles, (count, 3, 3), ValueError)
    require_shape("bvh.index", index, (count,), ValueError)
    require_shape("bvh.child", child, (count - 1, 2), ValueError)
    require_shape("bvh.box", box, (2 * count - 1, 6), ValueError)


def precise(values: Tensor) -> Tensor:
    return values.double() if devices.has_float64(values.device) else values


class Traversal:
    """`reach` gives the least that anything in a box can cost. `best` starts as the cost that is too high."""

    def __init__(self, bvh: MeshBVH, reach: Cost, cost: Cost, best: Tensor) -> None:
        require_range("bvh.child", bvh.child, len(bvh.box))
        self._bvh, self._reach, self._cost, self.best = bvh, reach, cost, best
        self.leaves = torch.full_like(best, -1, dtype=torch.int64)
        self._step = rows_within(scratch.scratch_bytes(), _PAIR_BYTES)

    def run(self, queries: Tensor, guess: bool) -> Tensor:
        """Gives the triangles' original indices, or -1. A `guess` pays where almost any triangle rules out most."""
        for some in queries.split(max(1, self._step // _BEAM)):
            if guess:
                self._guess(some)
            self._exhaust(some)
        return self._bvh.index[self.leaves].long().where(self.leaves >= 0, -1)

    def _try(self, queries: Tensor, leaves: Tensor) -> None:
        costs = self._cost(queries, precise(self._bvh.triangles[leaves]))
        is_better = costs < self.best[queries]
        queries, leaves, costs = queries[is_better], leaves[is_better], costs[is_better]
        is_best = costs == self.best.scatter_reduce_(0, queries, costs, "amin")[queries]
        self.leaves.scatter_reduce_(0, queries[is_best], leaves[is_best], "amin", include_self=False)

    def _guess(self, queries: Tensor) -> None:
        """Follows the few most promising nodes down to leaves."""
        inner, nodes = len(self._bvh.child), queries.new_zeros(len(queries), 1)
        reach = self._reach(queries[:, None], self._bvh.box[nodes])
        for _ in range(_LEVELS):
            if not (is_inner := nodes < inner).any():
                break
            nodes = self._bvh.child[nodes * is_inner].long().where(is_inner[..., None], nodes[..., None])
            reach = self._reach(queries[:, None, None], self._bvh.box[nodes])
            reach[..., 1].masked_fill_(~is_inner, math.inf)
            reach, kept = reach.flatten(1).topk(min(_BEAM, 2 * nodes.shape[1]), largest=False)
            nodes = nodes.flatten(1).gather(1, kept)
        is_wanted = (nodes >= inner) & reach.isfinite()
        self._try(queries[:, None].expand_as(nodes)[is_wanted], nodes[is_wanted] - inner)

    def _exhaust(self, queries: Tensor) -> None:
        """Level by level, but depth first among batches of pairs of a query and a node, which bounds the memory."""
        inner, batches = len(self._bvh.child), [(queries, torch.zeros_like(queries))]
        visits_left = len(queries) * len(self._bvh.box)
        while batches:
            queries, nodes = batches.pop()
            if (visits_left := visits_left - len(nodes)) < 0:
                raise ValueError("bvh.child: does not describe a tree")
            is_wanted = self._reach(queries, self._bvh.box[nodes]) < self.best[queries]
            leaves, forks = ((is_wanted & kind).nonzero()[:, 0] for kind in (nodes >= inner, nodes < inner))
            if len(leaves):
                self._try(queries[leaves], nodes[leaves] - inner)
            if len(forks):
                below = queries[forks].repeat_interleave(2), self._bvh.child[nodes[forks]].long().flatten()
                batches += zip(*(values.split(self._step) for values in below), strict=True)
