"""From diffusers' folders to ComfyUI's files and back."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.weights import KINDS, assert_same_weight, cases, make_weight, relative_error

import comfy_kitchen as ck
from comfy_kitchen.cli import main
from comfy_kitchen.integrations.diffusers import from_comfyui
from comfy_kitchen.models import CheckpointError, inputs, stored
from comfy_kitchen.models.formats import find_format, format_names
from comfy_kitchen.tensor import QuantizedTensor

families = pytest.importorskip("support.diffusers_families")
pytest.importorskip("accelerate")

QKV, LAST = "double_blocks.0.img_attn.qkv", "final_layer.adaLN_modulation.1"


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """The model, its folder within a pipeline, and its tensors under ComfyUI's names with one layer in INT8."""
    model, root = families.build("flux", num_layers=1, num_single_layers=1), tmp_path_factory.mktemp("pipeline")
    model.save_pretrained(root / "transformer", max_shard_size="4MB")
    (root / "model_index.json").write_text("{}")
    file = tmp_path_factory.mktemp("file") / "flux.safetensors"
    ck.quantize_checkpoint(root, file, "int8", include="linear2", for_comfyui=True)
    return model, root / "transformer", load_file(file)


def written(folder, tensors):
    save_file(tensors, path := folder / "model.safetensors")
    return path


@pytest.mark.parametrize("name", families.MODELS)
def test_a_folder_comes_back_with_its_config_and_the_same_codes(tmp_path, name):
    model, file = families.build(name), tmp_path / "int8.safetensors"
    model.save_pretrained(tmp_path / "folder")
    ck.quantize_checkpoint(tmp_path / "folder", file, "int8", for_comfyui=True)
    loaded = from_comfyui(file, dtype=torch.float32)
    # INT8 has a scale for each row, so fusing changes nothing.
    ck.quantize_model(model, "int8")
    assert type(loaded) is type(model)
    assert not loaded.training
    for (key, got), wanted in zip(loaded.state_dict().items(), model.state_dict().values(), strict=True):
        if isinstance(wanted, QuantizedTensor):
            assert_same_weight(got, wanted)
        else:
            assert torch.equal(got, wanted), key
    assert torch.equal(families.velocity(loaded, name), families.velocity(model, name))


@pytest.mark.parametrize("kind", KINDS)
def test_splitting_and_swapping_keep_every_value(flux, tmp_path, kind):
    layers = {QKV: (768, 256), "single_blocks.0.linear1": (1792, 256), LAST: (512, 256)}
    fused, tensors = {layer: make_weight(kind, shape=shape) for layer, shape in layers.items()}, dict(flux[2])
    for layer, weight in fused.items():
        tensors |= stored.to_stored(f"{layer}.weight", weight)
    model = from_comfyui(written(tmp_path, tensors))
    double, single = model.transformer_blocks[0].attn, model.single_transformer_blocks[0]
    parts = {
        QKV: [double.to_q, double.to_k, double.to_v],
        "single_blocks.0.linear1": [single.attn.to_q, single.attn.to_k, single.attn.to_v, single.proj_mlp],
        LAST: [model.norm_out.linear],
    }
    for layer, linears in parts.items():
        assert all(stored.format_of(linear.weight) == stored.format_of(fused[layer]) for linear in linears)
        got = torch.cat([linear.weight.dequantize() for linear in linears]).roll(256 * (layer == LAST), 0)
        assert torch.equal(got, fused[layer].dequantize())
    pointers = [part.data_ptr() for linear in parts[QKV] for part in linear.weight.state_dict("").values()]
    assert len(set(pointers)) == len(pointers)


@pytest.mark.parametrize("format", cases(*format_names()))
def test_the_config_is_read_off_packed_layers_too(flux, tmp_path, format):
    layers, file = ["img_in", "txt_in", "vector_in.in_layer"], tmp_path / "packed.safetensors"
    ck.quantize_checkpoint(flux[1], file, format, include=layers, for_comfyui=True)
    model = from_comfyui(file)
    assert stored.format_of(model.context_embedder.weight) == find_format(format).format
    assert (model.config.in_channels, model.config.joint_attention_dim, model.config.pooled_projection_dim) == (
        64,
        192,
        64,
    )


def test_each_part_takes_its_input_as_the_whole_did(flux, tmp_path):
    weight, smoothing = make_weight("int8_convrot", shape=(768, 256), dtype=torch.float32), torch.rand(256) + 0.5
    tensors = flux[2] | stored.to_stored(f"{QKV}.weight", weight, full_precision=True)
    tensors |= {f"{QKV}.pre_quant_scale": smoothing, f"{QKV}.input_scale": torch.tensor(0.25)}
    attention, x = (
        from_comfyui(written(tmp_path, tensors), dtype=torch.float32).transformer_blocks[0].attn,
        torch.randn(3, 256),
    )
    got = torch.cat([attention.to_q(x), attention.to_k(x), attention.to_v(x)], 1)
    assert relative_error(got, (x * smoothing) @ weight.dequantize().T + tensors[f"{QKV}.bias"]) < 1e-5
    assert inputs.rules_of(attention.to_v).scales["input_scale"] == 0.25


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "diffusion_model."])
def test_an_all_in_one_checkpoint_with_comfyuis_newer_names(flux, tmp_path, prefix):
    tensors = {prefix + key.replace("_norm.scale", "_norm.weight"): value for key, value in flux[2].items()}
    tensors |= {"vae.conv.weight": torch.ones(2, 2), f"{prefix}model_sampling.sigmas": torch.ones(9)}
    model = from_comfyui(written(tmp_path, tensors), dtype=torch.float32)
    assert 0 < relative_error(families.velocity(model, "flux"), families.velocity(flux[0], "flux")) < 0.02


