"""LoRAs that layers carry beside their weights."""

import copy
import json
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import transformer
from support.weights import DEVICES, KINDS, make_weight, quantize, relative_error
from torch import nn

import comfy_kitchen as ck
from comfy_kitchen.adapters import carrying, lora_merge
from comfy_kitchen.models import inputs

pytestmark = pytest.mark.filterwarnings("error:.*unfused")


def model_of(**shapes):
    attention = nn.ModuleDict({name: nn.Linear(k, n) for name, (n, k) in shapes.items()})
    return nn.ModuleDict({"attn": attention}).requires_grad_(False)


def pair(stem, outputs=16, inputs=8, rank=4, up=".lora_up.weight", down=".lora_down.weight"):
    return {stem + up: torch.randn(outputs, rank) * rank**-0.5, stem + down: torch.randn(rank, inputs) * inputs**-0.5}


def product(lora):
    up, down = list(lora.values())[:2]
    return up.double().flatten(1) @ down.double().flatten(1)


def added(layer):
    """What a float layer adds to its weight."""
    return (layer(torch.eye(layer.in_features)) - layer.bias).T - layer.weight


def assert_adds(layer, wanted):
    torch.testing.assert_close(added(layer).double(), wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_adds_the_float64_term_and_is_restored(kind, device):
    model = model_of(q=(128, 256)).to(device, torch.bfloat16)
    layer, lora = model.attn.q, pair("attn.q", 128, 256)
    layer.weight = weight = nn.Parameter(make_weight(kind, device), requires_grad=False)
    x = torch.randn(2, 5, 256, device=device, dtype=torch.bfloat16)
    before, keys = layer(x), set(vars(layer))
    handle = ck.load_lora(model, lora, 0.7)
    assert relative_error(layer(x), before.double() + 0.7 * x.double() @ product(lora).to(device).T) < 2**-8
    assert layer.weight is weight
    assert list(model.state_dict()) == ["attn.q.weight", "attn.q.bias"]
    handle.remove()
    assert (type(layer), set(vars(layer))) == (nn.Linear, keys)
    assert torch.equal(layer(x), before)


def test_it_keeps_the_error_that_merging_into_nvfp4_raises():
    model, lora, x = model_of(q=(128, 256)), pair("attn.q", 128, 256), torch.randn(64, 256)
    layer, values = model.attn.q, model.attn.q.weight.detach()
    truth = nn.functional.linear(x.double(), values + 0.1 * product(lora), layer.bias.double())
    weight = quantize(values, "nvfp4")
    merged = weight.requantize_from_float(lora_merge(weight.dequantize(), *lora.values(), 0.1), scale="recalculate")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    ck.load_lora(model, lora, 0.1)
    assert relative_error(layer(x), truth) < 0.9 * relative_error(nn.functional.linear(x, merged, layer.bias), truth)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.floats(-2, 2), st.booleans()), min_size=1, max_size=4),
    st.lists(st.integers(0, 3), max_size=3),
)
def test_any_stack_on_any_input(stack, leading):
    model, x = model_of(q=(16, 8)), torch.randn(8, *leading).movedim(0, -1)
    layer = model.attn.q
    wanted = layer(x).double()
    for rank, strength, trainable in stack:
        ck.load_lora(model, lora := pair("attn.q", rank=rank), strength, trainable=trainable)
        wanted += strength * x.double() @ product(lora).T
    torch.testing.assert_close(layer(input=x).double(), wanted, atol=1e-4, rtol=1e-4)


def test_a_stack_costs_two_matmuls_and_each_member_changes_alone():
    model, loras = model_of(q=(16, 8)), [pair("attn.q", rank=rank) for rank in (2, 3, 4)]
    first, second, third = (ck.load_lora(model, lora) for lora in loras)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.attn.q(torch.randn(3, 8))
    names = [event.name for event in profile.events()]
    assert sorted(name for name in names if "mm" in name or "cat" in name) == [
        "aten::addmm",
        "aten::addmm_",
        "aten::mm",
    ]
    first.strength, third.strength = -0.5, 0
    assert_adds(model.attn.q, product(loras[1]) - 0.5 * product(loras[0]))
    second.remove()
    third.strength = 2
    assert_adds(model.attn.q, 2 * product(loras[2]) - 0.5 * product(loras[0]))
    ck.remove_loras(model)
    assert type(model.attn.q) is nn.Linear
    with pytest.raises(RuntimeError, match="has been removed"):
        first.strength = 1


