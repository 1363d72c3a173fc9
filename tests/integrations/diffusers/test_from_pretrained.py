import copy
import json
import weakref

import pytest
import torch

# Without diffusers, this folder would pass for the package, but it has no such module.
pytest.importorskip("diffusers.quantizers")
pytest.importorskip("accelerate")

import diffusers
from safetensors.torch import load_file, save_file
from support.small_diffusers import flux, step, wan
from support.weights import HAS_E8M0

import comfy_kitchen as ck
from comfy_kitchen.integrations.diffusers import KitchenConfig, quantizer
from comfy_kitchen.models import CheckpointError
from comfy_kitchen.models.formats import format_names
from comfy_kitchen.models.layers import stored_bytes
from comfy_kitchen.tensor import QuantizedTensor

Flux, FILE = diffusers.FluxTransformer2DModel, "diffusion_pytorch_model.safetensors"
FORMATS = [name for name in format_names() if HAS_E8M0 or name != "mxfp8"]
LAYER = "transformer_blocks.0.attn.to_q"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Codes are compared exactly, and a GPU may round a few in the other direction."""
    monkeypatch.setattr(quantizer, "work_device", lambda device: torch.device("cpu"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    flux()[0].save_pretrained(path := tmp_path_factory.mktemp("flux"), max_shard_size="1MB")
    return path


@pytest.fixture(scope="module")
def inputs():
    return flux()[1]


def quantized(model):
    return {key: value for key, value in model.state_dict().items() if isinstance(value, QuantizedTensor)}


def assert_same(model, other):
    def parts(module):
        for key, value in module.state_dict().items():
            yield from value.state_dict(key).items() if isinstance(value, QuantizedTensor) else [(key, value)]

    ours, theirs = dict(parts(model)), dict(parts(other))
    assert quantized(model)
    assert ours.keys() == theirs.keys()
    for key, part in ours.items():
        assert part.dtype == theirs[key].dtype, key
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (part, theirs[key]))), key


@pytest.mark.parametrize("format", FORMATS)
def test_it_gives_what_the_converter_does_and_loads_again_from_shards(format, folder, inputs, tmp_path):
    options = {"dtype": torch.bfloat16, "output_loading_info": True}
    model, _ = Flux.from_pretrained(folder, quantization_config=KitchenConfig(format), **options)
    ck.quantize_checkpoint(folder, tmp_path / "converted.safetensors", format, device="cpu")
    ck.load_model(converted := flux()[0].bfloat16(), tmp_path / "converted.safetensors")
    assert_same(model, converted)

    model.save_pretrained(tmp_path / "saved", max_shard_size="130KB")
    places = json.loads((tmp_path / "saved" / f"{FILE}.index.json").read_text())["weight_map"]
    files_of = [{file for name, file in places.items() if key in name} for key in quantized(model)]
    assert max(map(len, files_of)) > 1  # some weight's scales are in another shard than its codes
    again, info = Flux.from_pretrained(tmp_path / "saved", **options)
    assert not any(info.values())
    assert_same(again, model)
    assert torch.equal(step(again, inputs), step(model, inputs))
    assert again.config.quantization_config == KitchenConfig(format)


@pytest.mark.parametrize("options", [{}, {"variant": "small"}, {"safe_serialization": False}], ids=str)
def test_one_file_loads_again_in_another_dtype(options, folder, tmp_path):
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig("nvfp4"))
    model.save_pretrained(tmp_path, **options)
    again = Flux.from_pretrained(tmp_path, variant=options.get("variant"), dtype=torch.bfloat16, device_map="cpu")
    assert {parameter.dtype for parameter in again.parameters()} == {torch.bfloat16}
    assert_same(again, model.bfloat16())


def test_load_model_reads_the_saved_folder(folder, inputs, tmp_path):
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig("fp8"))
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    ck.load_model(other := flux()[0], tmp_path)
    assert_same(other, model)
    torch.testing.assert_close(step(other, inputs), step(model, inputs))


def test_one_float_weight_is_held_at_a_time(folder, monkeypatch):
    seen, quantize_layer = [], quantizer.quantize_layer

    def spy(name, weight, *arguments):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(weight))
        return quantize_layer(name, weight, *arguments)

    monkeypatch.setattr(quantizer, "quantize_layer", spy)
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig())
    assert len(seen) == len(quantized(model)) > 10
    assert not any(weight.requires_grad for weight in model.parameters() if isinstance(weight, QuantizedTensor))


@pytest.mark.parametrize(
    "options", [{"include": ("attn",), "exclude": "to_k"}, {"max_error": None}, {"include": "*", "min_size": 32}]
)
def test_the_options_are_those_of_quantize_model(options, folder, tmp_path):
    if "max_error" in options:
        errors = sorted(report.error for report in ck.quantize_model(flux()[0], "int8") if report.error)
        options = {"max_error": errors[len(errors) // 2]}
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig(" INT8", **options))
    ck.quantize_model(other := flux()[0], "int8", **options)
    assert_same(model, other)
    model.save_pretrained(tmp_path)
    assert_same(Flux.from_pretrained(tmp_path), other)


def test_what_a_model_keeps_in_float32_stays_so(tmp_path):
    original, inputs = wan()
    original.save_pretrained(tmp_path)
    config = KitchenConfig(include="*, time_embedder", min_size=32)
    model = type(original).from_pretrained(tmp_path, quantization_config=config, dtype=torch.bfloat16)
    kept = model.condition_embedder.time_embedder.linear_2.weight
    assert (type(kept), kept.dtype) == (torch.nn.Parameter, torch.float32)
    assert quantized(model)
    exact = step(original, inputs)
    assert (step(model, inputs) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_automatic_device_map_counts_the_quantized_size(is_saved, folder, inputs, tmp_path):
    options = {"quantization_config": KitchenConfig("nvfp4"), "dtype": torch.bfloat16}
    model = Flux.from_pretrained(folder, **options)
    if is_saved:
        model.save_pretrained(folder := tmp_path / "saved", max_shard_size="130KB")
        del options["quantization_config"]
    options |= {"device_map": "auto", "offload_folder": tmp_path / "offloaded"}
    size = sum(stored_bytes(x) if isinstance(x, QuantizedTensor) else x.nbytes for x in model.state_dict().values())
    floats = sum(2 * parameter.numel() for parameter in model.parameters())
    assert_same(Flux.from_pretrained(folder, max_memory={"cpu": floats - 1}, **options), model)

    offloaded = Flux.from_pretrained(folder, max_memory={"cpu": size - 1}, **options)
    assert set(offloaded.hf_device_map.values()) == {"cpu", "disk"}
    assert sum(file.stat().st_size for file in (tmp_path / "offloaded").iterdir()) < size
    assert torch.equal(step(offloaded, inputs), step(model, inputs))


def test_layers_that_stay_in_float_go_to_disk_as_such(folder, inputs, tmp_path):
    config = KitchenConfig("int8", layer_formats={"ff": "nvfp4"}, max_error=0.02)
    device_map = {name: "disk" if "blocks" in name else "cpu" for name, _ in flux()[0].named_children()}
    # Copied, since the CPU rounds otherwise on floats that lie unaligned in a mapped file.
    model = copy.deepcopy(Flux.from_pretrained(folder, quantization_config=config))
    offloaded = Flux.from_pretrained(folder, quantization_config=config, device_map=device_map, offload_folder=tmp_path)
    assert quantized(offloaded).keys() == quantized(model).keys()
    assert not any(".ff." in key for key in quantized(model))
    assert torch.equal(step(offloaded, inputs), step(model, inputs))


def test_several_formats_load_again(folder, tmp_path):
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig("int8", layer_formats={"ff": "nvfp4"}))
    kinds = {(".ff." in key, weight.storage_dtype) for key, weight in quantized(model).items()}
    assert kinds == {(True, torch.uint8), (False, torch.int8)}
    model.save_pretrained(tmp_path)
    assert_same(Flux.from_pretrained(tmp_path), model)


def test_in_a_pipeline(tmp_path):
    blocks = {"block_out_channels": (32,), "latent_channels": 4, "shift_factor": 0.0}
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    parts = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), "vae": diffusers.AutoencoderKL(**blocks)}
    diffusers.FluxPipeline(transformer=flux()[0], **parts, **absent).save_pretrained(tmp_path / "float")
    prompt = {"prompt_embeds": torch.randn(1, 8, 32), "pooled_prompt_embeds": torch.randn(1, 32)}

    def picture(pipeline):
        options = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
        return pipeline(**prompt, **options, generator=torch.Generator().manual_seed(0)).images

    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": KitchenConfig("int8")})
    pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path / "float", quantization_config=config, **absent)
    pipeline.to("cpu").save_pretrained(tmp_path / "int8")
    again = diffusers.FluxPipeline.from_pretrained(tmp_path / "int8", **absent)
    assert_same(again.transformer, pipeline.transformer)
    assert torch.equal(picture(again), picture(pipeline))
    exact = picture(diffusers.FluxPipeline.from_pretrained(tmp_path / "float", **absent))
    assert 0 < (picture(again) - exact).norm() < 0.02 * exact.norm()


def test_from_single_file(folder):
    state, options = flux()[0].state_dict(), {"config": str(folder), "quantization_config": KitchenConfig()}
    model = Flux.from_single_file(state, local_files_only=True, **options)
    assert_same(model, Flux.from_pretrained(folder, quantization_config=KitchenConfig()))
    with pytest.raises(CheckpointError, match="already quantized"):
        Flux.from_single_file(state | {f"{LAYER}.scale_weight": torch.ones(())}, local_files_only=True, **options)


def test_dequantize_gives_a_float_model_that_is_saved_as_one(folder, tmp_path):
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig())
    values = model.get_submodule(LAYER).weight.dequantize()
    model.dequantize().save_pretrained(tmp_path)
    again = Flux.from_pretrained(tmp_path)
    assert not quantized(again)
    assert torch.equal(again.get_submodule(LAYER).weight, values)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"format": "int3"}, {}, "^format: 'int3' is unknown"),
        ({"exclude": "atn"}, {}, "^exclude: 'atn' matches no layer"),
        ({"min_size": 4096}, {}, "^quantization_config: .* too small"),
        ({"max_error": 1e-6}, {}, "^max_error: "),
        ({}, {"dtype": torch.float8_e4m3fn}, "^dtype: "),
    ],
)
def test_bad_options_are_named(config, options, message, folder):
    with pytest.raises(ValueError, match=message):
        Flux.from_pretrained(folder, quantization_config=KitchenConfig(**config), **options)


@pytest.mark.parametrize("damage", ["weight", "weight_scale", "comfy_quant"])
def test_a_damaged_layer_is_named(damage, folder, tmp_path):
    Flux.from_pretrained(folder, quantization_config=KitchenConfig()).save_pretrained(tmp_path)
    tensors = {key: value.clone() for key, value in load_file(tmp_path / FILE).items()}
    tensors[key] = tensors[key := f"comfy_kitchen.{LAYER}.{damage}"][:5]
    save_file(tensors, tmp_path / FILE)
    with pytest.raises(CheckpointError, match=f"'{LAYER}.weight' in a form that does not fit"):
        Flux.from_pretrained(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [0, "cpu", "disk"])
def test_on_a_gpu_with_blocks_elsewhere(blocks, folder, inputs, tmp_path):
    device_map = {name: blocks if name == "transformer_blocks" else 0 for name, _ in flux()[0].named_children()}
    options = {"device_map": device_map, "offload_folder": tmp_path, "dtype": torch.bfloat16}
    model = Flux.from_pretrained(folder, quantization_config=KitchenConfig(), **options)
    assert {weight.device.type for key, weight in quantized(model).items() if key.startswith("single")} == {"cuda"}
    got, exact = step(model, {name: x.cuda() for name, x in inputs.items()}), step(flux()[0], inputs)
    assert (got.cpu() - exact).norm() < 0.03 * exact.norm()
