"""Merging and unmerging adapters with the real peft and diffusers."""

import copy

import pytest
import torch
from support.weights import KINDS, assert_same_weight, make_layers, make_weight, relative_error

import comfy_kitchen as ck
from comfy_kitchen.models.inputs import set_rules
from comfy_kitchen.tensor import QuantizedTensor

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")
pytest.importorskip("diffusers.models")  # the folder beside this file would pass for a missing diffusers
diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore:Unmerge result can be", "ignore:Already following adapters")


def lora(**options):
    return peft.LoraConfig(r=8, lora_alpha=8, target_modules=["0"], init_lora_weights=False, **options)


def adapted(kind, config=None):
    model = peft.get_peft_model(make_layers(kind, torch.float32 if config else torch.bfloat16), config or lora())
    return model, model.base_model.model[0]


def share_of(change, wanted):
    return float((change * wanted).sum() / wanted.square().sum())


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_keeps_the_update_and_unmerging_restores_the_codes(kind, safe_merge):
    model, layer = adapted(kind)
    weight = layer.base_layer.weight
    before = weight.clone()
    delta = layer.get_delta_weight("default").detach().float()
    want = before.dequantize() + delta
    nearest = before.requantize_from_float(want).dequantize()
    for _ in range(2):
        model.merge_adapter(safe_merge=safe_merge)
        assert layer.base_layer.weight is weight
        assert weight.__tensor_flatten__() == before.__tensor_flatten__()
        assert share_of(weight.dequantize().float() - before.dequantize(), delta) == pytest.approx(1, abs=0.05)
        # Stochastic rounding has twice the variance of rounding to nearest.
        assert relative_error(weight.dequantize(), want) < 1.5 * relative_error(nearest, want)
        model.unmerge_adapter()
        assert_same_weight(weight, before)


@pytest.mark.parametrize("kind", ["int8", "fp8", "nvfp4", "w4a4", "awq", "svdquant"])
def test_an_update_far_below_a_step_is_not_rounded_away(kind):
    model, layer = adapted(kind)
    layer.scale_layer(0.02 if kind == "int8" else 0.1)
    before, delta = layer.base_layer.weight.dequantize().float(), layer.get_delta_weight("default").detach().float()
    merged = model.merge_and_unload()[0].weight
    assert type(merged) is QuantizedTensor
    assert share_of(merged.dequantize() - before, delta) == pytest.approx(1, abs=0.15)


def test_a_large_update_is_rounded_to_nearest():
    model, layer = adapted("int8_convrot", lora())
    before = layer.base_layer.weight.clone()
    nearest = before.requantize_from_float(before.dequantize() + layer.get_delta_weight("default"))
    assert relative_error(model.merge_and_unload()[0].weight.dequantize(), nearest.dequantize()) < 0.001


OTHERS = {
    "dora": lambda: lora(use_dora=True),
    "bias": lambda: lora(lora_bias=True),
    "loha": lambda: peft.LoHaConfig(r=8, alpha=2000, target_modules=["0"], init_weights=False),
    "ia3": lambda: peft.IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False),
}


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("name", [*OTHERS, "smoothed"])
def test_other_adapters_and_a_smoothed_input(name, safe_merge):
    model, layer = adapted("int8_convrot", OTHERS.get(name, lora)())
    if name == "smoothed":
        set_rules(layer.base_layer, False, {"pre_quant_scale": torch.randn(256).mul(0.5).exp()})
    x, before = torch.randn(16, 256), layer.base_layer.weight.clone()
    want = layer(x)
    assert relative_error(layer.base_layer(x), want) > 0.1
    model.merge_adapter(safe_merge=safe_merge)
    assert relative_error(layer.base_layer(x), want) < 0.03
    model.unmerge_adapter()
    assert_same_weight(layer.base_layer.weight, before)


def test_a_layer_that_shares_the_scale_is_left_alone():
    model, layer = adapted("fp8")
    other = model.base_model.model[1].weight
    other.data = other._copy_with(params=layer.base_layer.weight.params)
    before = other.clone()
    model.merge_adapter()
    assert layer.base_layer.weight.params.scale != before.params.scale
    assert_same_weight(other, before)