@pytest.mark.parametrize(
    ("stem", "up", "down"),
    [
        ("lora_unet_attn_to_q", ".lora_up.weight", ".lora_down.weight"),
        ("diffusion_model.attn.to_q", ".lora_up.weight", ".lora_down.weight"),
        ("transformer.attn.to_q", ".lora_B.weight", ".lora_A.weight"),
        ("base_model.model.attn.to_q", ".lora_B.default.weight", ".lora_A.default.weight"),
        ("attn.to_q", ".lora_B", ".lora_A"),
        ("unet.attn.to_q", ".lora.up.weight", ".lora.down.weight"),
        ("unet.attn.processor.to_q", "_lora.up.weight", "_lora.down.weight"),
    ],
)
def test_the_usual_names_in_a_file(tmp_path, stem, up, down):
    model, lora = model_of(to_q=(16, 8)), pair(stem, up=up, down=down)
    save_file(lora | {f"{stem}.alpha": torch.tensor(2)}, tmp_path / "a.safetensors")
    assert ck.load_lora(model, tmp_path / "a.safetensors", alpha=99).layers == ["attn.to_q"]
    assert_adds(model.attn.to_q, product(lora) / 2)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"lora_alpha": 8}, 2),
        ({"lora_alpha": 8, "use_rslora": True}, 4),
        ({"lora_alpha": 8, "alpha_pattern": {"q": 1}}, 0.25),
    ],
)
@pytest.mark.parametrize("stem", ["transformer.attn.q", "base_model.model.attn.q"])
def test_alpha_in_the_settings_of_diffusers_and_peft(tmp_path, stem, config, scale):
    model, lora, metadata = model_of(q=(16, 8)), pair(stem, up=".lora_B.weight", down=".lora_A.weight"), None
    if stem.startswith("transformer"):
        metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": x for key, x in config.items()})}
    else:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")
    save_file(lora, tmp_path / "adapter_model.safetensors", metadata)
    ck.load_lora(model, tmp_path)
    assert_adds(model.attn.q, scale * product(lora))


def test_slices_of_a_fused_projection():
    model = model_of(to_qkv=(32, 8), to_q=(16, 8), other=(20, 8))
    q, k, v, part = pair("attn.to_q"), pair("attn.to_k", 8), pair("lora_unet_attn_to_v", 8), pair("mlp", 4)
    ck.load_lora(model, q | k | v | part, targets={"mlp": ("attn.other", 6)})
    assert_adds(model.attn.to_qkv, torch.cat([product(q), product(k), product(v)]))
    assert_adds(model.attn.to_q, product(q))
    assert_adds(model.attn.other, nn.functional.pad(product(part), (0, 0, 6, 10)))


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda: pair("lora_te1_attn_k"), "matches no layer"),
        (lambda: pair("attn.k") | {"attn.k.dora_scale": torch.ones(16)}, "dora_scale"),
        (lambda: pair("attn.k") | {"attn.k.lora_magnitude_vector.weight": torch.ones(16)}, "lora_magnitude_vector"),
        (lambda: pair("attn.k") | {"attn.k.alpha": torch.ones(2)}, "alpha"),
        (lambda: pair("attn.k") | {"attn.k.lora_up.weight": torch.ones(16, 3)}, "one rank"),
        (lambda: pair("attn.k") | {"attn.k.lora_up.weight": torch.full((16, 4), torch.nan)}, "not finite"),
        (lambda: pair("attn.k", 12), r"matrix of \(12, 8\)"),
        (lambda: {"attn.k.lora_A.weight": torch.ones(4, 8)}, "0 up and 1 down"),
        (lambda: {"attn.k.hada_w1_a": torch.ones(16, 4)}, "no factor"),
        (lambda: {"attn.q.diff_b": torch.ones(16)}, "no factor"),
        (lambda: pair("conv"), "Conv2d"),
        (lambda: pair("mha.out_proj", 8), "without calling"),
        (lambda: pair("lora_unet_attn_k"), "could mean"),
    ],
)
def test_nothing_is_dropped_silently(extra, reason):
    model, lora = model_of(q=(16, 8), k=(16, 8)), pair("attn.q")
    model.update({"conv": nn.Conv2d(8, 16, 1), "mha": nn.MultiheadAttention(8, 1), "attn_k": nn.Linear(8, 16)})
    with pytest.raises(ValueError, match=f"^source: part of it.*{reason}"):
        ck.load_lora(model, lora | extra())
    with pytest.raises(ValueError, match=f"^source: none of it.*{reason}"):
        ck.load_lora(model, extra(), strict=False)
    assert type(model.attn.q) is nn.Linear
    handle = ck.load_lora(model, lora | extra(), strict=False)
    assert (handle.layers, len(handle.skipped)) == (["attn.q"], 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("module", 1),
        ("source", 1),
        ("strength", "1"),
        ("strength", torch.inf),
        ("alpha", torch.nan),
        ("prefix", 1),
        ("targets", {"a": "b"}),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        ck.load_lora(**{"module": model_of(q=(16, 8)), "source": pair("attn.q"), name: value})


def test_gradients_reach_the_factors_and_what_was_trained_loads_again():
    model, lora = model_of(q=(128, 256)), pair("te.attn.q", 128, 256)
    ck.quantize_model(model, "int8", include="*", min_size=1)
    layer, twin, frozen = model.attn.q, copy.deepcopy(model), pair("attn.q", 128, 256)
    with torch.inference_mode():
        ck.load_lora(model, frozen)
        handle = ck.load_lora(model, lora, 0.5, alpha=8, prefix="te.", trainable=True)
    x, gradient = torch.randn(2, 3, 256, requires_grad=True), torch.randn(2, 3, 128)
    layer(x).backward(gradient)
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, *lora.values())]
    (exact[0] @ (layer.weight.dequantize() + product(frozen) + exact[1] @ exact[2]).T).backward(gradient.double())
    for got, wanted in zip((x, *handle.parameters()), exact, strict=True):
        assert relative_error(got.grad, wanted.grad) < 1e-5
    before = layer(x)
    torch.optim.SGD(handle.parameters(), 0.01).step()
    ck.load_lora(twin, frozen)
    ck.load_lora(twin, handle.state_dict(), 0.5, prefix="te.")
    assert relative_error(twin.attn.q(x), layer(x)) < 1e-5 < relative_error(before, layer(x)) / 100


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_and_a_smoothed_input_is_not_the_loras(clone):
    model, lora, x = model_of(q=(16, 8)), pair("attn.q"), torch.randn(3, 8)
    inputs.set_rules(model.attn.q, False, {"pre_quant_scale": torch.rand(8)})
    before, handle = model.attn.q(x), ck.load_lora(model, lora)
    twin = clone(model)
    handle.remove()
    assert relative_error(twin.attn.q(x), before + x.double() @ product(lora).T) < 1e-5
    ck.remove_loras(twin)
    assert torch.equal(twin.attn.q(x), before)


