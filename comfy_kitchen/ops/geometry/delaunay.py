"""Delaunay tetrahedra of any points. SciPy's Qhull gives up or overlaps on grids, spheres and tight clusters."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.geometry.bowyer_watson import Tetrahedra
from comfy_kitchen.ops.geometry.bvh import morton_codes
from comfy_kitchen.ops.geometry.insertion_rounds import COORDINATE_BITS, insert_in_rounds
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op

_CORNERS = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
_JITTER, _ENCLOSURE = 1e-10, 20
_MAX_POINTS, _MAX_BATCH = 2**27, 1 << 15


def delaunay3d(points: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The Delaunay tetrahedra of some points and four far corners.

    Args:
        points: float32 or float64 (N, 3), finite, with N from 1 to 2^27.

    Returns:
        The vertices, float64 (N + 4, 3), each point moved by at most 1e-10 of their size; the tetrahedra, int32 (M, 4),
        of positive volume; and int32 (M, 4) with the neighbor opposite each corner, or -1. All are on the CPU if the
        device of `points` has no float64.
    """
    return _DELAUNAY(backend, points)


def _check(points: Tensor) -> None:
    require_shape("points", points, (None, 3), ValueError)
    if points.is_meta:
        raise ValueError("points: is on the meta device, but the number of tetrahedra depends on its values")
    if not 1 <= len(points) <= _MAX_POINTS:
        raise ValueError(f"points: must have from 1 to 2^27 rows, not {len(points)}")


def _vertices(points: Tensor, generator: torch.Generator) -> tuple[Tensor, float]:
    """The same bits on every device, and a power of two above them all."""
    least, largest = bounds = torch.stack(points.aminmax(dim=0)).cpu()
    size = bounds.abs().max().item()
    if not size < 1e150:
        raise ValueError("points: must be finite, and below 1e150")
    radius = (largest - least).norm().item() / 2
    jitter = _JITTER * max(radius, size, 1e-12)
    corners = (least + largest) / 2 + _ENCLOSURE * max(radius, 10 * jitter) * bounds.new_tensor(_CORNERS)
    # A little less, so that the roundings below stay within the bound.
    moves = jitter * bounds.new_empty(points.shape).uniform_(-0.999, 0.999, generator=generator)
    scale = math.ldexp(1, math.frexp(corners.abs().max().item())[1])
    step = math.ldexp(scale, -COORDINATE_BITS)
    vertices = torch.cat([points + moves.to(points.device), corners.to(points.device)])
    return vertices.div_(step).round_().mul_(step), scale


def _nearest_of(vertices: Tensor, points: Tensor, present: Tensor) -> Tensor:
    """The vertices are numbered along a Morton curve, so close numbers are mostly close."""
    around = torch.searchsorted(present, points)[:, None] + torch.arange(-4, 4, device=points.device)
    candidates = present[around.clamp_(0, len(present) - 1)]
    distances = (vertices[candidates] - vertices[points, None]).square_().sum(2)
    return candidates.gather(1, distances.argmin(1, keepdim=True))[:, 0]


def _triangulate(vertices: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
    mesh, batch = Tetrahedra(vertices), 1
    present, recent = waiting.new_tensor([len(waiting)]), waiting[:0]
    # A point's place in its batch and two vertices must fit one int64.
    most = min(_MAX_BATCH, 2**62 // len(vertices) ** 2)
    while len(waiting):
        points = waiting[:batch]
        wins = mesh.insert(points, _nearest_of(vertices, points, present))
        done, losers = points[wins], points[~wins]
        waiting = waiting[len(done) :]
        waiting[: len(losers)] = losers
        if 8 * len(recent := torch.cat([recent, done])) > len(present):
            present, recent = torch.cat([present, recent]).sort().values, recent[:0]
        # About half then go in. A small batch costs no more than one point.
        batch = min(most, 2 * len(done) + 16)
    return mesh.tables()


def _in_canonical_order(corners: Tensor, neighbors: Tensor, names: Tensor) -> tuple[Tensor, Tensor]:
    """Drops unused rows, renames the vertices, and leaves no trace of the order in which they went in."""
    rows = (corners[:, 0] >= 0).nonzero()[:, 0]
    tets = names.int()[corners[rows]]
    is_above = tets[:, :, None] > tets[:, None]
    ranks, inversions = is_above.sum(2, dtype=torch.uint8), is_above.triu().sum((1, 2), dtype=torch.uint8)
    # Corners ascend, but the last two change places where the volume would turn negative.
    places = (ranks ^ (ranks >> 1 & inversions[:, None])).long()
    tets, around = (torch.empty_like(table).scatter_(1, places, table) for table in (tets, neighbors[rows]))
    # A face has one tetrahedron on its positive side, so three corners tell all apart.
    order = tets[:, 2].argsort()
    order = order[(tets[:, 0].long() << 32 | tets[:, 1])[order].argsort(stable=True)]
    # The extra entry is for the neighbor -1.
    numbers = tets.new_full((len(corners) + 1,), -1)
    numbers[rows[order]] = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    return tets[order], numbers[around[order]]


def _home(points: Tensor) -> torch.device:
    return points.device if devices.has_float64(points.device) else torch.device("cpu")


def _delaunay(kernels: Kernels | None, points: Tensor) -> tuple[Tensor, ...]:
    """`kernels` is None for the PyTorch version, whose many small steps are quicker on the CPU."""
    generator, count, tables = torch.Generator("cpu").manual_seed(0), len(points), None
    given = points.detach().to("cpu" if kernels is None else points.device).double()
    # Two copies of a point get the same move once in 1e18 times. Then all are drawn again.
    while tables is None:
        vertices, scale = _vertices(given, generator)
        last = torch.arange(count, count + 4, device=given.device)
        order = torch.cat([morton_codes(vertices[:count], 21).argsort(stable=True), last])
        # A power of two is exact, and keeps fifth powers in range.
        scaled = vertices[order] / scale
        if kernels is None:
            tables = _triangulate(scaled, torch.randperm(count, generator=generator, device="cpu"))
        else:
            tables = insert_in_rounds(kernels, scaled)
    return tuple(table.to(_home(points)) for table in (vertices, *_in_canonical_order(*tables, order)))


def _new_results(points: Tensor) -> tuple[Tensor, ...]:
    count = torch.library.get_ctx().new_dynamic_size()
    tables = (points.new_empty(count, 4, dtype=torch.int32, device=_home(points)) for _ in range(2))
    return points.new_empty(points.shape[0] + 4, 3, dtype=torch.float64, device=_home(points)), *tables


_DELAUNAY = Op(
    delaunay3d,
    family="geometry",
    schema="delaunay3d(Tensor points) -> (Tensor, Tensor, Tensor)",
    params={"points": ParamConstraint(frozenset({torch.float32, torch.float64}), shape_rules=(ExactDims(2),))},
    check=_check,
    eager=partial(_delaunay, None),
    native=_delaunay,
    fake=_new_results,
)
