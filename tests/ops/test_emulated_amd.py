"""The kernels as AMD's cards compile them, run on the CPU: with both kinds of WMMA, and with 64 lanes."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.emulation import CARDS, register
from support.lowbit import (
    assert_near,
    awq_weight,
    between,
    fields,
    per_column,
    random_bytes,
    signed_nibbles,
    svdquant_weight,
    tile_packed,
)
from support.targets import (
    FLOATS,
    assert_rounded,
    assert_same_bits,
    floats,
    laid_out,
    planner_on_cpu,
)

import comfy_kitchen as ck
from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.checks.compare import compare
from comfy_kitchen.ops.common.chunking import roundup
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.op import OPS

CPU = torch.device("cpu")
every_card = pytest.mark.parametrize("card", CARDS)


GFX = {"RDNA3": "gfx1100", "RDNA4": "gfx1201", "CDNA": "gfx942"}
wmma_cards = pytest.mark.parametrize("card", ["RDNA3", "RDNA4"])
halves = st.sampled_from([torch.float16, torch.bfloat16])


@pytest.fixture
def amd(card, emulated, registry, monkeypatch):
    """The card's kernels, chosen as on that card. The code without WMMA also stands in for RDNA2, which takes INT4."""
    info = devices.describe_amd(GFX[card], (0, 0), 4)._replace(has_fp8_matmul=False, has_int4_dot=True)
    monkeypatch.setattr(devices, "device_info", lambda device: info)
    register("emulated", emulated(card), monkeypatch)
    return emulated(card)


def served(module, name, kernel, *arguments, **options):
    """The op's result, after making sure that its last kernel is that one."""
    op, planner = OPS[name], planner_on_cpu(module._module)
    op.native(planner, *op.bind(*arguments, **options))
    assert planner.plans[-1][:2] == ("simt", kernel)
    return getattr(ck, name)(*arguments, **options, backend="emulated")


def outcomes(module, family, dtype=torch.bfloat16):
    return {case.name: compare(case, module, CPU) for case in cases_of(family, dtype, CPU)}


@every_card
@pytest.mark.parametrize("family", FAMILIES)
def test_every_case_passes(amd, card, family):
    for dtype in FLOATS:
        found = outcomes(amd, family, dtype)
        assert {name: outcome.summary for name, outcome in found.items() if not outcome.passed} == {}
        lacks_kernels = family in ("float_linear", "merge", "weight_only") or (family, card) == ("neighborhood", "CDNA")
        assert all(outcome.kernels for outcome in found.values()) or lacks_kernels


@wmma_cards
def test_the_check_notices_another_layout_of_wmma(amd, monkeypatch):
    monkeypatch.setattr(amd.setting("swaps_wmma_rows"), "value", 1)
    failing = {family for family in FAMILIES if not all(x.passed for x in outcomes(amd, family).values())}
    assert failing == {
        "int8_linear",
        "prequantized",
        "mm_int8",
        "w4a4",
        "w4a8",
        "svdquant",
        "attention",
        "neighborhood",
    }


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


@every_card
@settings(max_examples=8)
@given(sizes=st.tuples(st.integers(1, 200), st.integers(1, 200), st.integers(1, 20)))
def test_int4_products_of_any_shape(emulated, card, sizes):
    a, weight = (laid_out(random_bytes(count, 16 * sizes[2]), "padded_rows") for count in sizes[:2])
    sums = torch.empty(sizes[:2], dtype=torch.int32)
    emulated(card).int4_gemm_simt(a, weight, None, None, None, None, None, sums)
    assert_same_bits(sums, (signed_nibbles(a) @ signed_nibbles(weight).t()).int())


@every_card
@pytest.mark.parametrize("rows", [1, 70])
def test_w4a4_stays_in_nibbles(amd, rows):
    layer = torch.randn(rows, 256), random_bytes(40, 128), torch.rand(40), torch.randn(40)
    want = ck.convrot_w4a4_linear(*layer, backend="eager")
    assert_near(served(amd, "convrot_w4a4_linear", "int4_gemm_simt", *layer), want.double(), 1e-3)


