"""A converted file runs right in ComfyUI, or is never written."""

import functools
import importlib
import json
import os
from pathlib import Path

import catalog
import comfy.ops
import comfy.quant_ops
import comfy.sd
import diffusers
import pytest
import small
import torch
from safetensors.torch import load_file
from small import error, noise, random_weights, sample, write

import comfy_kitchen as ck
from comfy_kitchen.models import comfyui
from comfy_kitchen.models.formats import find_format, format_names

# A model's error may be twice that of one layer, with its input quantized too where ComfyUI does that.
LIMITS = {"int8": 0.025, "fp8": 0.06, "fp8_e5m2": 0.12, "mxfp8": 0.08, "nvfp4": 0.25, "w4a4": 0.4}
ON_META = {"dtype": torch.float32, "device": "meta", "operations": catalog.OPS}


def test_every_format_that_comfyui_knows_is_sampled():
    assert LIMITS.keys() == {
        name for name in format_names() if find_format(name).format.name in comfy.quant_ops.QUANT_ALGOS
    }


def with_and_without_lora(path, family, lora):
    model = comfy.sd.load_diffusion_model(str(path))
    return sample(model, family), sample(comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0], family)


@pytest.fixture(scope="module", params=small.FAMILIES)
def original(request, tmp_path_factory):
    weights = small.weights_of(request.param)
    path, lora = write(tmp_path_factory.mktemp("float") / "model.safetensors", weights), small.lora_for(weights)
    return request.param, path, lora, with_and_without_lora(path, request.param, lora)


@pytest.mark.parametrize("format", LIMITS)
def test_a_converted_model_samples_like_the_float_one(original, tmp_path, format):
    family, source, lora, (plain, adapted) = original
    ck.quantize_checkpoint(source, tmp_path / "quantized.safetensors", format)
    got_plain, got_adapted = with_and_without_lora(tmp_path / "quantized.safetensors", family, lora)
    assert 0 < error(got_plain, plain) < LIMITS[format]
    # Merging rounds the weights a second time.
    assert error(got_adapted, adapted) < min(2 * LIMITS[format], error(got_plain, adapted))


def test_a_size_is_fitted_with_formats_that_comfyui_knows():
    assert set(comfyui.MIXED_FORMATS) <= LIMITS.keys()


def test_a_mixed_file_samples_like_the_float_one_also_when_it_is_converted_again(original, tmp_path):
    family, source, _, (plain, _) = original
    mixed, again = tmp_path / "mixed.safetensors", tmp_path / "again.safetensors"
    planned = ck.quantize_checkpoint(source, mixed, "int8", dry_run=True)
    size = os.path.getsize(source) - sum(layer.bytes_before * 5 // 8 for layer in planned if layer.format)
    rules = {next(layer.name for layer in planned if layer.format): "fp8"}
    reports = ck.quantize_checkpoint(source, mixed, fit=size, layer_formats=rules)
    assert {layer.format for layer in reports} >= {"int8_tensorwise", "float8_e4m3fn", "nvfp4"}
    assert os.path.getsize(mixed) <= size
    ck.quantize_checkpoint(mixed, again, "int8")
    for path in (mixed, again):
        assert 0 < error(sample(comfy.sd.load_diffusion_model(str(path)), family), plain) < LIMITS["nvfp4"]


def test_an_all_in_one_checkpoint_keeps_its_other_models(tmp_path):
    others = {f"{name}.encoder.layers.0.fc.weight": noise(name, 256, 256) for name in ("vae", "text_encoders", "new")}
    weights = {f"model.diffusion_model.{key}": value for key, value in small.weights_of("wan").items()}
    source, target = write(tmp_path / "all.safetensors", weights | others), str(tmp_path / "int8.safetensors")
    ck.quantize_checkpoint(source, target, "int8")
    assert all(torch.equal(load_file(target)[key], value) for key, value in others.items())
    wanted, got = (
        sample(comfy.sd.load_checkpoint_guess_config(path, output_vae=False, output_clip=False)[0], "wan")
        for path in (source, target)
    )
    assert 0 < error(got, wanted) < LIMITS["int8"]


@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "mxfp8", "nvfp4", "int8"])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_layer_takes_inputs_of_any_size(tmp_path, format, size):
    weight, x = noise("weight", 256, 512).bfloat16(), size * noise("x", 16, 512)
    ck.quantize_checkpoint(write(tmp_path / "float", {"blocks.1.fc.weight": weight}), tmp_path / "out", format)
    layer = comfy.ops.mixed_precision_ops({}, torch.bfloat16).Linear(512, 256, bias=False)
    layer.load_state_dict({key.removeprefix("blocks.1.fc."): part for key, part in load_file(tmp_path / "out").items()})
    with torch.inference_mode():
        assert error(layer(x.bfloat16()), x @ weight.float().T) < LIMITS[format]


def in_diffusers(name, **sizes):
    with torch.device("meta"):
        return getattr(diffusers, name)(**sizes)


def in_comfyui(path, *arguments, **keywords):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"comfy.{module}"), name)(*arguments, **keywords)


