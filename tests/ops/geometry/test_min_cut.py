"""Minimum cuts, against brute force, known answers and SciPy's maximum flow."""

import itertools
import math
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.targets import assert_refused_by_name, laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen.checks.case import Inputs
from comfy_kitchen.checks.compare import compare
from comfy_kitchen.checks.geometry import cuts

pytest.importorskip("scipy")

CPU = torch.device("cpu")


def cut(target, *arguments, layout="packed"):
    return target.min_cut(*(laid_out(tensor.to(target.device), layout) for tensor in arguments)).cpu()


def tables(count, ends, capacities):
    """`nbr` and `cap` of undirected edges."""
    tails, order = ends.flatten().sort(stable=True)
    slots = torch.arange(len(tails)) - torch.searchsorted(tails, tails)
    nbr = torch.full((count, int(slots.max()) + 1 if len(slots) else 0), -1)
    cap = torch.full(nbr.shape, math.nan)
    nbr[tails, slots], cap[tails, slots] = ends.flatten()[order ^ 1], capacities[order // 2]
    return nbr, cap


@given(
    nodes=st.integers(0, 7),
    values=st.sampled_from([[0, 1, 2], [0.1, 0.2, 0.3, 0.7], [1e-5, 1.5e-5, 1, 3e5], [0, 1, math.inf]]),
)
def test_the_cut_is_the_largest_of_the_cheapest(tiered, nodes, values):
    cap, (s_cap, t_cap) = (
        torch.tensor(values).float()[torch.randint(len(values), (rows, nodes))] for rows in (nodes, 2)
    )
    is_edge, t_cap = (torch.rand(nodes, nodes) < 0.5).triu(1), t_cap.clamp_max(1e6)
    is_edge, cap = is_edge | is_edge.t(), cap.triu(1) + cap.triu(1).t()

    def cost(side):
        side = torch.tensor(side, dtype=torch.bool)
        terms = torch.cat([s_cap[~side], t_cap[side], cap[is_edge & side[:, None] & ~side]]).tolist()
        return math.inf if math.inf in terms else sum(map(Fraction, terms)), -side.sum()

    arguments = torch.arange(nodes).where(is_edge, -1), cap.where(is_edge, math.nan), s_cap, t_cap
    got = tiered.min_cut(*(tensor.to(tiered.device) for tensor in arguments))
    assert (got.dtype, got.device.type) == (torch.bool, tiered.device)
    assert tuple(got.tolist()) == min(itertools.product([False, True], repeat=nodes), key=cost)


@settings(max_examples=25)
@given(
    count=st.sampled_from([1, 40, 300, 1500]),
    density=st.sampled_from([0, 0.6, 3]),
    scale=st.sampled_from([2.0**-149, 2.0**-60, 1, 2.0**120]),
    infinite_share=st.sampled_from([0, 0.1]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    layout=layouts,
)
def test_ties_loops_and_repeated_edges_at_any_scale(tiered, count, density, scale, infinite_share, dtype, layout):
    ends = torch.randint(count, (int(count * density), 2))
    sizes = [torch.randint(4, (length,)).float() for length in (len(ends), count, count)]
    for part in sizes[:2]:
        part[torch.rand(len(part)) < infinite_share] = math.inf
    nbr, cap = tables(count, ends, sizes[0])
    want = ck.min_cut(nbr, cap, *sizes[1:])
    scaled = ((part.double() * scale).float() for part in (cap, *sizes[1:]))
    assert torch.equal(cut(tiered, nbr.to(dtype), *scaled, layout=layout), want)


@settings(max_examples=10)
@given(side=st.integers(2, 12), spread=st.sampled_from([0.5, 3]), pull=st.sampled_from([0.05, 1, 10]))
def test_a_grid_of_floats(tiered, side, spread, pull):
    nodes = torch.arange(side**3).view(side, side, side)
    ends = torch.cat([torch.stack([nodes, nodes.roll(1, axis)], 3).view(-1, 2) for axis in range(3)])
    nbr, cap = tables(side**3, ends, (spread * torch.randn(len(ends))).exp())
    terminals = pull * (spread * torch.randn(2, side**3)).exp()
    assert torch.equal(cut(tiered, nbr, cap, *terminals), ck.min_cut(nbr, cap, *terminals))


@pytest.mark.parametrize("terminal", [5, 3e38, math.inf])
def test_a_long_path_breaks_at_its_last_weakest_edge(tiered, terminal):
    nodes, capacities, (s_cap, t_cap) = torch.randperm(1200), 2 + torch.rand(1199), torch.zeros(2, 1200)
    capacities[[100, 900]], capacities[500:600], s_cap[nodes[0]], t_cap[nodes[-1]] = 1, math.inf, terminal, terminal
    side = cut(tiered, *tables(1200, nodes.unfold(0, 2, 1), capacities), s_cap, t_cap)
    assert torch.equal(side[nodes], torch.arange(1200) <= 900)


@pytest.mark.parametrize("supply", [998, 999])
def test_a_hub(tiered, supply):
    spokes = torch.stack([torch.zeros(999).long(), torch.arange(1, 1000)], 1)
    s_cap, t_cap = torch.zeros(1000), torch.ones(1000)
    s_cap[0], t_cap[0] = supply, 0
    assert cut(tiered, *tables(1000, spokes, torch.full((999,), 2.0)), s_cap, t_cap).tolist() == [supply == 999] * 1000


@pytest.mark.parametrize(("weak", "is_none"), [(0.9e-12, True), (1.1e-12, False), (1e-40, True)])
def test_what_counts_as_no_residual(tiered, weak, is_none):
    nbr, cap = tables(4, torch.tensor([[0, 1], [1, 2]]), torch.tensor([weak, 1]))
    side = cut(tiered, nbr, cap, torch.zeros(4), torch.tensor([0, 0, 1, weak]))
    assert side.tolist() == [is_none, False, False, is_none]


@settings(max_examples=20)
@given(words=st.sampled_from([1, 2, 6]))
def test_wide_sums_are_exact(emulated, words):
    unit, span = {1: (-30, 25), 2: (-60, 88), 6: (-149, 250)}[words]
    values = torch.randn(300).double().ldexp(torch.randint(unit, unit + span + 24, (300,))).float()
    values[:2] = torch.tensor([math.inf, -0.0])
    rows, amounts, infinity = torch.randint(-1, 4, (300,)), torch.zeros(3, words).long(), unit + span + 31
    emulated("CDNA").add_capacities(amounts, values, rows, unit, infinity)
    for row, amount in enumerate(amounts):
        terms = (Fraction(min(value, 2.0**infinity)) / Fraction(2) ** unit for value in values[rows == row].tolist())
        assert int.from_bytes(amount.numpy().tobytes(), "little", signed=True) == sum(map(int, terms))


@pytest.mark.parametrize("name", ["nbr", "cap", "s_cap", "t_cap"])
def test_bad_arguments_are_named(tiered, name):
    good = {"nbr": torch.tensor([[1], [0]]), "cap": torch.ones(2, 1), "s_cap": torch.ones(2), "t_cap": torch.ones(2)}
    value = good[name]
    for wrong in (value * -2, *([value + 1] if name == "nbr" else [value.repeat_interleave(2, -1), value * math.nan])):
        with pytest.raises(ValueError, match=f"^{name}: "):
            cut(tiered, *{**good, name: wrong}.values())


def test_only_the_host_needs_scipy(emulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse.csgraph", None)
    case = next(cuts(Inputs(torch.float32, CPU)))
    with pytest.raises(ImportError, match="min_cut needs SciPy: pip install scipy"):
        ck.min_cut(*case.arguments)
    outcome = compare(case, emulated("RDNA3"), CPU)
    assert (outcome.passed, outcome.kernels) == (True, ("simt/push_relabel",))


def test_the_self_checks_answers_are_the_hosts():
    for case in cuts(Inputs(torch.float32, CPU)):
        assert torch.equal(ck.min_cut(*case.arguments), case.known)


def test_the_bindings_refuse_by_name(kernels):
    amounts, labels = torch.zeros(3, 2).long(), torch.zeros(3).int()
    steps = {
        "balance": amounts,
        "offsets": torch.zeros(4).int(),
        "arcs": amounts.int(),
        "residual": amounts,
        "height": labels,
        "queues": torch.zeros(2, 3).int(),
        "progress": torch.zeros(4).int(),
        "length": 3,
        "first": 0,
        "end": 9,
    }
    sums = {"amounts": amounts, "values": labels.float(), "rows": labels, "unit": 0, "infinity": 9}
    assert_refused_by_name(kernels, "add_capacities", sums)
    assert_refused_by_name(kernels, "global_relabel", {**steps, "negligible": 0})
    assert_refused_by_name(kernels, "push_relabel", {**steps, "inflow": amounts, "raised": labels, "is_queued": labels})
