"""`scaled_dot_product_attention` is ours where that gains, and otherwise torch's, bit for bit."""

import pytest
import torch
import torch.nn.functional as F
from support.exact_attention import dense, error, qkv
from support.targets import assert_same_bits

import comfy_kitchen as ck
from comfy_kitchen.ops.attention import choice

TORCHS = F.scaled_dot_product_attention


@pytest.fixture
def served(tiered, monkeypatch):
    """The 8-bit kernels gain from 100 tokens on."""
    monkeypatch.setattr(choice, "min_keys", lambda mask: 100)
    monkeypatch.setattr(choice, "min_tokens", lambda *_: 100)
    with ck.use_backend(tiered.backend):
        yield tiered


@pytest.mark.parametrize("form", ["plain", "causal", "masked", "grouped"])
def test_what_the_kernels_serve(served, form):
    q, k, v = qkv(served, key_heads=1 if form == "grouped" else 2)
    options = {
        "scale": 0.1,
        "is_causal": form == "causal",
        "attn_mask": served.randn(1, 257) if form == "masked" else None,
    }
    got = ck.scaled_dot_product_attention(q, k, v, **options, enable_gqa=form == "grouped")
    assert error(got, dense(q, k, v, **options)) < 0.02
    if served.is_native:
        assert got.transpose(1, 2).is_contiguous()
        assert_same_bits(got, served.int8_attention(q, k, v, **options, precision="int8"))
    else:
        assert_same_bits(got, TORCHS(q, k, v, **options, enable_gqa=form == "grouped"))


OTHERS = {
    "few keys": lambda q, k, v: (q, k[:, :, :77], v[:, :, :77]),
    "three axes": lambda q, k, v: (q[0], k[0], v[0]),
    "narrow values": lambda q, k, v: (q, k, v[..., :64]),
    "one head for all": lambda q, k, v: (q, k[:, :1], v[:, :1]),
    "float64": lambda q, k, v: (q.double(), k.double(), v.double()),
    "wide heads": lambda q, k, v: [x.repeat(1, 1, 1, 3) for x in (q, k, v)],
    "no queries": lambda q, k, v: (q[:, :, :0], k, v),
    "dropout": lambda q, k, v: (q, k, v, None, 0.5),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_are_torchs(served, name):
    arguments, results = OTHERS[name](*qkv(served)), []
    for function in (ck.scaled_dot_product_attention, TORCHS):
        torch.manual_seed(0)
        results.append(function(*arguments))
    assert torch.equal(*results)


def test_autocast_sets_the_dtype(served):
    with torch.autocast(served.device, torch.float16):
        assert ck.scaled_dot_product_attention(*qkv(served, dtype=torch.float32)).dtype == torch.float16


def test_gradients_are_torchs(served):
    q, k, v = qkv(served, dtype=torch.float32)
    v.requires_grad_()
    ours, theirs = (torch.autograd.grad(f(q, k, v).sum(), v) for f in (ck.scaled_dot_product_attention, TORCHS))
    torch.testing.assert_close(ours, theirs)


def test_what_torch_refuses_is_refused(served):
    q, k, v = qkv(served, heads=4)
    with pytest.raises(RuntimeError):
        ck.scaled_dot_product_attention(q, k, v)


def test_it_can_take_the_place_of_torchs(served, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", ck.scaled_dot_product_attention)
    q, k, v = qkv(served, keys=77)
    assert_same_bits(F.scaled_dot_product_attention(q, k, v), TORCHS(q, k, v))


def test_it_compiles_to_one_graph(target):
    arguments = *qkv(target, 1100, 1100, 64), torch.rand(1, 1100, device=target.device) > 0.2
    compiled = torch.compile(ck.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    assert error(compiled(*arguments), dense(*arguments[:3], None, arguments[3])) < 0.02
