"""Connected components and Delaunay tetrahedra."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.targets import laid_out, layouts

import comfy_kitchen as ck

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@given(
    nodes=st.integers(0, 400),
    density=st.sampled_from([0, 0.4, 3]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    layout=layouts,
)
def test_components(tiered, nodes, density, dtype, layout):
    edges = torch.randint(max(1, nodes), (int(nodes * density), 2), dtype=dtype)
    groups = [{node} for node in range(nodes)]
    for a, b in edges.tolist():
        joined = groups[a] | groups[b]
        for node in joined:
            groups[node] = joined
    labels = tiered.call("connected_components", laid_out(edges.to(tiered.device), layout), nodes)
    assert (labels.dtype, labels.tolist()) == (torch.int64, [min(group) for group in groups])


@pytest.mark.parametrize("order", [torch.arange, torch.randperm, lambda count: torch.arange(count).flip(0)])
def test_a_long_path_is_one_component(tiered, order):
    assert not tiered.call("connected_components", order(100_000).unfold(0, 2, 1).to(tiered.device), 100_000).any()


def test_the_kernel_passes_over_nodes_out_of_range(emulated):
    labels = torch.empty(4).long()
    emulated("RDNA3").connected_components(torch.tensor([[0, 4], [-1, 1], [3, 2], [2**32, 1]]), labels.int(), labels)
    assert labels.tolist() == [0, 1, 2, 2]


def determinant(rows):
    if len(rows) == 1:
        return rows[0][0]
    return sum(
        (-1) ** i * row[0] * determinant([other[1:] for other in rows[:i] + rows[i + 1 :]])
        for i, row in enumerate(rows)
    )


def grid(side):
    return torch.cartesian_prod(*[torch.arange(float(side))] * 3)


CLOUDS = {
    "one": lambda: torch.zeros(1, 3),
    "random": lambda: torch.randn(150, 3, dtype=torch.float64),
    "grid": lambda: grid(5),
    "distant grid": lambda: grid(4) + 1e6,
    "plane": lambda: grid(8)[::8],
    "line": lambda: grid(20)[:20],
    "sphere": lambda: torch.nn.functional.normalize(torch.randn(100, 3, dtype=torch.float64)),
    "cluster": lambda: torch.cat([torch.rand(50, 3), torch.rand(50, 3) * 1e-7]),
    "duplicates": lambda: grid(3).repeat(3, 1),
    "huge": lambda: torch.randn(30, 3, dtype=torch.float64) * 1e100,
}


@on_each_device
@pytest.mark.parametrize("cloud", CLOUDS)
def test_tetrahedra_are_delaunay_in_exact_arithmetic(device, cloud):
    points, state = CLOUDS[cloud]().to(device), torch.get_rng_state()
    vertices, tets, neighbors = result = ck.delaunay3d(points)
    assert [(item.dtype, item.device) for item in result] == [
        (dtype, points.device) for dtype in (torch.float64, torch.int32, torch.int32)
    ]
    assert torch.equal(torch.get_rng_state(), state)
    assert (vertices[:-4] - points).abs().max() <= 1e-10 * max(3**0.5 * points.abs().max(), 1e-12)
    assert (len(tets.unique()), (neighbors < 0).sum()) == (len(points) + 4, 4)
    exact, tets = [[int(Fraction(x) * 2**200) for x in row] for row in vertices.tolist()], tets.tolist()

    def spokes(indices, center):
        return [[a - b for a, b in zip(exact[index], exact[center], strict=True)] for index in indices]

    volumes = [determinant(spokes(tet[1:], tet[0])) for tet in tets]
    assert min(volumes) > 0
    assert sum(volumes) == abs(determinant(spokes([-3, -2, -1], -4)))
    for tet, around in zip(tets, neighbors.tolist(), strict=True):
        for corner, other in ((corner, tets[other]) for corner, other in zip(tet, around, strict=True) if other >= 0):
            assert set(tet) - set(other) == {corner}
            assert determinant([[*row, sum(x * x for x in row)] for row in spokes(tet, *(set(other) - set(tet)))]) >= 0


@settings(max_examples=3)
@given(layout=layouts)
def test_tetrahedra_are_reproducible(layout):
    torch.testing.assert_close(ck.delaunay3d(grid(3)), ck.delaunay3d(laid_out(grid(3), layout)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "points", [torch.ones(0, 3), torch.ones(4, 2), torch.full((4, 3), math.nan), torch.full((1, 3), math.inf)]
)
def test_delaunay_refuses_by_name(points):
    with pytest.raises(ValueError, match=r"^points: "):
        ck.delaunay3d(points)
