"""The BVH and its queries, against every triangle in float64, and edge collapses against loops."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.targets import assert_refused_by_name, assert_same_bits, laid_out, layouts, small_scratch

import comfy_kitchen as ck


def call(target, name, *arguments, **options):
    moved = [value.to(target.device) if torch.is_tensor(value) else value for value in arguments]
    result = target.call(name, *moved, **options)
    return result if name == "mesh_bvh" else [item.cpu() for item in result]


def soup(count, size=0.2):
    return torch.rand(count, 1, 3) * 2 - 1 + size * torch.randn(count, 3, 3)


def distances(points, triangles):
    """(points, triangles), by the normal, which float64 keeps well enough for any float32 triangle."""
    p, corners = points.double()[:, None, None], triangles.double()
    sides, offsets = corners.roll(-1, 1) - corners, p - corners
    shares = ((offsets * sides).sum(3) / sides.square().sum(2)).nan_to_num(0).clamp(0, 1)
    normals = torch.linalg.cross(sides[:, 0], sides[:, 1])[:, None]
    is_above = ((torch.linalg.cross(sides[None], offsets) * normals).sum(3) > 0).all(2)
    heights = (offsets * normals).sum(3)[..., 0].abs() / normals.norm(dim=2)[:, 0]
    return heights.where(is_above, (offsets - shares[..., None] * sides).norm(dim=3).amin(2))


def assert_nearest(target, triangles, points, max_dist=math.inf):
    distance, nearest, found = call(
        target, "closest_point_on_mesh", call(target, "mesh_bvh", triangles), points, max_dist
    )
    exact = (
        distances(points, triangles)
        .nan_to_num(math.inf, math.inf)
        .where(triangles.isfinite().flatten(1).all(1), math.inf)
    )
    least, hit = exact.amin(1), found >= 0
    assert torch.equal(hit, least < max_dist)
    close = {"rtol": 1e-6, "atol": 1e-6, "check_dtype": False}
    torch.testing.assert_close(distance, least.clamp_max(max_dist), **close)
    torch.testing.assert_close(exact[hit, found[hit]], least[hit], **close)
    torch.testing.assert_close((nearest - points).norm(dim=1)[hit], least[hit], **close)
    assert (distances(nearest, triangles)[hit, found[hit]] < 1e-6).all()
    assert_same_bits(nearest[~hit], points[~hit])


@settings(max_examples=15)
@given(
    count=st.integers(1, 300),
    queries=st.integers(0, 140),
    max_dist=st.sampled_from([math.inf, 0.2, 0, -1.0, 1e30]),
    layout=layouts,
)
def test_nearest_points(tiered, count, queries, max_dist, layout):
    assert_nearest(tiered, laid_out(soup(count), layout), laid_out(torch.randn(queries, 3), layout), max_dist)


@pytest.mark.parametrize("width", [1e-2, 3e-4, 1e-6, 0])
def test_slivers_lines_and_points(tiered, width):
    triangles = soup(60, 0.5)
    triangles[:, 2] = triangles[:, 0].lerp(triangles[:, 1], torch.rand(60, 1) * 2) + width * torch.randn(60, 3)
    triangles[:5], triangles[5:10, 1] = triangles[:5, :1].clone(), triangles[5:10, 0]
    beyond_tips = triangles[:, 0].lerp(triangles[:, 1], -0.01)
    assert_nearest(
        tiered, triangles, torch.cat([triangles.mean(1), triangles.mean(1) + 1e-3 * torch.randn(60, 3), beyond_tips])
    )


@pytest.mark.parametrize("count", [1, 3, 100])
def test_what_is_not_finite_is_never_found(tiered, count):
    triangles, points = soup(count), torch.randn(40, 3)
    triangles[0, 1, 2], triangles[count // 2, 0, 0], triangles[-1, 2, 1] = math.nan, math.inf, -math.inf
    points[3, 0], points[4, 1] = math.nan, math.inf
    assert_nearest(tiered, triangles, points)
    assert_hits(tiered, triangles, points, torch.cat([torch.zeros(1, 3), torch.randn(39, 3)]))


def test_a_bvh_deeper_than_the_kernels_stack(tiered):
    """Each triangle halves the cell of the last, and all are large, so that every level postpones a node."""
    axes = torch.eye(3).repeat(16, 1) * 0.5 ** (torch.arange(48) // 3)[:, None]
    turns = torch.linalg.qr(torch.randn(48, 3, 3)).Q * 4
    triangles = turns - (turns.amin(1, keepdim=True) + turns.amax(1, keepdim=True)) / 2 + axes[:, None]
    child, nodes, depth = ck.mesh_bvh(triangles).child, torch.zeros(1).int(), 0
    while len(nodes := nodes[nodes < 47]):
        nodes, depth = child[nodes].flatten(), depth + 1
    assert depth > 30
    assert_nearest(tiered, triangles, torch.randn(200, 3))


def test_many_queries_are_sorted_and_large_searches_split(tiered, monkeypatch):
    monkeypatch.setattr("comfy_kitchen.ops.geometry.closest_point._MANY_QUERIES", 10)
    with small_scratch(20_000):
        assert_nearest(tiered, soup(50), torch.randn(30, 3))
        assert_hits(tiered, soup(50), torch.randn(30, 3), torch.randn(30, 3))


@settings(max_examples=15)
@given(count=st.integers(1, 600), distinct=st.sampled_from([1, 5, 600]))
def test_the_bvh_holds_each_triangle_once_in_tight_boxes(tiered, count, distinct):
    given_triangles = soup(distinct)[torch.arange(count) % distinct]
    triangles, index, child, box = (part.cpu() for part in call(tiered, "mesh_bvh", given_triangles))
    assert sorted(index.tolist()) == list(range(count))
    assert sorted(child.flatten().tolist()) == list(range(1, 2 * count - 1))
    assert torch.equal(triangles, given_triangles[index])
    assert torch.equal(box[count - 1 :], torch.cat(triangles.aminmax(dim=1), 1))
    assert torch.equal(box[: count - 1], torch.cat([box[child, :3].amin(1), box[child, 3:].amax(1)], 1))


def assert_hits(target, triangles, origins, directions, tmin=0.0, tmax=math.inf, culls=False):
    t, found = call(
        target, "closest_hit_on_mesh", call(target, "mesh_bvh", triangles), origins, directions, tmin, tmax, culls
    )
    a, b, c = triangles.double().unbind(1)
    matrices = torch.stack(torch.broadcast_tensors(b - a, c - a, -directions.double()[:, None]), 3)
    u, v, exact = torch.linalg.solve_ex(matrices, (origins.double()[:, None] - a)[..., None])[0][..., 0].unbind(2)
    is_hit = (
        (u >= 0) & (v >= 0) & (u + v <= 1) & (exact > tmin) & (exact < tmax) & triangles.isfinite().flatten(1).all(1)
    )
    least, first = exact.where(is_hit & ((matrices.det() > 0) | (not culls)), tmax).min(1)
    assert torch.equal(found, first.where(least < tmax, -1))
    torch.testing.assert_close(t, least.float(), rtol=1e-4, atol=1e-5)


@settings(max_examples=15)
@given(
    count=st.integers(1, 200),
    span=st.sampled_from([(0.0, math.inf), (0.2, 0.9), (-math.inf, 5), (1, 0)]),
    culls=st.booleans(),
)
def test_rays(tiered, count, span, culls):
    directions = torch.randn(130, 3) * (torch.rand(130, 3) > 0.2)
    assert_hits(tiered, soup(count, 0.4), torch.randn(130, 3), directions, *span, culls)


def test_a_stored_bvh_may_lie_at_any_address(tiered):
    bvh, points = call(tiered, "mesh_bvh", soup(50)), torch.randn(20, 3)
    moved = type(bvh)(*(part.new_empty(part.numel() + 1)[1:].view_as(part).copy_(part) for part in bvh))
    for name, queries in (("closest_point_on_mesh", [points]), ("closest_hit_on_mesh", [points, -points])):
        for got, want in zip(call(tiered, name, moved, *queries), call(tiered, name, bvh, *queries), strict=True):
            assert_same_bits(got, want)


def sheet(side):
    cells = torch.arange(side * side).view(side, side)[:-1, :-1].reshape(-1, 1)
    return torch.cat([cells + torch.tensor(corners) for corners in ([0, 1, side + 1], [0, side + 1, side])])


@pytest.mark.parametrize("roughness", [0, 0.2])
def test_no_ray_slips_through_sides_or_corners(tiered, roughness):
    grid = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0), torch.zeros(1))
    triangles = (grid + roughness * torch.rand(144, 3))[sheet(12)]
    inner = triangles[((triangles[..., :2] > 0.5) & (triangles[..., :2] < 10.5)).flatten(1).all(1)]
    aims = torch.cat([inner[:, 0], inner[:, 0].lerp(inner[:, 1], 0.37), inner[:, 0].lerp(inner[:, 2], 0.5)])
    for origins in (aims + torch.tensor([0, 0, 7.0]), torch.tensor([5.3, 4.1, -9.7]).expand_as(aims)):
        t, _ = call(tiered, "closest_hit_on_mesh", call(tiered, "mesh_bvh", triangles), origins, aims - origins)
        torch.testing.assert_close(t, torch.ones_like(t))


@pytest.mark.parametrize("wrong", [0, 10**6, -5])
def test_a_damaged_bvh_ends(tiered, wrong):
    bvh = call(tiered, "mesh_bvh", soup(40))
    bvh.child.fill_(wrong)
    if tiered.is_native:
        assert len(call(tiered, "closest_point_on_mesh", bvh, torch.randn(5, 3))[0]) == 5
    else:
        with pytest.raises(ValueError, match=r"bvh\.child"):
            call(tiered, "closest_point_on_mesh", bvh, torch.randn(5, 3))


def collapse_by_loops(vertices, faces, edge, position, threshold):
    def shape(corners):
        normal = torch.linalg.cross(corners[1] - corners[0], corners[2] - corners[0])
        return normal, normal.norm(), (corners - corners.roll(1, 0)).square().sum()

    (a, b), moved, flips, skinny = edge, vertices.double().index_put([torch.tensor(edge)], position.double()), 0, []
    for face in (face for face in faces if (a in face) != (b in face)):
        (old, old_area, old_sides), (new, area, sides) = shape(vertices.double()[face]), shape(moved[face])
        flips += bool(old_area > 1e-6 * old_sides and area > 1e-6 * sides and old @ new < threshold * old_area * area)
        skinny.append(1 - min(1, 2 * 3**0.5 * area / max(sides, 1e-20)))
    of_a, of_b = ({vertex for face in faces if end in face for vertex in face} - {a, b} for end in edge)
    return (
        flips,
        float(sum(skinny)) / max(1, len(skinny)),
        len(of_a & of_b) <= sum(a in face and b in face for face in faces),
    )


@settings(max_examples=10)
@given(
    faces=st.integers(0, 40),
    edges=st.integers(0, 30),
    threshold=st.sampled_from([0.0, 0.7, -0.5]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    layout=layouts,
)
def test_edge_collapses_of_any_mesh(tiered, faces, edges, threshold, dtype, layout):
    vertices, positions = torch.randn(14, 3), torch.randn(edges, 3)
    vertices[1] = vertices[0]
    faces, edges = torch.rand(faces, 13).argsort()[:, :3].to(dtype), torch.randint(14, (edges, 2), dtype=dtype)
    with small_scratch(30_000):
        got = call(
            tiered,
            "edge_collapse_checks",
            *(laid_out(x, layout) for x in (vertices, faces, edges, positions)),
            threshold,
        )
    want = [
        collapse_by_loops(vertices, faces.tolist(), *pair, threshold)
        for pair in zip(edges.tolist(), positions, strict=True)
    ]
    for column, dtype in enumerate([torch.int32, torch.float32, torch.bool]):
        torch.testing.assert_close(got[column], torch.tensor([row[column] for row in want], dtype=dtype))


POINTS, FACES = torch.rand(16, 3), sheet(4)
BVH = ck.mesh_bvh(POINTS[FACES])
CALLS = {
    "mesh_bvh": {"triangles": POINTS[FACES]},
    "closest_point_on_mesh": {"bvh": BVH, "points": POINTS + 0.1},
    "closest_hit_on_mesh": {"bvh": BVH, "origins": POINTS, "directions": 0.5 - POINTS},
    "edge_collapse_checks": {"vertices": POINTS, "faces": FACES, "edges": FACES[:16, :2], "positions": POINTS},
    "connected_components": {"edges": FACES[:, :2], "num_nodes": 20},
}


@pytest.mark.parametrize(
    ("name", "argument", "value", "error"),
    [
        ("mesh_bvh", "triangles", torch.ones(0, 3, 3), ValueError),
        ("mesh_bvh", "triangles", torch.ones(4, 3, 2), ValueError),
        ("mesh_bvh", "triangles", torch.ones(4, 3, 3).double(), ck.NoCapableBackendError),
        ("closest_point_on_mesh", "bvh", POINTS, TypeError),
        ("closest_point_on_mesh", "bvh", BVH._replace(box=BVH.box[1:]), ValueError),
        ("closest_point_on_mesh", "points", POINTS[0], ck.NoCapableBackendError),
        ("closest_point_on_mesh", "max_dist", math.nan, ValueError),
        ("closest_hit_on_mesh", "directions", POINTS[1:], ValueError),
        ("closest_hit_on_mesh", "tmax", None, ck.NoCapableBackendError),
        ("edge_collapse_checks", "faces", FACES + 1, ValueError),
        ("edge_collapse_checks", "edges", FACES[:16, :2] - 1, ValueError),
        ("edge_collapse_checks", "positions", POINTS[1:], ValueError),
        ("connected_components", "edges", FACES[:, :2] + 2**32, ValueError),
        ("connected_components", "edges", FACES, ValueError),
        ("connected_components", "num_nodes", 20.0, ValueError),
    ],
)
def test_refusals_name_the_argument(name, argument, value, error):
    with pytest.raises(error, match=argument):
        getattr(ck, name)(**{**CALLS[name], argument: value})


@pytest.mark.parametrize("name", CALLS)
def test_compiles_whole(name):
    function = getattr(ck, name)
    fast = torch.compile(lambda: tuple(function(**CALLS[name])), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(fast(), tuple(function(**CALLS[name])), rtol=0, atol=0)
    assert ck.explain(name, **CALLS[name]).backend == "eager"


def test_bindings_refuse_each_tensor_by_name(kernels):
    counts, places = torch.zeros(16), torch.zeros(16).long()
    corners = {"faces": FACES, "tickets": FACES.flatten().int()}
    adjacency = {
        "offsets": torch.zeros(17).int(),
        **dict.fromkeys(["opposite_edges", "neighbors"], torch.zeros(FACES.numel(), 2).int()),
    }
    rays = {"origins": POINTS, "directions": POINTS, "tmin": 0, "tmax": math.inf, "culls": False}
    mesh = {"vertices": POINTS, "edges": torch.zeros(16, 2).int(), "positions": POINTS, "cos": 0.0}
    bindings = {
        "link_bvh": {"keys": BVH.index.long(), "pyramid": torch.zeros(64, 6), "child": BVH.child, "box": BVH.box[:17]},
        "closest_point": {
            **BVH._asdict(),
            "points": POINTS,
            "order": places,
            "max_dist": 1.0,
            "distance": counts,
            "nearest": POINTS,
            "found": places,
        },
        "closest_hit": {**BVH._asdict(), **rays, "t": counts, "found": places},
        "connected_components": {"edges": mesh["edges"], "parents": places.int(), "labels": places},
        "morton_codes": {
            "points": POINTS,
            "bounds": places[:6].int(),
            "codes": places,
            "bits": 9,
        },
        "count_corners": {**corners, "counts": adjacency["offsets"]},
        "sort_adjacency": {**corners, **adjacency, "unsorted": adjacency["opposite_edges"]},
        "edge_collapse_checks": {
            **adjacency,
            **mesh,
            "flips": places.int(),
            "skinny": counts,
            "link_ok": places.byte(),
        },
    }
    for binding, arguments in bindings.items():
        assert_refused_by_name(kernels, binding, arguments)


def test_cuts_and_tetrahedra_on_meta_tensors():
    nodes = torch.empty(5, device="meta")
    side = ck.min_cut(nodes.new_empty(5, 2, dtype=torch.int32), nodes.new_empty(5, 2), nodes, nodes)
    assert (side.shape, side.dtype, side.is_meta) == ((5,), torch.bool, True)
    with pytest.raises(ValueError, match=r"^points: is on the meta device"):
        ck.delaunay3d(nodes.new_empty(5, 3))