def test_casts_and_autocast():
    model, lora, x = model_of(q=(16, 8)), pair("attn.q"), torch.randn(3, 8)
    wanted = model.attn.q(x) + x.double() @ product(lora).T
    ck.load_lora(model, lora)
    with torch.autocast("cpu", torch.bfloat16):
        assert (got := model.attn.q(x)).dtype == torch.bfloat16
    assert relative_error(got, wanted) < 0.01
    assert relative_error(model.half().attn.q(x.half()), wanted) < 0.002
    assert_adds(model.float().attn.q, product(lora))


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_a_forward_that_offloading_has_wrapped(is_wrapped_first):
    model, lora = model_of(q=(16, 8)), pair("attn.q")
    layer = model.attn.q
    if not is_wrapped_first:
        ck.load_lora(model, lora)
    layer.forward = lambda x, inner=layer.forward: inner(x)
    ck.remove_loras(model)
    assert_adds(layer, 0 * product(lora))
    ck.load_lora(model, lora)
    assert_adds(layer, product(lora))
    ck.remove_loras(model)
    assert_adds(layer, 0 * product(lora))


def test_a_class_that_was_derived_from_the_carrying_one():
    model, lora = model_of(q=(16, 8)), pair("attn.q")
    layer, handle = model.attn.q, ck.load_lora(model, lora)
    layer.__class__ = type("Sharded", (type(layer),), {})
    handle.remove()
    assert_adds(layer.float(), 0 * product(lora))
    ck.load_lora(model, lora)
    assert_adds(layer, product(lora))


def test_a_compiled_model_follows():
    model, lora, x = model_of(q=(16, 8)), pair("attn.q"), torch.randn(3, 8)
    compiled = torch.compile(lambda x: model.attn.q(x), backend="eager", fullgraph=True)
    before, handle = compiled(x), ck.load_lora(model, lora)
    for handle.strength in (1, -2):
        assert relative_error(compiled(x), before + handle.strength * x.double() @ product(lora).T) < 1e-5
    handle.remove()
    assert torch.equal(compiled(x), before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("format", "trainable", "bound"), [(None, True, 1e-4), ("int8", False, 0.02)])
