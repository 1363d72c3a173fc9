"""The GEMM and the convolution with float16 accumulation: who gets them, and how near they stay to float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.targets import (
    GPU_BACKEND,
    Target,
    as_card,
    assert_refused_by_name,
    broadcastable,
    laid_out,
    layouts,
    plans_without_gpu,
)
from support.weights import relative_error

import comfy_kitchen as ck
from comfy_kitchen.checks.cases import cases_of
from comfy_kitchen.checks.compare import compare
from comfy_kitchen.ops.gemm.fp16_accumulation import SQUARE, WIDE, forced
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection

GEMM, CONV = "fp16_gemm_mma", "fp16_conv3d_mma"
GPU = Target("cuda", GPU_BACKEND)
# A run of 32 mma, or of Turing's 64, rounds its sum as many times.
LIMIT = 2e-3


@pytest.fixture
def allow():
    if not hasattr(torch.backends.cuda.matmul, "allow_fp16_accumulation"):
        pytest.skip("needs torch 2.7")
    set_flag = functools.partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
    yield set_flag
    set_flag(False)


@pytest.fixture
def geforce():
    info = devices.device_info(torch.device("cuda", 0))
    if not info.has_mma:
        pytest.skip("needs the tier mma")
    with as_card(None if info.has_fast_fp16_accumulation else 86 if info.has_bf16_mma else 75):
        yield


def halves(*shape, **options):
    return GPU.randn(*shape, dtype=torch.float16, **options)


def linear(x, weight, gate=1.0):
    """The product alone, through the kernel."""
    with forced(SQUARE):
        return GPU.fp16_linear(x, weight, None, x.new_zeros(1), GPU.tensor([gate]), kernel=GEMM)


def layer(m=1408, n=1536, k=16, dtype=torch.float16):
    return [torch.empty(shape, dtype=dtype) for shape in [(m, k), (n, k), (n,), (m, n), (n,)]]


def convolution(channels=8, filters=128, side=130, dtype=torch.float16):
    shapes = [(1, channels, 1, side, side), (filters, channels, 1, 3, 3), (filters,)]
    return [torch.zeros(shape, dtype=dtype) for shape in shapes]


@pytest.fixture
def last_kernel(kernels):
    if not hasattr(kernels, GEMM):
        pytest.skip("needs the tier mma")

    def plan(arch, name, arguments):
        with as_card(arch):
            return next(reversed(plans_without_gpu(kernels, name, *arguments)), None)

    return plan


@pytest.mark.parametrize(
    ("name", "arch", "gains"),
    [
        ("NVIDIA GeForce RTX 2060", 75, True),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", 89, True),
        ("NVIDIA GeForce RTX 5090", 120, True),
        ("NVIDIA GeForce GTX 1660", 75, False),
        ("NVIDIA L40S", 89, False),
        ("NVIDIA A100-SXM4-80GB", 80, False),
        ("NVIDIA H100 PCIe", 90, False),
        ("NVIDIA B200", 100, False),
    ],
)
def test_only_geforce_cards_with_tensor_cores_gain(monkeypatch, name, arch, gains):
    monkeypatch.delenv("COMFY_KITCHEN_ARCH", raising=False)
    assert devices.describe_nvidia(name, arch, arch, True, 100).has_fast_fp16_accumulation is gains


def test_the_kernels_serve_only_where_they_can_win(last_kernel, allow):
    for name, make, kernel in [("fp16_linear", layer, GEMM), ("fp16_conv3d", convolution, CONV)]:
        allow(True)
        assert [last_kernel(arch, name, make()) for arch in (75, 120)] == [kernel] * 2
        assert last_kernel(80, name, make()) != kernel
        assert last_kernel(86, name, make(dtype=torch.float32)) != kernel
        allow(False)
        assert last_kernel(86, name, make()) != kernel
    allow(True)
    for arguments in (layer(m=128), layer(k=12), layer()[:3]):
        assert last_kernel(86, "fp16_linear", arguments) is None
    for arguments in (convolution(channels=3), convolution(filters=8), convolution(side=16)):
        assert last_kernel(86, "fp16_conv3d", arguments) != CONV


def test_a_torch_without_the_flag_keeps_float32(last_kernel, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", object())
    assert last_kernel(86, "fp16_conv3d", convolution()) != CONV


def test_bindings_refuse_each_tensor_by_name(kernels, last_kernel):
    x, weight, bias, out, gate = layer(12, 16, 8)
    scales = {"tile_m": 128, "tile_n": 128, "row_scales": None, "weight_scale": None}
    epilogue = {**scales, "bias": bias, "residual": out, "residual_scale": gate, "out": out}
    video = {"x": x.new_empty(1, 2, 3, 6, 8), "weight": x.new_empty(16, 1, 2, 2, 8), "t": 1, "h": 1, "w": 2}
    assert_refused_by_name(kernels, CONV, video | epilogue)
    for binding, arguments, name in [
        (GEMM, {"a": x.bfloat16(), "weight": weight}, "a"),
        (GEMM, {"a": x, "weight": x.new_empty(16, 16)}, "weight"),
        (CONV, video | {"x": x.new_empty(1, 2, 3, 6, 4)}, "x"),
        (CONV, video | {"weight": x.new_empty(16, 3, 2, 2, 8)}, "weight"),
        (CONV, video | {"w": 0}, "stride_w"),
        (CONV, video | {"w": 1}, "residual"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
            assert_refused_by_name(kernels, binding, arguments | epilogue)


@pytest.mark.gpu
@given(m=st.integers(1, 300), n=st.integers(1, 300), vectors=st.integers(1, 200), gaps=st.booleans())
def test_linear(geforce, m, n, vectors, gaps):
    layout = "padded_rows" if gaps else "packed"
    x, weight = (halves(rows, 8 * vectors, layout=layout) for rows in (m, n))
    bias, residual, gate = halves(n), halves(m, n, layout=layout), halves(n)
    product = x.double().abs() @ weight.double().abs().T + bias.abs()
    want = residual + gate * F.linear(x.double(), weight.double(), bias.double())
    with forced(WIDE):
        got = GPU.fp16_linear(x, weight, bias, residual, gate, kernel=GEMM)
        assert ((got - want).abs() <= LIMIT * (residual.abs() + gate.abs() * product)).all()
        assert m * n < 100 or relative_error(got, want) < LIMIT
    with forced(SQUARE):
        assert torch.equal(GPU.fp16_linear(x, weight, bias, residual, gate, out=residual), got)


@pytest.mark.gpu
@given(
    data=st.data(),
    channels=st.sampled_from([8, 24, 96]),
    filters=st.sampled_from([13, 96, 136]),
    taps=st.tuples(*[st.integers(1, 4)] * 3),
    stride=st.tuples(*[st.integers(1, 3)] * 3),
    layout=layouts,
    is_window=st.booleans(),
)
def test_convolution(geforce, data, channels, filters, taps, stride, layout, is_window):
    x = halves(2, 5, 11, 14, channels, layout=layout).movedim(4, 1)
    x = x[:, :, 1:, 2:-1, 1:-2] if is_window else x
    weight = laid_out(halves(filters, *taps, channels), layout).movedim(4, 1)
    bias = data.draw(st.sampled_from([None, halves(filters, layout=layout)]))
    want = F.conv3d(x.double(), weight.double(), None if bias is None else bias.double(), stride)
    shape = data.draw(st.none() | st.just(want.shape) | broadcastable(want.shape))
    residual = None if shape is None else torch.randn(shape).to(x)
    with forced(WIDE):
        got = GPU.fp16_conv3d(x, weight, bias, residual, stride, kernel=CONV)
        assert relative_error(got, want if residual is None else want + residual) < LIMIT
        assert got.is_contiguous(memory_format=torch.channels_last_3d)
    with forced(SQUARE):
        window = laid_out(got.movedim(1, 4).clone(), "padded_rows").movedim(4, 1).zero_()
        for out in (torch.zeros_like(got), window, *([residual] if shape == want.shape else [])):
            assert torch.equal(GPU.fp16_conv3d(x, weight, bias, residual, stride, out), got)


@pytest.mark.gpu
def test_a_convolution_may_overwrite_its_input(geforce):
    x, weight = halves(1, 4, 64, 64, 512).movedim(4, 1), halves(512, 512, 1, 1, 1)
    with forced(SQUARE):
        want = GPU.fp16_conv3d(x, weight, kernel=CONV)
        assert torch.equal(GPU.fp16_conv3d(x, weight, out=x), want)


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0.0, 0.25])
@pytest.mark.parametrize("k", [512, 13824, 1 << 17])
def test_the_error_does_not_grow_with_k(geforce, k, mean):
    """With a mean, one float16 sum would stop growing once its steps exceed the terms."""
    x, weight = halves(2, 64, k, mean=mean, std=0.25)
    assert relative_error(linear(x, weight), x.double() @ weight.double().T) < LIMIT


@pytest.mark.gpu
def test_only_a_run_or_the_result_can_overflow(geforce):
    x, weight = halves(6, 4096).fill_(8), halves(8, 4096).fill_(8)
    x[1, 2048:] = -8
    x[2, :512], x[3, :512] = 32, -32
    x[4, 7], x[5, 7] = torch.inf, torch.nan
    inf, nan = torch.inf, torch.nan
    for gate, column in [(1 / 64, [4096, 0, inf, -inf, inf, nan]), (1.0, [inf, 0, inf, -inf, inf, nan])]:
        want = GPU.tensor(column, torch.float16)[:, None].expand(6, 8)
        torch.testing.assert_close(linear(x, weight, gate), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_resolved_call_follows_the_flag(geforce, allow):
    count = devices.device_info(torch.device("cuda", 0)).multiprocessors
    for name, kernel, arguments in [
        ("fp16_conv3d", CONV, (halves(count, 64, 1, 10, 18), halves(128, 64, 1, 3, 3), None, None, (1, 1, 1))),
        ("fp16_linear", GEMM, (halves(128 * count, 512), halves(128, 512), None, halves(128), halves(128))),
    ]:
        allow(False)
        assert "allow_fp16_accumulation" in ck.explain(name, *arguments).declined[f"{GPU_BACKEND}/{kernel}"]
        run = OPS[name].resolve(*arguments).run
        exact = run(*arguments)
        with forced(SQUARE):
            fast = run(*arguments)
        assert not torch.equal(fast, exact)
        allow(True)
        assert ck.explain(name, *arguments).kernel == kernel
        assert torch.equal(run(*arguments), fast)
        allow(False)
        assert torch.equal(run(*arguments), exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "kernel"), [("vae", CONV), ("float_linear", GEMM)])
def test_the_first_use_checks_the_kernels_before_the_flag_is_set(geforce, family, kernel):
    device = torch.device("cuda", 0)
    outcomes = [compare(case, selection.module, device) for case in cases_of(family, torch.bfloat16, device)]
    assert all(outcome.passed for outcome in outcomes)
    assert (f"mma/{kernel}",) in [outcome.kernels for outcome in outcomes]
