"""When dense attention is left to torch, and that it then means what the 8-bit kernels do."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.exact_attention import dense, error, qkv
from support.targets import FLOATS, assert_same_bits, broadcastable, floats, layouts, small_scratch

import comfy_kitchen as ck
from comfy_kitchen.ops.attention import choice, exact, exact_native
from comfy_kitchen.runtime import devices


@pytest.fixture(params=[exact.FUSED, None], ids=["fused", "chunked"])
def torchs(request, tiered, monkeypatch):
    """On a CPU too, torch's attention is called as on cards with and without a fused kernel."""
    monkeypatch.setattr(exact_native, "supports", lambda *_: False)
    if tiered.device == "cpu" or request.param is None:
        monkeypatch.setattr(exact, "fused_kernel", lambda *_: request.param)
    return tiered


@given(
    data=st.data(),
    sizes=st.tuples(st.integers(1, 100), st.integers(1, 100), st.integers(1, 256)),
    group=st.integers(1, 3),
    dtype=floats,
    layout=layouts,
    mask_kind=st.sampled_from([None, "causal", torch.bool, torch.float64, *FLOATS]),
    scale=st.sampled_from([None, 0.0, 0.05, -0.05]),
)
def test_any_shape_layout_and_mask(torchs, data, sizes, group, dtype, layout, mask_kind, scale):
    q, k, v = qkv(torchs, *sizes, heads=2 * group, batch=2, dtype=dtype, layout=layout)
    mask = torchs.randn(*data.draw(broadcastable((2, 2 * group, *sizes[:2]))), dtype=torch.float32, layout=layout)
    mask = (
        mask >= mask.median()
        if mask_kind == torch.bool
        else None
        if mask_kind in (None, "causal")
        else mask.to(mask_kind)
    )
    before, is_causal = [x.clone() for x in (q, k, v)], mask_kind == "causal"
    with small_scratch(100_000):
        got = torchs.int8_attention(q, k, v, scale, mask, is_causal=is_causal)
    assert (got.shape, got.dtype, got.is_contiguous()) == (q.shape, dtype, True)
    assert error(got, dense(q, k, v, scale, mask, is_causal)) < max(torch.finfo(dtype).eps, 2e-5)
    assert all(map(torch.equal, (q, k, v), before))


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_rows_without_a_key_and_rows_of_the_minimum(torchs, precision, dtype):
    q, k, v = qkv(torchs, 20, 100, dtype=torch.float16)
    mask = torch.zeros(20, 100, dtype=dtype, device=q.device)
    mask[3], mask[4:6], mask[5, 50:] = -math.inf, torch.finfo(dtype).min, -math.inf
    got = torchs.int8_attention(q, k, v, None, mask, precision=precision)
    assert not got[:, :, 3].any()
    assert error(got[:, :, 4], v.double().mean(2)) < 0.02
    assert error(got[:, :, 5], v[:, :, :50].double().mean(2)) < 0.02


def test_padding_has_no_effect(torchs):
    q, k, v = qkv(torchs)
    keep = torch.arange(257, device=q.device) < 77
    padded = (x.where(keep[:, None], math.nan) for x in (k, v))
    assert_same_bits(torchs.int8_attention(q, *padded, None, keep), torchs.int8_attention(q, k, v, None, keep))


@pytest.mark.parametrize("keys", [77, 226, 512])
def test_a_prompt_whose_first_token_takes_most_of_the_weight(tiered, keys):
    q, k, v = qkv(tiered, keys=keys, head_dim=64)
    q[..., 0], k[..., 0], k[:, :, 0] = 8, 0, 0
    k[:, :, 0, 0] = math.log(9 * keys) + 0.5
    v[:, :, 0] *= 0.01
    want, packed = dense(q, k, v), ck.prequantize_int8_attention(q, k, v, backend=tiered.backend)
    assert error(tiered.int8_attention(q, k, v), want) < 0.01
    for x in (q, k, v):
        x.zero_()
    assert error(ck.int8_attention_from_prequantized(packed, backend=tiered.backend), want) < 0.01


HOPPER, AMPERE = (devices.describe_nvidia("", arch, arch, True, 100) for arch in (90, 86))


@pytest.mark.parametrize(
    ("card", "fused", "sizes", "options", "reason"),
    [
        (AMPERE, None, (9000, 1023, 128), {}, "fewer than 1,024 keys"),
        (AMPERE, None, (1000, 9000, 128), {"is_causal": True}, "fewer than 1,024 keys"),
        (AMPERE, None, (1, 1024, 128), {}, None),
        (AMPERE, exact.FUSED, (1023, 9000, 128), {}, "below 1,024 queries"),
        (AMPERE, exact.FUSED, (1024, 1024, 40), {}, None),
        (AMPERE, exact.FUSED, (9000, 2048, 40), {"mask": torch.ones(1)}, "fewer than 3,072 keys"),
        (AMPERE, exact.FUSED, (1024, 3072, 40), {"mask": torch.ones(1)}, None),
        (AMPERE, exact.FUSED, (2047, 2047, 128), {"is_causal": True}, "below 2,048"),
        (HOPPER, exact.CUDNN, (3583, 3583, 128), {}, "faster on this card below 3,584"),
        (HOPPER, exact.CUDNN, (3584, 3584, 128), {}, None),
        (HOPPER, exact.CUDNN, (3584, 3584, 40), {}, None),
        (HOPPER, exact.CUDNN, (4000, 4000, 128), {"is_causal": True}, "below 6,144"),
        (HOPPER, exact.CUDNN, (4000, 4000, 128), {"mask": torch.ones(4000, dtype=torch.bool)}, None),
        (HOPPER, exact.CUDNN, (9000, 9000, 128), {"mask": torch.ones(9000, 1)}, "other than key padding"),
        (HOPPER, exact.FUSED, (2000, 2000, 64), {}, None),
        (HOPPER, exact.CUDNN, (9, 9, 64), {"precision": "int8"}, None),
        (HOPPER, exact.CUDNN, (9000, 9000, 128), {"precision": "exact"}, "precision"),
    ],
)
def test_the_rule_of_each_tier(monkeypatch, card, fused, sizes, options, reason):
    monkeypatch.setattr(devices, "device_info", lambda device: card)
    monkeypatch.setattr(exact, "fused_kernel", lambda *_: fused)
    q, k = (torch.empty(1, 2, count, sizes[2], device="meta") for count in sizes[:2])
    found = choice.exact_reason(q, k, k, **{"mask": None, "is_causal": False, "precision": "auto", **options})
    assert found is None if reason is None else reason in found


@pytest.mark.gpu
def test_explain_shows_the_choice(native_tier):
    few, many = (ck.explain(ck.int8_attention, *qkv(native_tier, 4096, keys)) for keys in (77, 4096))
    assert few.kernel == ("exact_attention_sm90" if many.tier == "sm90" else None)
    assert "1,024 keys" in few.declined[f"{many.backend}/{many.kernel}"]


def test_a_registered_function_with_upstreams_signature_serves_upstreams_calls(registry):
    class Backend:
        @staticmethod
        def int8_attention(q, k, v, scale=None, attn_mask=None):
            return q

    registry.register("theirs", Backend, {"int8_attention": ck.constraints.FunctionConstraints({}, frozenset({"cpu"}))})
    q = torch.randn(1, 1, 4, 8)
    assert ck.int8_attention(q, q, q, backend="theirs") is q
    with pytest.raises(TypeError, match="is_causal"):
        ck.int8_attention(q, q, q, is_causal=True, backend="theirs")
