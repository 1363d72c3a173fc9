"""The matrix kernels, tile by tile, and the checks of their bindings."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.built_tiers import require_tier
from support.targets import FLOATS, assert_rounded, assert_same_bits, floats, laid_out, on_gpu, small_scratch

from comfy_kitchen.ops.common.nibbles import unpack_nibbles
from comfy_kitchen.ops.gemm import heuristics
from comfy_kitchen.ops.gemm.launch import HALVES, launch
from comfy_kitchen.runtime import devices

BF16 = torch.bfloat16
NO_TERMS = (None,) * 5
OF_NIBBLES = ("int4_gemm_mma", "int4_split_k_mma")


def kernel_cases(binding, tiles, *options):
    return [
        pytest.param(binding, (*options, *tile), id="-".join(map(str, (binding, *options, *tile)))) for tile in tiles
    ]


# Four multiprocessors make each block take several tiles.
INTEGER_KERNELS = [
    *kernel_cases("gemm_sm90", heuristics.SM90_TILES, 4),
    *kernel_cases("int8_gemm_mma", heuristics.MMA_TILES),
    *kernel_cases("int4_gemm_mma", heuristics.INT4_TILES),
    *(
        case
        for binding, tiles in heuristics.SPLIT_K_TILES.items()
        for case in kernel_cases(binding, [(*tile, 3) for tile in tiles])
    ),
    *kernel_cases("int8_gemm_simt", [()]),
    *kernel_cases("int8_gemv_mma", [()]),
    *kernel_cases("int4_gemv_mma", [()]),
]


def require(binding):
    info = devices.device_info(torch.device("cuda", 0))
    if (not info.has_mma and binding != "int8_gemm_simt") or (binding == "gemm_sm90" and not info.has_wgmma):
        pytest.skip("not a kernel of this card")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def operands(binding, rows, n, k, layout="packed"):
    """The two matrices as the binding takes them, and their exact product."""
    rows = min(rows, heuristics.MAX_GEMV_ROWS) if "gemv" in binding else rows
    a = torch.randint(-128, 128, (rows, k * (2 if binding == "int4_gemv_mma" else 1)), device="cuda").char()
    weight = torch.randint(-128, 128, (n, k), device="cuda").char()
    left = unpack_nibbles(a) if binding in OF_NIBBLES else a
    right = unpack_nibbles(weight) if "int4" in binding else weight
    return laid_out(a, layout), laid_out(weight, layout), left.double() @ right.double().t()


def fenced(rows, columns, dtype, margin):
    """A result within a larger matrix, and a check that nothing around it has changed."""
    whole = torch.full((rows + 2, columns + 2 * margin), 77, device="cuda", dtype=dtype)
    out = whole[1:-1, margin : margin + columns]

    def check():
        out.fill_(77)
        assert (whole == 77).all()

    return out, check


@pytest.mark.gpu
@pytest.mark.parametrize(("binding", "options"), INTEGER_KERNELS)
def test_the_accumulator_is_exact(kernels, binding, options):
    require(binding)
    for sizes in [(1, 1, 16), (7, 40, 48), (129, 257, 144), (300, 520, 2704), (700, 300, 128)]:
        a, weight, exact = operands(binding, *sizes, layout="padded_rows")
        out, check_fence = fenced(*exact.shape, torch.int32, 8)
        launch(kernels, (binding, options), a, weight, (*NO_TERMS, out))
        assert_same_bits(out, exact.int())
        check_fence()


@pytest.mark.gpu
@pytest.mark.parametrize(("binding", "options"), INTEGER_KERNELS)
def test_the_longest_sums_do_not_wrap(kernels, binding, options):
    require(binding)
    terms = 2**17 - 32
    a_terms, weight_terms = (2 if binding in OF_NIBBLES else 1), (2 if "int4" in binding else 1)
    a, weight = (
        torch.full((3, terms // count), -128 if count == 1 else -120, device="cuda", dtype=torch.int8)
        for count in (a_terms, weight_terms)
    )
    out = torch.empty(3, 3, device="cuda", dtype=torch.int32)
    launch(kernels, (binding, options), a, weight, (*NO_TERMS, out))
    assert (out == terms * (128 if a_terms == 1 else 8) * (128 if weight_terms == 1 else 8)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("binding", "options"), INTEGER_KERNELS)
@pytest.mark.parametrize(("n", "margin"), [(264, 8), (262, 2), (259, 1)])
def test_the_epilogue_rounds_once(kernels, binding, options, n, margin):
    require(binding)
    a, weight, acc = operands(binding, 150, n, 96)
    for dtype, other in [*zip(FLOATS, FLOATS, strict=True), (BF16, torch.float32)]:
        row_scales, scale = randn(len(acc), 1) / acc.std().item(), randn(n, dtype=other)
        bias, gate = randn(2 * n, dtype=dtype)[::2], randn(1, dtype=other)
        out, check_fence = fenced(*acc.shape, dtype, margin)
        exact = acc * row_scales * scale + bias
        launch(kernels, (binding, options), a, weight, (row_scales, scale, bias, None, None, out))
        assert_rounded(out, exact, dtype)
        residual = out.normal_() if dtype == other else randn(*acc.shape, dtype=other)
        exact = residual + bias * (acc * row_scales * gate)
        launch(kernels, (binding, options), a, weight, (row_scales, gate, None, residual, bias, out))
        assert_rounded(out, exact, dtype)
        check_fence()


@pytest.mark.gpu
@pytest.mark.parametrize("binding", ["int8_gemm_mma", "int4_gemm_mma"])
@pytest.mark.parametrize(("last_rows", "n"), [(128, 256), (70, 130), (3, 40)])
def test_a_last_wave_of_few_large_tiles_is_exact(kernels, binding, last_rows, n):
    require(binding)
    rows = (devices.device_info(torch.device("cuda", 0)).multiprocessors + 1) * 128 + last_rows
    a, weight, exact = operands(binding, rows, n, 720)
    out, check_fence = fenced(rows, n, torch.int32, 8)
    launch(kernels, (binding, (128, 256)), a, weight, (*NO_TERMS, out))
    assert_same_bits(out, exact.int())
    check_fence()


@pytest.mark.gpu
@pytest.mark.parametrize(("binding", "tiles"), heuristics.SPLIT_K_TILES.items())
@settings(max_examples=25)
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 200)),
    splits=st.integers(1, 9),
    dtype=floats,
    data=st.data(),
)
def test_split_k_gives_the_bits_of_whole_k(kernels, binding, tiles, sizes, splits, dtype, data):
    require(binding)
    tile = data.draw(st.sampled_from(tiles))
    a, weight, acc = operands(binding, *sizes[:2], 16 * sizes[2], layout="padded_rows")
    m, n = acc.shape
    terms = randn(m, 1) / 1e4, randn(n), randn(n, dtype=dtype), randn(m, n, dtype=dtype), randn(n)
    (got, check_fence), (want, _) = fenced(m, n, dtype, 8), fenced(m, n, dtype, 8)
    launch(kernels, (binding, (*tile, splits)), a, weight, (*terms, got))
    launch(kernels, (binding.replace("split_k", "gemm"), (64, 64)), a, weight, (*terms, want))
    assert_same_bits(got, want)
    check_fence()


def test_k_is_split_only_where_tiles_are_too_few_and_the_scratch_has_room():
    info = devices.describe_nvidia("GeForce RTX 4090", 89, 89, False, 128)

    def bindings(m, n, k):
        return [kernel.binding for kernel in heuristics.INT8_GEMM.select(info, m).run(info, m, n, k)]

    assert bindings(128, 3072, 12288)[0] == "int8_split_k_mma"
    assert "int8_split_k_mma" not in bindings(4608, 3072, 12288) + bindings(128, 3072, 256)
    with small_scratch(1 << 20):
        assert "int8_split_k_mma" not in bindings(128, 3072, 12288)


@pytest.mark.gpu
@pytest.mark.parametrize(("binding", "options"), kernel_cases("gemm_sm90", heuristics.SM90_TILES, 4))
@settings(max_examples=10)
@given(
    sizes=st.tuples(st.integers(1, 400), st.integers(1, 600), st.integers(1, 100)),
    dtype=st.sampled_from(HALVES),
    out_dtype=floats,
)
def test_float_gemm(kernels, binding, options, sizes, dtype, out_dtype):
    require(binding)
    rows, n, k = *sizes[:2], 8 * sizes[2]
    a, weight, bias = randn(rows, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n)
    out, check_fence = fenced(rows, n, out_dtype, 8)
    kernels.gemm_sm90(a, weight, *options, None, None, bias, None, None, out)
    assert_rounded(out, a.double() @ weight.double().t() + bias, out_dtype)
    check_fence()


def codes(*shape):
    return torch.empty(shape, dtype=torch.int8)


def halves(*shape):
    return torch.empty(shape, dtype=BF16)


EPILOGUE = {
    "row_scales": torch.empty(4, 1),
    "weight_scale": torch.empty(16),
    "bias": halves(16),
    "residual": halves(4, 16),
    "residual_scale": halves(16),
    "out": halves(4, 16),
}
INT8 = {"a": codes(4, 64), "weight": codes(16, 64)}
TILE = {"tile_m": 128, "tile_n": 128}
SPLIT = {**TILE, "tile_m": 64, "splits": 2, "partials": torch.empty(8, 16, dtype=torch.int32)}
HOPPER = {"num_sms": 132, **TILE}
STORED = {"qdata": codes(16, 32), "s_rel": torch.empty(16, 4), "s_channel": torch.empty(16), "codebook": None}
VALID = {
    "gemm_sm90": INT8 | HOPPER,
    "int8_gemm_mma": INT8 | TILE,
    "int4_gemm_mma": INT8 | TILE,
    "int8_split_k_mma": INT8 | SPLIT,
    "int4_split_k_mma": INT8 | SPLIT,
    "int8_gemm_simt": INT8,
    "int8_gemv_mma": INT8,
    "int4_gemv_mma": {"a": codes(4, 64), "weight": codes(16, 32)},
    "w4a8_gemv_mma": {"a": codes(4, 64), "n": 16, **STORED, "correction": None, "group_size": 16},
    "awq_gemv_mma": {"a": halves(4, 64), "weight": codes(16, 32), "group_size": 32}
    | {"scales": halves(2, 16), "zeros": halves(2, 16)},
    "svdquant_gemm_mma": INT8
    | {"a_scales": halves(2, 8), "weight_scales": halves(2, 16), "low_rank": torch.empty(4, 3), "up": halves(16, 3)}
    | {"unsigned": False},
}


def plan(kernels, binding, **changes):
    require_tier(kernels, next((tier for tier in ("mma", "sm90") if binding.endswith(tier)), "simt"))
    arguments = {**VALID[binding], **EPILOGUE, **changes}.values()
    return kernels.plan(binding, *(on_gpu(item) if torch.is_tensor(item) else item for item in arguments))


@pytest.mark.parametrize("binding", VALID)
def test_bindings_check_every_tensor(kernels, binding):
    assert plan(kernels, binding)[0] == {"gemm_sm90": "sm90", "int8_gemm_simt": "simt"}.get(binding, "mma")
    for name, tensor in (VALID[binding] | EPILOGUE).items():
        if not torch.is_tensor(tensor):
            continue
        with pytest.raises(TypeError, match=f"^{name}: dtype"):
            plan(kernels, binding, **{name: tensor.double()})
        with pytest.raises(ValueError, match=f"^{name}: "):
            plan(kernels, binding, **{name: tensor.new_empty(3, 1, 5)})
        with pytest.raises(ValueError, match="device must be"):
            plan(kernels, binding, **{name: on_gpu(tensor, index=1)})
    for name in {"a", "weight"} & set(VALID[binding]):
        for layout, complaint in [("misaligned", "aligned"), ("strided_last", "contiguous")]:
            with pytest.raises(ValueError, match=f"^{name}: .*{complaint}"):
                plan(kernels, binding, **{name: laid_out(VALID[binding][name], layout)})


@pytest.mark.parametrize(
    ("binding", "changes", "message"),
    [
        ("int8_gemm_mma", {"tile_m": 96}, "tile_m, tile_n: this kernel has no tile"),
        ("int8_gemm_mma", {"a": codes(4, 2**17)}, "a: the rows are so long"),
        ("int8_gemm_simt", {"a": codes(4, 2**17)}, "a: the rows are so long"),
        ("int4_gemm_mma", {"a": codes(4, 2**16)}, "a: the rows are so long"),
        ("int8_gemm_mma", {"a": codes(1, 64).expand(4, 64)}, "a: rows must not overlap"),
        ("int8_gemm_mma", {"a": codes(2, 3, 64)[:, :2]}, "a: the rows must be evenly spaced"),
        ("int8_gemm_mma", {"out": halves(1, 16).expand(4, 16)}, "out: rows must not overlap"),
        ("int8_gemm_mma", {"residual": None}, "residual_scale: must be None"),
        ("int8_split_k_mma", {"splits": 3}, r"partials: shape must be \(12, 16\)"),
        ("int8_split_k_mma", {"splits": 0}, "splits: must be from 1"),
        ("int8_gemv_mma", {"a": codes(33, 64)}, "a: must have at most 32 rows"),
        ("gemm_sm90", {"num_sms": 0}, "num_sms: must be from 1"),
        ("awq_gemv_mma", {"group_size": 48}, "group_size: must be a multiple of 32"),
        ("svdquant_gemm_mma", {"a_scales": halves(2, 4)}, r"a_scales: shape must be \(2, 8\)"),
    ],
)
def test_bindings_check_their_options(kernels, binding, changes, message):
    with pytest.raises(ValueError, match=message):
        plan(kernels, binding, **changes)


def test_only_the_plain_accumulator_goes_into_int32(kernels):
    out = torch.empty(4, 16, dtype=torch.int32)
    assert plan(kernels, "int8_gemm_mma", **dict.fromkeys(EPILOGUE) | {"out": out})[1] == "int8_gemm_mma"
    with pytest.raises(TypeError, match=r"^out: dtype"):
        plan(kernels, "int8_gemm_mma", out=out)
