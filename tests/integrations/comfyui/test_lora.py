"""The node Kitchen LoRA Loader, in ComfyUI's own sampler."""

import functools
import logging

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import folder_paths
import pytest
import small
import torch
from small import error, noise, sample

from comfy_kitchen.adapters.carrying import owners_of
from comfy_kitchen.integrations.comfyui.accelerate import KitchenAccelerate
from comfy_kitchen.integrations.comfyui.loader import load_quantized
from comfy_kitchen.integrations.comfyui.lora import KitchenLoraLoader, with_lora
from comfy_kitchen.tensor import QuantizedTensor

pytestmark = pytest.mark.filterwarnings("error:.*unfused")
# The CPU computes in float32, and the format fp8 keeps inputs in float.
SAME = 1e-4
QKV = "diffusion_model.double_blocks.0.img_attn.qkv"
weights_of = functools.cache(small.weights_of)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def file_of(family):
        return small.write(tmp_path_factory.mktemp(family) / "model.safetensors", weights_of(family))

    def load(format=None, family="flux"):
        return load_quantized(file_of(family), format) if format else comfy.sd.load_diffusion_model(file_of(family))

    return load


@pytest.fixture(scope="module")
def lora():
    return small.lora_for(weights_of("flux"))


def merged(model, lora, strength=1.0):
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0.0)[0]


def in_floats(quantized):
    """A float32 model with the values of the quantized one, into which merging loses nothing."""
    values = {
        name: (x.float().dequantize() if isinstance(x, QuantizedTensor) else x).detach().float().clone()
        for name, x in quantized.model.diffusion_model.named_parameters()
    }
    return comfy.sd.load_diffusion_model_state_dict(values, {"dtype": torch.float32})


def offload(monkeypatch):
    """As with --novram."""
    load_model = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(
        comfy.model_management.LoadedModel, "model_load", lambda self, _, **kw: load_model(self, 0.1, **kw)
    )


def test_a_chain_gives_what_merging_into_floats_does_and_leaves_nothing(load, lora):
    model, other = load("fp8"), small.lora_for(weights_of("flux"), rank=2) | {f"{QKV}.alpha": torch.tensor(6.0)}
    wanted, before = sample(merged(merged(in_floats(model), lora, 0.8), other, -0.5), "flux"), sample(model, "flux")
    first = with_lora(model, lora, 0.8)
    alone = sample(first, "flux")
    assert error(sample(with_lora(first, other, -0.5), "flux"), wanted) < SAME < error(alone, wanted) / 100
    assert torch.equal(sample(first, "flux"), alone)
    assert torch.equal(sample(model, "flux"), before)
    assert not any(map(owners_of, model.model.modules()))


def test_slices_are_carried_and_the_rest_is_comfyuis(load, caplog):
    model, lora = load("fp8"), {"diffusion_model.img_in.diff_b": noise("bias", 256), "unknown.alpha": torch.ones(())}
    for name, inputs in {
        "transformer_blocks.0.attn.to_k": 256,
        "transformer_blocks.0.attn.to_v": 256,
        "x_embedder": 64,
    }.items():
        lora[f"transformer.{name}.lora_B.weight"] = noise(name, 256, 4) / 2
        lora[f"transformer.{name}.lora_A.weight"] = noise(f"down {name}", 4, inputs) / 16
    with caplog.at_level(logging.INFO):
        patched = with_lora(model, lora, 1.0)
    assert "2 beside quantized weights, 2 merged by ComfyUI" in caplog.text
    assert "unknown.alpha" in caplog.text
    wanted = sample(merged(in_floats(model), lora), "flux")
    assert error(sample(patched, "flux"), wanted) < 0.01 < error(sample(model, "flux"), wanted) / 10


def test_dora_is_merged_and_a_plain_lora_reloads_no_weight(load, lora):
    model, plain = load("int8"), {key: value for key, value in lora.items() if key.startswith(QKV)}
    assert with_lora(model, plain, 1.0).patches_uuid == model.patches_uuid
    assert list(with_lora(model, plain | {f"{QKV}.dora_scale": torch.ones(768, 1)}, 1.0).patches) == [f"{QKV}.weight"]


def test_it_loses_less_than_merging_into_nvfp4(load):
    lora, model = small.lora_for(weights_of("wan")), load("nvfp4", "wan")
    truth = sample(merged(load(None, "wan"), lora, 0.1), "wan")
    carried, requantized = (error(sample(apply(model, lora, 0.1), "wan"), truth) for apply in (with_lora, merged))
    assert carried < 0.8 * requantized


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize(("format", "bound"), [("fp8", SAME), ("int8", 0.02)])
def test_accelerate_fuses_it_in_either_order(load, lora, monkeypatch, caplog, is_offloaded, format, bound):
    model = load(format)
    plain, strong, weak = (sample(x, "flux") for x in (model, with_lora(model, lora, 1), with_lora(model, lora, 0.3)))
    assert min(error(plain, weak), error(weak, strong)) > 0.08
    if is_offloaded:
        offload(monkeypatch)
    # So that the programs outlive each run.
    monkeypatch.setattr(comfy.model_management, "unload_all_models", lambda: None)
    fast = KitchenAccelerate().accelerate(model)[0]
    with caplog.at_level(logging.INFO):
        for each, wanted in [
            (with_lora(fast, lora, 1), strong),
            (with_lora(fast, lora, 0.3), weak),
            (fast, plain),
            (KitchenAccelerate().accelerate(with_lora(model, lora, 1))[0], strong),
        ]:
            assert error(sample(each, "flux"), wanted) < bound
    reports = [message for message in caplog.messages if message.startswith("Kitchen Accelerate")]
    assert len(reports) >= 2
    assert all("4 of 4 blocks fused" in report for report in reports), reports


def test_it_adds_to_comfyuis_own_bypass_lora(load, lora):
    model = load("fp8")
    lora = {key: value for key, value in lora.items() if key.startswith(QKV)}
    wanted = sample(with_lora(model, lora, 2.0), "flux")
    both = with_lora(comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0.0)[0], lora, 1.0)
    assert error(sample(both, "flux"), wanted) < SAME
    assert error(sample(with_lora(model, lora, 2.0), "flux"), wanted) < SAME


def test_an_activation_in_the_int8_quantizer_does_not_go_around_it(load, lora):
    model, original, x = with_lora(load("int8"), lora, 1.0), comfy.ops.linear_input_act, noise("x", 3, 256)
    layer = model.model.get_submodule(QKV)
    model.pre_run()
    try:
        got, wanted = comfy.ops.linear_input_act(layer, x, "gelu_tanh"), layer(torch.nn.GELU("tanh")(x))
    finally:
        model.cleanup()
    assert error(got, wanted) < SAME < error(original(layer, x, "gelu_tanh"), wanted) / 1000
    assert comfy.ops.linear_input_act is original


def test_the_node_reads_a_file(load, lora, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))
    small.write(tmp_path / "a.safetensors", lora)
    small.write(tmp_path / "b.safetensors", {"other.lora_up.weight": torch.ones(2, 2)})
    model, node = load("fp8"), KitchenLoraLoader()
    assert node.INPUT_TYPES()["required"]["lora_name"][0] == ["a.safetensors", "b.safetensors"]
    wanted = sample(with_lora(model, lora, 0.5), "flux")
    assert error(sample(node.load(model, "a.safetensors", 0.5)[0], "flux"), wanted) < SAME
    assert node.load(model, "a.safetensors", 0) == (model,)
    node.load(model, "b.safetensors")
    assert "nothing in b.safetensors fits this model" in caplog.text
