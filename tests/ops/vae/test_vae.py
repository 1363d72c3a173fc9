import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.targets import assert_refused_by_name, floats, laid_out, layouts, small_scratch
from support.weights import relative_error

import comfy_kitchen as ck
from comfy_kitchen.cli.measure import peak_bytes
from comfy_kitchen.runtime import devices


def padded(x, weight, bias, groups, pad, silu, zero_pad):
    y = x.double().transpose(1, 2).flatten(0, 1)
    y = y if weight is None else F.group_norm(y, groups, weight.double(), bias.double(), 1e-6)
    y = F.pad(F.silu(y) if silu else y, pad[:4], "constant" if zero_pad else "reflect")
    return F.pad(y.unflatten(0, (len(x), -1)).transpose(1, 2), (0, 0, 0, 0, pad[4], 0))


def assert_near(got, want, dtype):
    assert got.dtype == dtype
    assert relative_error(got, want) < max(torch.finfo(dtype).eps, 1e-5)


@given(
    size=st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(3, 7)),
    pad=st.tuples(*[st.integers(0, 2)] * 5),
    flags=st.tuples(*[st.booleans()] * 3),
    dtype=floats,
    layout=layouts,
    scratch=st.sampled_from([2000, 1 << 20]),
    channels=st.sampled_from([3, 12, 24, 264]),
)
def test_norm_and_padding_of_any_frames(ops, size, pad, flags, dtype, layout, scratch, channels):
    device = ops.device
    x = laid_out((torch.randn(2, *size, channels, device=device) + 10).to(dtype), layout).movedim(4, 1)
    weight, bias = torch.randn(2, channels, device=device) if flags[0] else (None, None)
    want = padded(x, weight, bias, 3, pad, *flags[1:])
    whole = x.new_full((*want.shape[:2], want.shape[2] + 2, *want.shape[3:]), 77)
    whole = whole if layout == "permuted" else whole.contiguous(memory_format=torch.channels_last_3d)
    with small_scratch(scratch):
        got = ops.group_norm_silu_pad3d(x, weight, bias, 3, 1e-6, list(pad), *flags[1:])
        out = ops.group_norm_silu_pad3d(x, weight, bias, 3, 1e-6, pad, *flags[1:], whole[:, :, 1:-1])
    assert_near(got, want, dtype)
    assert got.is_contiguous(memory_format=torch.channels_last_3d)
    assert torch.equal(out, got)
    assert (whole[:, :, [0, -1]] == 77).all()


@pytest.mark.parametrize("shape", [(1, 8, 2, 70, 1100), (1, 2056, 1, 3, 5), (2, 4, 1, 1, 1)])
def test_statistics_of_large_frames_survive_an_offset_and_an_outlier(ops, shape):
    x = torch.randn(shape, device=ops.device) + 1000
    x[..., 0, 0] += 300
    variance, mean = torch.var_mean(x.double().transpose(1, 2).reshape(shape[0] * shape[2], 2, -1), 2, correction=0)
    torch.testing.assert_close(
        ops.group_norm_stats3d(x, 2), torch.stack([mean, (variance + 1e-6).rsqrt()], 2).float(), rtol=1e-4, atol=0
    )


def test_a_band_takes_the_statistics_of_its_frames(ops):
    x, weight = torch.randn(2, 8, 2, 6, 5, device=ops.device), torch.randn(8, device=ops.device)
    stats = ops.group_norm_stats3d(x, 4)
    torch.testing.assert_close(stats[3, 1, 0], x[1, 2:4, 1].mean())
    band = ops.group_norm_silu_pad3d(x[..., 2:4, :], weight, None, 4, stats=stats)
    torch.testing.assert_close(band, ck.group_norm_silu_pad3d(x, weight, None, 4)[..., 2:4, :])


def test_out_may_overlap_x(ops):
    buffer, weight = torch.randn(1, 4, 6, 6, 8, device=ops.device).movedim(4, 1), torch.randn(8, device=ops.device)
    arguments = buffer[:, :, :3, :4, :4], weight, weight, 2, 1e-6, (1, 1, 1, 1, 1)
    with small_scratch(100):
        want = ops.group_norm_silu_pad3d(*arguments)
        assert torch.equal(ops.group_norm_silu_pad3d(*arguments, out=buffer), want)


def test_little_float32_exists_at_a_time():
    x, weight = torch.randn(1, 32, 4, 64, 64).half(), torch.ones(32)
    with small_scratch(1 << 17):
        assert peak_bytes(lambda: ck.group_norm_silu_pad3d(x, weight), x.device) < x.nbytes + (1 << 18)


