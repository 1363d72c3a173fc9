"""The bindings of csrc/geometry/."""

from typing import Protocol

from torch import Tensor


class GeometryKernels(Protocol):
    """Meshes, their BVH, and graphs."""

    def morton_codes(self, points: Tensor, bounds: Tensor, codes: Tensor, bits: int, /) -> None:
        """`bounds` is a zeroed int32 workspace."""

    def link_bvh(self, keys: Tensor, pyramid: Tensor, child: Tensor, box: Tensor, /) -> None:
        """The inner nodes over sorted, distinct keys."""

    def closest_point(
        self,
        triangles: Tensor,
        index: Tensor,
        child: Tensor,
        box: Tensor,
        points: Tensor,
        order: Tensor | None,
        max_dist: float,
        distance: Tensor,
        nearest: Tensor,
        found: Tensor,
        /,
    ) -> None:
        """The nearest point of the mesh, for each of `points`."""

    def closest_hit(
        self,
        triangles: Tensor,
        index: Tensor,
        child: Tensor,
        box: Tensor,
        origins: Tensor,
        directions: Tensor,
        tmin: float,
        tmax: float,
        cull_backface: bool,
        t: Tensor,
        found: Tensor,
        /,
    ) -> None:
        """Each ray's first hit."""

    def insert_points(
        self,
        vertices: Tensor,
        waiting: Tensor,
        corners: Tensor,
        neighbors: Tensor,
        claims: Tensor,
        used: Tensor,
        tet_at: Tensor,
        pyramid: Tensor,
        cavities: Tensor,
        staged: Tensor,
        slots: Tensor,
        rounds: int,
        /,
    ) -> None:
        """Adds some of `waiting` to Delaunay tetrahedra. `claims` and the last three tensors are workspaces."""

    def connected_components(self, edges: Tensor, parents: Tensor, labels: Tensor, /) -> None:
        """`parents` is a workspace."""

    def add_capacities(self, amounts: Tensor, values: Tensor, rows: Tensor, unit: int, infinity: int, /) -> None:
        """Adds `values / 2**unit` to those rows of `amounts`, each in fixed point. Infinity counts as `2**infinity`."""

    def global_relabel(
        self,
        balance: Tensor,
        offsets: Tensor,
        arcs: Tensor,
        residual: Tensor,
        height: Tensor,
        queues: Tensor,
        progress: Tensor,
        length: int,
        first: int,
        end: int,
        negligible: int,
        /,
    ) -> None:
        """Some of the steps from `first` to `end` of a search from the sink. `progress` is zeroed before step 0."""

    def push_relabel(
        self,
        balance: Tensor,
        offsets: Tensor,
        arcs: Tensor,
        residual: Tensor,
        height: Tensor,
        queues: Tensor,
        progress: Tensor,
        length: int,
        first: int,
        end: int,
        inflow: Tensor,
        raised: Tensor,
        is_queued: Tensor,
        /,
    ) -> None:
        """The same for steps that push. `inflow` and `is_queued` are zero before and after."""

    def count_corners(self, faces: Tensor, tickets: Tensor, counts: Tensor, /) -> None:
        """Adds the number of corners at vertex `v` to `counts[v + 1]`."""

    def sort_adjacency(
        self,
        faces: Tensor,
        tickets: Tensor,
        offsets: Tensor,
        opposite_edges: Tensor,
        neighbors: Tensor,
        unsorted: Tensor,
        /,
    ) -> None:
        """Fills the vertex-face adjacency. `unsorted` is a workspace."""

    def edge_collapse_checks(
        self,
        offsets: Tensor,
        opposite_edges: Tensor,
        neighbors: Tensor,
        vertices: Tensor,
        edges: Tensor,
        positions: Tensor,
        cos_threshold: float,
        flips: Tensor,
        skinny: Tensor,
        link_ok: Tensor,
        /,
    ) -> None:
        """What collapsing each edge would do to the faces around it."""