@torch.no_grad()
def test_accelerated_blocks_stay_fused_and_follow_each_change(device, format, trainable, bound):
    models = plain, fast = transformer.twins(device, format=format, cuda_graphs=True, attention="exact")
    given, lora = transformer.inputs(device), {}
    for name, layer in plain.named_modules():
        lora |= pair(name, *layer.weight.shape) if isinstance(layer, nn.Linear) else {}

    def result():
        wanted = plain(*given)
        for _ in range(3 if device == "cuda" else 1):
            assert transformer.error(fast(*given), wanted) < bound
        assert transformer.reasons(fast) == [None] * 3
        return wanted

    results = [result()]
    handles = [ck.load_lora(model, lora, 0.3, trainable=trainable) for model in models]
    results.append(result())
    handles[0].strength = handles[1].strength = -0.3
    assert min(transformer.error(result(), other) for other in results) > 0.2
    for handle in handles:
        handle.remove()
    assert torch.equal(result(), results[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("format", "batch", "trainable"), [("int8", 1, False), ("w4a8", 2, False), ("int8", 1, True)])
@torch.no_grad()
def test_accelerate_moves_the_factors_of_integer_layers_into_the_epilogue(device, format, batch, trainable):
    dtype = torch.float16 if device == "cuda" else torch.float32
    plain, fast = transformer.twins(device, dtype, format, attention="exact")
    given, lora = transformer.inputs(device, dtype, batch, image=260), {}
    for name, layer in plain.named_modules():
        lora |= pair(name, *layer.weight.shape) if isinstance(layer, nn.Linear) else {}

    def fusions():
        assert transformer.error(fast(*given), plain(*given)) < 0.025
        return ck.acceleration_report(fast).blocks[0].fusions

    without = fusions()
    for model in (plain, fast):
        ck.load_lora(model, lora, 0.5, trainable=trainable)
    layers = sum(
        isinstance(layer.weight, ck.tensor.QuantizedTensor)
        for layer in plain.blocks[0].modules()
        if isinstance(layer, nn.Linear)
    )
    assert fusions() == without | {"LoRA in the epilogue": layers}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["int8", "w4a8"])
@torch.no_grad()
def test_a_plain_integer_layer_hands_its_factors_to_its_gemm(device, format, monkeypatch):
    model = model_of(q=(128, 256)).to(device, torch.float16)
    layer, lora, x = model.attn.q, pair("attn.q", 128, 256), torch.randn(2, 70, 256, device=device).half()
    ck.quantize_model(model, format, include="*", min_size=1)
    wanted = layer(x).double() + x.double() @ product(lora).to(device).t()
    ck.load_lora(model, lora)
    monkeypatch.setattr(carrying, "add_low_rank", lambda *_: pytest.fail("the term had a pass of its own"))
    assert transformer.error(layer(x), wanted) < 1e-3


class QuantizingLinear(nn.Linear):
    """As ComfyUI's FP8 layers."""

    def forward(self, x):
        scale = self.bias.new_full((), 0.02, dtype=torch.float32)
        rows = ck.tensor.QuantizedTensor.from_float(x.flatten(0, -2), "TensorCoreFP8Layout", scale=scale)
        return nn.functional.linear(rows, self.weight, self.bias).unflatten(0, x.shape[:-1])


# Some CPUs pad a short rank in a step of their own.
@pytest.mark.parametrize(
    ("device", "rank"), [("cpu", 32), *(pytest.param("cuda", r, marks=pytest.mark.gpu) for r in (4, 32))]
)
@torch.no_grad()
def test_accelerate_gives_the_factors_of_an_fp8_layer_its_codes(device, rank):
    model = nn.Sequential(*(nn.Sequential(nn.GELU(), QuantizingLinear(256, 256)) for _ in range(2)))
    x, layers = torch.randn(2, 140, 256, device=device, dtype=torch.bfloat16), [block[1] for block in model]
    for layer in layers:
        layer.to(device, torch.bfloat16).requires_grad_(False)
        layer.weight = nn.Parameter(ck.tensor.QuantizedTensor.from_float(layer.weight, "TensorCoreFP8Layout"), False)
    without = model[0](x)
    ck.load_lora(model, pair("0.1", 256, 256, rank) | pair("1.1", 256, 256, rank), 0.5)
    wanted = model[0](x)
    got = ck.accelerate(model)[0](x)
    assert ck.acceleration_report(model).blocks[0].fusions == {"gelu + FP8": 1, "LoRA on the FP8 input": 1}
    # Each of the term's two factors has the error of FP8, 2.7%, and the rounding of the input differs a little.
    assert transformer.error(got - without, wanted - without) < 0.05
