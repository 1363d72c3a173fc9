"""What all linear layers share: kernel tiers, bounded scratch memory, `out=`, and an input that is quantized once."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.integers import exact_rotation, relative_error
from support.lowbit import W4A8_MODES, awq_weight, svdquant_weight, tile_packed, w4a8_weight
from support.targets import GPU_BACKEND, as_card, assert_same_bits, plans_without_gpu, small_scratch
from support.weights import cases, make_weight

import comfy_kitchen as ck
from comfy_kitchen.cli.measure import peak_bytes
from comfy_kitchen.ops.gemm.activations import activate
from comfy_kitchen.ops.gemm.int_mm import has_int_mm
from comfy_kitchen.runtime import devices, scratch
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.tensor import QuantizedTensor, grouped_linear

BF16 = torch.bfloat16
LAYERS = ["int8", "int8/tiled", "int8/odd", "w4a4", "w4a4/int8", "awq", "svdquant", "svdquant/tiled", "fp16"]
LAYERS += [f"w4a8/{mode}" for mode in W4A8_MODES]
every_layer = pytest.mark.parametrize("layer", LAYERS)


def call_of(layer, rows, outputs=512, inputs=512, device="cpu", dtype=BF16):
    """The op's name and its arguments."""
    kind, _, mode = layer.partition("/")
    inputs, outputs = (inputs - 3, outputs - 1) if mode == "odd" else (inputs, outputs)

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    def codes(columns):
        return torch.randint(-128, 128, (outputs, columns), device=device, dtype=torch.int8)

    given = {"x": randn(rows, inputs), "bias": randn(outputs)}
    scales = torch.rand(outputs, device=device) * 1e-3 + 5e-4
    gated = {"residual": randn(rows, outputs), "residual_scale": randn(outputs)}
    if kind == "int8":
        weight = {"weight": codes(inputs), "weight_scale": scales, "weight_tiled": mode == "tiled"}
        return "int8_linear", given | weight | gated | {"out_dtype": dtype}
    if kind == "w4a4":
        weight = {"qweight": codes(inputs // 2), "wscales": 16 * scales, "linear_dtype": mode or "int4"}
        return "convrot_w4a4_linear", given | weight
    if kind == "w4a8":
        weight = w4a8_weight(outputs, inputs, mode, device=device)
        return "w4a8_int8_linear", given | weight | gated | {"out_dtype": dtype}
    if kind == "awq":
        return "gemv_awq_w4a16", given | awq_weight(outputs, inputs, 64, dtype, device)
    if kind == "svdquant":
        weight = svdquant_weight(outputs, inputs, 20, dtype, device)
        return "svdquant_w4a4_linear", given | (tile_packed(weight) if mode else weight)
    return "fp16_linear", given | gated | {"weight": randn(outputs, inputs)}


ON_MATRIX_KERNELS = [("int8", 1), ("int8", 99), ("int8/odd", 99), ("w4a4", 9), ("w4a4", 99), ("w4a4/int8", 99)]
ON_MATRIX_KERNELS += [("w4a8/table", 9), ("w4a8/table", 99), ("awq", 9), ("svdquant", 99)]


def test_hopper_dequantizes_svdquant_for_many_rows(kernels):
    if not hasattr(kernels, Kernels.gemm_sm90.__name__):
        pytest.skip("not built for Hopper")
    name, arguments = call_of("svdquant", 1100, 512, 64)
    with as_card(90), small_scratch(1):
        assert plans_without_gpu(kernels, name, **arguments)[-1] == "float_gemm_sm90"


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, 70, 75, 86])
@every_layer
def test_each_tier_agrees_with_pytorch(layer, arch):
    with as_card(arch):
        for rows, dtype in [(1, BF16), (8, torch.float16), (17, BF16), (32, BF16), (33, torch.float16), (1100, BF16)]:
            name, arguments = call_of(layer, rows, 768, 1280, "cuda", dtype)
            wanted = arguments | ({"linear_dtype": "int8"} if layer == "w4a4" and _takes_int8_input() else {})
            got, want = (
                getattr(ck, name)(**arguments, backend=GPU_BACKEND),
                getattr(ck, name)(**wanted, backend="eager"),
            )
            assert relative_error(got, want) < torch.finfo(dtype).eps, (rows, ck.explain(name, **arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["int8", "int8/odd", "w4a8/table"])
def test_the_epilogue_after_torchs_matmul_as_on_an_mi300(layer, monkeypatch):
    name, arguments = call_of(layer, 70, device="cuda")
    if not has_int_mm(arguments["x"].device):
        pytest.skip("torch has no INT8 matmul here")
    want = getattr(ck, name)(**arguments, backend=GPU_BACKEND)
    monkeypatch.setattr(devices, "device_info", lambda device: devices.describe_amd("gfx942", (9, 4), 1))
    monkeypatch.setattr(ck.registry, "choices", {})
    assert ck.explain(name, **arguments).kernel in ("vector", "scalar")
    assert relative_error(getattr(ck, name)(**arguments, backend=GPU_BACKEND), want) < torch.finfo(BF16).eps / 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "rows", "kernel"),
    [
        *(("w4a4", rows, "int4_gemm_simt") for rows in (3, 300)),
        *(("svdquant", rows, "svdquant_gemm_simt") for rows in (3, 300)),
        *(("awq", rows, "awq_gemv_simt") for rows in (1, 7)),
    ],
)
def test_the_4_bit_kernels_of_rdna2_run_on_any_card(layer, rows, kernel, monkeypatch):
    name, arguments = call_of(layer, rows, 768, 1280, "cuda")
    want = getattr(ck, name)(**arguments, backend="eager")
    monkeypatch.setattr(devices, "device_info", lambda device: devices.describe_amd("gfx1030", (0, 0), 1))
    monkeypatch.setattr(ck.registry, "choices", {})
    assert ck.explain(name, **arguments).kernel == kernel
    assert relative_error(getattr(ck, name)(**arguments, backend=GPU_BACKEND), want) < torch.finfo(BF16).eps


