"""Triton's quantizers against the PyTorch versions. Naming the backend makes it serve, or raise."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import comfy_kitchen as ck
from comfy_kitchen.exceptions import NoCapableBackendError
from comfy_kitchen.ops.common.hadamard import rotate
from comfy_kitchen.ops.gemm.prologue import unfused_input
from comfy_kitchen.ops.quant.w4a8.format import Stored
from comfy_kitchen.runtime.op import OPS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def awkward(columns, dtype):
    """Two ordinary rows, and then zeros, NaN, infinity, the largest values and tiny ones."""
    x = randn(7, columns, dtype=dtype)
    x[2], x[3, 5], x[4, -1] = 0, torch.nan, -torch.inf
    x[5] = x[5].sign() * torch.finfo(dtype).max
    x[6] *= 1e-6 if dtype == torch.float16 else 1e-29
    return x


def run(target, name, *args):
    results = OPS[name].function(*(a.to(target.device) if torch.is_tensor(a) else a for a in args), backend="triton")
    return [None if result is None else result.cpu() for result in listed(results)]


def listed(results):
    return results if isinstance(results, tuple) else [results]


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a.float(), b.float(), rtol=0, atol=0, equal_nan=True)


def check(target, name, *args):
    actual = run(target, name, *args)
    assert_same(actual, listed(OPS[name].function(*args, backend="eager")))
    return actual


@pytest.mark.parametrize(("fp8", "dtype"), [(E4M3, torch.bfloat16), (E5M2, torch.float16)], ids=str)
def test_fp8_divides_and_rounds_every_16_bit_value(triton, fp8, dtype):
    x, limit = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype), torch.finfo(fp8).max
    scale = torch.tensor(0.75)
    assert_same(
        run(triton, "quantize_per_tensor_fp8", x, scale, fp8), [(x.float() / scale).clamp(-limit, limit).to(fp8)]
    )
    check(triton, "quantize_fp8_with_scale", torch.tensor([0, 1, -1], dtype=dtype), torch.zeros(1), fp8)


@pytest.mark.parametrize(
    ("fp8", "dtype"), [(E4M3, torch.bfloat16), (E4M3, torch.float16), (E5M2, torch.float32)], ids=str
)
def test_fp8_dequantizes_every_code(triton, fp8, dtype):
    for scale in (0.375, 4096.0, 2.0**125, torch.inf):
        check(triton, "dequantize_per_tensor_fp8", torch.arange(256).byte().view(fp8), torch.tensor(scale), dtype)


@each_dtype
def test_nvfp4(triton, dtype):
    x, hi_first = awkward(272, dtype), dtype != torch.float16
    for scale in (torch.tensor(0.0017), torch.tensor(0.0)):
        codes, scales = check(triton, "quantize_nvfp4", x, scale, 0.0, False, hi_first)
        check(triton, "dequantize_nvfp4", codes, scale, scales, dtype, hi_first)


@each_dtype
def test_mxfp8(triton, dtype):
    check(triton, "dequantize_mxfp8", *check(triton, "quantize_mxfp8", awkward(288, dtype)), dtype)


@settings(max_examples=3, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(rows=st.integers(120, 140), columns=st.integers(17, 100), gap=st.integers(0, 3))
def test_padding_and_strides(triton, rows, columns, gap):
    x, scale = randn(rows, columns + gap).to(triton.device)[:, gap:], torch.tensor(0.002)
    for name, *args in (("quantize_nvfp4", scale, 0.0, True), ("quantize_mxfp8", True)):
        assert_same(run(triton, name, x, *args), OPS[name].function(x.cpu(), *args, backend="eager"))
    assert_same(run(triton, "quantize_int8_rowwise", x[:3]), ck.quantize_int8_rowwise(x[:3].cpu(), backend="eager"))


@each_dtype
def test_int8(triton, dtype):
    x = awkward(300, dtype)
    codes, scales = check(triton, "quantize_int8_rowwise", x)
    check(triton, "dequantize_int8_simple_dtype", codes, scales * 2, [2, 1, 0][DTYPES.index(dtype)])
    for scale in (None, 0.013, 0.0, scales):
        check(triton, "quantize_int8_tensorwise", x, scale)
    check(triton, "quantize_int8_tensorwise", x[:2])


@pytest.mark.parametrize(
    ("columns", "group_size", "dtype"),
    [(3072, 256, torch.bfloat16), (13824, 256, torch.float16), (320, 64, torch.float32), (17408, 1024, torch.bfloat16)],
    ids=str,
)
def test_convrot(triton, columns, group_size, dtype):
    x = awkward(columns, dtype)
    codes, scales = check(triton, "quantize_int8_convrot_weight", x if columns < 2**14 else x[[0, 3]], group_size)
    check(triton, "dequantize_int8_convrot_weight", codes[:2, : 2 * group_size], scales[:2], group_size)


@pytest.mark.parametrize("act", [None, "gelu_tanh", "rms_norm", "swiglu", "situ"])
def test_input_pass_is_within_its_rounding(triton, act):
    x = randn(2, 2, 768 * (2 if act in ("swiglu", "situ") else 1)) * 3
    x[0, 0] *= 2.0**70 if act == "rms_norm" else 0
    weight, modulation = randn(768) if act == "rms_norm" else None, randn(1, 768)
    codes, scales = run(triton, "quantize_linear_input", x, True, 256, act, weight, 1e-6, modulation)
    exact = rotate(unfused_input(x.float(), act, weight, 1e-6, modulation.float()), 256)
    torch.testing.assert_close(scales, (exact.abs().amax(-1, True) / 127).clamp_min(1e-30), rtol=2**-8, atol=0)
    # Half a step for the code, a quarter for the quotient, and up to half each for the value and the scale in bfloat16.
    assert ((codes - exact / scales).abs() <= 0.75 + (exact / scales).abs() * 2**-7).all()


@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric"), [(3, 16, True), (4, 4, False), (4, 16, True), (5, 32, True), (6, 80, True)]
)
def test_w4a8(triton, bits, group_size, symmetric):
    from comfy_kitchen.ops.quant.triton.w4a8 import to_int8

    scale_dtype = E4M3 if symmetric else torch.float32
    qdata, s_rel, s_channel, correction, codebook = ck.quantize_w4a8_int8_weight(
        randn(3, 1280), group_size, 256, symmetric, scale_dtype, bits=bits
    )
    s_rel[1, 2], s_channel[2] = torch.nan, 1e37
    weight = Stored(qdata, s_rel, s_channel, codebook, correction, group_size, 256)
    check(triton, "dequantize_w4a8_int8_weight", *weight, DTYPES[bits % 3])
    moved = Stored(*(field.to(triton.device) if torch.is_tensor(field) else field for field in weight))
    assert_same([result.cpu() for result in to_int8(moved)], weight.to_int8(None))


@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric", "codebook", "scale_dtype"),
    [
        (3, 16, True, True, E4M3),
        (4, 16, True, True, E4M3),
        (4, 4, True, False, E4M3),
        (4, 8, False, False, torch.float32),
        (5, 32, True, False, torch.float32),
        (6, 64, True, False, E4M3),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter, on the row with NaN
def test_w4a8_quantizer(triton, bits, group_size, symmetric, codebook, scale_dtype):
    x = awkward(1088, DTYPES[bits % 3])[1:6]
    options = group_size, 64, symmetric, scale_dtype, codebook, torch.linspace(-1, 1, 2**bits).sinh(), 0, bits
    qdata, s_rel, *rest = run(triton, "quantize_w4a8_int8_weight", x, *options)
    expected = ck.quantize_w4a8_int8_weight(x, *options, backend="eager")
    # The order of a group's sums can move its scale by a last bit, and rarely a choice with it.
    torch.testing.assert_close(rest, list(expected[2:]), rtol=1e-6, atol=0, equal_nan=True)
    assert (~s_rel.float().isclose(expected[1].float(), rtol=1e-6)).float().mean() < 0.01
    assert (qdata != expected[0]).float().mean() < 0.002


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_tensors(triton, shape):
    x, one = torch.empty(shape), torch.ones(())
    check(triton, "dequantize_per_tensor_fp8", *check(triton, "quantize_per_tensor_fp8", x, one), one)
    check(triton, "dequantize_mxfp8", *check(triton, "quantize_mxfp8", x))
    codes, scales = check(triton, "quantize_nvfp4", x, one)
    check(triton, "dequantize_nvfp4", codes, one, scales)
    check(triton, "dequantize_int8_simple", *check(triton, "quantize_int8_rowwise", x))
    check(triton, "quantize_int8_tensorwise", x)


def test_declines_what_it_has_no_kernel_for(triton):
    x = randn(2, 4096)
    for reason, name, *args in [
        ("stochastic_rounding", "quantize_int8_rowwise", x, 7),
        ("convrot_groupsize", "quantize_linear_input", x, True, 4096),
        ("scale", "quantize_per_tensor_fp8", x, torch.ones(2, 1)),
        ("scale", "dequantize_per_tensor_fp8", x.to(E4M3), torch.ones(2, 1)),
    ]:
        with pytest.raises(NoCapableBackendError, match=reason):
            run(triton, name, *args)


@pytest.mark.parametrize("card", ["sm_86", "gfx1100", "gfx1201"])
def test_kernels_compile(triton, card):
    from support.triton_kernels import compiled_for

    x, one = randn(2, 512), torch.ones(())
    codes, scales = x.to(E4M3), torch.zeros(128 * 32, dtype=torch.uint8)
    with compiled_for(card):
        run(triton, "quantize_per_tensor_fp8", x, one)
        run(triton, "dequantize_per_tensor_fp8", codes, one)
        run(triton, "quantize_nvfp4", x, one)
        run(triton, "dequantize_nvfp4", x[:, :256].byte(), one, scales)
        run(triton, "quantize_mxfp8", x)
        run(triton, "dequantize_mxfp8", codes, scales[: 128 * 16])
        run(triton, "quantize_int8_tensorwise", x, one)
        run(triton, "quantize_linear_input", x, True, 256, "rms_norm", x[0])
        run(triton, "dequantize_int8_convrot_weight", x.char(), one, 256)
        qdata, s_rel, s_channel, _, codebook = run(triton, "quantize_w4a8_int8_weight", x)
        run(triton, "dequantize_w4a8_int8_weight", qdata, s_rel, s_channel, codebook)
