import dataclasses
import gc
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, ROOT
from support.exact_attention import assert_near, attention_kernel, dense, dense_scores, error, qkv
from support.targets import FLOATS, assert_same_bits, broadcastable, floats, layouts, small_scratch

import comfy_kitchen as ck


def attend(target, *arguments, **options):
    return target.call("int8_attention", *arguments, kernel=attention_kernel(target), precision="int8", **options)


def in_two_steps(target, *arguments, **options):
    packed = ck.prequantize_int8_attention(*arguments, **options, precision="int8", backend=target.backend)
    return ck.int8_attention_from_prequantized(packed, backend=target.backend)


@pytest.mark.parametrize("head_dim", [8, 40, 64, 67, 96, 128, 160, 256])
def test_gaussian_inputs(tiered, head_dim):
    q, k, v = qkv(tiered, 450, 700, head_dim, heads=4, batch=2)
    result = attend(tiered, q, k, v)
    assert result.dtype == q.dtype
    assert_near(result, dense(q, k, v), tiered)


@given(
    data=st.data(),
    sizes=st.tuples(st.integers(1, 270), st.integers(1, 600), st.integers(8, 256)),
    group=st.integers(1, 3),
    dtype=floats,
    layout=layouts,
    mask_dtype=st.sampled_from([None, torch.bool, torch.float64, *FLOATS]),
    scale=st.sampled_from([None, 0.0, 0.05, -0.05]),
)
def test_any_shape_layout_and_mask(tiered, data, sizes, group, dtype, layout, mask_dtype, scale):
    q, k, v = qkv(tiered, *sizes, heads=2 * group, batch=2, dtype=dtype, layout=layout)
    mask = tiered.randn(*data.draw(broadcastable((2, 2 * group, *sizes[:2]))), dtype=torch.float32, layout=layout)
    mask = mask_dtype and (mask >= mask.median() if mask_dtype == torch.bool else mask.to(mask_dtype))
    before = [x.clone() for x in (q, k, v)]
    assert_near(attend(tiered, q, k, v, scale, mask), dense(q, k, v, scale, mask), tiered)
    assert all(map(torch.equal, (q, k, v), before))


@pytest.mark.parametrize("function", [attend, in_two_steps])
@pytest.mark.parametrize("masked", [False, -math.inf, -1e4, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("shape", [(257,), (2, 1, 1, 257), (2, 4, 130, 257)], ids=str)
def test_what_is_masked_has_no_effect(tiered, function, masked, shape):
    q, k, v = qkv(tiered, heads=4, batch=2)
    is_live = torch.arange(257, device=q.device) < 77
    keep = is_live & (torch.rand(shape, device=q.device) > 0.2)
    mask = keep if masked is False else torch.where(keep, 0, masked)
    want = function(tiered, q, k, v, attn_mask=mask)
    assert error(want, dense(q, k, v, attn_mask=keep)) < 0.02
    for factor in (40, math.nan):
        padded = (x.where(is_live[:, None], factor * x) for x in (k, v))
        assert_same_bits(function(tiered, q, *padded, attn_mask=mask), want)


@pytest.mark.parametrize("function", [attend, in_two_steps])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_of_the_dtypes_minimum_gives_the_mean_of_the_values(any_card, function, dtype):
    q, k, v = qkv(any_card)
    k[:, :, 77:] *= 40
    v[:, :, 77:] += 3
    mask = torch.full((130, 257), torch.finfo(dtype).min, dtype=dtype, device=q.device)
    mask[:77, :77] = 0
    got, want = function(any_card, q, k, v, attn_mask=mask), dense(q, k, v, attn_mask=mask)
    assert error(want[:, :, -1], v.double().mean(2)) < 1e-9
    assert max(error(got[:, :, rows], want[:, :, rows]) for rows in (slice(77), slice(77, None))) < 0.02


@pytest.mark.parametrize("masked", [False, -math.inf, torch.finfo(torch.float32).min])
def test_each_item_of_a_batch_has_its_own_padding(any_card, masked):
    q, k, v = qkv(any_card, 70, 300, 64, heads=4, batch=4)
    k += 10 * any_card.randn(4, 2, 1, 64)
    columns = torch.arange(300, device=q.device)
    keep = torch.stack([columns >= 0, columns % 3 == 0, columns >= 236, columns < 0])[:, None, None]
    mask = keep if masked is False else torch.where(keep, any_card.randn(300).float(), masked)
    want = dense(q, k, v, attn_mask=mask)
    k[1:3] = k[1:3].where(keep[1:3].mT, math.nan)
    got, lse = attend(any_card, q, k, v, attn_mask=mask, return_lse=True)
    assert all((own - exact).norm() <= 0.02 * exact.norm() for own, exact in zip(got, want, strict=True))
    assert (lse[:3] - dense_scores(q, k.nan_to_num(), attn_mask=mask).logsumexp(3)[:3]).abs().max() < 0.05
    assert (lse[3] < -1e37).all()


@pytest.mark.parametrize("masked", [False, -math.inf, torch.finfo(torch.float32).min])
def test_masked_keys_and_rows(any_card, masked):
    q, k, v = qkv(any_card)
    keep = torch.rand(130, 257, device=q.device) > 0.5
    keep[3, :200], keep[4, 60:], keep[7] = False, False, False
    result = attend(any_card, q, k, v, attn_mask=keep if masked is False else torch.where(keep, 0, masked))
    assert result.isfinite().all()
    if masked in (False, -math.inf):
        assert not result[:, :, 7].any()
    result[:, :, 7] = 0
    assert_near(result, dense(q, k, v, attn_mask=keep), any_card)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "masked"),
    [(128, torch.bfloat16, False), (64, torch.float16, True), (67, torch.float32, False), (256, torch.bfloat16, True)],
)
def test_tokens_first_is_the_same_result_transposed(any_card, head_dim, dtype, masked):
    q, k, v = qkv(any_card, 130, 140, head_dim, heads=4, batch=2, dtype=dtype)
    arguments = q.transpose(1, 2).contiguous().transpose(1, 2), k, v, 0.1, any_card.randn(130, 140) if masked else None
    result = attend(any_card, *arguments, tokens_first=True)
    assert result.is_contiguous()
    assert_same_bits(result.transpose(1, 2), attend(any_card, *arguments))
    assert_near(result.transpose(1, 2).contiguous(), dense(*arguments), any_card)