def from_config(path, file):
    config = json.loads(Path(os.environ["COMFYUI_DIR"], "comfy", file).read_text())
    return in_comfyui(path, config, torch.float32, "meta", catalog.OPS)


SMALL_FLUX = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
FLUX_CONTROL = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "mlp_ratio": 4.0}
FLUX_CONTROL |= {"axes_dim": [16, 56, 56], "theta": 1, "patch_size": 2, "qkv_bias": True, "guidance_embed": True}
FOREIGN = [
    *(
        (description, functools.partial(in_diffusers, name, **sizes))
        for description, name, sizes in [
            ("diffusers' key names", "FluxTransformer2DModel", SMALL_FLUX),
            ("diffusers' key names", "SD3Transformer2DModel", {"num_layers": 2}),
            ("diffusers' key names", "PixArtTransformer2DModel", {"num_layers": 2}),
            ("diffusers' key names", "AuraFlowTransformer2DModel", {"num_mmdit_layers": 1, "num_single_dit_layers": 1}),
            ("diffusers' key names", "ZImageTransformer2DModel", {"n_layers": 1}),
            ("diffusers' key names", "UNet2DConditionModel", {}),
            ("ControlNet", "ControlNetModel", {}),
            ("ControlNet", "FluxControlNetModel", SMALL_FLUX),
            ("ControlNet", "SD3ControlNetModel", {"num_layers": 2}),
            ("ControlNet", "QwenImageControlNetModel", {"num_layers": 1}),
            ("VAE", "AutoencoderKL", {}),
            ("VAE", "AutoencoderKLHunyuanVideo", {}),
        ]
    ),
    (
        "ControlNet",
        lambda: in_comfyui(
            "ldm.flux.controlnet.ControlNetFlux", txt_ids_dims=[], **FLUX_CONTROL, **small.TWO_BY_TWO, **ON_META
        ),
    ),
    ("VAE", lambda: in_comfyui("ldm.wan.vae.WanVAE", dim=8)),
    ("CLIP", lambda: from_config("clip_model.CLIPTextModel", "sd1_clip_config.json")),
    ("image encoder", lambda: from_config("clip_model.CLIPVisionModelProjection", "clip_vision_config_h.json")),
    ("image encoder", lambda: from_config("image_encoders.dino2.Dinov2Model", "image_encoders/dino2_large.json")),
    ("T5", lambda: from_config("text_encoders.t5.T5", "text_encoders/t5_config_base.json")),
    ("T5", lambda: from_config("text_encoders.t5.T5", "text_encoders/t5_pile_config_xl.json")),
    ("T5", lambda: from_config("text_encoders.t5.T5", "text_encoders/byt5_config_small_glyph.json")),
    ("audio encoder", lambda: in_comfyui("audio_encoders.wav2vec2.Wav2Vec2Model", num_layers=1, **ON_META)),
    ("audio encoder", lambda: in_comfyui("audio_encoders.whisper.WhisperLargeV3", n_audio_layer=1, **ON_META)),
]


def kind_of(model):
    return comfyui.kind_without_scales({key: tuple(value.shape) for key, value in model.state_dict().items()})


@pytest.mark.parametrize(("words", "build"), FOREIGN)
def test_what_comfyui_loads_without_scales_is_known(words, build):
    assert words in kind_of(build()).description


@pytest.mark.parametrize("name", ["Llama2", "Qwen25_7BVLI", "Qwen3_4B", "Gemma2_2B", "Gemma3_12B"])
def test_language_models_are_not_taken_for_those(name):
    assert kind_of(in_comfyui(f"text_encoders.llama.{name}", {}, torch.float32, "meta", catalog.OPS)) is None


def test_t5_xxl_is_not_taken_for_those():
    assert kind_of(from_config("text_encoders.t5.T5", "text_encoders/t5_config_xxl.json")) is None


@pytest.mark.parametrize("through", ["quantize_checkpoint", "save_model"])
def test_a_diffusers_model_is_for_load_model_and_comfyui_refuses_it(tmp_path, through):
    model, target = in_diffusers("FluxTransformer2DModel", **SMALL_FLUX), tmp_path / "int8.safetensors"
    model.load_state_dict(random_weights(model), assign=True)
    model.save_pretrained(tmp_path / "transformer")
    assert comfy.sd.load_diffusion_model(str(next(tmp_path.glob("*/*.safetensors"))))
    ck.quantize_model(model, "int8")
    if through == "save_model":
        ck.save_model(model, target)
    else:
        ck.quantize_checkpoint(tmp_path / "transformer", target, "int8")
    with pytest.raises(RuntimeError, match="Could not detect model type"):
        comfy.sd.load_diffusion_model(str(target))
    ck.load_model(loaded := in_diffusers("FluxTransformer2DModel", **SMALL_FLUX).bfloat16(), target)
    for key, value in model.state_dict().items():
        assert type(loaded.state_dict()[key]) is type(value)
        assert torch.equal(loaded.state_dict()[key] + 0, value + 0)
