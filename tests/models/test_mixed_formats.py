"""Several formats in one file, by pattern or by a size to fit."""

import json
import math
import os
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support.weights import relative_error

import comfy_kitchen as ck
from comfy_kitchen.cli import main
from comfy_kitchen.models.budget import Option, allot, parse_size

INT8, FP8, NVFP4 = "int8_tensorwise", "float8_e4m3fn", "nvfp4"


def build():
    blocks = ({name: torch.nn.Linear(256, 128) for name in ("attn", "mlp")} for _ in range(3))
    return torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(map(torch.nn.ModuleDict, blocks))}).bfloat16()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = build().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_()
    save_file(model.state_dict(), "in")
    return model


@pytest.fixture
def run(capsys):
    def call(*options):
        main(["quantize", "in", "out", "--json", "--force", "--device", "cpu", *options])
        return json.loads(capsys.readouterr().out)

    return call


def formats_in(report):
    return [layer["format"] for layer in report["layers"]]


def assert_loads_as_reported(model, report):
    ck.load_model(loaded := build(), "out")
    for layer in report["layers"]:
        got, wanted = (whole.get_submodule(layer["name"]).weight for whole in (loaded, model))
        assert relative_error(got + 0, wanted) == pytest.approx(layer["error"] or 0, 1e-3)


@pytest.mark.parametrize(
    "rules",
    [
        ["mlp=nvfp4", "blocks.2=fp8"],
        [" 'MLP' = NVFP4, blocks.2:FP8;"],
        ["0.mlp,1.mlp", "=", "nvfp4", "2.*=float8_e4m3fn"],
    ],
)
def test_patterns_give_formats_and_the_last_wins(model, run, rules):
    report = run("--format", "int8", "--layer-formats", *rules)
    assert formats_in(report) == [INT8, NVFP4, INT8, NVFP4, FP8, FP8]
    assert (report["format"], report["formats"]) == (None, {INT8: 2, NVFP4: 2, FP8: 2})
    assert_loads_as_reported(model, report)
    in_memory = ck.quantize_model(model, "int8", layer_formats={"mlp": "nvfp4", "blocks.2": "fp8"})
    assert [layer.format for layer in in_memory] == formats_in(report)


@pytest.mark.parametrize("size", [112_000, 135_001, 190_000, 300_000])
def test_the_file_fits_and_leaves_little_unused(model, run, size):
    planned, report = run("--fit", str(size), "--dry-run"), run("--fit", f"{size / 1000} kB")
    assert size - 128 * 256 < os.path.getsize("out") == report["bytes_after"] <= size
    assert planned["bytes_after"] <= size
    assert planned["formats"] == report["formats"]
    assert report["formats"].keys() <= {INT8, NVFP4, "convrot_w4a4"}
    assert_loads_as_reported(model, report)


@pytest.mark.parametrize("hurt", [1, 4])
def test_bits_go_where_the_error_is_largest(model, run, hurt):
    # NVFP4 has no level between 4 and 6.
    weight = list(model.parameters())[2 * hurt].fill_(5).mul_(torch.randn(128, 256).sign())
    weight[:, ::16] = 6
    save_file(model.state_dict(), "in")
    least = run("--format", "nvfp4")["bytes_after"]
    report = run("--format", "nvfp4, int8", "--fit", str(least + 20_000))
    assert formats_in(report) == [INT8 if index == hurt else NVFP4 for index in range(6)]


def test_patterns_and_limits_hold_while_fitting(model, run):
    report = run("--fit", "0.2MB", "--layer-formats", "0.mlp=fp8", "--exclude", "0.attn")
    assert (formats_in(report)[:2], report["bytes_after"] <= 200_000) == ([None, FP8], True)
    os.remove("out")
    assert "would lose too much" in run("--fit", "0.15MB", "--max-error", "5%")["error"]
    assert os.listdir() == ["in"]
    model.blocks[1].mlp.weight[0, 0] = math.nan
    save_file(model.state_dict(), "in")
    report = run("--fit", "0.2MB")
    assert (report["layers"][3]["skipped"], report["bytes_after"] <= 200_000) == ("it has NaN or infinity", True)


def test_a_size_that_cannot_fit_is_refused_from_the_header_with_one_that_can(model, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(ck.models.reader.Checkpoint, "tensor")
        message = run("--fit", "50kB")["error"]
    assert message.startswith("--fit: in cannot fit into 50,000 bytes")
    least = re.search(r"at least (\S+),", message)[1]
    assert run("--fit", least)["bytes_after"] <= parse_size(least)


def test_progress_covers_both_passes(model):
    shares = []
    ck.quantize_checkpoint("in", "out", fit=150_000, progress=lambda done, whole: shares.append(done / whole))
    assert (len(shares), shares[-1], shares) == (6 + 12, 1, sorted(shares))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "--format: is needed"),
        (["--format", "int8,fp8"], "--format: names several"),
        (["--fit", "1GB"], "--fit: in fits as it is"),
        (["--format", "int8", "--layer-formats", "mlp"], "--layer-formats: must be PATTERN=FORMAT"),
        (["--format", "int8", "--layer-formats", "mlp=int7"], "--layer-formats: 'int7' is unknown"),
        (["--format", "int8", "--layer-formats", "ffn=fp8"], "--layer-formats: 'ffn' matches no layer"),
    ],
)
def test_a_bad_option_is_named(model, run, options, words):
    assert run(*options)["error"].startswith(words)
    assert os.listdir() == ["in"]


def test_sizes_are_read_as_people_type_them():
    for text in (
        "11.5GB",
        " 11,5 gb\r",
        "'11.5G'",
        "11.5\xa0Go",
        "11500 MB",
        "11.5 gigabytes",
        "11_500_000_000",
        11.5e9,
    ):
        assert parse_size(text) == 11_500_000_000
    assert (parse_size("12GiB"), parse_size("0,125gi")) == (12 << 30, 1 << 27)
    for words, text in [("unit", "12"), ("comma", "1,500MB"), ("such as", "-1GB"), ("such as", ""), ("byte", "0GB")]:
        with pytest.raises(ValueError, match=f"^fit: .*{words}"):
            parse_size(text)


OPTIONS = st.lists(st.builds(Option, st.none(), st.integers(1, 50), st.integers(0, 20)), min_size=1, max_size=4)


@settings(max_examples=60)
@given(options=st.dictionaries(st.sampled_from("abcdef"), OPTIONS), spare=st.integers(0, 100))
def test_an_allotment_fits_and_no_layer_could_still_improve(options, spare):
    budget = spare + sum(min(option.size for option in found) for found in options.values())
    taken = allot(options, budget)
    left = budget - sum(option.size for option in taken.values())
    assert left >= 0
    for key, now in taken.items():
        assert not any(other.error < now.error and other.size <= now.size + left for other in options[key])
