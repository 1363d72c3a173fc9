import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import floats, laid_out, layouts, small_scratch
from weights import DEVICES, relative_error

import comfy_kitchen as ck
from comfy_kitchen.cli.measure import peak_bytes

on_each_device = pytest.mark.parametrize("device", DEVICES)


def padded(x, weight, bias, groups, pad, silu, zero_pad):
    y = x.double().transpose(1, 2).flatten(0, 1)
    y = y if weight is None else F.group_norm(y, groups, weight.double(), bias.double(), 1e-6)
    y = F.pad(F.silu(y) if silu else y, pad[:4], "constant" if zero_pad else "reflect")
    return F.pad(y.unflatten(0, (len(x), -1)).transpose(1, 2), (0, 0, 0, 0, pad[4], 0))


def assert_near(got, want, dtype):
    assert got.dtype == dtype
    assert relative_error(got, want) < max(torch.finfo(dtype).eps, 1e-5)


@on_each_device
@given(
    size=st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(3, 7)),
    pad=st.tuples(*[st.integers(0, 2)] * 5),
    flags=st.tuples(*[st.booleans()] * 3),
    dtype=floats,
    layout=layouts,
    scratch=st.sampled_from([2000, 1 << 20]),
)
def test_norm_and_padding_of_any_frames(device, size, pad, flags, dtype, layout, scratch):
    x = laid_out((torch.randn(2, 12, *size, device=device) + 10).to(dtype), layout)
    weight, bias = torch.randn(2, 12, device=device) if flags[0] else (None, None)
    want = padded(x, weight, bias, 3, pad, *flags[1:])
    whole = x.new_full((*want.shape[:2], want.shape[2] + 2, *want.shape[3:]), 77)
    with small_scratch(scratch):
        got = ck.group_norm_silu_pad3d(x, weight, bias, 3, 1e-6, list(pad), *flags[1:])
        out = ck.group_norm_silu_pad3d(x, weight, bias, 3, 1e-6, pad, *flags[1:], whole[:, :, 1:-1])
    assert_near(got, want, dtype)
    assert got.is_contiguous(memory_format=torch.channels_last_3d)
    assert torch.equal(out, got)
    assert (whole[:, :, [0, -1]] == 77).all()


def test_a_band_takes_the_statistics_of_its_frames():
    x, weight = torch.randn(2, 8, 2, 6, 5), torch.randn(8)
    stats = ck.group_norm_stats3d(x, 4)
    torch.testing.assert_close(stats[3, 1, 0], x[1, 2:4, 1].mean())
    band = ck.group_norm_silu_pad3d(x[..., 2:4, :], weight, None, 4, stats=stats)
    torch.testing.assert_close(band, ck.group_norm_silu_pad3d(x, weight, None, 4)[..., 2:4, :])


def test_out_may_overlap_x():
    buffer, weight = torch.randn(1, 8, 4, 6, 6), torch.randn(8)
    arguments = buffer[:, :, :3, :4, :4], weight, weight, 2, 1e-6, (1, 1, 1, 1, 1)
    with small_scratch(100):
        want = ck.group_norm_silu_pad3d(*arguments)
        assert torch.equal(ck.group_norm_silu_pad3d(*arguments, out=buffer), want)


def test_little_float32_exists_at_a_time():
    x, weight = torch.randn(1, 32, 4, 64, 64).half(), torch.ones(32)
    with small_scratch(1 << 17):
        assert peak_bytes(lambda: ck.group_norm_silu_pad3d(x, weight), x.device) < x.nbytes + (1 << 18)


@on_each_device
@given(stride=st.sampled_from([1, 2, [1, 2, 3]]), dtype=floats, layout=layouts, has_residual=st.booleans())
def test_convolution(device, stride, dtype, layout, has_residual):
    x, weight, bias = (
        laid_out(torch.randn(shape, device=device).to(dtype), layout)
        for shape in [(2, 5, 4, 7, 8), (6, 5, 2, 3, 3), (6,)]
    )
    want = F.conv3d(x.double(), weight.double(), bias.double(), stride)
    residual = torch.randn_like(want).to(dtype) if has_residual else None
    with torch.autocast(device, torch.bfloat16):
        got = ck.fp16_conv3d(x, weight, bias, residual, stride)
    # cuDNN may round float32 to TF32.
    assert relative_error(got, want + residual if has_residual else want) < max(2 * torch.finfo(dtype).eps, 1e-3)
    assert (got.dtype, got.is_contiguous(memory_format=torch.channels_last_3d)) == (dtype, True)
    for out in (torch.empty_like(got.mT).mT, *([residual] if has_residual else [])):
        assert ck.fp16_conv3d(x, weight, bias, residual, stride, out) is out
        assert torch.equal(out, got)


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
        (lambda x, w: ck.fp16_conv3d(x, x, stride=(1, 1)), RuntimeError, "stride"),
        (lambda x, w: ck.fp16_conv3d(x, x[:, :2]), RuntimeError, "weight"),
        (lambda x, w: ck.fp16_conv3d(x, x, w[:1].half()), RuntimeError, "bias"),
        (lambda x, w: ck.fp16_conv3d(x, x, None, x), ck.NoCapableBackendError, "residual"),
    ],
)
def test_bad_arguments_are_named(call, kind, name):
    with pytest.raises(kind, match=f"(^| ){name}: "):
        call(torch.ones(1, 4, 4, 4, 4), torch.ones(4))
