"""The loader node gives what the converter's file gives, from float and from every kind of FP8 file."""

import json
import subprocess
import sys
from pathlib import Path

import comfy.model_management
import comfy.model_patcher
import comfy.quant_ops
import comfy.sd
import comfy.utils
import folder_paths
import pytest
import small
import torch
from safetensors.torch import load_file, save_file
from small import error, noise, sample, write
from test_converted_files import LIMITS, SMALL_FLUX, in_diffusers

import comfy_kitchen as ck
from comfy_kitchen.integrations.comfyui import loader
from comfy_kitchen.integrations.comfyui.loader import KitchenQuantizedLoader, load_quantized
from comfy_kitchen.models import CheckpointError
from comfy_kitchen.models.quantizing_reader import QuantizingReader

FAMILY, PREFIX = "wan", "model.diffusion_model."
LAYER = "blocks.1.ffn.0"


@pytest.fixture(scope="module")
def weights():
    return small.weights_of(FAMILY)


@pytest.fixture(scope="module")
def source(weights, tmp_path_factory):
    return write(tmp_path_factory.mktemp("float") / "model.safetensors", weights)


def state(model):
    return model.model.diffusion_model.state_dict()


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for key, value in wanted.items():
        assert got[key].dtype == value.dtype, key
        assert torch.equal(got[key].float(), value.float()), key


def config_of(model, layer=LAYER):
    return json.loads(bytes(state(model)[f"{layer}.comfy_quant"].tolist()))


def offered():
    return KitchenQuantizedLoader.INPUT_TYPES()["required"]["format"][0]


def test_it_offers_what_this_comfyui_runs(source, monkeypatch):
    assert offered()[0] == "int8"
    assert set(offered()) == {*LIMITS, "fp8_fast", "fp8_e5m2_fast"}
    monkeypatch.delitem(comfy.quant_ops.QUANT_ALGOS, "nvfp4")
    assert "nvfp4" not in offered()
    with pytest.raises(ValueError, match="format: this ComfyUI cannot run 'nvfp4'"):
        load_quantized(source, "nvfp4")


@pytest.mark.parametrize("format", [*LIMITS, "fp8_fast"])
def test_it_gives_the_converters_model(source, tmp_path, format):
    target, name = str(tmp_path / "converted.safetensors"), format.removesuffix("_fast")
    ck.quantize_checkpoint(source, target, name, exclude="blocks.0.ffn", fp8_inputs=name != format)
    got = load_quantized(source, format, " blocks.0.ffn, ")
    assert_same(state(got), state(comfy.sd.load_diffusion_model(target)))
    assert "blocks.0.ffn.0.comfy_quant" not in state(got)
    assert config_of(got).get("full_precision_matrix_mult", False) == (format in ("fp8", "fp8_e5m2"))


@pytest.mark.parametrize("family", small.FAMILIES)
def test_it_samples_like_the_float_model_also_with_a_lora(tmp_path, family):
    weights = small.weights_of(family)
    path, lora = write(tmp_path / "model.safetensors", weights), small.lora_for(weights)
    (plain, adapted), (got_plain, got_adapted) = (
        (sample(model, family), sample(comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0], family))
        for model in (comfy.sd.load_diffusion_model(path), load_quantized(path, "int8"))
    )
    assert 0 < error(got_plain, plain) < LIMITS["int8"]
    assert error(got_adapted, adapted) < min(2 * LIMITS["int8"], error(got_plain, adapted))


