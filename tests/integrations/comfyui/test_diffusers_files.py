"""ComfyUI's models and diffusers' compute the same from one file."""

from unittest.mock import patch

import comfy.model_detection
import comfy.sd
import pytest
import torch
from safetensors.torch import load_file
from small import error, write
from support import diffusers_families as families

import comfy_kitchen as ck
from comfy_kitchen.integrations.diffusers import from_comfyui
from comfy_kitchen.models.dequantized import Dequantized
from comfy_kitchen.models.reader import Checkpoint
from comfy_kitchen.models.renaming import with_comfyui_names

DETECTED = {"flux": "Flux", "wan": "WAN21_T2V", "wan_flf": "WAN21_I2V", "wan_vace": "WAN21_Vace"}
DETECTED |= {"qwen": "QwenImage", "qwen_2511": "QwenImage", "zimage": "ZImage"}
# Below a width of 1024, ComfyUI narrows Z-Image's time embedding, and diffusers does not.
Z_HEADS = {"n_heads": 9, "n_kv_heads": 9}


def in_comfyui(path, name):
    """ComfyUI detects the model itself, but is told the widths that it does not read off the file."""
    detect = comfy.model_detection.detect_unet_config

    def detect_small(tensors, *arguments, **options):
        if name == "zimage":
            wide = tensors | {"cap_embedder.1.weight": torch.empty(3840, 192, device="meta")}
            return detect(wide, *arguments, **options) | Z_HEADS
        sizes = {"num_attention_heads": 2, "joint_attention_dim": 192} if "qwen" in name else {}
        return detect(tensors, *arguments, **options) | sizes | ({"text_dim": 192} if "wan" in name else {})

    match = comfy.model_detection.model_config_from_unet_config

    def match_small(*arguments, **options):
        config = match(*arguments, **options)
        config.unet_config |= {"dim": 1152} if name == "zimage" else {}
        return config

    with patch.multiple(
        comfy.model_detection, detect_unet_config=detect_small, model_config_from_unet_config=match_small
    ):
        model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float32}).model
    assert type(model.model_config).__name__ == DETECTED[name]
    return model.diffusion_model


@torch.no_grad()
def velocity(model, name):
    given = families.inputs(name)
    latent, text, time = given["latent"], given["text"], given["time"]
    if name in ("flux", "zimage"):
        more = {"y": given["pooled"], "guidance": 4 * time} if name == "flux" else {"num_tokens": 7}
        return model(latent[:, :, 0], time, text, **more)[:, :, None]
    more = {
        "wan_flf": {"clip_fea": given["frames"]},
        "wan_vace": {"vace_context": given["hint"][:, None], "vace_strength": [1.0]},
        "qwen_2511": {"ref_latents": [given["reference"]]},
    }
    return model(latent, 1000 * time if "wan" in name else time, text, **more.get(name, {}))


@pytest.fixture(scope="module", params=families.MODELS)
def original(request, tmp_path_factory):
    sizes = Z_HEADS | {"dim": 1152, "n_layers": 1} if request.param == "zimage" else {}
    model, folder = families.build(request.param, **sizes), tmp_path_factory.mktemp("diffusers")
    model.save_pretrained(folder)
    return request.param, folder, families.velocity(model, request.param)


def test_the_renamed_weights_give_the_same_output(original, tmp_path):
    name, folder, wanted = original
    renamed = with_comfyui_names(Dequantized(Checkpoint(folder)))
    path = write(tmp_path / "float.safetensors", {key: renamed.copy(key) for key in renamed.entries})
    model = in_comfyui(path, name)
    assert {key.replace("_norm.scale", "_norm.weight") for key in load_file(path)} == model.state_dict().keys()
    assert error(velocity(model, name), wanted) < 1e-4
    assert torch.equal(families.velocity(from_comfyui(path, dtype=torch.float32), name), wanted)


@pytest.mark.parametrize(("format", "limit"), [("int8", 0.025), ("fp8", 0.06), ("nvfp4", 0.25)])
def test_a_converted_folder_runs_in_both(original, tmp_path, format, limit):
    name, folder, wanted = original
    ck.quantize_checkpoint(folder, path := tmp_path / "quantized.safetensors", format, for_comfyui=True)
    theirs = velocity(in_comfyui(path, name), name)
    ours = families.velocity(from_comfyui(path, dtype=torch.float32), name)
    assert 0 < error(theirs, wanted) < limit
    # With float inputs the two multiply the same numbers.
    assert error(ours, theirs) < (limit if format == "int8" else 1e-4)
