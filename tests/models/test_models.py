"""Quantizing, saving and loading modules."""

import copy
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save, save_file
from support import ROOT
from support.targets import floats
from support.weights import DEVICES, HAS_E8M0, assert_same_results, cases, relative_error
from test_checkpoints import FOLDER, NAMES, load_layer
from torch import nn

import comfy_kitchen as ck
from comfy_kitchen.models.formats import format_names
from comfy_kitchen.tensor import QuantizedTensor

EXAMPLES = ROOT / "examples"
every_format = pytest.mark.parametrize("name", cases(*format_names()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(130, 128), nn.Linear(128, 130, bias=False)
        self.head.weight = self.table.weight
        self.block = nn.TransformerEncoderLayer(128, 2, 256, 0.0, batch_first=True)
        self.again, self.scale = self.block.linear2, nn.BatchNorm1d(5)

    def forward(self, tokens):
        return self.head(self.scale(self.block(self.table(tokens))))


@every_format
@pytest.mark.parametrize("device", DEVICES)
def test_quantize_save_and_load(tmp_path, name, device):
    model, tokens = Model().to(device).eval(), torch.randint(130, (2, 5), device=device)
    ck.save_model(model, tmp_path / "float")
    exact, reports = model(tokens), ck.quantize_model(model, name)
    chosen = ["block.self_attn.out_proj", "block.linear1", "block.linear2"]
    assert [report.name for report in reports if not report.skipped] == chosen
    assert (reports[0].skipped, reports[1].skipped) == ("Embedding is not nn.Linear", "its weight is tied to another")
    assert 0 < relative_error(model(tokens), exact) < 0.1
    assert {report.skipped for report in ck.quantize_model(model, "int8") if report.name in chosen} == {
        "already quantized"
    }

    ck.save_model(model, tmp_path / "quantized", metadata={"a": "b"})
    with torch.device("meta"):
        empty = Model()
    for loaded in (Model().to(device), empty):
        assert ck.load_model(loaded, tmp_path / "quantized", device=device) == ([], [])
        assert (loaded.head.weight is loaded.table.weight, loaded.again.weight.requires_grad) == (True, False)
        assert_same_results(loaded.again.weight, model.again.weight)
        assert torch.equal(loaded.eval()(tokens), model(tokens))
    ck.load_model(model, tmp_path / "float")
    assert torch.equal(model(tokens), exact)


@every_format
@settings(max_examples=8)
@given(shape=st.tuples(*[st.sampled_from([1, 7, 16, 32, 48, 64, 96, 192, 320])] * 2), dtype=floats)
def test_a_file_and_a_module_of_any_shape_quantize_alike(tmp_path, name, shape, dtype):
    model = nn.Sequential(nn.Linear(*shape, dtype=dtype), nn.Linear(64, 64, dtype=dtype))
    ck.save_model(model, tmp_path / "float", overwrite=True)
    options = {"min_size": 1, "device": "cpu"}
    reports = ck.quantize_checkpoint(tmp_path / "float", tmp_path / "file", name, overwrite=True, **options)
    assert set(reports) == set(ck.quantize_model(model, name, **options))
    ck.save_model(model, tmp_path / "module", overwrite=True)
    assert save(load_file(tmp_path / "file")) == save(load_file(tmp_path / "module"))
    ck.load_model(loaded := copy.deepcopy(model), tmp_path / "file")
    assert_same_results(loaded[0].weight.detach(), model[0].weight.detach())


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "", 99, 1.5])
def test_a_device_that_torch_cannot_use_is_named(tmp_path, device):
    ck.save_model(model := nn.Sequential(nn.Linear(128, 128)), source := tmp_path / "float")
    for call in (
        lambda device: ck.quantize_checkpoint(source, tmp_path / "out", "int8", device=device),
        lambda device: ck.load_model(model, source, device=device),
        lambda device: ck.quantize_model(model, "int8", device=device),
    ):
        with pytest.raises(ValueError, match=r"^device: torch cannot use"):
            call(device)
        assert call(" CPU ")


def test_a_weight_that_is_computed_is_reported_as_kept():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(128, 128)), nn.Linear(128, 128))
    reports = ck.quantize_model(model, "int8")
    assert [report.skipped for report in reports] == ["its weight is no parameter, as under weight_norm", None]


def holder(shape):
    return nn.ModuleDict({"L": nn.Linear(*reversed(shape), bias=False, dtype=torch.bfloat16, device="meta")})