def test_upstreams_custom_op_with_a_mask(target):
    (q, k, v), mask = qkv(target), target.randn(257)
    assert_same_bits(
        torch.ops.comfy_kitchen.int8_attention_masked(q, k, v, mask, 0.1), ck.int8_attention(q, k, v, 0.1, mask)
    )


def test_zeros_and_constants_come_through_exactly(tiered):
    q, k, v = qkv(tiered)
    assert not attend(tiered, q * 0, k * 0, v * 0).any()
    assert (attend(tiered, q, k, torch.full_like(v, 3.25)) == 3.25).all()
    assert_near(attend(tiered, q * 0, k, v), dense(q * 0, k, v), tiered)


@pytest.mark.parametrize("size", [65504.0, 1e-4])
def test_float16_extremes(tiered, size):
    q, k, v = (x.sign() * size for x in qkv(tiered, dtype=torch.float16))
    k[:, :, :130] = q
    for result in (attend(tiered, q, k, v), in_two_steps(tiered, q, k, v)):
        assert result.isfinite().all()
        assert error(result, dense(q, k, v)) < 0.02


@pytest.mark.parametrize("spoiled", range(3))
def test_nan_is_not_hidden_and_stays_in_its_head(tiered, spoiled):
    tensors = qkv(tiered)
    tensors[spoiled][0, 1, 5, 9] = math.nan
    result = attend(tiered, *tensors)
    assert result[0, 1, 5, 9].isnan()
    assert result[0, 0].isfinite().all()


def test_keys_with_a_large_common_offset(tiered):
    q, k, v = qkv(tiered, dtype=torch.float16)
    k += 40 * tiered.randn(1, 2, 1, 128, dtype=k.dtype)
    assert error(in_two_steps(tiered, q, k, v), dense(q, k, v)) < 0.02


def test_rounding_the_values_has_no_bias_that_long_rows_would_show(tiered):
    q, k, v = qkv(tiered, 8, 40_000, 64)
    assert error(in_two_steps(tiered, q, k, v), dense(q, k, v)) < 0.02


