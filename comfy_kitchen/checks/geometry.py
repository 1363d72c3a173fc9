"""Cases of the mesh ops. Their coordinates are always float32."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from comfy_kitchen.checks.case import Case, Inputs, eager


def bvh(inputs: Inputs) -> Iterator[Case]:
    triangles = inputs.floats(300, 1, 3, dtype=torch.float32) + inputs.floats(300, 3, 3, std=0.3, dtype=torch.float32)
    points, directions = inputs.floats(2, 200, 3, dtype=torch.float32)
    bvh = eager("mesh_bvh", triangles)
    # A GPU may round a centre into the next cell, which gives another tree that is as good.
    yield Case("mesh_bvh", (triangles,), decode=lambda *tree: eager("closest_point_on_mesh", tree, points), limit=1e-4)
    yield Case("closest_point_on_mesh", (bvh, points, 0.5), limit=1e-4)
    yield Case("closest_hit_on_mesh", (bvh, points, directions, 0.1, 2.0, True), limit=1e-4)


def cuts(inputs: Inputs) -> Iterator[Case]:
    """Two tori, one with the source and one with the sink. All the edges between them hold less than one within."""
    nodes = inputs.order(1152).view(2, 8, 8, 9)  # more than one block takes
    around = [nodes.roll(step, axis) for axis in (1, 2, 3) for step in (1, -1)]
    nbr = torch.stack([nodes.flip(0), *around], 4).flatten(0, 3)[nodes.flatten().argsort()]
    cap = torch.ones_like(nbr, dtype=torch.float32)
    cap[:, 0] = 0.001
    every = nodes.flatten().sort().values
    for label, size in (("64 bits", 3), ("128 bits", 1e15), ("384 bits", 1e38)):
        s_cap, t_cap = (torch.isin(every, ends).float() * size for ends in (nodes[0, 0, 0], nodes[1, 1:]))
        yield Case("min_cut", (nbr, cap, s_cap, t_cap), label=label, limit=0, known=torch.isin(every, nodes[0]))


def tetrahedra(inputs: Inputs) -> Iterator[Case]:
    # Copies of points are so close that signs are decided in integers.
    yield Case("delaunay3d", (inputs.floats(10, 3, dtype=torch.float32).repeat(3, 1),), limit=0)


def graphs(inputs: Inputs) -> Iterator[Case]:
    yield Case("connected_components", (inputs.order(4000).view(-1, 2) % 1700, 1800), limit=0)
    faces = inputs.order(50)[torch.arange(400, device="cpu")[:, None] * 7 % 47 + inputs.order(3)]
    faces[::2, 0] = 50 + inputs.order(200) % 10
    vertices, positions = inputs.floats(60, 3, dtype=torch.float32), inputs.floats(400, 3, dtype=torch.float32)
    yield Case("edge_collapse_checks", (vertices, faces, faces[:, :2].long(), positions, 0.2))