@pytest.mark.parametrize("name", cases(*NAMES))
def test_upstreams_checkpoints_load_and_save_bit_for_bit(tmp_path, name):
    weight, tensors = load_layer(name)
    ck.load_model(model := holder(weight.shape), FOLDER / f"{name}.safetensors", strict=False)
    assert torch.equal(model.L.weight.dequantize(), weight.dequantize())
    ck.save_model(model, tmp_path / "again")
    again = load_file(tmp_path / "again")
    configs = [json.loads(bytes(file.pop("L.comfy_quant").tolist())) for file in (tensors, again)]
    assert configs[0].items() <= configs[1].items() or {"convrot": False}.items() <= configs[0].items()
    assert_same_results(tuple(again.values()), tuple(tensors[key] for key in again))


def test_comfyuis_other_spellings_load(tmp_path):
    weight = QuantizedTensor.from_float(torch.randn(8, 64).bfloat16(), "AsymW4A8Int8Layout", convrot_groupsize=16)
    tensors = weight.state_dict("model.L.weight") | {"model.L.input_scale": torch.tensor(0.5), "other": torch.ones(1)}
    tensors["model.L.weight_s_rel"] = tensors["model.L.weight_s_rel"].view(torch.uint8)
    config = {"layers": {"model.L": {"format": "asym_w4a8_int8", "params": {"convrot_groupsize": 16}}}}
    save_file(tensors, tmp_path / "old", {"_quantization_metadata": json.dumps(config)})
    ck.load_model(model := holder((8, 64)), tmp_path / "old", prefix="model.")
    assert_same_results(model.L.weight, weight)
    assert model.state_dict()["L.input_scale"] == 0.5


@pytest.mark.parametrize("name", ["int8", "w4a8", "nvfp4", *(["mxfp8"] if HAS_E8M0 else [])])
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, name):
    def build():
        return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256))

    ck.quantize_model(saved := build(), name)
    ck.save_model(saved, tmp_path / "good")
    good, model = load_file(tmp_path / "good") | {"0.bias": torch.ones(128)}, build()
    before = copy.deepcopy(model.state_dict())
    faults = [{key: None} for key in good if "codebook" not in key] + [
        {key: good[key][:3]} for key in good if good[key].ndim
    ]
    faults += [
        {"1.pre_quant_scale": torch.ones(256)},
        {"1.weight_other": torch.ones(1)},
        {"1.weight": good["1.weight"].float()},
    ]
    faults += [
        {"1.comfy_quant": torch.tensor(list(text), dtype=torch.uint8)} for text in (b'{"format": "new"}', b"[1]")
    ]
    for fault in faults:
        save_file({key: value for key, value in (good | fault).items() if value is not None}, tmp_path / "bad")
        with pytest.raises(ck.CheckpointError, match="bad "):
            ck.load_model(model, tmp_path / "bad")
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_has_no_values_is_left_and_bad_arguments_are_named(tmp_path):
    model = nn.Sequential(nn.LazyLinear(128), nn.Linear(128, 128, device="meta"), nn.Linear(128, 128).double())
    assert all(report.skipped for report in ck.quantize_model(model, "int8"))
    for name, call in [
        ("module", lambda: ck.quantize_model({}, "int8")),
        ("format", lambda: ck.quantize_model(model, torch.int8)),
        ("include", lambda: ck.quantize_model(model, "int8", include=5)),
        ("module", lambda: ck.save_model(model[1], tmp_path / "out")),
        ("metadata", lambda: ck.save_model(model[2], tmp_path / "out", metadata={"steps": 5})),
    ]:
        with pytest.raises(TypeError, match=f"^{name}: "):
            call()
    assert not list(tmp_path.iterdir())


def figures(python, example, *needs):
    for package in needs:
        pytest.importorskip(package)
    done = python(str(EXAMPLES / example))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.hub
def test_a_pretrained_models_features_stay_as_close_as_the_docs_say(python):
    row = r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+)% \| ([\d.]+) \|"
    found = {
        name: numbers for name, *numbers in re.findall(row, figures(python, "quantize_dinov2.py", "transformers"), re.M)
    }
    stated = re.findall(row, (EXAMPLES.parent / "docs" / "models.md").read_text("utf-8"), re.M)
    assert len(stated) == len(format_names())
    for name, size, _, similarity in stated if HAS_E8M0 else (item for item in stated if item[0] != "mxfp8"):
        assert found[name][0] == size
        assert 1 - float(found[name][2]) < 1.5 * (1 - float(similarity)) + 1e-4


def test_the_diffusers_example(python):
    assert (
        0
        < float(
            re.search(r"error: (\S+)%", figures(python, "quantize_diffusers.py", "diffusers.models", "accelerate"))[1]
        )
        < 3
    )


@pytest.mark.hub
def test_a_lora_learns_on_a_frozen_quantized_model(python):
    before, after = map(
        float, re.search(r"loss: (\S+) to (\S+)", figures(python, "train_lora.py", "transformers")).groups()
    )
    assert after < before / 2