def as_fp8(weights, kind, prefix="", dtype=torch.float8_e4m3fn):
    """The tensors and metadata of an FP8 file of that kind, and the values that it stands for."""
    if kind == "cast":
        tensors = {key: value.to(dtype) for key, value in weights.items()}
        return {prefix + key: v for key, v in tensors.items()}, {}, {key: v.float() for key, v in tensors.items()}
    tensors, values, layers = dict(weights), dict(weights), {}
    for key, weight in weights.items():
        if weight.ndim == 2 and key.endswith(".weight"):
            layer, scale = key.removesuffix(".weight"), weight.float().abs().max() / 400
            tensors[key] = (weight / scale).to(dtype)
            values[key] = tensors[key].float() * scale
            names = ("scale_weight", "scale_input") if kind == "scaled_fp8" else ("weight_scale", "input_scale")
            tensors |= {f"{layer}.{names[0]}": scale, f"{layer}.{names[1]}": torch.tensor(0.25)}
            layers[layer] = {"format": str(dtype).removeprefix("torch.")}
            if kind == "comfy_quant":
                tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(layers[layer]).encode())).byte()
    if kind == "scaled_fp8":
        tensors["scaled_fp8"] = torch.zeros(0, dtype=dtype)
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if kind == "metadata" else {}
    return {prefix + key: value for key, value in tensors.items()}, metadata, values


KINDS = ["cast", "scaled_fp8", "comfy_quant", "metadata"]


@pytest.mark.parametrize(("prefix", "dtype"), [("", torch.float8_e4m3fn), (PREFIX, torch.float8_e5m2)])
@pytest.mark.parametrize("kind", KINDS)
def test_an_fp8_file_gives_what_its_values_give(weights, tmp_path, kind, prefix, dtype):
    tensors, metadata, values = as_fp8(weights, kind, prefix, dtype)
    save_file(tensors, path := str(tmp_path / "fp8.safetensors"), metadata)
    got = state(load_quantized(path, "int8", "blocks.0"))
    wanted = state(load_quantized(write(tmp_path / "values.safetensors", values), "int8", "blocks.0"))
    assert got[f"{LAYER}.weight"].dtype == torch.int8
    # What is not taken is dequantized to bfloat16.
    kept = [key for key in values if key.replace(".weight", ".weight_scale") not in wanted.keys() - {key}]
    assert "blocks.0.ffn.0.weight" in kept
    assert_same(got, wanted | {key: wanted[key].bfloat16().to(wanted[key].dtype) for key in kept})


@pytest.mark.parametrize("kind", KINDS)
def test_fp8_is_not_rounded_again_and_keeps_its_calibration(weights, tmp_path, kind):
    tensors, metadata, values = as_fp8(weights, kind)
    save_file(tensors, path := str(tmp_path / "fp8.safetensors"), metadata)
    model = load_quantized(path, "fp8")
    got = state(model)
    assert torch.equal(got[f"{LAYER}.weight"].float() * got[f"{LAYER}.weight_scale"], values[f"{LAYER}.weight"])
    assert got.get(f"{LAYER}.input_scale") == (None if kind == "cast" else 0.25)
    assert config_of(model).get("full_precision_matrix_mult", False) == (kind == "cast")


def test_another_format_gives_the_converters_model(source, tmp_path):
    first, second = str(tmp_path / "nvfp4.safetensors"), str(tmp_path / "int8.safetensors")
    ck.quantize_checkpoint(source, first, "nvfp4")
    ck.quantize_checkpoint(first, second, "int8")
    assert_same(state(load_quantized(first, "int8")), state(comfy.sd.load_diffusion_model(second)))


def test_the_smoothing_of_an_input_goes_into_the_weight(weights, tmp_path):
    tensors, _, values = as_fp8(weights, "comfy_quant")
    tensors[f"{LAYER}.pre_quant_scale"] = smoothing = noise("smoothing", 256).exp()
    model = load_quantized(write(tmp_path / "fp8.safetensors", tensors), "int8")
    got = model.model.diffusion_model.get_submodule(LAYER).weight.dequantize()
    assert error(got, values[f"{LAYER}.weight"] * smoothing) < LIMITS["int8"]


