"""A float input times an FP8, NVFP4 or MXFP8 weight."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.float_formats import needs_e8m0, uneven
from support.targets import floats, laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen.ops.quant.weight_only import beats_dequantizing, weight_only_linear
from comfy_kitchen.runtime import devices
from comfy_kitchen.tensor import QuantizedTensor

FORMATS = {
    "e4m3": ("TensorCoreFP8Layout", {}),
    "e5m2": ("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
}
formats = pytest.mark.parametrize("name", ["e4m3", "e5m2", "nvfp4", pytest.param("mxfp8", marks=needs_e8m0)])


def quantized(name, values):
    layout, options = FORMATS[name]
    return QuantizedTensor.from_float(values, layout, **options)


def operands(weight):
    return weight._qdata, *weight.layout_cls._weight_only_scales(weight._params)


def assert_is_the_layer(found, x, weight, bias):
    """The PyTorch dequantizers round their scales, so all is measured against the size of the terms."""
    x, values, bias = x.double(), weight.dequantize().double(), None if bias is None else bias.double()
    limit = 3 * torch.finfo(found.dtype).eps * F.linear(x.square(), values.square()).sqrt()
    wanted = F.linear(x, values, bias)
    assert ((found - wanted).abs() <= limit + (torch.finfo(found.dtype).eps + 1e-5) * (wanted.abs() + 1)).all()


@formats
@given(
    m=st.sampled_from([0, 1, 32, 33, 130]),
    n=st.sampled_from([32, 96, 288]),
    k=st.sampled_from([96, 128, 256, 768]),
    dtype=floats,
    layout=layouts,
    has_bias=st.booleans(),
)
def test_any_shape_and_layout(target, name, m, n, k, dtype, layout, has_bias):
    x, weight = (
        target.randn(m, k, dtype=dtype, layout=layout),
        quantized(name, target.randn(n, k, dtype=dtype, std=0.1)),
    )
    bias = laid_out(target.randn(n, dtype=dtype), layout) if has_bias else None
    found = weight_only_linear(x, *operands(weight), bias, backend=target.backend)
    assert (found.shape, found.dtype) == ((m, n), dtype)
    assert_is_the_layer(found, x, weight, bias)


@formats
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_weight_has_the_values_of_its_dequantizer(target, name, dtype):
    weight = quantized(name, uneven(160, 640, dtype).to(target.device))
    identity = torch.eye(640, dtype=dtype, device=target.device)
    with ck.use_backend(target.backend):
        wanted = weight.dequantize().t()
    assert torch.equal(weight_only_linear(identity, *operands(weight), None, backend=target.backend), wanted)


@formats
def test_a_layer_with_few_rows_takes_the_kernel_on_hopper(target, name):
    x, bias = target.randn(2, 10, 1024), target.randn(4096)
    if not (target.is_native and devices.device_info(x.device).has_wgmma):
        pytest.skip("needs Hopper's kernels")
    weight = quantized(name, target.randn(4096, 1024, std=0.05))
    direct = weight_only_linear(x.flatten(0, 1), *operands(weight), bias)
    assert_is_the_layer(direct, x.flatten(0, 1), weight, bias)
    torch.cuda.reset_peak_memory_stats()
    assert torch.equal(F.linear(x, weight, bias), direct.view(2, 10, -1))
    assert torch.equal(torch.addmm(bias, x.flatten(0, 1), weight.t()), direct)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < weight.numel()


def test_many_rows_and_other_cards_dequantize():
    h100, rtx = (devices.describe_nvidia("", arch, arch, True, 132) for arch in (90, 89))
    assert beats_dequantizing(h100, torch.bfloat16, 20, 4096, 4096, False)
    assert not beats_dequantizing(h100, torch.bfloat16, 4096, 4096, 4096, False)
    assert not beats_dequantizing(h100, torch.float32, 20, 4096, 4096, False)
    assert not beats_dequantizing(rtx, torch.bfloat16, 20, 4096, 4096, False)
