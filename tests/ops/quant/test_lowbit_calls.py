"""W4A8, SVDQuant and AWQ under tracing, at the native boundary, and in what only a GPU can show."""

import pytest
import torch
from support.lowbit import W4A8_MODES, awq_weight, random_bytes, svdquant_weight, tile_packed, w4a8_weight
from support.targets import GPU_BACKEND, as_list, assert_same_bits, on_gpu, plans_without_gpu

import comfy_kitchen as ck
from comfy_kitchen.runtime.op import OPS

BF16 = torch.bfloat16
# The first kernel of each call.
CALLS = {
    "quantize_w4a8_int8_weight": "w4a8_table",
    "quantize_w4a8_int8_weight/offset": "w4a8_offset",
    "dequantize_w4a8_int8_weight": "w4a8_to_floats",
    "w4a8_int8_linear": "vector",
    "w4a8_int8_linear/offset": "w4a8_to_floats",
    "quantize_svdquant_w4a4": "svdquant_activations",
    "scaled_mm_svdquant_w4a4": "int4_groups_to_floats",
    "dequantize_svdquant_w4a4": "int4_groups_to_floats",
    "svdquant_w4a4_linear": "svdquant_activations",
    "dequantize_awq_w4a16": "int4_groups_to_floats",
    "gemv_awq_w4a16": "awq_gemv_simt",
}
every_call = pytest.mark.parametrize("call", CALLS)


def sample(call, device="cpu"):
    """The op's name and its arguments, with a transposed input."""
    name, _, mode = call.partition("/")
    x, bias = torch.randn(256, 6, device=device).t(), torch.randn(128, device=device)
    w4a8, awq = w4a8_weight(128, 256, mode or "table", device=device), awq_weight(128, 256, 64, x.dtype, device)
    svdquant = tile_packed(svdquant_weight(128, 256, 16, x.dtype, device))
    activations = {"act": random_bytes(6, 128, device=device), "ascales": x.t()[:4], "lora_act_in": x[:, :16]}
    keywords = {
        "quantize_w4a8_int8_weight": {"weight": x, "stochastic_rounding": 3, **W4A8_MODES[mode or "table"]},
        "dequantize_w4a8_int8_weight": w4a8,
        "w4a8_int8_linear": {"x": x, **w4a8, "bias": bias, "out_dtype": x.dtype},
        "quantize_svdquant_w4a4": {"x": x, "smooth": svdquant["smooth"], "lora_down": svdquant["lora_down"]},
        "scaled_mm_svdquant_w4a4": activations | {key: svdquant[key] for key in ("wgt", "wscales", "lora_up")},
        "dequantize_svdquant_w4a4": svdquant,
        "svdquant_w4a4_linear": {"x": x, **svdquant, "bias": bias},
        "dequantize_awq_w4a16": awq,
        "gemv_awq_w4a16": {"x": x, **awq, "bias": bias},
    }[name]
    return name, OPS[name].bind(**keywords)


def paired(got, want):
    pairs = zip(as_list(got), as_list(want), strict=True)
    return [(first, second) for first, second in pairs if first is not None or second is not None]


def assert_same_results(got, want):
    for first, second in paired(got, want):
        assert_same_bits(first, second)


@every_call
def test_opcheck(call, monkeypatch):
    name, arguments = sample(call)
    if not name.startswith("quantize"):
        for value in arguments:
            if torch.is_tensor(value) and value.dtype == torch.float32:
                value.requires_grad_()
    coded = [ck.DTYPE_TO_CODE[value] if isinstance(value, torch.dtype) else value for value in arguments]
    # opcheck looks for writes with allclose, which torch lacks for float8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    assert set(torch.library.opcheck(getattr(torch.ops.comfy_kitchen, name).default, coded).values()) == {"SUCCESS"}


@every_call
def test_each_op_is_one_graph(call):
    name, arguments = sample(call)
    torch.compiler.reset()
    compiled = torch.compile(getattr(ck, name), fullgraph=True, backend="aot_eager")
    assert_same_results(compiled(*arguments), getattr(ck, name)(*arguments))


