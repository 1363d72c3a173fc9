"""A derivative of an op is right, or raises."""

import pytest
import torch
from support.op_calls import calls
from support.targets import as_list, assert_same_bits, rotations
from support.weights import KINDS, make_weight, relative_error
from torch.autograd import forward_ad

import comfy_kitchen as ck
from comfy_kitchen.checks.cases import FAMILIES
from comfy_kitchen.tensor import grouped_linear

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.script|batching rule)")

# Encoding and decoding stored formats, a test on a mesh, a cut and tetrahedra.
CONSTANT = (
    "quantize_",
    "dequantize_",
    "stochastic_rounding_fp8",
    "scale_to_fit",
    "edge_collapse_checks",
    "min_cut",
    "delaunay3d",
)
FEEDS_A_LAYER = ("quantize_linear_input", "quantize_attention", "quantize_svdquant_w4a4")


def functions_of_one_tensor(family):
    """Each op as a function of each float32 argument, with its float32 results as one vector."""
    for op, arguments in calls(family, torch.float32):
        for name, value in arguments.items():

            def function(x, op=op, arguments=arguments, name=name):
                results = as_list(op(None, *{**arguments, name: x}.values()))
                floats = [y.float().flatten() for y in results if y is not None and y.is_floating_point()]
                return torch.cat(floats) if floats else x.new_zeros(1)

            if torch.is_tensor(value) and value.dtype == torch.float32:
                yield op, name, function, value


def by_dual_tensors(function, x, direction):
    with forward_ad.dual_level(), torch.no_grad():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))))


def by_jvp(function, x, direction):
    return torch.func.jvp(function, (x,), (direction,))


MODES = pytest.mark.parametrize("forward_mode", [by_dual_tensors, by_jvp])


@MODES
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_mode_is_the_transpose_of_backward_or_raises(family, forward_mode):
    for op, name, function, x in functions_of_one_tensor(family):
        direction, leaf = torch.randn_like(x), x.clone().requires_grad_(not op.written)
        gradient = None
        if not op.written and (y := function(leaf)).requires_grad and "_Refusing" not in node_kinds(y):
            seed = torch.randn_like(y)
            (gradient,) = torch.autograd.grad(y, leaf, seed, allow_unused=True)
        if gradient is None:
            with pytest.raises(NotImplementedError, match=f"^{name}: has a tangent, but {op.name}"):
                forward_mode(function, x, direction)
            continue
        value, tangent = forward_mode(function, x, direction)
        assert_same_bits(value, y)
        size = max((gradient * direction).norm(), (tangent * seed).norm())
        assert abs((tangent * seed).sum() - (gradient * direction).sum()) <= 0.02 * size, (op.name, name)


def node_kinds(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child is not None]
    return [node._forward_cls.__base__.__name__ for node in nodes if hasattr(node, "_forward_cls")]


@pytest.mark.parametrize("family", FAMILIES)
def test_only_quantizers_drop_out_of_backward(family):
    for op, name, function, x in functions_of_one_tensor(family):
        leaf = x.clone().requires_grad_()
        if op.written:
            with pytest.raises(RuntimeError, match=f"^{name}: requires grad"):
                function(leaf)
        elif not (y := function(leaf)).requires_grad:
            assert op.name.startswith(CONSTANT)
            assert op.name not in FEEDS_A_LAYER
        elif "_Refusing" in node_kinds(y):
            with pytest.raises(NotImplementedError, match=f"^{op.name} has no gradient"):
                y.sum().backward()


def smooth_functions():
    scale, table, weight = torch.randn(16), rotations(1, 1, 3, 8), torch.randn(16, 16)
    kernel = torch.randn(2, 2, 1, 1, 1)
    return {
        "adaln": lambda x: ck.adaln(x, x, scale),
        "torch.ops": lambda x: torch.ops.comfy_kitchen.rms_adaln(x, scale, scale, 1e-6),
        "rope": lambda x: torch.cat(ck.rms_rope(x, x.sin(), table, scale)),
        "linear out=": lambda x: ck.fp16_linear(x, weight, scale, out=torch.zeros_like(x)),
        "conv out=": lambda x: ck.fp16_conv3d(x[:, :, None], kernel, out=torch.zeros_like(x)[:, :, None]),
        "norm out=": lambda x: ck.group_norm_silu_pad3d(x[None], out=torch.zeros_like(x)[None]),
        "na2d": lambda x: ck.na2d(*[x[:, :, :, None]] * 3, kernel_size=2),
    }


