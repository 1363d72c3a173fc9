"""Hopper's own kernel for exact attention."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.exact_attention import dense, dense_scores, error, qkv
from support.targets import (
    GPU_BACKEND,
    Target,
    as_card,
    assert_refused_by_name,
    assert_same_bits,
    layouts,
    on_gpu,
    plans_without_gpu,
)

from comfy_kitchen.ops.attention import exact_native
from comfy_kitchen.runtime import devices

KERNEL = "exact_attention_sm90"


@pytest.fixture
def hopper():
    if not devices.device_info(torch.device("cuda", 0)).has_wgmma:
        pytest.skip("needs Hopper")
    return Target("cuda", GPU_BACKEND)


def attend(target, *arguments, **options):
    return target.int8_attention(*arguments, precision="exact", kernel=KERNEL, **options)


def assert_exact(got, want):
    """Row by row, so that one wrong row shows. The probabilities and the result are each rounded once."""
    assert ((got.double() - want).norm(dim=3) <= 2 * torch.finfo(got.dtype).eps * want.norm(dim=3)).all()
    assert error(got, want) < torch.finfo(got.dtype).eps / 2


@pytest.mark.gpu
@given(
    sizes=st.tuples(st.integers(1, 450), st.integers(1, 700), st.integers(1, 16).map(lambda vectors: 8 * vectors)),
    heads=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 3)),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    layout=layouts,
    scale=st.sampled_from([None, 0.0, 0.3, -0.05]),
    flags=st.tuples(st.booleans(), st.booleans()),
    consumers=st.integers(1, 3),
)
@example((1, 1, 8), (1, 1, 1), torch.float16, "packed", None, (False, False), 3)
@example((384, 256, 128), (2, 2, 2), torch.float16, "packed", None, (True, True), 3)
def test_any_shape_and_layout(hopper, sizes, heads, dtype, layout, scale, flags, consumers):
    (batch, key_heads, group), (is_causal, tokens_first) = heads, flags
    q, k, v = qkv(hopper, *sizes, key_heads * group, key_heads, batch, dtype=dtype, layout=layout)
    options = {"is_causal": is_causal, "tokens_first": tokens_first}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact_native, "count_consumers", lambda *_: consumers)
        got, lse = attend(hopper, q, k, v, scale, return_lse=True, **options)
        assert_same_bits(attend(hopper, q, k, v, scale, **options), got)
    assert (got.dtype, got.is_contiguous()) == (dtype, True)
    assert_exact(got.transpose(1, 2) if tokens_first else got, dense(q, k, v, scale, None, is_causal))
    torch.testing.assert_close(
        lse.double(), dense_scores(q, k, scale, None, is_causal).logsumexp(3), atol=2e-5, rtol=2e-6
    )


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("head_dim", [64, 80, 128])
def test_many_tiles_for_each_thread_block(hopper, head_dim, is_causal):
    """K and V fit the L2 only with heads of 64, so causal tiles come in both orders."""
    q, k, v = (hopper.randn(3, tokens, 61, head_dim).transpose(1, 2) for tokens in (700, 610, 610))
    assert_exact(attend(hopper, q, k, v, is_causal=is_causal), dense(q, k, v, is_causal=is_causal))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_expanded_inputs(hopper, axis):
    q, k, v = (x.narrow(axis, 0, 1).expand_as(x) for x in qkv(hopper, batch=2))
    assert_exact(attend(hopper, q, k, v), dense(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize("spoiled", range(3), ids=list("qkv"))
def test_nan_stays_in_its_head(hopper, spoiled):
    inputs = qkv(hopper, 70, 77, 40, heads=150, key_heads=150)
    clean = attend(hopper, *inputs)
    inputs[spoiled][0, 1, 0, 0] = math.nan
    got = attend(hopper, *inputs)
    assert got[0, 1, 0, 0].isnan()
    got[0, 1] = clean[0, 1]
    assert_same_bits(got, clean)


@pytest.mark.parametrize(
    ("sizes", "key_heads", "dtype", "options", "is_ours"),
    [
        ((70, 77, 40), 2, torch.float16, {}, True),
        ((70, 77, 40), 2, torch.float32, {}, False),
        ((70, 77, 36), 2, torch.float16, {}, False),
        ((70, 77, 136), 2, torch.float16, {}, False),
        ((70, 77, 40), 2, torch.float16, {"attn_mask": torch.ones(77, dtype=torch.bool)}, False),
        ((1, 2048, 8), 2, torch.bfloat16, {}, False),
        ((1, 2048, 8), 1, torch.bfloat16, {}, True),
    ],
)
def test_which_calls_it_takes(kernels, arguments, sizes, key_heads, dtype, options, is_ours):
    inputs = qkv(Target("cpu", None), *sizes, key_heads=key_heads, dtype=dtype)
    with as_card(90):
        planned = plans_without_gpu(kernels, "int8_attention", *inputs, precision="exact", **options)
    assert planned == [KERNEL] * is_ours


@pytest.fixture
def arguments(kernels):
    if not hasattr(kernels, KERNEL):
        pytest.skip("built without Hopper's kernels")
    q, k = torch.zeros(2, 4, 5, 16).half(), torch.zeros(2, 2, 7, 16).half()
    tensors = {"q": q, "k": k, "v": k, "out": q, "lse": torch.zeros(2, 4, 5)}
    return {**tensors, "scale": 1.0, "is_causal": False, "consumers": 3, "num_sms": 132}


def test_the_binding_checks_each_tensor(kernels, arguments):
    assert_refused_by_name(kernels, KERNEL, arguments)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("q", torch.zeros(2, 4, 5, 12).half(), "multiple of 8"),
        ("q", torch.zeros(2, 4, 5, 136).half(), "up to 128"),
        ("q", torch.zeros(2, 4, 0, 16).half(), "at least 1"),
        ("q", torch.zeros(2, 4, 5, 20).half()[..., :16], "aligned"),
        ("k", torch.zeros(2, 3, 7, 16).half(), "divide"),
        ("k", torch.zeros(16).half().expand(2, 2, 7, 16), "expanded"),
        ("v", torch.zeros(2, 2, 8, 16).half(), "shape"),
        ("out", torch.zeros(2, 4, 5, 16).bfloat16(), "dtype"),
        ("lse", torch.zeros(2, 4, 6), "shape"),
        ("scale", -1.0, "negative"),
        ("consumers", 4, "from 1 to 3"),
    ],
)
def test_the_binding_refuses(kernels, arguments, name, wrong, message):
    given = {**arguments, name: wrong}.values()
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        kernels.plan(KERNEL, *(on_gpu(item) if torch.is_tensor(item) else item for item in given))
