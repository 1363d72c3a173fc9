"""Delaunay tetrahedra."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.targets import laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen.ops.geometry import delaunay, insertion_rounds
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection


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


def assert_delaunay(vertices, tets, neighbors):
    assert (len(tets.unique()), (neighbors < 0).sum()) == (len(vertices), 4)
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


@pytest.mark.parametrize("cloud", CLOUDS)
def test_tetrahedra_are_delaunay_in_exact_arithmetic(tiered, cloud):
    points, state = CLOUDS[cloud]().to(tiered.device), torch.get_rng_state()
    vertices, _, _ = result = tiered.call("delaunay3d", points, kernel="bowyer_watson")
    assert [(item.dtype, item.device) for item in result] == [
        (dtype, points.device) for dtype in (torch.float64, torch.int32, torch.int32)
    ]
    assert torch.equal(torch.get_rng_state(), state)
    assert (vertices[:-4] - points).abs().max() <= 1e-10 * max(3**0.5 * points.abs().max(), 1e-12)
    assert_delaunay(*result)


@pytest.fixture(params=["RDNA3", "CDNA", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    """The extension module, and the device of its tensors."""
    if request.param == "cuda":
        return selection.module, "cuda"
    return request.getfixturevalue("emulated")(request.param), "cpu"


def assert_same_as_on_the_host(card, points):
    kernels, device = card
    got = OPS["delaunay3d"].native(kernels, points.to(device))
    torch.testing.assert_close(got, ck.delaunay3d(points.contiguous()), rtol=0, atol=0, check_device=False)


@settings(max_examples=5)
@given(
    clouds=st.lists(st.sampled_from(sorted(CLOUDS)), min_size=1, max_size=2),
    count=st.integers(1, 60),
    layout=layouts,
)
def test_the_kernels_give_the_bits_of_the_host(card, clouds, count, layout):
    points = torch.cat([CLOUDS[cloud]().double() for cloud in clouds])
    assert_same_as_on_the_host(card, laid_out(points[torch.randperm(len(points))[:count]], layout))


def skew_lines(count):
    """They make `count` squared tetrahedra."""
    along = torch.linspace(-1, 1, count)[:, None]
    return torch.cat([along * torch.tensor([1, 0, 0]), along * torch.tensor([0, 1, 0]) + torch.tensor([0, 0, 1])])


def test_cavities_and_tables_that_overflow_get_more_room(card, monkeypatch):
    for name, value in {"_TETS_PER_POINT": 1, "_LEAST_ROOM": 4, "_MOST_WALLS": 40}.items():
        monkeypatch.setattr(insertion_rounds, name, value)
    assert_same_as_on_the_host(card, skew_lines(20))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cloud",
    [
        lambda: torch.rand(10_000, 3),
        lambda: grid(16),
        lambda: skew_lines(200),
        lambda: torch.cat([torch.nn.functional.normalize(torch.randn(3000, 3)), torch.zeros(1, 3)]),
    ],
)
def test_many_points_at_once_give_the_bits_of_the_host(cloud):
    assert_same_as_on_the_host((selection.module, "cuda"), cloud())


def enclosed(lattice):
    """Unmoved, and so large that products of coordinates are rounded."""
    corners = 40 * torch.tensor([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])
    return torch.cat([lattice, corners]).double() * (2**46 - 12345) / 2**52


def test_the_kernels_break_exact_ties_alike_in_any_order(card, monkeypatch):
    (kernels, device), vertices, results = card, enclosed(grid(4)), []
    for most_slots in (1, 64):
        monkeypatch.setattr(insertion_rounds, "_MOST_SLOTS", most_slots)
        tables = insertion_rounds.insert_in_rounds(kernels, vertices.to(device))
        results.append(delaunay._in_canonical_order(*tables, torch.arange(len(vertices), device=device)))
    torch.testing.assert_close(*results)
    assert_delaunay(vertices, *results[0])


def test_vertices_that_coincide_are_drawn_again(card, monkeypatch):
    (kernels, device), draw = card, delaunay._vertices
    first = [(enclosed(torch.ones(2, 3)).to(device), 1.0)]
    monkeypatch.setattr(delaunay, "_vertices", lambda *arguments: first.pop() if first else draw(*arguments))
    assert_delaunay(*OPS["delaunay3d"].native(kernels, torch.ones(2, 3, device=device)))


@pytest.mark.parametrize(
    "points",
    [
        torch.ones(0, 3),
        torch.ones(4, 2),
        torch.full((4, 3), math.nan),
        torch.full((1, 3), math.inf),
        torch.ones(4, 3, device="meta"),
    ],
)
def test_delaunay_refuses_by_name(points):
    with pytest.raises(ValueError, match=r"^points: "):
        ck.delaunay3d(points)
