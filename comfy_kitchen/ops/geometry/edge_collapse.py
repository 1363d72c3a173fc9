"""What collapsing each edge of a mesh would do to the faces around it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.ops.common.chunking import rows_within
from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.geometry.arguments import MAX_COUNT, float32, indices, require_range
from comfy_kitchen.runtime import scratch
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import row_limits_rule

_LEAST_AREA, _EQUILATERAL = 1e-6, 2 * math.sqrt(3)
_FACE_BYTES, _LOW_WORD = 512, 2**32 - 1

Checks = tuple[Tensor, Tensor, Tensor]


def edge_collapse_checks(
    vertices: Tensor,
    faces: Tensor,
    edges: Tensor,
    positions: Tensor,
    cos_threshold: float = 0.0,
    *,
    backend: str | None = None,
) -> Checks:
    """What collapsing each edge alone would do to the faces around it.

    Args:
        vertices: float32 (V, 3).
        faces: int32 or int64 (F, 3).
        edges: int32 or int64 (E, 2).
        positions: float32 (E, 3): where both ends of each edge move.
        cos_threshold: A face flips if the cosine between its old and new normals is below this.

    Returns:
        How many moved faces flip, int32 (E,); their mean skinniness, float32 (E,), from 0 if equilateral to 1 if flat;
        and the link condition, bool (E,): whether the ends have no more common neighbors than common faces.
    """
    return _CHECKS(backend, vertices, faces, edges, positions, cos_threshold)


class _Adjacency(NamedTuple):
    """The vertex-face adjacency, in CSR form: what surrounds each vertex v."""

    offsets: Tensor
    corners: Tensor  # from `offsets[v]` on: where v is in the flattened faces
    links: Tensor  # from `2 * offsets[v]` on, ascending: v in the high word, and a neighbor in the low

    @staticmethod
    def of(faces: Tensor, count: int) -> _Adjacency:
        own, corners = faces.flatten().int().sort(stable=True)
        offsets = torch.searchsorted(own, torch.arange(count + 1, dtype=torch.int32, device=faces.device))
        links = faces.long() << 32 | torch.stack([faces.roll(1, 1), faces.roll(-1, 1)])
        return _Adjacency(offsets, corners, links.flatten().sort().values)


def _check(vertices: Tensor, faces: Tensor, edges: Tensor, positions: Tensor, cos_threshold: float) -> None:
    for name, tensor, columns in (("vertices", vertices, 3), ("faces", faces, 3), ("edges", edges, 2)):
        require_shape(name, tensor, (None, columns), ValueError)
        if tensor.numel() > MAX_COUNT:
            raise ValueError(f"{name}: must have fewer than 2^31 elements")
    require_shape("positions", positions, (len(edges), 3), ValueError)
    if not math.isfinite(cos_threshold):
        raise ValueError(f"cos_threshold: must be finite, not {cos_threshold}")


def _new_results(vertices: Tensor, faces: Tensor, edges: Tensor, *_: object) -> Checks:
    count, new = edges.shape[0], vertices.new_empty
    return new(count, dtype=torch.int32), new(count), new(count, dtype=torch.bool)


def _check_indices(vertices: Tensor, faces: Tensor, edges: Tensor) -> None:
    require_range("faces", faces, len(vertices))
    require_range("edges", edges, len(vertices))


def _expand(offsets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For every element of some ranges: the number of its range, and its place."""
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=owners.device) + (offsets + counts - counts.cumsum(0))[owners]


def _batches(work: Tensor) -> Iterator[slice]:
    _, sizes = ((work + 1).cumsum(0) // rows_within(scratch.scratch_bytes(), _FACE_BYTES)).unique_consecutive(
        return_counts=True
    )
    return itertools.starmap(slice, itertools.pairwise([0, *sizes.cumsum(0).tolist()]))