def test_a_layer_with_infinity_stays_in_float(weights, tmp_path, caplog):
    broken = weights[f"{LAYER}.weight"].index_fill(0, torch.tensor(3), torch.inf)
    with caplog.at_level("INFO"):
        got = state(load_quantized(write(tmp_path / "inf.safetensors", weights | {f"{LAYER}.weight": broken}), "int8"))
    assert torch.equal(got[f"{LAYER}.weight"].bfloat16(), broken)
    assert "19 of 26 layers" in caplog.text
    assert "1 in float: it has NaN or infinity" in caplog.text


def test_the_node_takes_the_diffusion_model_of_an_all_in_one_checkpoint(weights, source, tmp_path, monkeypatch):
    others = {f"{name}.encoder.layers.0.fc.weight": noise(name, 256, 256).char() for name in ("vae", "text_encoders")}
    write(tmp_path / "all.safetensors", {PREFIX + key: value for key, value in weights.items()} | others)
    (tmp_path / "pickled.ckpt").touch()
    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "checkpoints", ([str(tmp_path)], {".safetensors", ".ckpt"})
    )
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    names = KitchenQuantizedLoader.INPUT_TYPES()["required"]["unet_name"][0]
    assert [name for name in names if name.startswith("checkpoints/")] == ["checkpoints/all.safetensors"]
    (model,) = KitchenQuantizedLoader().load("checkpoints/all.safetensors", "int8", "")
    assert_same(state(model), state(load_quantized(source, "int8")))


def test_comfyui_sees_the_files_metadata(tmp_path):
    config = {"transformer": {"positional_embedding_theta": 123.0}}
    save_file(small.weights_of("ltx"), path := str(tmp_path / "ltx.safetensors"), {"config": json.dumps(config)})
    assert load_quantized(path, "int8").model.diffusion_model.positional_embedding_theta == 123


def test_what_would_give_noise_is_refused(weights, source, tmp_path):
    unmarked = as_fp8(weights, "scaled_fp8")[0]
    del unmarked["scaled_fp8"]
    ck.quantize_checkpoint(source, tmp_path / "int8.safetensors", "int8")
    int8 = load_file(tmp_path / "int8.safetensors")
    for words, tensors in [
        ("diffusers' key names", small.random_weights(in_diffusers("FluxTransformer2DModel", **SMALL_FLUX))),
        ("a LoRA", small.lora_for(weights)),
        ("no diffusion model", {"blocks.0.fc.weight": noise("fc", 256, 256)}),
        ("scale_weight.*cannot be read", unmarked),
        ("Nunchaku", {"blocks.0.fc." + name: noise(name, 8, 8) for name in ("qweight", "wscales", "lora_down")}),
        ("already quantized.*torch.int8", {key: part for key, part in int8.items() if "comfy_quant" not in key}),
    ]:
        with pytest.raises(CheckpointError, match=words):
            load_quantized(write(tmp_path / "bad.safetensors", tensors), "int8")
    with pytest.raises(ValueError, match="exclude: 'fnn' matches no layer"):
        load_quantized(source, "int8", "fnn")
    with pytest.raises(CheckpointError, match="no layer to quantize"):
        load_quantized(source, "int8", "*")


def test_it_shows_progress_and_can_be_interrupted(source, monkeypatch):
    shares = []

    def update(bar, done, total):
        shares.append(done / total)
        comfy.model_management.interrupt_current_processing(len(shares) == stop)

    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", update)
    stop = 5
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        load_quantized(source, "int8")
    assert len(shares) == stop
    load_quantized(source, "int8")
    assert shares[stop:] == sorted(shares[stop:])
    assert shares[-1] == 1


