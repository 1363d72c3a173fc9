"""Connected components."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.targets import laid_out, layouts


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