def test_a_pretrained_vision_transformer(tiered):
    """q, k and v of facebook/dinov2-small (Apache-2.0), saved by `examples/dinov2.py --capture`."""
    saved = pytest.importorskip("safetensors.torch").load_file(DATA / "dinov2_attention.safetensors")
    q, k, v = (saved[name].to(tiered.device) for name in "qkv")
    for got, want in zip(in_two_steps(tiered, q, k, v)[0], dense(q, k, v)[0], strict=True):
        assert error(got, want) < 0.02
    # The first key is a sink, which must not cost its neighbors their weights.
    assert error(tiered.int8_attention(q, k, v, precision="int8"), dense(q, k, v)) < 0.007


@pytest.mark.hub
def test_the_model_keeps_its_features(python):
    pytest.importorskip("transformers"), pytest.importorskip("matplotlib")
    done = python(str(ROOT / "examples" / "dinov2.py"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert 1e-4 < float(done.stdout.split("after 12 layers:")[1]) < 0.02


@pytest.mark.parametrize("head_dim", [40, 128, 256])
def test_two_steps_keep_no_input_and_can_be_repeated(tiered, head_dim):
    q, k, v = qkv(tiered, head_dim=head_dim, heads=4, dtype=torch.float16)
    mask = torch.rand(130, 257, device=q.device) > 0.2
    want, packed = (
        dense(q, k, v, 0.07, mask),
        ck.prequantize_int8_attention(q, k, v, 0.07, mask, precision="int8", backend=tiered.backend),
    )
    if tiered.is_native:
        assert_same_bits(
            ck.int8_attention_from_prequantized(packed, backend=tiered.backend), attend(tiered, q, k, v, 0.07, mask)
        )
    inputs = [weakref.ref(x.zero_()) for x in (q, k, v)]
    del q, k, v
    gc.collect()
    assert not any(reference() is not None for reference in inputs)
    assert (packed.original_head_dim, packed.input_dtype, packed.attention_scale) == (head_dim, torch.float16, 0.07)
    first, again = (ck.int8_attention_from_prequantized(packed, backend=tiered.backend) for _ in range(2))
    assert_same_bits(first, again)
    assert error(first, want) < 0.02
    with pytest.raises(dataclasses.FrozenInstanceError):
        packed.cta_k = 128


def test_the_pytorch_version_gives_the_same_in_little_memory(target):
    q, k, v = qkv(target, dtype=torch.float32)
    mask = target.randn(130, 257)
    with small_scratch(20_000):
        assert_near(attend(target, q, k, v, None, mask), dense(q, k, v, None, mask), target)


@pytest.mark.parametrize("function", [ck.int8_attention, ck.prequantize_int8_attention])
def test_bad_arguments_are_named(target, function):
    q, k, v = qkv(target, heads=4)
    for kind, name, bad in [
        (ValueError, "q", q[0]),
        (ValueError, "q", q[:, :, :0]),
        (ValueError, "q", q.repeat(1, 1, 1, 3)),
        (TypeError, "q", q.double()),
        (TypeError, "k", k.half()),
        (ValueError, "k", torch.cat([k, k[:, :1]], 1)),
        (ValueError, "k", k.to("meta")),
        (ValueError, "v", v[:, :, :9]),
        (ValueError, "scale", math.inf),
        (ValueError, "scale", math.nan),
        (ValueError, "precision", "fp8"),
        (ValueError, "attn_mask", q.new_ones(3, 257)),
        (TypeError, "attn_mask", q.new_ones(257, dtype=torch.int32)),
    ]:
        with pytest.raises(kind, match=f"^{name}: "):
            function(**{"q": q, "k": k, "v": v, name: bad}, backend=target.backend)
    assert_near(attend(target, q, k, v), dense(q, k, v), target)


def test_altered_codes_are_refused(target):
    packed = ck.prequantize_int8_attention(*qkv(target), precision="int8", backend=target.backend)
    with pytest.raises(TypeError, match=r"^quantized: "):
        ck.int8_attention_from_prequantized(packed.q)
    for name in ("q", "k", "v", "q_scale", "k_scale", "v_scale"):
        for bad in (getattr(packed, name)[:, :1], getattr(packed, name).double()):
            with pytest.raises((ValueError, ck.NoCapableBackendError), match=f"{name}: "):
                ck.int8_attention_from_prequantized(dataclasses.replace(packed, **{name: bad}), backend=target.backend)