def test_a_refused_adapter_leaves_the_earlier_ones_merged():
    model, layer = adapted("int8")
    before = layer.base_layer.weight.clone()
    for name in ("second", "broken"):
        model.add_adapter(name, lora())
    layer.lora_A["broken"].weight.data.fill_(torch.nan)
    model.merge_adapter(["default"])
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter(["second", "broken"], safe_merge=True)
    want = before.dequantize() + layer.get_delta_weight("default") + layer.get_delta_weight("second")
    assert relative_error(layer.base_layer.weight.dequantize(), want) < 0.03
    model.to("cpu").unmerge_adapter()
    assert_same_weight(layer.base_layer.weight, before)


def test_unmerging_keeps_a_write_made_after_the_merge():
    model, layer = adapted("int8")
    model.merge_adapter()
    layer.base_layer.weight.copy_(other := make_weight("int8", shape=(256, 256)))
    model.unmerge_adapter()
    want = other.dequantize() - layer.get_delta_weight("default")
    assert relative_error(layer.base_layer.weight.dequantize(), want) < 0.02


def test_a_merge_that_would_be_lost_or_wrong_is_refused(tmp_path):
    model, on_meta = adapted("int8")
    accelerate.cpu_offload(model, torch.device("cpu"))
    model, on_disk = adapted("int8")
    diffusers.hooks.apply_group_offloading(model, "cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path))
    _, unsigned = adapted("svdquant")
    object.__setattr__(unsigned.base_layer.weight.params, "act_unsigned", True)
    for layer, message in ((on_meta, "offloaded"), (on_disk, "offloaded"), (unsigned, "act_unsigned")):
        with pytest.raises(RuntimeError, match=message):
            layer.merge()
        assert not layer.merged


@pytest.mark.parametrize("kind", ["nvfp4", "w4a8_offset"])
@pytest.mark.parametrize("way", ["accelerate", "groups"])
def test_a_merge_outlasts_offloading_to_memory(way, kind):
    model, _ = adapted(kind)
    x = torch.randn(3, 256, dtype=torch.bfloat16)
    want = copy.deepcopy(model).merge_and_unload()(x)
    if way == "accelerate":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        diffusers.hooks.apply_group_offloading(model, "cpu", offload_type="leaf_level", low_cpu_mem_usage=True)
    unmerged = model(x)
    model.merge_adapter()
    assert all(torch.equal(model(x), want) for _ in range(2))
    model.unmerge_adapter()
    assert all(torch.equal(model(x), unmerged) for _ in range(2))


def test_fuse_lora():
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 128}
    model = diffusers.FluxTransformer2DModel(joint_attention_dim=32, pooled_projection_dim=32, **sizes)
    ck.quantize_model(model, "int8")
    model.add_adapter(peft.LoraConfig(r=8, lora_alpha=8, target_modules=["to_q"], init_lora_weights=False))
    layer = model.transformer_blocks[0].attn.to_q
    before, delta = layer.base_layer.weight.clone(), layer.get_delta_weight("default")
    model.fuse_lora(lora_scale=0.5, safe_fusing=True)
    assert relative_error(layer.base_layer.weight.dequantize(), before.dequantize() + 0.5 * delta) < 0.02
    model.unfuse_lora()
    assert_same_weight(layer.base_layer.weight, before)


def test_a_model_that_was_merged_in_inference_mode_can_be_trained_again():
    model, layer = adapted("w4a8")
    before, x = layer.base_layer.weight.clone(), torch.randn(3, 256, dtype=torch.bfloat16, requires_grad=True)
    with torch.inference_mode():
        model.merge_adapter()
        want = model(x)
    assert torch.equal(model(x), want)
    with torch.inference_mode():
        model.unmerge_adapter()
    assert_same_weight(layer.base_layer.weight, before)
    model(x).sum().backward()
    assert layer.lora_A["default"].weight.grad.any()
