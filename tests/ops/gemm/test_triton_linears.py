"""The INT8 and W4A8 linears on Triton's kernels."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import comfy_kitchen as ck
from comfy_kitchen.ops.gemm.triton import tiles
from comfy_kitchen.runtime import scratch

kernels = pytest.importorskip("support.triton_kernels")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def codes(*shape, device):
    return torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def served(function, *args, launches=1, **kwargs):
    with kernels.recorded() as made:
        result = function(*args, **kwargs, backend="triton")
    assert [launch.kernel.__name__ for launch in made].count("int8_gemm_kernel") == launches
    return result


def assert_rounded_once(result, a, row_scales, weight, weight_scale, bias=0, residual=0, gate=1):
    product = (a.double() @ weight.double().t()) * row_scales * weight_scale.double()
    exact, size = residual + gate * (product + bias), abs(residual) + abs(gate) * (product.abs() + abs(bias))
    assert ((result - exact).abs() <= torch.finfo(result.dtype).eps / 2 * exact.abs() + 3e-7 * size + 6e-8).all()


def assert_like_pytorch(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert (result - expected).norm() < 2e-3 * expected.norm()


@settings(
    max_examples=12, derandomize=True, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    m=st.integers(1, 150),
    n=st.integers(1, 150),
    k=st.integers(1, 300),
    dtype=st.sampled_from(FLOATS),
    is_per_column=st.booleans(),
    gap=st.sampled_from([0, 3, 16]),
)
def test_any_size_with_the_whole_epilogue(triton, m, n, k, dtype, is_per_column, gap):
    torch.manual_seed(m)
    device = triton.device
    a, weight = codes(m, k, device=device), codes(n, k + gap, device=device)[:, gap:]
    row_scales = torch.rand(m, 1, device=device) / 1000
    weight_scale, bias, gate = torch.rand(3, n if is_per_column else 1, device=device)
    residual = torch.randn(m, n + gap, device=device).to(dtype)[:, :n]
    buffer = torch.full((m + 2, n + gap), 7.0, dtype=dtype, device=device)
    out = buffer[1:-1, :n]
    served(ck.int8_linear_prequantized, a, row_scales, weight, weight_scale, bias, dtype, residual, gate, out=out)
    assert_rounded_once(out, a, row_scales, weight, weight_scale, bias, residual, gate)
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize("tile", sorted({tile for row in tiles._TILES.values() for tile in row}), ids=str)
def test_every_tile(triton, monkeypatch, tile):
    if triton.device == "cuda" and tile in tiles._TILES[tiles.LARGE] and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the card has too little shared memory")
    monkeypatch.setattr(tiles, "tile_for", lambda *_: tile)
    device, m, n = triton.device, 9 * tile.m + 1, tile.n + 16
    a, weight = codes(m, 2 * tile.k, device=device), codes(n, 2 * tile.k, device=device)
    row_scales, weight_scale = torch.rand(m, 1, device=device), torch.rand(n, device=device)
    result = served(ck.int8_linear_prequantized, a, row_scales, weight, weight_scale)
    assert_rounded_once(result, a, row_scales, weight, weight_scale)


def test_the_residual_may_be_the_result(triton):
    device = triton.device
    a, weight, row_scales = codes(2, 20, 64, device=device), codes(48, 64, device=device), torch.rand(2, 20, 1)
    row_scales, (weight_scale, gate) = row_scales.to(device) / 1000, torch.rand(2, 48, device=device)
    stream = torch.randn(2, 20, 48, device=device).bfloat16()
    before = stream.clone()
    served(ck.int8_linear_prequantized, a, row_scales, weight, weight_scale, None, None, stream, gate, out=stream)
    assert_rounded_once(stream, a, row_scales, weight, weight_scale, 0, before, gate)


@pytest.mark.parametrize("form", ["plain", "swiglu", "tiled", "modulated", "rms_modulated", "nibbles"])
def test_int8_forms_agree_with_pytorch(triton, form):
    torch.manual_seed(0)
    device = triton.device
    x, (norm, modulation) = torch.randn(2, 3, 128, device=device), torch.rand(2, 64, device=device)
    layer = codes(256, 64, device=device), torch.rand(256, 1, device=device), torch.randn(256, device=device)
    rotated = {"convrot": True, "convrot_groupsize": 16}
    function, args, kwargs = {
        "plain": (ck.int8_linear, (x[..., :64], layer[0], torch.tensor(0.5)), {}),
        "swiglu": (ck.int8_linear, (x, *layer), {"input_act": "swiglu", **rotated}),
        "tiled": (ck.int8_linear, (x[..., :64], *layer), {"weight_tiled": True}),
        "modulated": (ck.int8_linear_modulated, (x[..., :64], modulation, *layer), rotated),
        "rms_modulated": (ck.int8_linear_rms_modulated, (x[..., :64], norm, 1e-6, modulation, *layer), rotated),
        "nibbles": (
            ck.int8_linear_prequantized,
            (*ck.quantize_linear_input(x, backend="eager"), *layer),
            {"weight_nibbles": True},
        ),
    }[form]
    kwargs |= {"out_dtype": torch.float32}
    assert_like_pytorch(served(function, *args, **kwargs), function(*args, **kwargs, backend="eager"))


def test_w4a8_is_unpacked_within_the_scratch_memory(triton, monkeypatch):
    torch.manual_seed(0)
    device, n = triton.device, 272
    x, residual = torch.randn(3, 64, device=device), torch.randn(n, device=device)
    stored = codes(n, 32, device=device), torch.rand(n, 4, device=device) * 15, torch.rand(n, device=device) / 100
    options = {"bias": residual / 2, "residual": residual, "residual_scale": residual / 3, "out_dtype": torch.float32}
    expected = ck.w4a8_int8_linear(x, *stored, convrot_groupsize=16, **options, backend="eager")
    quantized = ck.quantize_linear_input(x, True, 16, backend="eager")
    few = [part[:8] for part in stored], {key: x[:8] if torch.is_tensor(x) else x for key, x in options.items()}
    assert_like_pytorch(served(ck.w4a8_int8_linear_prequantized, *quantized, *few[0], **few[1]), expected[:, :8])
    monkeypatch.setattr(scratch, "scratch_bytes", lambda: 256 * 64)
    assert_like_pytorch(served(ck.w4a8_int8_linear, x, *stored, convrot_groupsize=16, **options, launches=2), expected)


def test_no_rows_and_sums_beyond_int32(triton):
    device, scale = triton.device, torch.ones(1, device=triton.device)
    empty = served(ck.int8_linear, torch.ones(0, 32, device=device), codes(8, 32, device=device), scale, launches=0)
    assert empty.shape == (0, 8)
    with pytest.raises(ck.NoCapableBackendError, match="columns"):
        ck.backends.triton.int8_linear(torch.ones(1, 2**17, device=device), codes(1, 2**17, device=device), scale)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offsets_beyond_32_bits(triton):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GB")
    m, size = 2**21 + 200, 1024
    a, weight = codes(m, size, device="cuda"), codes(size, size, device="cuda")
    row_scales, weight_scale = torch.rand(m, 1, device="cuda"), torch.rand(size, device="cuda")
    result = served(ck.int8_linear_prequantized, a, row_scales, weight, weight_scale)
    assert_rounded_once(result[-300:], a[-300:], row_scales[-300:], weight, weight_scale)


@pytest.mark.parametrize("card", kernels.CARDS)
def test_the_tiles_compile_for_other_cards(triton, monkeypatch, card):
    a, vector = codes(64, 1024, device=triton.device), torch.ones(64, device=triton.device)
    residual = torch.ones(64, 64, dtype=torch.bfloat16, device=triton.device)
    with kernels.compiled_for(card):
        for tile in tiles._TILES[tiles.MEDIUM if card == "sm_86" else tiles.SMALL]:
            monkeypatch.setattr(tiles, "tile_for", lambda *_, tile=tile: tile)
            ck.int8_linear_prequantized(a, vector[:, None], a, vector, vector, None, residual, vector, backend="triton")


def test_a_low_rank_term_is_added_before_the_gate(triton):
    device = triton.device
    layer = codes(9, 64, device=device), torch.rand(9, 1, device=device) / 100, codes(24, 64, device=device)
    (weight_scale, bias, gate), residual = torch.rand(3, 24, device=device), torch.randn(9, 24, device=device)
    hidden, up = torch.randn(9, 5, device=device), torch.randn(24, 5, device=device)
    plain = *layer, weight_scale / 100, bias, torch.float32
    wanted = residual + gate * (ck.int8_linear_prequantized(*plain, backend="eager") + hidden @ up.t())
    term = {"low_rank_input": hidden, "low_rank_up": up}
    assert_like_pytorch(served(ck.int8_linear_prequantized, *plain, residual, gate, **term, out=residual), wanted)
