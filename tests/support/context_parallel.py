"""One of two processes that share the tokens of diffusers' models, each against the whole in one process."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models.attention_dispatch import dispatch_attention_fn

import comfy_kitchen as ck
from comfy_kitchen.integrations.diffusers import attention, register
from support import ranks, small_diffusers

MODES = {
    "ring": {"ring_degree": 2},
    "ulysses": {"ulysses_degree": 2},
    "uneven_ring": {"ring_degree": 2, "ring_anything": True},
    "uneven_ulysses": {"ulysses_degree": 2, "ulysses_anything": True},
}
CASES = ("plain", "grouped", "lse", "gradients", "padding", "shared_padding", "bias", "shared_bias", "refusals")


def config_of(mode):
    shape = (MODES[mode].get("ring_degree", 1), MODES[mode].get("ulysses_degree", 1))
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("ring", "ulysses"))
    return ContextParallelConfig(**MODES[mode], mesh=mesh)


def own(whole, dim=1):
    return whole.tensor_split(2, dim)[dist.get_rank()]


def one_call(mode, case):
    config = ParallelConfig(context_parallel_config=config_of(mode))
    config.setup(dist.get_rank(), 2, torch.device("cpu"), mesh=config.context_parallel_config.mesh)
    torch.manual_seed(0)
    tokens, heads = 13 if "uneven" in mode else 12, (4, 2, 2) if case == "grouped" else (4, 4, 4)
    whole = [torch.randn(2, tokens, count, 32, requires_grad=case == "gradients") for count in heads]
    shares = [own(x).detach().requires_grad_(x.requires_grad) for x in whole]
    # The second sample has no key on the second rank.
    padding, bias = torch.arange(tokens) < torch.tensor([[11], [4]]), torch.randn(1, 4, tokens, tokens)
    masks = {"padding": (padding,) * 2, "shared_padding": (padding, own(padding))}
    mask, given = (masks | {"bias": (bias, bias), "shared_bias": (bias, own(bias, 2))}).get(case, (None, None))
    options = {"scale": 0.3, "enable_gqa": case == "grouped"}

    def shared(mask, **more):
        return dispatch_attention_fn(*shares, mask, **options, **more, backend="comfy_kitchen", parallel_config=config)

    if case == "refusals":
        with pytest.raises(ValueError, match=r"^is_causal: "):
            shared(None, is_causal=True)
        with pytest.raises(ValueError, match=r"^attn_mask: "):
            shared(own(own(bias, 2), 3))
        return
    got, want = (
        shared(given, attention_kwargs={"return_lse": case == "lse"}),
        dispatch_attention_fn(*whole, mask, **options),
    )
    if case == "lse":
        got, lse = got
        torch.testing.assert_close(lse, own(torch.einsum("bqhd,bkhd->bqhk", *whole[:2]).mul(0.3).logsumexp(3)))
    torch.testing.assert_close(got, own(want))
    if case == "gradients":
        got.square().sum().backward(), want.square().sum().backward()
        torch.testing.assert_close([x.grad for x in shares], [own(x.grad) for x in whole], rtol=1e-4, atol=1e-4)


def whole_model(mode, name):
    model, inputs = getattr(small_diffusers, name)()
    ck.quantize_model(model, "fp8")
    want = small_diffusers.step(model, inputs)
    model.set_attention_backend("comfy_kitchen")
    # diffusers divides the rank by the number of accelerators.
    with (
        mock.patch.object(torch.accelerator, "device_count", return_value=1),
        mock.patch.object(torch._C, "_get_accelerator", return_value=torch.device("cpu")),
    ):
        model.enable_parallelism(config=config_of(mode))
    with mock.patch.object(attention, "int8_attention", wraps=ck.int8_attention) as with_lse:
        torch.testing.assert_close(small_diffusers.step(model, inputs), want, rtol=1e-4, atol=1e-4)
    # In each of two blocks a ring meets both shares of the keys, unless there is a mask.
    assert with_lse.call_count == (4 if mode == "ring" and name != "qwen_image" else 0)
    assert all(type(x) is torch.Tensor for call in with_lse.call_args_list for x in call.args[:3])


STEPS = {f"{mode}-{case}": (one_call, mode, case) for mode, case in itertools.product(MODES, CASES)} | {
    f"{mode}-{name}": (whole_model, mode, name)
    for mode, name in itertools.product(("ring", "ulysses"), ("flux", "wan", "qwen_image"))
}

if __name__ == "__main__":
    register()
    ranks.serve(STEPS)
