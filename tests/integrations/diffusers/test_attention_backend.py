import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("diffusers.models")

from diffusers import attention_backend
from diffusers.models.attention_dispatch import dispatch_attention_fn
from support.small_diffusers import flux, qwen_image, step

import comfy_kitchen as ck
from comfy_kitchen.integrations.diffusers import attention, register

register()
CASES = {
    "plain": {},
    "scale": {"scale": 0.3},
    "causal": {"is_causal": True},
    "grouped": {"enable_gqa": True},
    "padding": {"attn_mask": torch.arange(12) < torch.tensor([[12], [5]])},
    "bias": {"attn_mask": torch.linspace(-2, 2, 4 * 10 * 12).view(4, 10, 12).sin()},
}


def ours(q, k, v, return_lse=False, **options):
    extra = {"return_lse": return_lse}
    return dispatch_attention_fn(q, k, v, **options, attention_kwargs=extra, backend="comfy_kitchen")


def tensors(case):
    torch.manual_seed(0)
    return torch.randn(2, 10, 4, 32), *torch.randn(2, 2, 12, 2 if case == "grouped" else 4, 32)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_the_native_backend(case, return_lse):
    inputs = tensors(case)
    for needs_gradient in (False, True):
        inputs = [x.clone().requires_grad_(needs_gradient) for x in inputs]
        got, want = ours(*inputs, return_lse, **CASES[case]), dispatch_attention_fn(*inputs, **CASES[case])
        torch.testing.assert_close(got := got[0] if return_lse else got, want)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in (got, want)))


def test_the_log_sum_exp_has_tokens_before_heads():
    (q, k, v), mask = tensors("padding"), CASES["padding"]["attn_mask"]
    scores = torch.einsum("bqhd,bkhd->bqhk", q, k).mul(0.3).masked_fill(~mask[:, None, None], -torch.inf)
    torch.testing.assert_close(ours(q, k, v, True, attn_mask=mask, scale=0.3)[1], scores.logsumexp(3))


def test_dropout_is_torchs():
    results, inputs = [], tensors("plain")
    for function in (ours, dispatch_attention_fn):
        torch.manual_seed(1)
        results.append(function(*inputs, dropout_p=0.5))
    assert torch.equal(*results)


def test_grouped_heads_must_be_asked_for():
    with pytest.raises(ValueError, match=r"^enable_gqa: "):
        ours(*tensors("grouped"), True)


@pytest.mark.parametrize("make", [flux, qwen_image])
def test_a_model_takes_it_by_name(make, monkeypatch):
    calls, (model, inputs) = [], make()
    monkeypatch.setattr(
        attention, "scaled_dot_product_attention", lambda *a: calls.append(a) or ck.scaled_dot_product_attention(*a)
    )
    want = step(model, inputs)
    with attention_backend("comfy_kitchen"):
        torch.testing.assert_close(step(model, inputs), want)
    step(model, inputs)
    assert len(calls) == 2
    with attention_backend("native"):  # some versions of the next call also change the default
        model.set_attention_backend("comfy_kitchen")
        torch.testing.assert_close(step(model, inputs), want)
    assert len(calls) == 4


def test_it_compiles_without_a_break():
    inputs = tensors("plain")
    with attention_backend("comfy_kitchen"):
        got = torch.compile(lambda *x: dispatch_attention_fn(*x), fullgraph=True, backend="eager")(*inputs)
    torch.testing.assert_close(got, dispatch_attention_fn(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_long_sequence_runs_in_8_bits(return_lse):
    torch.manual_seed(0)
    inputs = torch.randn(3, 1, 8192, 4, 128, dtype=torch.bfloat16, device="cuda").unbind()
    q, k, v = (x.transpose(1, 2) for x in inputs)
    got = ours(*inputs, return_lse)
    got, exact = got[0] if return_lse else got, F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    want = ck.int8_attention(q, k, v, tokens_first=True, precision="int8", return_lse=return_lse)
    assert torch.equal(got, want[0] if return_lse else want)
    assert (got - exact).float().norm() < 0.03 * exact.float().norm()
