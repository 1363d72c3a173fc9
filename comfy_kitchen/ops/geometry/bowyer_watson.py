"""Delaunay tetrahedra by Bowyer and Watson's insertion, of many points at a time.

A point's cavity is all tetrahedra whose spheres hold it. Points whose cavities do not touch go in together.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.ops.geometry.predicates import face_sides, is_in_sphere

_NOBODY = 2**31 - 1


class _Walls(NamedTuple):
    """The faces around cavities: whose each is, the tetrahedron within, and its corner opposite the face."""

    owner: Tensor
    tet: Tensor
    corner: Tensor


def enclosure(vertices: Tensor) -> Tensor:
    """The tetrahedron of the last four vertices, whose volume is negative in their own order."""
    return len(vertices) - torch.tensor([4, 3, 1, 2], device=vertices.device)


class Tetrahedra:
    """Starts as the one tetrahedron of the last four `vertices`, which encloses the others."""

    def __init__(self, vertices: Tensor) -> None:
        self._vertices, self._corners = vertices, enclosure(vertices)[None]
        self._neighbors = torch.full_like(self._corners, -1)
        self._owner = self._corners.new_full((1,), _NOBODY)
        self._tet_at = self._corners.new_zeros(len(vertices))
        self._free = self._corners.new_empty(0)

    def tables(self) -> tuple[Tensor, Tensor]:
        """The corners and neighbors, with -1 as the corners of unused rows."""
        return self._corners.index_fill(0, self._free, -1), self._neighbors

    def insert(self, points: Tensor, nearby: Tensor) -> Tensor:
        """Says which went in; the first always does. `nearby` are vertices that are in already."""
        wins = torch.ones_like(points, dtype=torch.bool)
        cavities, walls = self._dig(points, self._locate(points, self._tet_at[nearby]), wins)
        owners, outside = self._owner[cavities], self._neighbors[walls.tet, walls.corner]
        rivals = self._owner[outside].where(outside >= 0, _NOBODY)
        wins[walls.owner.maximum(rivals)[rivals != _NOBODY]] = False
        self._owner[cavities] = _NOBODY
        self._free = torch.cat([cavities[wins[owners]].unique(), self._free])
        kept = wins[walls.owner].nonzero()[:, 0]
        self._fill(points, _Walls(*(field[kept] for field in walls)), outside[kept])
        return wins

    def _locate(self, points: Tensor, tets: Tensor) -> Tensor:
        """Such a walk never circles among Delaunay tetrahedra."""
        walking = torch.arange(len(points), device=points.device)
        while len(walking):
            side, corner = face_sides(self._vertices, self._corners[tets[walking]], points[walking]).min(0)
            walking, corner = walking[side < 0], corner[side < 0]
            tets[walking] = self._neighbors[tets[walking], corner]
        return tets

    def _dig(self, points: Tensor, tets: Tensor, wins: Tensor) -> tuple[Tensor, _Walls]:
        """A tetrahedron goes to the first point that claims it, and the others lose."""
        owners, cavities, walls = torch.arange(len(points), device=points.device), [], []
        while len(tets):
            before = self._owner[tets]
            after = self._owner.scatter_reduce_(0, tets, owners, "amin")[tets]
            wins[torch.cat([owners[owners != after], before[(before != after) & (before != _NOBODY)]])] = False
            cavities.append(tets)
            tets = tets[wins[owners]].unique()
            owners, beyond = self._owner[tets], self._neighbors[tets]
            row, corner = ((beyond < 0) | (self._owner[beyond] != owners[:, None])).nonzero().unbind(1)
            owners, beyond = owners[row], beyond[row, corner]
            goes_on = (beyond >= 0) & is_in_sphere(
                self._vertices, self._corners[beyond.where(beyond >= 0, tets[row])], points[owners]
            )
            walls.append(torch.stack([owners, tets[row], corner])[:, ~goes_on])
            owners, tets = owners[goes_on], beyond[goes_on]
        return torch.cat(cavities), _Walls(*torch.cat(walls, 1))

    def _take_places(self, count: int) -> Tensor:
        if (lacking := count - len(self._free)) > 0:
            size, more = len(self._owner), max(lacking, len(self._owner) // 4)
            self._free = torch.cat([self._free, torch.arange(size, size + more, device=self._free.device)])
            self._corners, self._neighbors, self._owner = (
                torch.cat([table, table.new_full((more, *table.shape[1:]), _NOBODY)])
                for table in (self._corners, self._neighbors, self._owner)
            )
        places, self._free = self._free[:count], self._free[count:]
        return places

    def _fill(self, points: Tensor, walls: _Walls, outside: Tensor) -> None:
        """Joins each wall to its point."""
        places, is_inner = self._take_places(len(outside)), outside >= 0
        back = (self._neighbors[outside] == walls.tet[:, None]).byte().argmax(1)
        corners = self._corners[walls.tet].scatter_(1, walls.corner[:, None], points[walls.owner, None])
        # Two new tetrahedra meet over each edge of a wall. An edge is opposite the wall's third corner.
        thirds = walls.corner[:, None] ^ torch.arange(1, 4, device=points.device)
        ends = corners.gather(1, thirds.roll(1, 1)), corners.gather(1, thirds.roll(2, 1))
        edges = (walls.owner[:, None] * len(self._vertices) + torch.minimum(*ends)) * len(
            self._vertices
        ) + torch.maximum(*ends)
        pairs = edges.flatten().argsort().view(-1, 2)
        self._corners[places] = corners
        self._neighbors[places[pairs // 3], thirds.flatten()[pairs]] = places[pairs.flip(1) // 3]
        self._neighbors[places, walls.corner] = outside
        self._neighbors[outside[is_inner], back[is_inner]] = places[is_inner]
        self._tet_at.scatter_reduce_(0, corners.flatten(), places.repeat_interleave(4), "amin", include_self=False)
