"""The floating-point formats under tracing, in CUDA graphs, on devices without float8, and at the native boundary."""

import pytest
import torch
from support.float_formats import E4M3, E5M2, NAMES, assert_same_bytes, every_half, sample
from support.targets import GPU_BACKEND, assert_same_bits, laid_out, on_gpu, plans_without_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import comfy_kitchen as ck
from comfy_kitchen.ops.common import float8
from comfy_kitchen.runtime.op import OPS


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, monkeypatch):
    arguments = [ck.DTYPE_TO_CODE[value] if isinstance(value, torch.dtype) else value for value in sample(name)]
    # opcheck looks for writes with allclose, which torch lacks for float8.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **_: torch.equal(a.double(), b.double()))
    assert set(torch.library.opcheck(getattr(torch.ops.comfy_kitchen, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", NAMES)
def test_one_graph_with_dynamic_shapes(name):
    torch.compiler.reset()
    op, arguments = getattr(ck, name), sample(name)
    assert_same_bytes(torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")(*arguments), op(*arguments))


@pytest.mark.parametrize("name", NAMES)
def test_torchs_modes_change_nothing(target, name):
    arguments = sample(name, target.device)
    wanted = target.call(name, *arguments)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode(), torch.autocast(target.device, torch.bfloat16):
            assert_same_bytes(target.call(name, *arguments), wanted)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["eager", GPU_BACKEND])
def test_replay_in_a_cuda_graph(name, backend):
    op, arguments, fresh, graph = getattr(ck, name), sample(name, "cuda"), sample(name, "cuda"), torch.cuda.CUDAGraph()
    wanted = op(*fresh, backend=backend)
    with torch.cuda.graph(graph):
        results = op(*arguments, backend=backend)
    for old, new in zip(arguments, fresh, strict=True):
        if torch.is_tensor(old):
            old.copy_(new)
    graph.replay()
    assert_same_bytes(results, wanted)


class WithoutFloat8(TorchDispatchMode):
    """As MPS: float8 can be allocated and viewed and no more, and there is no float64."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        dtypes = {str(value.dtype) for value in tree_leaves((args, kwargs, result)) if torch.is_tensor(value)}
        assert "torch.float64" not in dtypes
        assert func.is_view or "empty" in func.__name__ or not any("float8" in dtype for dtype in dtypes), func
        return result


@pytest.mark.parametrize("name", [*NAMES, "quantize_per_tensor_fp8", "dequantize_per_tensor_fp8"])
@pytest.mark.parametrize("layout", ["packed", "permuted"])
def test_a_device_without_float8_gives_the_same_bits(name, layout, monkeypatch):
    arguments = [laid_out(value, layout) if torch.is_tensor(value) else value for value in sample(name)]
    wanted = getattr(ck, name)(*arguments)
    monkeypatch.setattr(float8, "DEVICES_WITH_FLOAT8", frozenset())
    with WithoutFloat8():
        got = OPS[name].implementations["eager"].run(*arguments)
    assert_same_bytes(got, wanted)


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_conversion_without_float8_equals_torchs(fp8, monkeypatch):
    monkeypatch.setattr(float8, "DEVICES_WITH_FLOAT8", frozenset())
    patterns = every_half(torch.bfloat16).float().view(torch.int32)
    values = torch.cat([patterns - 1, patterns, patterns + 1]).view(torch.float32)
    codes, limit = torch.arange(256, dtype=torch.uint8).view(fp8), torch.finfo(fp8).max
    with WithoutFloat8():
        encoded, decoded = float8.encode_float8(values, fp8), float8.decode_float8(codes)
    assert_same_bits(encoded.view(fp8), values.clamp(-limit, limit).to(fp8))
    assert_same_bits(decoded, codes.float())


@pytest.mark.parametrize("name", NAMES)
def test_packed_operands_take_the_vector_kernels(kernels, name):
    assert set(plans_without_gpu(kernels, name, *sample(name))) == {"vector"}


@pytest.mark.parametrize("name", NAMES[1:5])
def test_misaligned_rows_take_the_scalar_kernels(kernels, name):
    first, *others = sample(name)
    assert plans_without_gpu(kernels, name, laid_out(first, "misaligned"), *others) == ["scalar"]


def binding_calls():
    x, scale, scales = torch.empty(4, 64), torch.empty(()), torch.empty(128, 4, dtype=torch.uint8)
    codes, data, noise = torch.empty(4, 32, dtype=torch.uint8), x.to(E4M3), x.byte()
    nearest = {"stochastic": False, "noise_key": 0}
    return {
        "quantize_nvfp4": {
            "x": x,
            "codes": codes,
            "block_scales": scales,
            "per_tensor_scale": scale,
            "": True,
            **nearest,
        },
        "dequantize_nvfp4": {"qx": codes, "block_scales": scales, "out": x, "per_tensor_scale": scale, "": True},
        "quantize_mxfp8": {"x": x, "codes": data, "block_scales": scales, **nearest},
        "dequantize_mxfp8": {"qx": data, "block_scales": scales, "out": x},
        "stochastic_rounding_fp8": {"x": x, "rng": noise, "out": data},
        "memmove": {"dst": noise, "src": noise, "zeros": torch.empty(3, dtype=torch.int32)},
    }


@pytest.mark.parametrize("binding", binding_calls())
def test_bindings_refuse_each_bad_operand_by_name(kernels, binding):
    def plan(**changes):
        arguments = {**valid, **changes}.values()
        return kernels.plan(binding, *(on_gpu(value) if torch.is_tensor(value) else value for value in arguments))

    valid = binding_calls()[binding]
    assert plan()[1] == "vector"
    for position, (name, good) in enumerate(valid.items()):
        if not torch.is_tensor(good):
            continue
        with pytest.raises(TypeError, match=f"^{name}: dtype"):
            plan(**{name: good.long()})
        with pytest.raises(ValueError, match="device must be"):
            plan(**{name: on_gpu(good, 1)})
        if position:
            with pytest.raises(ValueError, match=f"^{name}: "):
                plan(**{name: good[:2] if good.ndim else good.expand(2)})
        if position and good.ndim:
            with pytest.raises(ValueError, match=f"^{name}: must be contiguous"):
                plan(**{name: laid_out(good, "strided_last")})


def test_a_matrix_with_too_many_threads_is_declined(kernels):
    codes = torch.empty((), dtype=E4M3).expand(2**20, 2**13)
    with pytest.raises(ValueError, match=r"qx: must have fewer than 2\^33"):
        kernels.plan("dequantize_mxfp8", on_gpu(codes))
    assert not ck.ops.common.block_scaled.tile_limits_rule({"qx": codes}).success
    assert ck.ops.common.block_scaled.tile_limits_rule({"qx": codes[128:]}).success
