"""A low-rank term beside an integer weight: each kernel, and the ops on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lowbit import w4a8_weight
from support.targets import as_card, assert_rounded, laid_out, layouts, on_gpu, plans_without_gpu, small_scratch

import comfy_kitchen as ck
from comfy_kitchen.ops.gemm import heuristics
from comfy_kitchen.ops.gemm.heuristics import Launch
from comfy_kitchen.ops.gemm.launch import HALVES
from comfy_kitchen.runtime import devices

BF16 = torch.bfloat16
# Four multiprocessors make each block take several tiles.
LAUNCHES = [Launch("gemm_sm90", (4, *tile)) for tile in heuristics.SM90_TILES]
LAUNCHES += [Launch("int8_gemm_mma", tile) for tile in heuristics.MMA_TILES]


def layer(kind, leading, n, rank, device="cpu", dtype=BF16, k=256):
    """The op's name, its arguments without the term and the residual, and those two."""

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def codes(*shape):
        return torch.randint(-128, 128, shape, device=device, dtype=torch.int8)

    plain = {"codes": codes(*leading, k), "scales": torch.rand(*leading, 1, device=device) * 0.01 + 0.01}
    plain |= {"bias": randn(n), "out_dtype": dtype}
    if kind == "w4a8":
        stored = w4a8_weight(n, k, "table", device=device)
        plain |= {name: item for name, item in stored.items() if name not in ("correction", "convrot_groupsize")}
    else:
        weight, scale = codes(n, k // 2 if kind == "w4a4" else k), torch.rand(n, device=device) * 2e-3
        plain |= {"weight": weight, "weight_scale": scale, "weight_nibbles": kind == "w4a4"}
    terms = {"low_rank_input": randn(*leading, rank), "low_rank_up": randn(n, rank) * 0.3}
    terms |= {"residual": randn(*leading, n), "residual_scale": randn(n)}
    return f"{'w4a8_' * (kind == 'w4a8')}int8_linear_prequantized", plain, terms


def in_float64(name, plain, terms):
    y = getattr(ck, name)(**plain | {"out_dtype": torch.float32}, backend="eager").double()
    y = y + terms["low_rank_input"].double() @ terms["low_rank_up"].double().t()
    return y if terms["residual"] is None else terms["residual"].double() + terms["residual_scale"].double() * y


@pytest.mark.gpu
@pytest.mark.parametrize("launch", [x for x in LAUNCHES if heuristics.has_low_rank_kernel(x, 32)], ids=str)
@settings(max_examples=20)
@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 13), st.sampled_from(HALVES), st.booleans())
def test_each_kernel_rounds_the_float64_result_once(kernels, launch, rows, columns, rank, dtype, has_residual):
    info, is_hoppers = devices.device_info(torch.device("cuda", 0)), launch.binding == "gemm_sm90"
    if not (info.has_wgmma if is_hoppers else info.has_mma):
        pytest.skip("not a kernel of this card")
    n, dtype = 32 * (columns // 4 + 1) if is_hoppers else 8 * columns, dtype if info.has_bf16_mma else torch.float16
    name, plain, terms = layer("int8", [rows], n, 8 * rank, "cuda", dtype, k=1040)
    terms |= {} if has_residual else {"residual": None, "residual_scale": None}
    whole = torch.full((rows + 2, n + 16), 77, device="cuda", dtype=dtype)
    out, (hidden, up, *gated) = whole[1:-1, 8:-8], terms.values()
    epilogue = plain["scales"], plain["weight_scale"], plain["bias"], *gated, out
    binding = getattr(kernels, heuristics.LOW_RANK_BINDINGS[launch.binding])
    binding(plain["codes"], plain["weight"], *launch.options, hidden, up, *epilogue)
    assert_rounded(out, in_float64(name, plain, terms), dtype)
    out.fill_(77)
    assert (whole == 77).all()


@pytest.mark.parametrize("kind", ["int8", "w4a4", "w4a8"])
@settings(max_examples=12)
@given(
    leading=st.sampled_from([(0,), (1,), (2, 50), (130,)]),
    n=st.sampled_from([7, 40, 544]),
    rank=st.sampled_from([0, 3, 32]),
    dtype=st.sampled_from([*HALVES, torch.float32]),
    layout=layouts,
    is_in_place=st.booleans(),
)
def test_the_term_is_added_before_the_gate(target, kind, leading, n, rank, dtype, layout, is_in_place):
    name, plain, terms = layer(kind, leading, n, rank, target.device, dtype)
    wanted, out = in_float64(name, plain, terms), terms["residual"] if is_in_place else None
    terms |= {name: laid_out(terms[name], layout) for name in ("low_rank_input", "low_rank_up")}
    with small_scratch(1):
        got = target.call(name, **plain, **terms, out=out)
    assert (got.shape, got.dtype) == (wanted.shape, dtype)
    assert (got.double() - wanted).norm() <= 2 * max(torch.finfo(dtype).eps, 1e-6) * wanted.norm()


@pytest.mark.parametrize(
    ("arch", "rows", "n", "dtype", "kernel"),
    [
        (90, 4096, 512, BF16, "int8_low_rank_gemm_sm90"),
        (90, 4096, 520, BF16, "int8_low_rank_gemm_mma"),
        (86, 40, 64, BF16, "int8_low_rank_gemm_mma"),
        (75, 512, 512, torch.float16, "int8_low_rank_gemm_mma"),
        (75, 512, 512, BF16, "int8_gemm_mma"),
        (86, 512, 512, torch.float32, "int8_gemm_mma"),
        (86, 1, 512, BF16, "int8_gemv_mma"),
    ],
)
def test_which_kernel_a_card_gets(kernels, arch, rows, n, dtype, kernel):
    if not hasattr(kernels, "gemm_sm90" if arch == 90 else "int8_gemm_mma"):
        pytest.skip("not built for that card")
    name, plain, terms = layer("int8", [rows], n, 12, dtype=dtype)
    with as_card(arch):
        assert plans_without_gpu(kernels, name, **plain, **terms) == [kernel]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8", "w4a4", "w4a8"])
def test_the_op_is_served_by_the_epilogue(kind):
    if not devices.device_info(torch.device("cuda", 0)).has_mma:
        pytest.skip("not a kernel of this card")
    name, plain, terms = layer(kind, [2, 300], 544, 20, "cuda", torch.float16)
    assert "int8_low_rank_gemm" in ck.explain(name, **plain, **terms).kernel
    assert_rounded(getattr(ck, name)(**plain, **terms), in_float64(name, plain, terms), torch.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"low_rank_up": None}, "low_rank_input, low_rank_up: one requires the other"),
        ({"low_rank_up": torch.ones(9, 4, dtype=BF16)}, "low_rank_up: must be a matrix of the weight's 8 rows"),
        ({"low_rank_input": torch.ones(3, 5, dtype=BF16)}, "low_rank_input: shape"),
        ({"low_rank_input": torch.ones(3, 4)}, "low_rank_input: dtype must be the result's"),
    ],
)
def test_bad_factors_are_named(change, message):
    _, plain, terms = layer("int8", [3], 8, 4)
    with pytest.raises(ValueError, match=message):
        ck.int8_linear_prequantized(**plain, **terms | change)


def test_the_binding_refuses_a_result_without_whole_vectors(kernels):
    if not hasattr(kernels, "int8_gemm_mma"):
        pytest.skip("not built for that card")
    _, plain, terms = layer("int8", [3], 12, 8)
    operands, (hidden, up, out, _) = map(on_gpu, (plain["codes"], plain["weight"])), map(on_gpu, terms.values())
    with pytest.raises(ValueError, match=r"^out, residual: "):
        kernels.plan("int8_low_rank_gemm_mma", *operands, 64, 64, hidden, up, *[None] * 5, out)
