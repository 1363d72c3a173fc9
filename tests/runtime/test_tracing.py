import pytest
import torch
from support.op_calls import calls
from support.targets import NORMS, ROPES, SAMPLED, as_list, assert_same_bits, rotations, sample_arguments
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import comfy_kitchen as ck

DIFFERENTIABLE = [name for name in [*ROPES, *NORMS] if not name.endswith("_")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def copies(arguments):
    return [value.clone() if torch.is_tensor(value) else value for value in arguments]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SAMPLED)
def test_opcheck(device, name, monkeypatch):
    arguments = [
        value.requires_grad_(name in DIFFERENTIABLE) if torch.is_tensor(value) else ck.DTYPE_TO_CODE[value]
        for value in sample_arguments(name, device, torch.float32)
    ]
    op = getattr(torch.ops.comfy_kitchen, name.replace("_per_tensor", "")).default
    # opcheck looks for writes with allclose, which torch lacks for float8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "name"),
    [("fused", "fused_rowwise"), ("fused", "norm_rope"), ("attention", "int8_attention_with_lse")],
)
def test_opcheck_of_ops_that_only_other_functions_call(device, family, name):
    given = next(arguments for op, arguments in calls(family, torch.float32) if op.name == name)
    arguments = [value.to(device, copy=True) if torch.is_tensor(value) else value for value in given.values()]
    assert set(torch.library.opcheck(getattr(torch.ops.comfy_kitchen, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", SAMPLED)
def test_each_op_is_one_graph(name):
    arguments = sample_arguments(name)
    compiled = torch.compile(getattr(ck, name), fullgraph=True, backend="aot_eager")
    for got, want in zip(as_list(compiled(*copies(arguments))), as_list(getattr(ck, name)(*arguments)), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_is_one_graph_and_has_no_gradient(device):
    def attend(q, k, v, mask):
        packed = [ck.prequantize_int8_attention(q, k, v, precision=name) for name in ("auto", "int8")]
        dense = [ck.int8_attention_from_prequantized(item) for item in packed]
        dense += ck.int8_attention(q, k, v, 0.1), *ck.int8_attention(q, k, v, is_causal=True, return_lse=True)
        sparse = ck.sol_attn(q, k, v, sink_blocks=[0, 1], key_bias=mask, token_aug=64)
        return *dense, sparse, ck.vsa2_attn(q, k, v, q, [3, 9, 11], 3, 1)

    q, k, v = torch.randn(3, 1, 2, 300, 40, device=device, dtype=torch.float16).transpose(2, 3)
    arguments = q.requires_grad_(), k, v, torch.rand(300, device=device) > 0.2
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for got, want in zip(compiled(*arguments), attend(*arguments), strict=True):
        assert_same_bits(got, want)
        assert got.is_contiguous()
        with pytest.raises(NotImplementedError, match="has no gradient"):
            want.sum().backward()


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_sees_the_real_dtypes_strides_and_writes(device):
    def block(x, modulation, qkv, table, weight, scale):
        y = ck.adaln(x.transpose(0, 1), modulation, modulation) * 2
        q, k = ck.rms_rope_split_half_(qkv[:, :, 0], qkv[:, :, 1], table, weight, rot_dim=16)
        codes, scales = ck.quantize_int8_rowwise(ck.rms_gated_residual(y, weight, modulation, weight))
        fp8 = ck.dequantize_per_tensor_fp8(ck.quantize_per_tensor_fp8(y, scale), scale)
        return y, q + k, codes * scales, fp8

    x, qkv, weight = (torch.randn(shape, device=device).bfloat16() for shape in [(2, 5, 32), (2, 5, 3, 4, 32), (32,)])
    table, scale = rotations(1, 5, 1, 8, device=device), torch.tensor(0.1, device=device)
    arguments = [x, torch.randn(1, 32, device=device), qkv, table, weight, scale]
    given = copies(arguments)
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(*given), block(*arguments))
    assert_same_bits(given[2], qkv)


def test_compiled_training_with_changing_lengths():
    def loss(x, table, weight):
        return ck.adaln(ck.rms_rope1(x, table, weight), weight, weight).pow(3).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        x, weight = torch.randn(2, 3, tokens, 16, requires_grad=True), torch.randn(16, requires_grad=True)
        arguments = x, rotations(1, 1, tokens, 8), weight
        with torch._dynamo.config.patch(error_on_recompile=tokens > 5):
            torch.testing.assert_close(*(torch.autograd.grad(f(*arguments), [x, weight]) for f in (compiled, loss)))


def test_backend_keyword_holds_inside_a_compiled_graph():
    compiled = torch.compile(lambda x: ck.adaln(x, x, x, backend="tilelang"), fullgraph=True, backend="aot_eager")
    with pytest.raises(ck.BackendNotFoundError, match="tilelang"):
        compiled(torch.randn(2, 8))


def test_other_tracers_see_the_op_and_not_its_inside():
    x = torch.randn(2, 8)
    assert "comfy_kitchen.adaln" in make_fx(lambda x: ck.adaln(x, x, x))(x).code
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
    assert ck.quantize_int8_rowwise(fake)[1].shape == ck.quantize_int8_rowwise(x.to("meta"))[1].shape == (2, 1)
    torch.testing.assert_close(torch.vmap(lambda row: ck.adaln(row, row, row))(x), ck.adaln(x, x, x))


def test_a_lazily_negated_view_is_read_with_its_sign(target):
    x = target.randn(4, 16, 2, dtype=torch.float32)
    negated = torch.view_as_complex(x).conj().imag
    assert_same_bits(
        target.call("quantize_int8_rowwise", negated)[0], target.call("quantize_int8_rowwise", -x[..., 1])[0]
    )


@pytest.mark.parametrize("name", SAMPLED)
def test_results_ignore_autocast_grad_mode_and_default_dtype(target, name):
    arguments = sample_arguments(name, target.device, torch.float32)
    wanted = as_list(target.call(name, *copies(arguments)))
    try:
        torch.set_default_dtype(torch.float16)
        with torch.autocast(target.device, torch.bfloat16), torch.inference_mode():
            results = as_list(target.call(name, *copies(arguments)))
    finally:
        torch.set_default_dtype(torch.float32)
    for got, want in zip(results, wanted, strict=True):
        assert_same_bits(got, want)
