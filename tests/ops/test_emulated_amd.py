"""The kernels as AMD's cards compile them, run on the CPU: with both kinds of WMMA, and with 64 lanes."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.emulation import CARDS
from support.targets import FLOATS, assert_rounded, assert_same_bits, floats, laid_out

from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.checks.compare import compare
from comfy_kitchen.ops.common.chunking import roundup

CPU = torch.device("cpu")
every_card = pytest.mark.parametrize("card", CARDS)


def outcomes(module, family, dtype=torch.bfloat16):
    return {case.name: compare(case, module, CPU) for case in cases_of(family, dtype, CPU)}


@every_card
@pytest.mark.parametrize("family", FAMILIES)
def test_every_case_passes(emulated, card, family):
    for dtype in FLOATS:
        found = outcomes(emulated(card), family, dtype)
        assert {name: outcome.summary for name, outcome in found.items() if not outcome.passed} == {}
        # Those have kernels only for NVIDIA's cards.
        assert all(outcome.kernels for outcome in found.values()) or family in ("float_linear", "neighborhood")


@pytest.mark.parametrize("card", ["RDNA3", "RDNA4"])
def test_the_check_notices_another_layout_of_wmma(emulated, card, monkeypatch):
    monkeypatch.setattr(emulated(card).setting("swaps_wmma_rows"), "value", 1)
    failing = {family for family in FAMILIES if not all(x.passed for x in outcomes(emulated(card), family).values())}
    assert failing == {"int8_linear", "prequantized", "mm_int8", "w4a4", "w4a8", "attention"}


@every_card
@settings(max_examples=12)
@given(
    sizes=st.tuples(st.integers(1, 200), st.integers(1, 200), st.integers(1, 36)),
    margin=st.sampled_from([1, 8]),
    dtype=floats,
)
def test_int8_products_of_any_shape(emulated, card, sizes, margin, dtype):
    rows, outputs, depth = sizes[0], roundup(sizes[1], margin), 16 * sizes[2]
    a, weight = (laid_out(torch.randint(-128, 128, (count, depth)).char(), "padded_rows") for count in (rows, outputs))
    exact, sums = a.double() @ weight.double().t(), torch.empty(rows, outputs, dtype=torch.int32)
    emulated(card).int8_gemm_simt(a, weight, None, None, None, None, None, sums)
    assert_same_bits(sums, exact.int())

    whole = torch.full((rows + 2, outputs + 2 * margin), 77, dtype=dtype)
    out, row_scales = whole[1:-1, margin:-margin], torch.randn(rows, 1) * 1e-5
    (scale, bias, gate), residual = torch.randn(3, outputs), torch.randn(rows, outputs).to(dtype)
    emulated(card).int8_gemm_simt(a, weight, row_scales, scale, bias, residual, gate, out)
    assert_rounded(out, residual + gate * (exact * row_scales * scale + bias), dtype)
    out.fill_(77)
    assert (whole == 77).all()


@pytest.mark.parametrize(("current", "own"), [(0, 1), (1, 0), (1, 1)])
def test_a_launch_uses_the_tensors_device_and_restores_the_current_one(emulated, monkeypatch, current, own):
    @contextlib.contextmanager
    def torchs_guard(index):
        """Unlike the runtime, torch goes back without making a context."""
        if index > 1:
            raise RuntimeError("invalid device ordinal")
        selected.append(index)
        device.value = index
        yield
        device.value = current

    module, x, selected = emulated("RDNA3"), torch.randn(4, 64), []
    monkeypatch.setattr(device := module.setting("current_device"), "value", current)
    monkeypatch.setattr(torch.cuda, "device", torchs_guard)
    monkeypatch.setattr(module, "index", own)
    module.adaln(x, x, x, torch.empty_like(x), 1e-6, True)
    assert (module.setting("launch_device").value, module.setting("current_device").value) == (own, current)
    module.probe(own)
    assert (selected, device.value) == ([own, own] if own != current else [], current)
    monkeypatch.setattr(module, "index", 2)
    with pytest.raises(RuntimeError, match="invalid device"):
        module.adaln(x, x, x, torch.empty_like(x), 1e-6, True)
    assert module.setting("current_device").value == current