def test_dynamic_vram_takes_the_tensors_and_can_load_them_again(source, monkeypatch):
    """The real dynamic patcher needs a GPU. This one is given its tensors in the same way, by assignment."""

    class Dynamic(comfy.model_patcher.ModelPatcher):
        def is_dynamic(self):
            return True

    wanted = load_quantized(source, "int8", "blocks.0")
    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", Dynamic)
    model = load_quantized(source, "int8", "blocks.0")
    assert model.is_dynamic()
    assert all(torch.equal(state(model)[key].float(), value.float()) for key, value in state(wanted).items())
    delegate = model.clone(disable_dynamic=True)
    assert not delegate.is_dynamic()
    assert_same(state(delegate), state(wanted))


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4"])
def test_a_saved_model_loads_without_the_node(source, tmp_path, format):
    model, path = load_quantized(source, format), str(tmp_path / "saved.safetensors")
    with torch.inference_mode():
        comfy.sd.save_checkpoint(path, model)
    assert_same(state(comfy.sd.load_diffusion_model(path)), state(model))


def test_a_diffusers_file_works_once_comfyui_has_saved_it(tmp_path):
    weights = small.random_weights(in_diffusers("FluxTransformer2DModel", **SMALL_FLUX))
    model, path = comfy.sd.load_diffusion_model(write(tmp_path / "in.safetensors", weights)), str(tmp_path / "out.sft")
    comfy.sd.save_checkpoint(path, model)
    assert 0 < error(sample(load_quantized(path, "int8"), "flux"), sample(model, "flux")) < LIMITS["int8"]


@pytest.mark.gpu
@pytest.mark.parametrize("format", LIMITS)
def test_the_gpu_does_the_work_and_keeps_nothing(weights, tmp_path, format):
    tensors, _, values = as_fp8(
        weights, "comfy_quant", dtype=torch.float8_e5m2 if format == "fp8" else torch.float8_e4m3fn
    )
    reader = QuantizingReader(write(tmp_path / "fp8.safetensors", tensors), "", format, exclude=None, fp8_inputs=False)
    torch.cuda.reset_peak_memory_stats()
    got, _ = reader.read(torch.device("cuda"), lambda done, total: None)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert {tensor.device.type for tensor in got.values()} == {"cpu"}
    layer = comfy.sd.load_diffusion_model_state_dict(got).model.diffusion_model.get_submodule(LAYER)
    assert 0 < error(layer.weight.dequantize(), values[f"{LAYER}.weight"]) < LIMITS[format]


def python(code, *arguments):
    root = Path(ck.__file__).parents[1]
    return subprocess.run([sys.executable, "-c", code, *arguments], cwd=root, capture_output=True, text=True)


PEAK = """
import sys, torch
from comfy_kitchen.models.quantizing_reader import QuantizingReader

def memory(name):
    return 1024 * int(open("/proc/self/status").read().split(name)[1].split()[0])

marks = []
reader = QuantizingReader(sys.argv[1], "", "int8", exclude=None, fp8_inputs=False)
tensors, _ = reader.read(torch.device("cpu"), lambda done, total: marks.append(memory("VmRSS:")))
print((memory("VmHWM:") - marks[0]) / sum(tensor.nbytes for tensor in tensors.values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_grows_by_the_quantized_model(tmp_path):
    weight = noise("weight", 1024, 1024).bfloat16()
    path = write(tmp_path / "model.safetensors", {f"blocks.{i}.fc.weight": weight.clone() for i in range(128)})
    result = python(PEAK, path)
    assert result.returncode == 0, result.stderr
    # The float model would be 2, and both together 3.
    assert float(result.stdout) < 1.35


def test_the_pack_imports_without_comfyui():
    result = python("import sys, comfy_kitchen.integrations.comfyui; assert 'comfy' not in sys.modules")
    assert result.returncode == 0, result.stderr


def test_the_pack_says_so_if_upstreams_package_is_installed(tmp_path):
    (tmp_path / "comfy_kitchen").mkdir()
    (tmp_path / "comfy_kitchen" / "__init__.py").touch()
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['NODE_CLASS_MAPPINGS'])"
    pack = Path(loader.__file__).with_name("__init__.py")
    result = subprocess.run([sys.executable, "-S", "-c", code, pack], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "{}\n")
    [line] = result.stderr.splitlines()
    assert "are off, because the installed comfy_kitchen is upstream's" in line