def test_the_oldest_kind_of_scaled_fp8(flux, tmp_path):
    codes = flux[2][f"{QKV}.weight"].mul(8).to(torch.float8_e4m3fn)
    old = {f"{QKV}.weight": codes, f"{QKV}.scale_weight": torch.tensor(0.125), "scaled_fp8": codes.new_empty(0)}
    weight = from_comfyui(written(tmp_path, flux[2] | old)).transformer_blocks[0].attn.to_k.weight
    assert isinstance(weight, QuantizedTensor)
    assert torch.equal(weight.dequantize(), codes[256:512].bfloat16() / 8)


def test_wan_keeps_what_diffusers_keeps_in_float32(tmp_path):
    families.build("wan").save_pretrained(tmp_path)
    ck.quantize_checkpoint(tmp_path, file := tmp_path / "fp8.safetensors", "fp8", for_comfyui=True)
    got = from_comfyui(file)
    wanted = type(got).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert {key: p.dtype for key, p in got.named_parameters()} == {key: p.dtype for key, p in wanted.named_parameters()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"img_in.weight": None}, "is not ComfyUI's file of one of these models: Flux, Wan"),
        ({"vector_in.in_layer.weight": None}, "resembles Flux, but lacks 'vector_in.in_layer.weight'"),
        ({f"{QKV}.bias": None}, f"the file lacks '{QKV}.bias'"),
        ({"txt_in.weight": torch.ones(3)}, "resembles Flux, but its tensors have other axes"),
        ({"extra.weight": torch.ones(1)}, "the module lacks 'extra.weight'"),
        ({f"{QKV}.weight": torch.ones(512, 256)}, r"in shape \(512, 256\), and the module in \(768, 256\)"),
    ],
)
def test_a_file_of_another_model_is_refused(flux, tmp_path, changes, message):
    tensors = {key: value for key, value in (flux[2] | changes).items() if value is not None}
    with pytest.raises(CheckpointError, match=message):
        from_comfyui(written(tmp_path, tensors))


def test_wrong_arguments_are_refused(flux):
    with pytest.raises(CheckpointError, match="diffusers' key names"):
        from_comfyui(flux[1])
    with pytest.raises(ValueError, match="dtype: "):
        from_comfyui(flux[1], dtype=torch.int8)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({"axes_dims_rope": [32, 48, 48]}, {}, r"sets axes_dims_rope to \[32, 48, 48\]"),
        ({"_class_name": "OtherModel"}, {}, "sets _class_name to 'OtherModel'"),
        ({}, {"controlnet_blocks.0.weight": torch.ones(1)}, "which ComfyUI's Flux has no place for"),
        ({}, {"transformer_blocks.0.attn.to_k.bias": None}, "lacks 'transformer_blocks.0.attn.to_k.bias'"),
        ({}, {"transformer_blocks.0.attn.to_k.weight": torch.ones(256, 8)}, "forms that do not join"),
        ({}, {"x_embedder.weight": None}, "for_comfyui: .* none of the models"),
    ],
)
def test_a_folder_that_comfyui_would_run_wrongly_is_refused(flux, tmp_path, config, changes, message):
    written(tmp_path, {key: value for key, value in (flux[0].state_dict() | changes).items() if value is not None})
    (tmp_path / "config.json").write_text(json.dumps(json.loads((flux[1] / "config.json").read_text()) | config))
    with pytest.raises(ValueError, match=message):
        ck.quantize_checkpoint(tmp_path, tmp_path / "out.safetensors", "int8", for_comfyui=True)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_folder_that_is_quantized_already(flux, tmp_path, format):
    ck.quantize_checkpoint(flux[1], first := tmp_path / "first.safetensors", format)
    reports = ck.quantize_checkpoint(first, second := tmp_path / "second.safetensors", "int8", for_comfyui=True)
    assert {report.source_format for report in reports if not report.skipped} == {find_format(format).format.name}
    got = families.velocity(from_comfyui(second, dtype=torch.float32), "flux")
    assert relative_error(got, families.velocity(flux[0], "flux")) < 0.06


def test_the_command_renames_only_when_asked(flux, tmp_path, capsys):
    command = [
        "quantize",
        str(flux[1].parent),
        str(file := tmp_path / "out.safetensors"),
        "--format",
        "int8",
        "--force",
    ]
    assert main(command) == 0
    assert "--for-comfyui" in capsys.readouterr().out
    ck.load_model(families.build("flux", num_layers=1, num_single_layers=1), file)
    assert main([*command, "--for-comfyui", "--dry-run", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert main([*command, "--for-comfyui"]) == 0
    assert (report["for_comfyui"], report["bytes_after"]) == (True, file.stat().st_size)
    assert f"{QKV}.comfy_quant" in load_file(file)


def test_a_pipeline_with_two_models_must_be_told_which(flux, tmp_path):
    shutil.copytree(flux[1].parent, root := tmp_path / "pipeline")
    (root / "transformer_2").mkdir()
    with pytest.raises(CheckpointError, match="Name one of its folders: transformer, transformer_2"):
        ck.quantize_checkpoint(root, tmp_path / "out.safetensors", "int8")
