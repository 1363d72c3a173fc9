"""Drives the kernels of Bowyer and Watson's insertion, and gives them more room whenever they lack it."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_kitchen.ops.geometry.arguments import MAX_COUNT
from comfy_kitchen.ops.geometry.bowyer_watson import enclosure
from comfy_kitchen.runtime.explain import Planner
from comfy_kitchen.runtime.kernels import Kernels

# The kernels take coordinates as integers of this many bits and a sign.
COORDINATE_BITS = 61
# Between two looks at the progress, each of which waits for the GPU.
_ROUNDS = 16
# Scattered points make 6.8 tetrahedra each, and their cavities have 27 walls on average.
_TETS_PER_POINT, _LEAST_ROOM = 8, 256
# Of all cavities of a round, unless one alone has more. That is 75 MB.
_MOST_WALLS = 2**21
_MOST_SLOTS = 2**13


def insert_in_rounds(kernels: Kernels, vertices: Tensor) -> tuple[Tensor, Tensor] | None:
    """The corners and neighbors, with -1 as the first corner of unused rows. None if two vertices coincide.

    `vertices` are multiples of 2^-61 between -1 and 1, along a Morton curve. The last four enclose the others.
    """
    count, device = len(vertices) - 4, vertices.device
    whole = (vertices * 2.0**COORDINATE_BITS).long()
    waiting = torch.randperm(count, generator=torch.Generator(device).manual_seed(0), dtype=torch.int32, device=device)
    # The corners and the neighbors, of which `used` rows have been handed out.
    tables, used = waiting.new_full((2, _TETS_PER_POINT * (count + 4), 4), -1), whole.new_ones(1)
    tables[0, 0] = enclosure(vertices)
    # A tetrahedron at each vertex that is in. For the others, minus the room that their cavity is known to exceed.
    tet_at = waiting.new_full((count + 4,), -1)
    tet_at[count:] = 0
    # A binary tree over the vertices, as a heap. Each node names one below it that is in, where a walk can start.
    pyramid = waiting.new_full((2 << (count + 3).bit_length(),), -1)
    pyramid[1] = count
    inserted, exceeded = 0, 0
    while len(waiting):
        capacity, room = tables.shape[1], min(max(_LEAST_ROOM, 4 * exceeded), MAX_COUNT)
        # The number of cavities that fit side by side grows with the mesh.
        slots = min(len(waiting), 6 * inserted // _ROUNDS + 16, _MOST_SLOTS, max(1, _MOST_WALLS // room))
        new = waiting.new_empty
        workspaces = new(slots, room), new(slots, room, 8), new(slots, 4)
        kernels.insert_points(
            whole, waiting, tables[0], tables[1], new(capacity), used, tet_at, pyramid, *workspaces, _ROUNDS
        )
        if isinstance(kernels, Planner):
            break
        states = tet_at[waiting]
        wanted, exceeded = torch.cat([used, -states.amin(0, keepdim=True)]).tolist()
        if exceeded == MAX_COUNT:
            return None
        inserted = len(waiting) - len(waiting := waiting[states < 0])
        if wanted > capacity:
            if capacity == MAX_COUNT:
                raise ValueError("points: make more tetrahedra than int32 can number")
            tables = torch.nn.functional.pad(tables, (0, 0, 0, min(capacity, MAX_COUNT - capacity)), value=-1)
            used.fill_(capacity)
    return tables[0], tables[1]