@pytest.mark.gpu
def test_explain_says_when_the_matmul_is_torchs():
    (name, awq), int8 = call_of("awq", 99, device="cuda"), call_of("int8", 99, device="cuda")[1]
    assert "the matmul is torch's addmm" in str(ck.explain(name, **awq))
    assert (ck.explain("int8_linear", **int8).product is None) is not devices.device_info(awq["x"].device).is_cdna


def _takes_int8_input():
    return ck.ops.quant.w4a4.prefers_int8(torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize(("layer", "rows"), ON_MATRIX_KERNELS)
def test_matrix_kernels_serve_a_gpu_that_has_them(layer, rows):
    if not torch.version.cuda or not ck.runtime.devices.device_info(torch.device("cuda", 0)).has_bf16_mma:
        pytest.skip("needs an NVIDIA card from Ampere on")
    name, arguments = call_of(layer, rows, device="cuda")
    assert ck.explain(name, **arguments).tier in ("mma", "sm90")


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, 70, 86])
def test_a_result_past_2_to_the_31_elements(arch):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB")
    _, arguments = call_of("int8", 1, 65536, 16, "cuda")
    x, layer = torch.randn(32769, 16, device="cuda"), (arguments["weight"], arguments["weight_scale"])
    with as_card(arch):
        out = ck.int8_linear(x, *layer, backend=GPU_BACKEND)
        for rows in (slice(3), slice(-3, None)):
            assert_same_bits(out[rows], ck.int8_linear(x[rows], *layer))


@every_layer
def test_chunks_change_nothing_but_the_order_of_float_sums(target, layer):
    name, arguments = call_of(layer, 290, 768, device=target.device)
    whole = target.call(name, **arguments)
    with small_scratch(1000):
        parts = target.call(name, **arguments)
    if name in ("int8_linear", "convrot_w4a4_linear") or (name == "w4a8_int8_linear" and "offset" not in layer):
        assert_same_bits(parts, whole)
    assert relative_error(parts, whole) < torch.finfo(BF16).eps / 2


