"""NVFP4 and MXFP8 with a seed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.float_formats import assert_same_bytes, needs_e8m0, uneven
from support.targets import floats, laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen.ops.common import chunking
from comfy_kitchen.ops.quant.mxfp8 import quantize_mxfp8_stochastic
from comfy_kitchen.ops.quant.nvfp4 import quantize_nvfp4_stochastic

pytestmark = pytest.mark.parametrize("name", ["nvfp4", pytest.param("mxfp8", marks=needs_e8m0)])


def quantize(name, x, seed, backend, scale=0.0023):
    if name == "mxfp8":
        return quantize_mxfp8_stochastic(x, True, seed, backend=backend)
    return quantize_nvfp4_stochastic(x, torch.tensor(scale), True, seed, backend=backend)


def dequantize(name, codes, scales, scale):
    if name == "mxfp8":
        return ck.dequantize_mxfp8(codes.cpu(), scales.cpu(), torch.float32)
    return ck.dequantize_nvfp4(codes.cpu(), torch.tensor(scale), scales.cpu(), torch.float32)


@given(
    rows=st.sampled_from([0, 1, 17, 130]),
    columns=st.sampled_from([0, 1, 33, 96, 200]),
    dtype=floats,
    layout=layouts,
    seed=st.integers(1, 2**63 - 1),
)
def test_a_seed_gives_the_same_codes_everywhere(tiered, name, rows, columns, dtype, layout, seed):
    x = uneven(rows, columns, dtype)
    found = quantize(name, laid_out(x.to(tiered.device), layout), seed, tiered.backend)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "CPU_BLOCK", 1000)
        assert_same_bytes(found, quantize(name, x, seed, "eager"))
    assert_same_bytes(found[1:], quantize(name, x, 0, "eager")[1:])


@pytest.mark.parametrize("size", [2.0**-100, 1.0, 2.0**100])
def test_values_go_to_a_neighbour_without_bias(tiered, name, size):
    largest = 6 if name == "nvfp4" else 448
    row = torch.tensor([largest, 0, -1, 3, 0.1, -0.3, 0.7, -1.2, 1.9, 2.4, -3.7, 4.1, -5.5, 0.003, -0.0007, 0.02])
    x, eighths = (row * size).repeat(512, 2), torch.arange(8.0)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    if name == "mxfp8":
        grid = torch.cat([eighths / 512, *((8 + eighths) * 2.0**power for power in range(-9, 6))])
    below = grid[torch.searchsorted(grid, row.abs(), right=True) - 1]
    above = grid[torch.searchsorted(grid, row.abs())]
    codes, scales = quantize(name, x.to(tiered.device), 3, tiered.backend, size)
    draws = dequantize(name, codes, scales, size).view(-1, 16) / size * row.sign()
    assert ((draws == below) | (draws == above)).all()
    # Four standard deviations of the mean of 1,024 draws.
    assert ((draws.mean(0) - row.abs()).abs() <= (above - below) / 16).all()
    assert not torch.equal(
        codes.view(torch.uint8), quantize(name, x.to(tiered.device), 4, tiered.backend, size)[0].view(torch.uint8)
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(tiered, name, bad):
    x, block = torch.randn(32, 64), 16 if name == "nvfp4" else 32
    x[3, 5] = bad
    spoiled = dequantize(name, *quantize(name, x.to(tiered.device), 1, tiered.backend), 0.0023).isnan()
    assert spoiled[3, :block].all()
    assert spoiled.sum() == block