@given(
    stride=st.sampled_from([1, 2, [1, 2, 3]]),
    dtype=floats,
    layout=layouts,
    has_residual=st.booleans(),
    outputs=st.sampled_from([6, 16]),
)
def test_convolution(ops, stride, dtype, layout, has_residual, outputs):
    device = ops.device
    x, weight, bias = (
        laid_out(torch.randn(shape, device=device).to(dtype), layout)
        for shape in [(2, 5, 4, 7, 8), (outputs, 5, 2, 3, 3), (outputs,)]
    )
    want = F.conv3d(x.double(), weight.double(), bias.double(), stride)
    residual = torch.randn_like(want).to(dtype) if has_residual else None
    with torch.autocast(device, torch.bfloat16):
        got = ops.fp16_conv3d(x, weight, bias, residual, stride)
    # cuDNN may round float32 to TF32.
    assert relative_error(got, want + residual if has_residual else want) < max(2 * torch.finfo(dtype).eps, 1e-3)
    assert (got.dtype, got.is_contiguous(memory_format=torch.channels_last_3d)) == (dtype, True)
    for out in (got.new_empty(got.shape), torch.empty_like(got.mT).mT, *([residual] if has_residual else [])):
        assert ops.fp16_conv3d(x, weight, bias, residual, stride, out) is out
        assert torch.equal(out, got)


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize(("gfx", "channels_last"), [("gfx1201", False), ("gfx942", True)])
def test_a_radeon_convolves_with_the_channels_first(monkeypatch, gfx, channels_last, taps):
    x, weight = torch.randn(1, 4, 5, 6, 8).movedim(4, 1), torch.randn(6, taps, taps, taps, 8).movedim(4, 1)
    want, conv3d, formats = F.conv3d(x, weight), F.conv3d, []

    def noting(x, weight, *others):
        formats.extend(tensor.stride(4) > 1 for tensor in (x, weight))
        return conv3d(x, weight, *others)

    monkeypatch.setattr(F, "conv3d", noting)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(devices, "device_info", lambda device: devices.describe_amd(gfx, (0, 0), 1))
    got = ck.fp16_conv3d(x, weight)
    assert formats == [channels_last] * 2
    assert got.is_contiguous(memory_format=torch.channels_last_3d)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_a_block_is_one_graph_and_has_gradients():
    def block(x, gain, weight, out):
        y = ck.group_norm_silu_pad3d(x, gain, gain, 2, pad=[1, 1, 1, 1, 2], stats=ck.group_norm_stats3d(x, 2))
        return ck.fp16_conv3d(y, weight, None, x, out=out)

    tensors = torch.randn(1, 4, 2, 5, 5), torch.randn(4), torch.randn(4, 4, 3, 3, 3)
    torch.compiler.reset()
    compiled, out = torch.compile(block, fullgraph=True, backend="aot_eager"), torch.empty(1, 4, 2, 5, 5)
    torch.testing.assert_close(compiled(*tensors, out), block(*tensors, None))
    x, gain, weight = (tensor.requires_grad_() for tensor in tensors)
    want = F.conv3d(padded(x, gain, gain, 2, (1, 1, 1, 1, 2), True, False), weight.double()) + x
    gradients = (torch.autograd.grad(y.square().sum(), tensors) for y in (block(*tensors, out), want))
    assert max(map(relative_error, *gradients)) < 1e-4


@pytest.mark.parametrize(
    ("call", "kind", "name"),
    [
        (lambda x, w: ck.group_norm_stats3d(x, 3), RuntimeError, "num_groups"),
        (lambda x, w: ck.group_norm_silu_pad3d(x, pad=(1, 1, 1, 1)), ValueError, "pad"),
        (lambda x, w: ck.group_norm_silu_pad3d(x, pad=(0, 0, 0, 4, 0)), RuntimeError, "pad"),
        (lambda x, w: ck.group_norm_silu_pad3d(x, w[:3], None, 2), ValueError, "weight"),
        (lambda x, w: ck.group_norm_silu_pad3d(x, w, None, 2, stats=torch.ones(4, 2, 2).half()), ValueError, "stats"),
        (lambda x, w: ck.group_norm_silu_pad3d(x, out=x.to("meta")), ValueError, "out"),
        (lambda x, w: ck.group_norm_silu_pad3d(x, out=x[:, :1].expand_as(x)), ValueError, "out"),
        (lambda x, w: ck.fp16_conv3d(x, x[:, :, :1], out=w[0].expand(1, 1, 4, 1, 1)), ValueError, "out"),
        (lambda x, w: ck.fp16_conv3d(x, x, stride=(1, 1)), RuntimeError, "stride"),
        (lambda x, w: ck.fp16_conv3d(x, x[:, :2]), RuntimeError, "weight"),
        (lambda x, w: ck.fp16_conv3d(x, x, w[:1].half()), RuntimeError, "bias"),
        (lambda x, w: ck.fp16_conv3d(x, x, None, x), ck.NoCapableBackendError, "residual"),
    ],
)
def test_bad_arguments_are_named(call, kind, name):
    with pytest.raises(kind, match=f"(^| ){name}: "):
        call(torch.ones(1, 4, 4, 4, 4), torch.ones(4))


def test_bindings_refuse_each_tensor_by_name(kernels):
    x, stats, vector = torch.ones(1, 2, 3, 4, 8), torch.ones(2, 4, 2), torch.ones(8)
    assert_refused_by_name(
        kernels, "group_norm_stats", {"x": x, "partials": torch.ones(2, 3, 8, 3), "stats": stats, "eps": 0}
    )
    assert_refused_by_name(kernels, "conv_epilogue", {"x": x, "bias": vector, "residual": x, "out": x})
    steps = {"weight": vector, "bias": vector, "left": 1, "top": 0, "silu": True, "zero_pad": False}
    assert_refused_by_name(kernels, "pad_frames", {"x": x, "out": torch.ones(1, 2, 3, 6, 8), "stats": stats, **steps})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [3, 17, 40, 100])
def test_a_pointwise_convolution_keeps_a_nan_to_its_pixel(target, dtype, channels):
    """With AMX, torch's own reads on into the next pixel."""
    x, weight = target.randn(1, channels, 2, 8, 8, dtype=dtype), target.randn(48, channels, 1, 1, 1, dtype=dtype)
    wanted = torch.nn.functional.conv3d(x.double(), weight.double()).to(dtype)
    x[0, :, 1, 3, 4] = wanted[0, :, 1, 3, 4] = torch.nan
    torch.testing.assert_close(target.fp16_conv3d(x, weight), wanted, equal_nan=True, atol=0.02, rtol=0.02)