@every_card
@settings(max_examples=8)
@given(
    sizes=st.tuples(st.integers(1, 140), st.integers(1, 140), st.integers(1, 5)),
    rank=st.sampled_from([0, 3, 16, 21]),
    dtype=halves,
    unsigned=st.booleans(),
    packed=st.booleans(),
)
def test_svdquant_of_any_shape_and_layout(amd, sizes, rank, dtype, unsigned, packed):
    m, n, groups = sizes[0], roundup(sizes[1], 128 if packed else 1), sizes[2]
    weight = svdquant_weight(n, 64 * groups, rank, dtype)
    codes, scales = random_bytes(m, 32 * groups), between(0.1, 1, groups, m, dtype=dtype)
    low_rank, bias = torch.randn(m, rank), torch.randn(n).to(dtype)
    tokens = (fields(codes, 4) if unsigned else signed_nibbles(codes)) * per_column(scales, 64)
    want = tokens @ (signed_nibbles(weight["wgt"]) * per_column(weight["wscales"], 64)).t()
    want += low_rank.double() @ weight["lora_up"].double().t() + bias
    stored = tile_packed(weight) if packed else weight
    arguments = codes, stored["wgt"], scales, stored["wscales"], low_rank, stored["lora_up"], bias, unsigned
    assert_near(
        served(amd, "scaled_mm_svdquant_w4a4", "svdquant_gemm_simt", *arguments), want, torch.finfo(dtype).eps / 2
    )


@every_card
@settings(max_examples=10)
@given(
    sizes=st.tuples(st.integers(1, 8), st.integers(1, 30), st.sampled_from([4, 12, 48])),
    group_size=st.sampled_from([8, 24, 64]),
    dtype=floats,
)
def test_awq_with_few_rows_meets_the_dequantized_weight(amd, sizes, group_size, dtype):
    m, n, k = *sizes[:2], sizes[2] * group_size
    weight, x, bias = awq_weight(n, k, group_size, dtype), torch.randn(m, k).to(dtype), torch.randn(n)
    want = x.double() @ ck.dequantize_awq_w4a16(**weight, backend="eager").double().t() + bias
    got = served(amd, "gemv_awq_w4a16", "awq_gemv_simt", x, **weight, bias=bias)
    assert_near(got, want, max(torch.finfo(dtype).eps / 2, 1e-5))

    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max / 9)
    weight["wscales"][0, 0] = largest / 6
    picked = served(amd, "gemv_awq_w4a16", "awq_gemv_simt", torch.eye(m, k, dtype=dtype), **weight)
    assert torch.equal(picked, ck.dequantize_awq_w4a16(**weight, backend="eager")[:, :m].t())


@wmma_cards
@settings(max_examples=10)
@given(
    extents=st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 14)),
    window=st.tuples(*[st.integers(1, 8)] * 3),
    flags=st.tuples(*[st.booleans()] * 3),
    head_dim=st.sampled_from([8, 32, 40, 64, 72, 128]),
    scale=st.sampled_from([None, -0.3, 4.0]),
    dtype=halves,
)
def test_local_attention_on_wmma(amd, extents, window, flags, head_dim, scale, dtype):
    q, k, v = torch.randn(3, 1, *extents, 2, head_dim).to(dtype)
    calls = {
        "na3d": ((q, k, v), (window, flags)),
        "window_attention": ((q[:, -2:], k[..., :1, :], v[..., :1, :]), (window[1:], window[0], flags[0])),
    }
    for name, (tensors, options) in calls.items():
        want = getattr(ck, name)(*(x.float() for x in tensors), *options, scale=scale, backend="eager")
        got = served(amd, name, "neighborhood_attention_simt", *tensors, *options, scale=scale)
        assert_near(got, want.double(), torch.finfo(dtype).eps)


@pytest.mark.parametrize("binding", ["int4_gemm_simt", "svdquant_gemm_simt", "awq_gemv_simt"])
def test_the_bindings_name_a_tensor_that_is_too_small_or_of_another_dtype(emulated, binding):
    run, arguments = getattr(emulated("RDNA3"), binding), {"a": random_bytes(4, 32), "weight": random_bytes(8, 32)}
    if binding == "svdquant_gemm_simt":
        arguments |= {"a_scales": torch.ones(1, 4).half(), "weight_scales": torch.ones(1, 8).half()}
        arguments |= {"low_rank": torch.ones(4, 2), "up": torch.ones(8, 2), "unsigned": False}
    elif binding == "awq_gemv_simt":
        arguments |= {"a": torch.ones(4, 64), "group_size": 32, "scales": torch.ones(2, 8), "zeros": torch.ones(2, 8)}
    arguments |= {**dict.fromkeys(range(5)), "out": torch.ones(4, 8)}
    run(*arguments.values())
    for name, tensor in ((name, item) for name, item in arguments.items() if torch.is_tensor(item)):
        for wrong in tensor.double(), tensor[:-1] if name == "low_rank" else tensor[:, :-1]:
            with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
                run(*(arguments | {name: wrong}).values())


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
