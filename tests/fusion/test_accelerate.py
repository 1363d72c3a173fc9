"""What `accelerate` fuses, what it gives, and how it is undone."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from support.transformer import Transformer, error, inputs, reasons, twins
from torch import nn

import comfy_kitchen as ck
from comfy_kitchen.fusion import blocks, steps
from comfy_kitchen.fusion.program import Program
from comfy_kitchen.runtime import devices

pytestmark = pytest.mark.filterwarnings("error:.*unfused")


def sparse_attention(q, k, v, mask):
    return ck.sol_attn(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def programs():
    gc.collect()
    return sum(type(item) is Program for item in gc.get_objects())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("sizes", [{}, {"batch": 2}, {"batch": 2, "image": 260}, {"image": 1, "text": 1}], ids=str)
def test_it_gives_the_models_result(mode, sizes):
    plain, fast = twins()
    with mode():
        for _ in range(2):
            given = inputs(**sizes)
            assert error(fast(*given), plain(*given)) < 1e-5
    assert reasons(fast) == [None] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int8", "w4a8", "fp8", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [{"image": 1100}, {"batch": 2, "image": 300}], ids=str)
def test_a_gpu_is_as_near_the_truth_with_it(native_tier, format, dtype, sizes):
    torch.manual_seed(1)
    exact = Transformer().to("cuda", dtype).float()
    torch.manual_seed(1)
    plain, fast = twins("cuda", dtype, format)
    for _ in range(5):
        *given, table = inputs("cuda", dtype, **sizes)
        truth = exact(*(x.float() for x in given), table).detach()
        assert error(fast(*given, table), truth) < 1.2 * error(plain(*given, table), truth) + 0.002
    assert reasons(fast) == [None] * 3
    assert ck.acceleration_report(fast).blocks[0].fusions["QK norm + RoPE + cat"] == 4


@pytest.mark.gpu
@pytest.mark.parametrize(("attention", "kernels"), [("auto", {"INT8"}), ("exact", set()), ("sparse", {"sparse"})])
def test_the_choice_of_attention(attention, kernels, monkeypatch):
    if not devices.device_info(torch.device("cuda", 0)).has_mma:
        kernels = kernels - {"INT8"}  # which gains only on tensor cores
    plain, fast = twins("cuda", torch.bfloat16, attention=attention)
    given = inputs("cuda", torch.bfloat16, image=6000)
    got = fast(*given)
    if attention == "sparse":  # which is meant to give another result
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", sparse_attention)
    assert error(got, plain(*given)) < 0.05
    fusions = ck.acceleration_report(fast).blocks[0].fusions
    assert {kernel for kernel in ("INT8", "sparse") if f"{kernel} attention" in fusions} == kernels


@pytest.mark.parametrize("format", ["int8", "w4a8"])
def test_the_report_names_each_fusion(format):
    plain, fast = twins(format=format)
    given = inputs()
    assert max(error(fast(*given), plain(*given)) for _ in range(2)) < 0.02
    report = ck.acceleration_report(fast)
    assert report.blocks[2].fusions == {
        "silu + rotation + INT8": 1,
        "norm + modulation + rotation + INT8": 2,
        "one quantized input for several layers": 3,
        "QK norm + RoPE + cat": 4,
        "cat removed": 2,
        "rotation + INT8": 2,
        "gate + residual in the epilogue": 4,
        "norm + rotation + INT8": 2,
        "gelu_tanh + rotation + INT8": 2,
    }
    assert str(report).startswith("3 of 3 blocks fused\nBlock, blocks.0 and 2 more:\n")


def test_one_program_serves_all_blocks_and_none_outlives_its_use():
    before, (_, fast) = programs(), twins()
    fast(*inputs())
    assert programs() == before + 1
    for text in range(1, 3 * blocks.MAX_CAPTURES):
        fast(*inputs(text=text))
        fast(*inputs(text=text))
    assert programs() == before + blocks.MAX_CAPTURES
    ck.restore(fast)
    assert programs() == before


def test_it_keeps_neither_the_model_nor_a_tensor_alive():
    _, fast = twins()
    given = inputs()
    fast(*given)
    references = [weakref.ref(item) for item in (fast, fast.blocks[0].image.q.weight, *given)]
    del fast, given
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


def test_a_capture_leaves_no_activation_to_the_garbage_collector():
    _, fast = twins()
    given = inputs()
    references = [weakref.ref(tensor) for tensor in given]
    gc.disable()
    try:
        fast(*given)
        del given
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_restore_gives_the_same_bits_as_before():
    plain, fast = twins(format="int8")
    given = inputs()
    ck.accelerate(fast)(*given)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert inspect.signature(fast.blocks[0].forward) == inspect.signature(plain.blocks[0].forward)
    assert torch.equal(ck.restore(ck.restore(fast))(*given), plain(*given))
    with pytest.raises(ValueError, match=r"^model: is not accelerated"):
        ck.acceleration_report(fast)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_plain_model_with_its_own_weights(duplicate):
    plain, fast = twins()
    given = inputs()
    fast(*given)
    other = duplicate(fast)
    for parameter in fast.parameters():
        parameter.zero_()
    assert torch.equal(other(*given), plain(*given))


def test_gradients_are_those_of_the_model():
    plain, fast = twins()
    image, *rest = inputs()
    fast(image, *rest)
    image.requires_grad_()
    got, wanted = (torch.autograd.grad(model(image, *rest).square().sum(), image)[0] for model in (fast, plain))
    assert torch.equal(got, wanted)
    assert reasons(fast) == ["it needs gradients"] * 3


def test_a_wrong_fused_result_warns_once_and_is_never_used(monkeypatch):
    linear = steps.fp16_linear
    monkeypatch.setattr(steps, "fp16_linear", lambda x, weight, *rest, **out: linear(x, 1.5 * weight, *rest, **out))
    plain, fast = twins()
    with pytest.warns(RuntimeWarning, match="did not give the original's result") as caught:  # noqa: PT031
        for given in (inputs(), inputs(), inputs(text=9)):
            assert torch.equal(fast(*given), plain(*given))
    assert len(caught) == 1
    assert all("its fused result was off by" in reason for reason in reasons(fast))


def test_diffusers_flux():
    from diffusers import FluxTransformer2DModel

    sizes = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 32}
    model = FluxTransformer2DModel(**sizes, pooled_projection_dim=32).requires_grad_(False)
    given = torch.randn(1, 16, 64), torch.randn(1, 5, 32), torch.randn(1, 32), torch.ones(1)
    given += torch.rand(16, 3), torch.zeros(5, 3)
    wanted = model(*given).sample
    ck.accelerate(model)(*given)
    assert error(model(*given).sample, wanted) < 1e-5
    assert reasons(model) == [None] * 4


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "model: must be a torch.nn.Module"),
        (nn.Identity(), {"attention": "fast"}, "attention: must be one of auto, exact, sparse"),
        (nn.Identity(), {"cuda_graphs": "no"}, "cuda_graphs: must be True, False or None"),
    ],
)
def test_a_bad_argument_is_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        ck.accelerate(model, **options)
