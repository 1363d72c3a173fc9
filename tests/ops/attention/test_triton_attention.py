"""Dense attention on Triton's kernels."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import comfy_kitchen as ck
from comfy_kitchen.ops.attention.triton import tiles
from comfy_kitchen.runtime import scratch

kernels = pytest.importorskip("support.triton_kernels")


def inputs(device, queries=70, keys=150, head_dim=64, dtype=torch.float32, batch=1, heads=2, kv_heads=1):
    torch.manual_seed(0)
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *shape, head_dim, device=device).to(dtype).transpose(1, 2) for shape in shapes]


def reference(q, k, v, scale=None, mask=None, is_causal=False):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(3).nan_to_num(0) @ v, scores.logsumexp(3)


def in_8_bits(*args, launches=1, **kwargs):
    with kernels.recorded() as made:
        result = ck.int8_attention(*args, **kwargs, precision="int8", backend="triton")
    assert [launch.kernel.__name__ for launch in made].count("attention_kernel") == launches
    return result


def assert_near(result, expected, share=0.02):
    assert result.shape == expected.shape
    assert (result - expected).norm() <= share * expected.norm()


@settings(
    max_examples=6, derandomize=True, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    queries=st.integers(1, 200),
    keys=st.integers(1, 200),
    head_dim=st.sampled_from([20, 64, 128, 160]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    is_causal=st.booleans(),
    tokens_first=st.booleans(),
)
def test_any_shape(triton, queries, keys, head_dim, dtype, is_causal, tokens_first):
    q, k, v = inputs(triton.device, queries, keys, head_dim, dtype)
    out, lse = in_8_bits(q, k, v, is_causal=is_causal, tokens_first=tokens_first, return_lse=True)
    expected, expected_lse = reference(q, k, v, is_causal=is_causal)
    assert out.is_contiguous()
    assert out.dtype == dtype
    assert_near(out.transpose(1, 2) if tokens_first else out, expected)
    assert (lse - expected_lse).abs().max() < 0.06


@pytest.mark.parametrize("memory", [tiles.LARGE, tiles.MEDIUM, tiles.SMALL])
def test_causal_with_each_table_of_tiles(triton, monkeypatch, memory):
    if triton.device == "cuda" and memory > tiles.shared_memory(torch.device("cuda", 0)):
        pytest.skip("the card has too little shared memory")
    monkeypatch.setattr(tiles, "shared_memory", lambda device: memory)
    q, k, v = inputs(triton.device, 270, 200, 128, torch.bfloat16, heads=1)
    assert_near(in_8_bits(q, k, v, is_causal=True), reference(q, k, v, is_causal=True)[0])


@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_scales_that_are_not_positive(triton, scale):
    q, k, v = inputs(triton.device, heads=1)
    assert_near(in_8_bits(q, k, v, scale), reference(q, k, v, scale)[0])


def test_outlying_channels_and_values_beyond_float16(triton):
    q, k, v = inputs(triton.device, heads=1)
    q[..., 3] *= 20
    k[..., 3] /= 20
    q, k, sizes = q / 1e6, (k + 50) * 1e6, torch.logspace(-12, 12, 64, device=v.device)
    # The outlier makes a rotated query 2.7 times as large, and with it the error. Unrotated, that is near 5%.
    assert_near(in_8_bits(q, k, v * sizes) / sizes, reference(q, k, v)[0], 0.03)


def test_padding_may_hold_anything(triton):
    q, k, v = inputs(triton.device, batch=2, heads=1)
    mask = torch.rand(2, 1, 1, 150, device=q.device) < 0.5
    mask[0, ..., :70] = False
    spoiled = (x.masked_fill(~mask.mT, math.nan) for x in (k, v))
    assert_near(in_8_bits(q, *spoiled, attn_mask=mask), reference(q, k, v, mask=mask)[0])


def test_a_bias_for_each_head_in_chunks_of_heads(triton, monkeypatch):
    monkeypatch.setattr(scratch, "scratch_bytes", lambda: 1)
    q, k, v = inputs(triton.device, 20, 70, batch=2, heads=4, kv_heads=2)
    mask = torch.randn(4, 20, 70, device=q.device)
    mask[:, 0], mask[:, 1] = -math.inf, torch.finfo(torch.float32).min
    out, lse = in_8_bits(q, k, v, attn_mask=mask, return_lse=True, launches=2)
    expected, expected_lse = reference(q, k, v, mask=mask)
    assert_near(out, expected)
    assert not out[:, :, 0].any()
    assert (lse[:, :, 0] == -math.inf).all()
    assert_near(out[:, :, 1], v.mean(2).repeat_interleave(2, 1), 1e-3)
    assert (lse - expected_lse)[:, :, 2:].abs().max() < 0.06


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_stays_in_its_head(triton, spoiled):
    operands = inputs(triton.device, 5, 9, kv_heads=2)
    operands[spoiled][0, 1, 2, 3] = math.nan
    assert in_8_bits(*operands).isnan().flatten(2).any(2).tolist() == [[False, True]]


def test_few_keys_are_exact(triton):
    q, k, v = inputs(triton.device)
    with kernels.recorded() as made:
        out = ck.int8_attention(q, k, v, backend="triton")
        _, lse = ck.int8_attention(q, k, v, return_lse=True, backend="triton")
    assert not made
    for result, expected in zip((out, lse), reference(q, k, v), strict=True):
        assert_near(result, expected, 1e-5)


@pytest.mark.parametrize(("memory", "is_exact"), [(tiles.LARGE, True), (tiles.MEDIUM, False)])
def test_many_keys_go_to_torch_only_where_that_is_faster(triton, monkeypatch, memory, is_exact):
    monkeypatch.setattr("comfy_kitchen.ops.attention.triton.launchers.shared_memory", lambda device: memory)
    monkeypatch.setattr("comfy_kitchen.ops.attention.exact.fused_kernel", lambda *_: "a kernel")
    with kernels.recorded(run=False) as made:
        ck.int8_attention(*inputs(triton.device, 3584, 3584, heads=1), backend="triton")
    assert (not made) == is_exact


def test_either_backend_takes_the_second_step(triton):
    q, k, v = inputs(triton.device, 30, 90, 72, torch.float16, batch=2)
    mask = torch.rand(2, 1, 30, 90, device=q.device) < 0.8
    for first, second in [("triton", "triton"), ("triton", "eager"), ("eager", "triton")]:
        with kernels.recorded() as made:
            packed = ck.prequantize_int8_attention(q, k, v, attn_mask=mask, precision="int8", backend=first)
            out = ck.int8_attention_from_prequantized(packed, backend=second)
        assert len(made) == 3 * (first == "triton") + 4 * (second == "triton")
        assert_near(out, reference(q, k, v, mask=mask)[0])
        assert packed.k_scale.view(torch.int32)[0, :, 4:].tolist() == [[64, 0, 0, 0], [26, 64, 0, 0]]


@pytest.mark.parametrize("card", kernels.CARDS)
def test_the_kernels_compile_for_other_cards(triton, monkeypatch, card):
    monkeypatch.setattr(tiles, "shared_memory", lambda device: tiles.MEDIUM if card == "sm_86" else tiles.SMALL)
    q, k, v = inputs(triton.device, head_dim=128, dtype=torch.bfloat16)
    with kernels.compiled_for(card):
        ck.int8_attention(q, k, v, precision="int8", backend="triton")
        packed = ck.prequantize_int8_attention(q, k, v, precision="int8", backend="triton")
        ck.int8_attention_from_prequantized(packed, backend="triton")
