import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.targets import FLOATS, assert_same_bits, floats, laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen.ops.quant.amax import scale_to_fit
from comfy_kitchen.ops.quant.fp8 import quantize_fp8_with_scale

FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2]
QUANTIZE, DEQUANTIZE = "quantize_per_tensor_fp8", "dequantize_per_tensor_fp8"


def encode(values, fp8):
    return values.clamp(-torch.finfo(fp8).max, torch.finfo(fp8).max).to(fp8)


def every_value(dtype):
    """float32 gets each bfloat16 and its two neighbours, which covers every tie."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        return torch.cat([(patterns << 16) + step for step in (-1, 0, 1)]).view(dtype)
    return patterns.to(torch.int16).view(dtype)


@pytest.mark.parametrize("fp8", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1.0, 0.125, 3.0, 0.0123])
def test_quantizing_every_value(target, fp8, dtype, scale):
    x, scale = every_value(dtype), torch.tensor([scale])
    # The kernel divides. The PyTorch version keeps the bits of stored checkpoints: it multiplies in x's dtype.
    scaled = x.float() / scale if target.is_native else (x * scale.reciprocal().to(dtype)).float()
    codes = target.call(QUANTIZE, x.to(target.device), scale.to(target.device), fp8, kernel="vector")
    assert_same_bits(codes, encode(scaled, fp8))


@pytest.mark.parametrize("fp8", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale_dtype", FLOATS)
def test_dequantizing_every_code(target, fp8, dtype, scale_dtype):
    codes, scale = torch.arange(256, dtype=torch.uint8).repeat(65).view(fp8), torch.tensor(0.0123, dtype=scale_dtype)
    factor = (scale if target.is_native else scale.to(dtype)).float()
    values = target.call(DEQUANTIZE, codes.to(target.device), scale.to(target.device), dtype, kernel="vector")
    assert_same_bits(values, (codes.float() * factor).to(dtype))


@given(
    shape=st.lists(st.sampled_from([0, 1, 3, 16, 37]), max_size=4), dtype=floats, layout=layouts, skip=st.integers(0, 3)
)
def test_round_trip_on_any_shape_and_layout(target, shape, dtype, layout, skip):
    scale = target.tensor([[0.25]])
    x = laid_out(target.randn(skip + torch.Size(shape).numel(), dtype=dtype)[skip:].view(shape), layout)
    codes = target.call(QUANTIZE, x, scale)
    assert_same_bits(codes, encode(x.float() * 4, torch.float8_e4m3fn))
    assert codes.is_contiguous()
    assert_same_bits(target.call(DEQUANTIZE, laid_out(codes, layout), scale, dtype), (codes.float() / 4).to(dtype))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.float16, [0.0, 0.0]),
        (torch.float16, [0.0, 1e-3, -2e-3]),
        (torch.float16, [65504.0, -65504.0, 100.0]),
        (torch.float32, [0.0, 1e-38, -2e-38]),
        (torch.float32, [3.4e38, -1e38]),
        (torch.bfloat16, [3.3e38, 0.0]),
    ],
)
def test_zero_small_and_large_tensors_survive(target, dtype, values):
    x = target.tensor(values, dtype).repeat(5000)
    scale = x.abs().max().float() / 448
    back = target.call(DEQUANTIZE, target.call(QUANTIZE, x, scale), scale, dtype)
    torch.testing.assert_close(back.double(), x.double(), rtol=1 / 16, atol=0)


def test_dequantizing_with_scales_outside_the_outputs_range(target):
    def decode(value, scale, fp8=torch.float8_e4m3fn):
        return target.call(DEQUANTIZE, target.tensor([value]).to(fp8), target.tensor(scale), torch.float16).item()

    assert decode(448, 1e-8) == pytest.approx(4.48e-6, rel=0.01)
    assert decode(2**-9, 1e6) == pytest.approx(1953, rel=1e-3)
    assert decode(-448, 1e6) == -65504
    assert decode(1, torch.inf) == decode(torch.inf, 1e6, torch.float8_e5m2) == torch.inf


def test_the_scale_may_be_on_the_cpu(target):
    x = target.randn(4, 64)
    assert_same_bits(target.call(QUANTIZE, x, torch.tensor([0.5])), encode(x.float() * 2, torch.float8_e4m3fn))


def test_results_carry_no_gradient(target):
    scale = target.tensor(1.0).requires_grad_()
    codes = target.call(QUANTIZE, target.randn(8).requires_grad_(), scale)
    assert not codes.requires_grad
    assert not target.call(DEQUANTIZE, codes, scale).requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, s: ck.quantize_per_tensor_fp8(x, s, torch.int8), "output_type: .*float8_e4m3fn, .*float8_e5m2"),
        (lambda x, s: ck.quantize_per_tensor_fp8(x.requires_grad_(), s, torch.int8), "output_type: .*float8_e4m3fn"),
        (lambda x, s: ck.quantize_per_tensor_fp8(x, s, None), "output_type: must be a torch.dtype"),
        (lambda x, s: ck.quantize_per_tensor_fp8(x.int(), s), "x: dtype"),
        (lambda x, s: ck.quantize_per_tensor_fp8(x, s.half()), "scale: dtype"),
        (lambda x, s: ck.quantize_per_tensor_fp8(x, x), "scale: must have one element"),
        (lambda x, s: ck.quantize_per_tensor_fp8(x, 0.5), "scale: .* not 0.5"),
        (lambda x, s: ck.dequantize_per_tensor_fp8(x, s), "x: dtype"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ck.NoCapableBackendError, match=message):
        call(torch.randn(4), torch.tensor(1.0))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [0, 1, 8191, 3 * 8192 + 5])
@pytest.mark.parametrize("peak", [0.0, -1e-4, 7.3, -60000.0, torch.inf, torch.nan])
def test_the_automatic_scale_is_the_same_everywhere(target, dtype, count, peak):
    for layout in ("packed", "misaligned"):
        x = target.randn(count, dtype=dtype, layout=layout).mul_(1e-6 if peak else 0)
        x[count // 2 : count // 2 + 1] = peak
        scale = scale_to_fit(x, 448.0, backend=target.backend)
        assert_same_bits(scale, scale_to_fit(x.cpu(), 448.0))
        assert not scale <= 0
        assert not count or not 0 < abs(peak) < torch.inf or scale.item() == pytest.approx(abs(peak) / 448, rel=0.01)


@pytest.mark.parametrize("count", [0, 1, 5000])
@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_the_scale_beside_the_codes_is_a_copy(tiered, count, shape):
    x, scale = tiered.randn(count), tiered.tensor(0.01).reshape(shape)
    codes, copy = quantize_fp8_with_scale(x, scale, torch.float8_e4m3fn, backend=tiered.backend)
    assert torch.equal(codes.view(torch.uint8), tiered.quantize_per_tensor_fp8(x, scale).view(torch.uint8))
    assert_same_bits(copy, scale)
    assert copy.data_ptr() != scale.data_ptr()
