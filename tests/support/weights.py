"""Quantized weights of every layout, and a call of every op of the formats."""

import pytest
import torch

import comfy_kitchen as ck
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class
from comfy_kitchen.tensor.quantized import parts_of
from support.targets import assert_same_bits

FP8, NVFP4, MXFP8 = "TensorCoreFP8Layout", "TensorCoreNVFP4Layout", "TensorCoreMXFP8Layout"
INT8, W4A4, W4A8 = "TensorWiseINT8Layout", "TensorCoreConvRotW4A4Layout", "AsymW4A8Int8Layout"
SVDQUANT, AWQ = "TensorCoreSVDQuantW4A4Layout", "TensorCoreAWQW4A16Layout"

# kind: layout, options, and a bound on the relative error of dequantizing Gaussian values
QUANTIZERS = {
    "fp8": (FP8, {}, 0.035),
    "fp8_e5m2": (FP8, {"dtype": torch.float8_e5m2}, 0.07),
    "nvfp4": (NVFP4, {}, 0.11),
    "mxfp8": (MXFP8, {}, 0.035),
    "int8": (INT8, {}, 0.015),
    "int8_convrot": (INT8, {"per_channel": True, "convrot": True, "convrot_groupsize": 64}, 0.012),
    "w4a4": (W4A4, {"convrot_groupsize": 64}, 0.16),
    "w4a8": (W4A8, {}, 0.09),
    "w4a8_offset": (W4A8, {"symmetric": False, "group_size": 32, "scale_dtype": torch.float32}, 0.1),
    "w6a8": (W4A8, {"bits": 6}, 0.03),
}
HAS_E8M0 = hasattr(torch, "float8_e8m0fnu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def cases(*kinds):
    needs_e8m0 = pytest.mark.skipif(not HAS_E8M0, reason="this torch has no float8_e8m0fnu")
    return [pytest.param(kind, marks=needs_e8m0) if "mxfp8" in kind else kind for kind in kinds]


QUANTIZABLE = cases(*QUANTIZERS)
ONE_PER_LAYOUT = cases("fp8", "nvfp4", "mxfp8", "int8_convrot", "w4a4", "w4a8", "awq", "svdquant")
KINDS = cases(*QUANTIZERS, "fp8_rows", "awq", "svdquant", "svdquant_tiled")


def quantize(values, kind, **more_options):
    layout, options, _ = QUANTIZERS[kind]
    return QuantizedTensor.from_float(values, layout, **options, **more_options)


def make_weight(kind, device="cpu", shape=(128, 256), dtype=torch.bfloat16):
    def uniform(low, high, *extents):
        return torch.empty(extents, device=device, dtype=dtype).uniform_(low, high)

    if kind in QUANTIZERS:
        return quantize(torch.randn(shape, device=device, dtype=dtype) * 0.1, kind)
    if kind == "fp8_rows":
        values = torch.randn(shape, device=device, dtype=dtype) * uniform(0.02, 0.2, shape[0], 1)
        return QuantizedTensor.from_float(values, FP8, scale=values.float().abs().amax(1, keepdim=True) / 448)
    (rows, columns), tiled = shape, kind == "svdquant_tiled"
    tiles, groups = rows // 128, columns // 64
    codes_shape = (tiles, groups, 32, 128) if tiled else (rows, columns // 2)
    fields = {"scale": uniform(0.01, 0.03, *((tiles, groups, 128) if tiled else (groups, rows)))}
    if kind == "awq":
        fields["zeros"] = uniform(-0.05, 0.05, groups, rows)
    else:
        fields["proj_up"] = uniform(-0.2, 0.2, *((tiles, 16, 128) if tiled else (rows, 16)))
        fields |= {"proj_down": uniform(-0.1, 0.1, columns, 16), "smooth_factor": uniform(0.5, 2, columns)}
    layout = get_layout_class(AWQ if kind == "awq" else SVDQUANT)
    codes = torch.randint(-128, 128, codes_shape, device=device, dtype=torch.int8)
    return QuantizedTensor(codes, layout, layout.Params(orig_dtype=dtype, orig_shape=tuple(shape), **fields))


def make_layers(kind, dtype=torch.bfloat16):
    """Two frozen layers of 256 by 256."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256, dtype=dtype) for _ in range(2)))
    for layer in layers:
        layer.weight = torch.nn.Parameter(make_weight(kind, shape=(256, 256), dtype=dtype))
    return layers.requires_grad_(False)


def linear_bound(kind):
    """On the relative difference from a linear with the dequantized weight: what quantizing the input adds."""
    return 0.2 if kind.startswith(("w4a4", "svdquant")) else 0.02


def relative_error(got, want):
    assert got.shape == want.shape
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def as_bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def assert_same_weight(got, want):
    assert type(got) is QuantizedTensor
    assert (got.shape, got.dtype, got.__tensor_flatten__()) == (want.shape, want.dtype, want.__tensor_flatten__())
    for part, wanted in zip(parts_of(got).values(), parts_of(want).values(), strict=True):
        assert (part.dtype, part.shape, part.device) == (wanted.dtype, wanted.shape, got.device)
        assert_same_bits(as_bytes(part), as_bytes(wanted))


def laid_over(buffer, like):
    """A tensor of the same format in the byte buffer, built as ComfyUI's offloading does it. Nothing is copied."""
    inner, offset = {}, 0
    for name, part in parts_of(like).items():
        inner[name] = buffer[offset : offset + part.nbytes].view(part.dtype).view(part.shape)
        offset += -(-part.nbytes // 64) * 64
    return type(like).__tensor_unflatten__(inner, like.__tensor_flatten__()[1], 0, 0)


def _arguments(x, weight):
    """For each op, a function that makes its arguments. `x` is [M, K], and `weight(kind)` makes an [M, K] weight."""
    bias, gain, scale = x[:, 0].clone(), x[0].clone(), x.new_full((), 0.01, dtype=torch.float32)
    residual = {"residual": x[:, : len(x)].clone(), "residual_scale": bias}

    def plain(kind):
        tensor = weight(kind)
        return tensor.layout_cls.get_plain_tensors(tensor)

    def twice(kind):
        return [part for part in plain(kind) for _ in range(2)]

    def w4a8(kind="w4a8"):
        qdata, s_rel, s_channel, correction, codebook = plain(kind)
        return qdata, s_rel, s_channel, codebook, correction

    def svdquant_matmul():
        qdata, scales, smooth, down, up = plain("svdquant")
        codes, input_scales, low_rank = ck.quantize_svdquant_w4a4(x, smooth, down)
        return codes, qdata, input_scales, scales, low_rank, up, bias

    rotated = None, True, 64
    return {
        "quantize_per_tensor_fp8": lambda: (x, scale.cpu()),
        "quantize_fp8_with_scale": lambda: (x, scale, torch.float8_e5m2),
        "dequantize_per_tensor_fp8": lambda: plain("fp8"),
        "stochastic_rounding_fp8": lambda: (x, torch.randint_like(x, 256, dtype=torch.uint8)),
        "scaled_mm_fp8": lambda: (*twice("fp8"), bias),
        "quantize_nvfp4": lambda: (x[1:], scale, 0.0, True),
        "quantize_nvfp4_stochastic": lambda: (x[1:], scale, True, 7),
        "dequantize_nvfp4": lambda: plain("nvfp4"),
        "scaled_mm_nvfp4": lambda: (*twice("nvfp4"), bias),
        "quantize_mxfp8": lambda: (x[1:], True),
        "quantize_mxfp8_stochastic": lambda: (x[1:], True, 7),
        "dequantize_mxfp8": lambda: plain("mxfp8"),
        "scaled_mm_mxfp8": lambda: (*twice("mxfp8"), bias),
        "quantize_int8_rowwise": lambda: (x.t(), 7),
        "quantize_int8_tensorwise": lambda: (x,),
        "quantize_int8_convrot_weight": lambda: (x, 64),
        "rotate_int8_convrot_weight": lambda: (x, 4),
        "dequantize_int8_simple": lambda: plain("int8"),
        "dequantize_int8_convrot_weight": lambda: (*plain("int8_convrot"), 64),
        "dequantize_int8_simple_dtype": lambda: (*plain("int8"), 1),
        "dequantize_int8_convrot_weight_dtype": lambda: (*plain("int8_convrot"), 64, 2),
        "quantize_and_rotate_rowwise": lambda: (x, x[:4, :4].clone(), 4),
        "prepare_int4_weight_for_int8_linear": lambda: plain("w4a4")[:1],
        "dequantize_int8_embedding": lambda: (*plain("int8_convrot"), torch.arange(len(x), device=x.device), 64, 2),
        "mm_int8": lambda: (plain("int8")[0], plain("int8")[0].t()),
        "int8_linear": lambda: (x, *plain("int8_convrot"), bias, *rotated, "rms_norm", gain, 1e-6, *residual.values()),
        "int8_linear_modulated": lambda: (x, gain, *plain("int8"), bias),
        "int8_linear_rms_modulated": lambda: (x, gain, 1e-6, gain, *plain("int8_convrot"), bias, *rotated),
        "quantize_linear_input": lambda: (x, True, 64, "rms_norm", gain, 1e-6, gain),
        "int8_linear_prequantized": lambda: (*ck.quantize_linear_input(x), *plain("int8"), bias),
        "w4a8_int8_linear_prequantized": lambda: (*ck.quantize_linear_input(x), *w4a8()[:4], 16, bias),
        "scale_to_fit": lambda: (x, 448.0),
        "weight_only_linear": lambda: (x, *plain("fp8"), None, bias),
        "fp16_linear": lambda: (x, x.flip(0), bias, *residual.values()),
        "quantize_convrot_w4a4_weight": lambda: (x, 64),
        "dequantize_convrot_w4a4_weight": lambda: (*plain("w4a4"), 64),
        "convrot_w4a4_linear": lambda: (x, *plain("w4a4"), bias, 64),
        "quantize_w4a8_int8_weight": lambda: (x,),
        "dequantize_w4a8_int8_weight": w4a8,
        "w4a8_int8_linear": lambda: (x, *w4a8(), bias),
        "quantize_svdquant_w4a4": lambda: (x, *plain("svdquant")[2:4]),
        "scaled_mm_svdquant_w4a4": svdquant_matmul,
        "dequantize_svdquant_w4a4": lambda: plain("svdquant"),
        "svdquant_w4a4_linear": lambda: (x, *plain("svdquant"), bias, True),
        "dequantize_awq_w4a16": lambda: plain("awq"),
        "gemv_awq_w4a16": lambda: (x, *plain("awq"), bias),
    }


FORMAT_OPS = cases(*_arguments(torch.zeros(1, 1), None))


def op_call(name, device="cpu", shape=(128, 256)):
    """The op's function, and arguments around a bfloat16 matrix of that shape."""
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    return OPS[name].function, tuple(_arguments(x, lambda kind: make_weight(kind, device, shape))[name]())


def tensors_in(result):
    return [item for item in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(item)]


def assert_same_results(got, want):
    for tensor, wanted in zip(tensors_in(got), tensors_in(want), strict=True):
        if isinstance(wanted, QuantizedTensor):
            assert (tensor.shape, tensor.device) == (wanted.shape, wanted.device)
            assert_same_results(tuple(parts_of(tensor).values()), tuple(parts_of(wanted).values()))
        else:
            assert (type(tensor), tensor.dtype, tensor.shape) == (torch.Tensor, wanted.dtype, wanted.shape)
            assert torch.equal(as_bytes(tensor), as_bytes(wanted))