@MODES
@pytest.mark.parametrize("name", smooth_functions())
def test_tangents_match_finite_differences(name, forward_mode):
    function, (x, direction) = smooth_functions()[name], torch.randn(2, 1, 2, 3, 16)
    wanted = (function(x + 0.01 * direction) - function(x - 0.01 * direction)) / 0.02
    assert relative_error(forward_mode(function, x, direction)[1], wanted) < 2e-3


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.jacrev(torch.func.jacfwd(f)),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        pytest.param(
            lambda f: torch.vmap(torch.func.grad(f)),
            marks=pytest.mark.xfail(
                torch.__version__ < "2.14", reason="may not batch view(dtype)", raises=RuntimeError, strict=False
            ),
        ),
    ],
)
def test_transforms_nest(transform):
    x, scale = torch.randn(2, 2, 8)

    def ours(x):
        return ck.adaln(x, x * scale[0], scale[1]).pow(3).sum()

    def unfused(x):
        normalized = (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-6).rsqrt()
        return (normalized * (1 + x * scale[0]) + scale[1]).pow(3).sum()

    assert relative_error(transform(ours)(x), transform(unfused)(x)) < 1e-4


def test_a_tangent_can_be_trained_on():
    (x, direction), weight = torch.randn(2, 3, 8), torch.randn(4, 8, requires_grad=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ck.fp16_linear(forward_ad.make_dual(x, direction), weight)).tangent
    torch.testing.assert_close(torch.autograd.grad(tangent.sum(), weight)[0], direction.sum(0).expand(4, 8))


@MODES
def test_a_result_replaces_the_tangent_of_out(forward_mode):
    x, weight, out = torch.randn(3, 8, 8)
    value, tangent = forward_mode(lambda out: ck.fp16_linear(x, weight, out=out.clone()), out, torch.ones(8, 8))
    assert_same_bits(value, ck.fp16_linear(x, weight))
    assert not tangent.any()


@MODES
def test_in_place_ops_refuse_before_they_write(forward_mode):
    x, table = torch.randn(1, 2, 3, 16), rotations(1, 1, 3, 8)
    before = x.clone()
    for function in (ck.apply_rope1_, torch.ops.comfy_kitchen.apply_rope1_):
        with pytest.raises(NotImplementedError, match=r"^x: has a tangent"):
            forward_mode(lambda x, function=function: function(x, table), x, before)
    with pytest.raises(NotImplementedError, match=r"^src: has a tangent"):
        forward_mode(lambda source: ck.memmove(x, source), before + 1, before)
    assert_same_bits(x, before)


def test_a_tangent_of_a_constant_is_refused_beside_that_of_the_bias():
    scale, bias = torch.tensor(0.01), torch.randn(16)
    codes, blocks = ck.quantize_nvfp4(torch.randn(16, 32), scale)

    def matmul(scale, bias):
        return ck.scaled_mm_nvfp4(codes, codes, scale, scale, blocks, blocks, bias)

    with pytest.raises(NotImplementedError, match=r"^tensor_scale_a: has a tangent"):
        torch.func.jvp(matmul, (scale, bias), (scale, bias))


@MODES
def test_compiled_forward_mode(forward_mode):
    torch.compiler.reset()
    x, direction, scale = torch.randn(3, 4, 8)

    def tangent(x, direction):
        return forward_mode(lambda x: x + ck.adaln(x, scale, scale), x, direction)[1]

    try:
        found = torch.compile(tangent, backend="aot_eager")(x, direction)
    except RuntimeError as error:
        assert "cannot be compiled within dual_level" in str(error)  # noqa: PT017 (some torch versions break the graph)
    else:
        torch.testing.assert_close(found, tangent(x, direction))


def test_compiled_attention_raises_only_when_backward_runs():
    torch.compiler.reset()
    q = torch.randn(1, 1, 8, 16, requires_grad=True)
    y = torch.compile(lambda q: q + ck.int8_attention(q, q, q), fullgraph=True, dynamic=True, backend="aot_eager")(q)
    with pytest.raises(NotImplementedError, match=r"^int8_attention has no gradient"):
        y.sum().backward()


@MODES
@pytest.mark.parametrize("kind", KINDS)
def test_the_tangent_of_a_quantized_layer_is_that_of_its_decoded_weight(kind, forward_mode):
    weight, (x, direction) = make_weight(kind, dtype=torch.float32), torch.randn(2, 3, 256)
    for layer in (lambda x: torch.nn.functional.linear(x, weight), lambda x: grouped_linear(x, [weight])[0]):
        assert relative_error(forward_mode(layer, x, direction)[1], direction @ weight.dequantize().T) < 1e-5