@pytest.mark.parametrize("kind", cases("fp8", "nvfp4", "mxfp8"))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_float_input_never_meets_a_whole_decoded_weight(target, kind, mode):
    weight, x, bias = make_weight(kind, target.device, (2040, 256)), target.randn(2, 3, 256), target.randn(2040)
    with mode(), small_scratch(2**17), pytest.MonkeyPatch.context() as patch:
        want, layout, decoded_rows = F.linear(x, weight.dequantize(), bias), weight.layout_cls, []
        decode = layout.dequantize
        patch.setattr("comfy_kitchen.tensor.matmul.beats_dequantizing", lambda *_: False)  # Hopper's other way
        patch.setattr(
            layout, "dequantize", lambda codes, params: decoded_rows.append(len(codes)) or decode(codes, params)
        )
        assert relative_error(F.linear(x, weight, bias), want) < torch.finfo(BF16).eps / 2
    assert max(decoded_rows) == 256


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, 70])
@pytest.mark.parametrize(
    "layer", ["int8/tiled", "int8/odd", "w4a4/int8", "w4a8/table", "w4a8/offset", "awq", "svdquant"]
)
def test_scratch_memory_is_bounded(layer, arch):
    name, arguments = call_of(layer, 1024, 8192, 2048, "cuda")
    with as_card(arch), small_scratch(4 << 20):
        out = getattr(ck, name)(**arguments)  # cuBLAS takes its workspace at its first call
        peak = peak_bytes(lambda: getattr(ck, name)(**arguments, out=out), out.device)
        # The codes take half of x's bytes, and are copied once where rows need padding.
        assert peak <= 1.1 * scratch.scratch_bytes() + arguments["x"].nbytes


@every_layer
@pytest.mark.parametrize("rows", [6, 40])
def test_out_gets_the_result_wherever_it_lies(target, layer, rows):
    name, arguments = call_of(layer, rows, 256, 256, target.device)
    arguments |= {key: arguments[key].unflatten(0, (2, -1)) for key in {"x", "residual"} & set(arguments)}
    want = target.call(name, **arguments)
    wide = want.new_zeros(*want.shape[:2], 3 * want.shape[2])
    places = [torch.empty_like(want), wide[..., 8 : 8 + want.shape[2]], wide[..., ::3], torch.empty_like(want.mT).mT]
    for out in [*places, *([arguments["residual"]] if "residual" in arguments else [])]:
        assert target.call(name, **arguments, out=out) is out
        assert relative_error(out, want) < torch.finfo(BF16).eps / 2


def test_out_may_be_the_input_and_is_seen_by_autograd_and_compile(target):
    name, arguments = call_of("int8", 40, 256, 256, target.device)
    want, x = target.call(name, **arguments), arguments["x"]
    out = torch.empty_like(want)
    torch.compile(ck.int8_linear, fullgraph=True, backend="aot_eager")(**arguments, out=out, backend=target.backend)
    assert_same_bits(out, want)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    target.call(name, **arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert_same_bits(target.call(name, **arguments, out=x), want)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (torch.empty(4, 255, dtype=BF16), ValueError, "out: shape"),
        (torch.empty(4, 256), TypeError, "out: dtype"),
        (torch.empty(4, 256, dtype=BF16, device="meta"), ValueError, "out: device"),
        (torch.empty(256, dtype=BF16).expand(4, 256), ValueError, "out: "),
        ([], TypeError, "out: must be a tensor"),
    ],
)
def test_a_wrong_out_is_named(out, error, message):
    with pytest.raises(error, match=message):
        ck.int8_linear(**call_of("int8", 4, 256, 256)[1], out=out)


@settings(max_examples=20)
@given(
    leading=st.sampled_from([(), (0,), (3,), (2, 21)]),
    act=st.sampled_from([None, "gelu_tanh", "swiglu", "situ", "rms_norm"]),
    convrot=st.booleans(),
)
def test_quantizing_apart_changes_nothing(target, leading, act, convrot):
    x, bias = target.randn(*leading, 512 if act in ("swiglu", "situ") else 256), target.randn(24)
    steps = {"input_act": act, "input_act_weight": target.randn(256), "input_act_eps": 0.1}
    tail = {"bias": bias, "residual": target.randn(*leading, 24), "residual_scale": bias}
    weight = ck.quantize_int8_rowwise(target.randn(24, 256))
    quantized = target.call("quantize_linear_input", x, convrot, **steps)
    want = target.call("int8_linear", x, *weight, convrot=convrot, **steps, **tail)
    assert_same_bits(target.call("int8_linear_prequantized", *quantized, *weight, **tail), want)
    if convrot:
        stored = w4a8_weight(24, 256, "table", device=target.device) | {"convrot_groupsize": 256}
        want = target.call("w4a8_int8_linear", x, **stored, **steps, **tail)
        stored = {key: value for key, value in stored.items() if key not in ("correction", "convrot_groupsize")}
        assert_same_bits(target.call("w4a8_int8_linear_prequantized", *quantized, **stored, **tail), want)