@every_call
def test_results_ignore_autocast_grad_mode_and_default_dtype(target, call):
    name, arguments = sample(call, target.device)
    try:
        torch.set_default_dtype(torch.float16)
        with torch.autocast(target.device, BF16), torch.inference_mode():
            result = target.call(name, *arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_results(result, target.call(name, *arguments))


@pytest.mark.parametrize(
    ("call", "parameter"),
    [
        ("dequantize_w4a8_int8_weight", "s_channel"),
        ("w4a8_int8_linear", "s_channel"),
        ("w4a8_int8_linear/offset", "correction"),
        ("scaled_mm_svdquant_w4a4", "ascales"),
        ("scaled_mm_svdquant_w4a4", "lora_act_in"),
        ("dequantize_svdquant_w4a4", "wscales"),
        ("svdquant_w4a4_linear", "lora_up"),
        ("gemv_awq_w4a16", "wscales"),
        ("gemv_awq_w4a16", "wzeros"),
    ],
)
def test_stored_floats_can_be_trained(call, parameter):
    """The result is linear in each, so a gradient must predict what doubling the parameter adds."""
    name, arguments = sample(call)
    function, given = getattr(ck, name), dict(zip(OPS[name].names, arguments, strict=True))
    value = given[parameter].requires_grad_()
    before = function(**given)
    change = (function(**given | {parameter: 2 * value}) - before).detach()
    (gradient,) = torch.autograd.grad(before, value, change)
    assert (gradient.float() * value).sum().item() == pytest.approx(change.float().square().sum().item(), rel=0.02)


@every_call
def test_meta_tensors_get_the_real_shapes(call):
    name, arguments = sample(call)
    on_meta = [value.to("meta") if torch.is_tensor(value) else value for value in arguments]
    for got, want in paired(getattr(ck, name)(*on_meta), getattr(ck, name)(*arguments)):
        assert (got.is_meta, got.shape, got.dtype) == (True, want.shape, want.dtype)


@every_call
def test_each_native_path_satisfies_its_bindings(kernels, call):
    name, arguments = sample(call)
    assert plans_without_gpu(kernels, name, *arguments)[0] == CALLS[call]


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def codes(*shape):
    return empty(*shape, dtype=torch.int8)


def singles(*shape):
    return empty(*shape, dtype=torch.float32)


STORED = {
    "qdata": codes(4, 384),
    "s_rel": singles(4, 48),
    "s_channel": singles(4),
    "codebook": singles(16),
    "correction": None,
    "group_size": 16,
}
VALID = {
    "quantize_w4a8": {"weight": empty(4, 768), **STORED, "convrot_groupsize": 256}
    | {"scale_search": True, "stochastic": False, "noise_key": 0},
    "dequantize_w4a8": {"out": empty(4, 768), **STORED, "convrot_groupsize": 256},
    "unpack_w4a8": {"out": codes(4, 768), "scales": STORED["s_channel"], **STORED},
    "dequantize_int4_groups": {"out": empty(4, 128), "group_size": 64, "codes": codes(4, 64), "scales": empty(2, 4)}
    | {"zeros": empty(2, 4), "smooth": None, "signed": False},
    "quantize_svdquant": {"x": empty(3, 128), "smooth": empty(128), "codes": codes(4, 64), "scales": empty(2, 4)}
    | {"unsigned": False},
}


@pytest.mark.parametrize(
    ("binding", "name", "bad"),
    [
        ("quantize_w4a8", "weight", empty(4, 772)[:, :768]),
        ("quantize_w4a8", "weight", empty(768, 4).t()),
        ("quantize_w4a8", "weight", empty(4, 760)),
        ("quantize_w4a8", "qdata", codes(4, 380)),
        ("quantize_w4a8", "s_rel", empty(4, 48)),
        ("quantize_w4a8", "group_size", 12),
        ("quantize_w4a8", "convrot_groupsize", 128),
        ("dequantize_w4a8", "out", codes(4, 768)),
        ("dequantize_w4a8", "out", empty(4, 1024)[:, :768]),
        ("dequantize_w4a8", "qdata", codes(1540)[4:].view(4, 384)),
        ("dequantize_w4a8", "s_rel", singles(4, 47)),
        ("dequantize_w4a8", "s_channel", singles(3)),
        ("dequantize_w4a8", "codebook", singles(8)),
        ("dequantize_w4a8", "correction", empty(4, 48)),
        ("dequantize_w4a8", "convrot_groupsize", 1024),
        ("unpack_w4a8", "out", empty(4, 768)),
        ("unpack_w4a8", "scales", STORED["s_channel"][:3]),
        ("unpack_w4a8", "qdata", codes(3, 384)),
        ("dequantize_int4_groups", "out", empty(4, 132)[:, :128]),
        ("dequantize_int4_groups", "group_size", 12),
        ("dequantize_int4_groups", "codes", codes(4, 32)),
        ("dequantize_int4_groups", "codes", codes(1, 2, 32, 128)),
        ("dequantize_int4_groups", "scales", empty(4, 2)),
        ("dequantize_int4_groups", "zeros", singles(2, 4)),
        ("dequantize_int4_groups", "smooth", empty(128)),
        ("quantize_svdquant", "x", empty(3, 96)),
        ("quantize_svdquant", "x", empty(3, 256)[:, ::2]),
        ("quantize_svdquant", "smooth", empty(129)[1:]),
        ("quantize_svdquant", "codes", codes(2, 64)),
        ("quantize_svdquant", "scales", empty(2, 3)),
    ],
)
def test_bindings_name_what_they_refuse(kernels, binding, name, bad):
    def plan(arguments):
        return kernels.plan(binding, *(on_gpu(item) if torch.is_tensor(item) else item for item in arguments.values()))

    assert plan(VALID[binding])[0] == "simt"
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        plan(VALID[binding] | {name: bad})


@pytest.mark.gpu
@every_call
def test_graph_replay_on_new_inputs(call):
    name, arguments = sample(call, "cuda")
    function, graph = getattr(ck, name), torch.cuda.CUDAGraph()
    function(*arguments)  # cuBLAS cannot start during a capture
    with torch.cuda.graph(graph):
        result = function(*arguments, backend=GPU_BACKEND)
    for old, new in zip(arguments, sample(call, "cuda")[1], strict=True):
        if torch.is_tensor(old):
            old.copy_(new)
    graph.replay()
    assert_same_results(result, function(*arguments))


def without_temporaries(function, *arguments, **options):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = function(*arguments, **options, backend=GPU_BACKEND)
    assert torch.cuda.max_memory_allocated() < before + 1.05 * (torch.cuda.memory_allocated() - before)
    return result


@pytest.mark.gpu
def test_offsets_beyond_32_bits_and_no_temporaries():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    rows, columns = 2**18 + 8, 2**14
    x = torch.zeros(rows, columns, dtype=BF16, device="cuda")
    tail = x[-8:].normal_().clone()

    qdata, s_rel, s_channel, *_ = without_temporaries(ck.quantize_w4a8_int8_weight, x, codebook=False)
    small = ck.quantize_w4a8_int8_weight(tail, codebook=False)[:3]
    assert_same_results((qdata[-8:], s_rel[-8:], s_channel[-8:]), small)
    decoded_tail = without_temporaries(ck.dequantize_w4a8_int8_weight, qdata, s_rel, s_channel)[-8:].clone()
    assert_same_bits(decoded_tail, ck.dequantize_w4a8_int8_weight(*small))

    projection = x.new_ones(columns), x.new_ones(columns, 8)
    act, scales, _ = without_temporaries(ck.quantize_svdquant_w4a4, x, *projection, 8)
    small = ck.quantize_svdquant_w4a4(tail, *projection, 8)[:2]
    assert_same_results((act[-8:], scales[:, -8:]), small)
    del x
    decoded_tail = without_temporaries(ck.dequantize_awq_w4a16, act, scales, scales)[-8:]
    assert_same_bits(decoded_tail, ck.dequantize_awq_w4a16(*small, small[1]))