def _shape(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    normal = torch.linalg.cross(b - a, c - a)
    return normal, normal.norm(dim=1), ((b - a).square() + (c - b).square() + (a - c).square()).sum(1)


def _segment_sums(values: Tensor, owners: Tensor, lengths: Tensor) -> Tensor:
    """In one order, which index_add keeps only on a CPU. MPS has no segment_reduce."""
    if values.is_cuda:
        return torch.segment_reduce(values, "sum", lengths=lengths, initial=0)
    return values.new_zeros(len(lengths), device="cpu").index_add_(0, owners.cpu(), values.cpu()).to(values.device)


def _check_collapses(
    vertices: Tensor, faces: Tensor, edges: Tensor, positions: Tensor, cos_threshold: float, adjacency: _Adjacency
) -> Checks:
    ends, count = edges.flatten(), len(edges)
    end, places = _expand(adjacency.offsets[ends], adjacency.offsets[ends + 1] - adjacency.offsets[ends])
    edge, own, other_end, corners = end // 2, ends[end], ends[end ^ 1], adjacency.corners[places]
    after, before = (faces[corners // 3, (corners + step) % 3] for step in (1, 2))
    is_moved = (after != other_end) & (before != other_end) & (own != other_end)
    shared = edge[~is_moved].bincount(minlength=count) // 2

    edge, b, c = edge[is_moved], vertices[after[is_moved]], vertices[before[is_moved]]
    (old, old_area, old_sides), (new, area, sides) = (
        _shape(b, c, vertices[own[is_moved]]),
        _shape(b, c, positions[edge]),
    )
    has_normals = (old_area > _LEAST_AREA * old_sides) & (area > _LEAST_AREA * sides)
    flips = edge[has_normals & ((old * new).sum(1) < cos_threshold * old_area * area)].bincount(minlength=count)
    moved, skinny = edge.bincount(minlength=count), 1 - (_EQUILATERAL * area / sides.clamp_min(1e-20)).clamp_max(1)
    skinny = _segment_sums(skinny, edge, moved) / moved.clamp_min(1)

    neighbors = adjacency.links.view(-1, 2)[places] & _LOW_WORD
    is_third = (neighbors != own[:, None]) & (neighbors != other_end[:, None])
    of_each_end = (end[:, None] << 32 | neighbors)[is_third].unique_consecutive()
    of_edge, by_ends = (of_each_end >> 33 << 32 | of_each_end & _LOW_WORD).unique(return_counts=True)
    return flips, skinny, (of_edge[by_ends == 2] >> 32).bincount(minlength=count) <= shared


def _eager(vertices: Tensor, faces: Tensor, edges: Tensor, positions: Tensor, cos_threshold: float) -> Checks:
    _check_indices(vertices, faces, edges)
    adjacency, results, edges = _Adjacency.of(faces, len(vertices)), _new_results(vertices, faces, edges), edges.long()
    for some in _batches(adjacency.offsets.diff()[edges].sum(1)):
        for result, part in zip(
            results,
            _check_collapses(vertices, faces, edges[some], positions[some], cos_threshold, adjacency),
            strict=True,
        ):
            result[some] = part
    return results


def _native(
    kernels: Kernels, vertices: Tensor, faces: Tensor, edges: Tensor, positions: Tensor, cos_threshold: float
) -> Checks:
    vertices, faces, edges, positions = (tensor.contiguous() for tensor in (vertices, faces, edges, positions))
    # Allocated first, since the GPU stands idle after the check.
    counts = faces.new_zeros(len(vertices) + 1, dtype=torch.int32)
    tickets = faces.new_empty(faces.numel(), dtype=torch.int32)
    opposite_edges, neighbors, unsorted = tickets.new_empty(3, len(tickets), 2)
    flips, skinny, link_ok = _new_results(vertices, faces, edges)
    _check_indices(vertices, faces, edges)
    kernels.count_corners(faces, tickets, counts)
    offsets = counts.cumsum(0, dtype=torch.int32)
    kernels.sort_adjacency(faces, tickets, offsets, opposite_edges, neighbors, unsorted)
    kernels.edge_collapse_checks(
        offsets,
        opposite_edges,
        neighbors,
        vertices,
        edges,
        positions,
        cos_threshold,
        flips,
        skinny,
        link_ok.view(torch.uint8),
    )
    return flips, skinny, link_ok


_CHECKS = Op(
    edge_collapse_checks,
    family="geometry",
    schema="edge_collapse_checks(Tensor vertices, Tensor faces, Tensor edges, Tensor positions,"
    " float cos_threshold=0.0) -> (Tensor, Tensor, Tensor)",
    params={"vertices": float32(2), "faces": indices(2), "edges": indices(2), "positions": float32(2)},
    check=_check,
    eager=_eager,
    native=_native,
    native_rules=[row_limits_rule],
    fake=_new_results,
)