@pytest.mark.parametrize("columns", [8, 264, 3072, 16384 + 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
@pytest.mark.parametrize("act", [None, "gelu_tanh", "swiglu", "situ", "rms_norm"])
def test_the_prologue_is_within_rounding_of_float64(target, columns, dtype, act):
    x = target.randn(5, columns * (2 if act in ("swiglu", "situ") else 1), dtype=dtype, layout="padded_rows", std=3)
    gain, modulation = target.randn(columns, mean=1, std=0.2), target.randn(1, columns, dtype=torch.float32, std=0.3)
    x[1] = 0
    exact = (
        x.double() * x.double().square().mean(-1, keepdim=True).add(0.1).rsqrt() * gain if act == "rms_norm" else None
    )
    exact = activate(x.double(), act, None, 0.0) if exact is None else exact
    exact = exact * (1 + modulation.double())
    for convrot in [False, True] if columns % 256 == 0 else [False]:
        steps = convrot, 256, act, gain, 0.1, modulation
        codes, scales = target.call("quantize_linear_input", x, *steps, kernel="vector")
        wanted = exact_rotation(exact, 256) if convrot else exact
        # Half a step, and a few roundings of values up to 127 steps.
        assert ((codes * scales.double() - wanted).abs() <= scales * (0.501 + 4 * 127 * torch.finfo(dtype).eps)).all()
        assert not codes[1].any()


def test_grouped_linear_is_linear_with_one_quantization_of_each_kind(target, monkeypatch):
    kinds = ["int8", "int8_convrot", "int8", "w4a8", "w4a4", "awq", "nvfp4"]
    weights = [*(make_weight(kind, target.device) for kind in kinds), target.randn(8, 256)]
    weights.append(QuantizedTensor.from_float(weights[-1], "TensorCoreConvRotW4A4Layout", linear_dtype="int8"))
    x, biases = target.randn(2, 3, 256), [target.randn(len(weight)) for weight in weights]
    rotations, quantize = [], ck.tensor.grouped.quantize_linear_input
    monkeypatch.setattr(
        ck.tensor.grouped, "quantize_linear_input", lambda *given: rotations.append(given[2]) or quantize(*given)
    )
    for got, weight, bias in zip(grouped_linear(x, weights, biases), weights, biases, strict=True):
        assert_same_bits(got, F.linear(x, weight, bias))
    assert 1 < len(rotations) == len(set(rotations))
    assert all(y.requires_grad for y in grouped_linear(x.requires_grad_(), weights))
    with pytest.raises(ValueError, match=r"^biases: must have an entry"):
        grouped_linear(x, weights, biases[1:])


@pytest.mark.parametrize(
    ("bad_call", "message"),
    [
        (lambda q, s: ck.int8_linear_prequantized(q[:, :32], s, q, s), "codes: must have 64 columns"),
        (lambda q, s: ck.int8_linear_prequantized(q, s[:2], q, s), "scales: shape"),
        (lambda q, s: ck.int8_linear_prequantized(q, s, q, s, weight_nibbles=True), "codes: must have 128 columns"),
        (lambda q, s: ck.quantize_linear_input(q.float(), True), "convrot_groupsize: must divide"),
        (lambda q, s: ck.quantize_linear_input(q.float(), modulation_scale=s), "modulation_scale: must have 64"),
        (lambda q, s: ck.quantize_linear_input(q[:, :7].float(), input_act="swiglu"), "x: must have 6 columns"),
    ],
)
def test_bad_arguments_are_named(bad_call, message):
    with pytest.raises(ValueError, match=message):
        bad_call(torch.ones(4, 64, dtype=torch.int8), torch.ones(4, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, 86])
@every_layer
def test_a_new_thread_a_side_stream_and_a_graph_give_the_same(layer, arch):
    (name, arguments), stream, graph = call_of(layer, 200, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    call = partial(getattr(ck, name), **arguments, backend=GPU_BACKEND)
    with as_card(arch), ThreadPoolExecutor(1) as pool:
        assert_same_bits(call(), pool.submit(call).result())
        with torch.cuda.graph(graph, stream=stream):
            replayed = call()
        arguments["x"].normal_()
        graph.replay()
        assert_same_bits(replayed, call())
