import json
import re

import pytest
import torch
from support.targets import GPU_BACKEND

import comfy_kitchen as ck
from comfy_kitchen.cli import bench, doctor, main, plain
from comfy_kitchen.cli.layers import LAYERS
from comfy_kitchen.cli.machine import Driver, Runtime, runtimes_in_maps
from comfy_kitchen.cli.measure import peak_bytes
from comfy_kitchen.cli.workload import Workload
from comfy_kitchen.runtime.selector import Selection
from comfy_kitchen.runtime.variants import Installed, TorchBuild, install_command

CU13 = TorchBuild("cuda", "13.0")
LOADED = Installed("comfy_kitchen_cu13", "folder", "cu13", toolkit="13.0")
HEALTHY = {
    "chosen": Selection(CU13, [LOADED], chosen=LOADED),
    "driver": Driver("13.1", "590.1", ["RTX"]),
    "gpus": [doctor.Gpu(0, "RTX", "sm_89", 24, 3)],
    "runtimes": [Runtime("torch/libcudart.so.13", True)],
}


def test_doctor_on_this_machine(python):
    done = python("-m", "comfy_kitchen", "doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"], report["fix"]) == (0, [], None)
    assert (report["version"], report["torch"]["version"]) == (ck.__version__, torch.__version__)
    assert all(variant["chosen"] or variant["reason"] for variant in report["variants"])


@pytest.mark.gpu
def test_doctor_finds_one_runtime_and_it_is_torchs(python):
    if doctor.selection.chosen.mismatch(doctor.selection.torch_build):
        pytest.skip("a variant for another runtime is forced")
    report = json.loads(python("-m", "comfy_kitchen", "doctor", "--json").stdout)
    assert [runtime["used_by_torch"] for runtime in report["runtimes"]] == [True]
    assert {gpu["rounds_passed"] for gpu in report["gpus"]} == {3}


def test_doctor_prints_a_problem_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(doctor.selection, "problems", ["something is off"])
    assert main(["doctor"]) == 1
    assert "Problem: something is off" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "fragments"),
    [
        ({"chosen": Selection(CU13, [])}, ["No native variant", install_command(CU13)]),
        ({"chosen": Selection(TorchBuild(None, ""), []), "gpus": []}, ["has a GPU (RTX)", "CPU only"]),
        ({"driver": Driver("12.4", "550.1", ["RTX"])}, ["up to 12.4", "Update the driver"]),
        ({"runtimes": [*HEALTHY["runtimes"], Runtime("old/cudart.so.11", False)]}, ["old/cudart.so.11", "left over"]),
        ({"gpus": [doctor.Gpu(0, "RTX", "sm_89", 24, 1, "invalid resource handle")]}, ["invalid resource handle"]),
    ],
)
def test_doctors_diagnoses(change, fragments):
    assert doctor.diagnose(**HEALTHY) == []
    (problem,) = doctor.diagnose(**HEALTHY | change)
    assert [fragment for fragment in fragments if fragment not in problem] == []


def test_runtimes_are_read_from_the_memory_map():
    maps = """\
1000-2000 r--p 00000000 08:01 11     /my venv/nvidia/libcudart.so.13
2000-3000 r-xp 00001000 08:01 11     /my venv/nvidia/libcudart.so.13
3000-4000 r-xp 00000000 08:01 12     /usr/lib/libcudart-d0da41ae.so.11.0
4000-5000 r-xp 00000000 08:01 13     /cudart/libcuda.so.1
5000-6000 rw-p 00000000 00:00 0
6000-7000 r-xp 00000000 08:01 14     /my venv/torchvision.libs/libcudart.faf08d9a.so.13
"""
    assert runtimes_in_maps(maps, 0x2800) == [
        Runtime("/my venv/nvidia/libcudart.so.13", True),
        Runtime("/usr/lib/libcudart-d0da41ae.so.11.0", False),
    ]


@pytest.mark.parametrize(("text", "names"), [("linear", LAYERS), ("att", bench.ATTENTIONS)])
def test_bench_compares_layers_and_attention_with_torchs(capsys, text, names):
    assert main(["bench", "--shape", "small", "-k", text]) == 0
    assert re.findall(r"^(\w+) +\S+ us +\S+ us +\S+x ", capsys.readouterr().out, re.M) == [*names]


def test_bench_shows_progress_and_keeps_json_clean(capsys):
    assert main(["bench", "--shape", "small", "-k", "AdaLN", "--json"]) == 0
    captured = capsys.readouterr()
    rows = json.loads(captured.out)["ops"]
    assert [row["op"] for row in rows] == ["adaln", "rms_adaln"]
    assert rows[0]["served_by"].split()[0] == (GPU_BACKEND if torch.cuda.is_available() and GPU_BACKEND else "eager")
    assert "[2/2] rms_adaln" in captured.err


@pytest.mark.parametrize("name", bench.ARGUMENTS)
def test_what_bench_compares_computes_the_same(name):
    options = type("Options", (), {"device": torch.device("cpu"), "shape": "small", "dtype": "fp32"})
    arguments = bench.ARGUMENTS[name](Workload(options))
    ours, theirs = (getattr(ops, name)(*arguments) for ops in (ck, plain))
    torch.testing.assert_close(ours, theirs)


def test_peak_memory_on_a_cpu():
    def call():
        first = torch.ones(1000)
        second = first.view(10, 100) + 1
        del first
        return second + 1

    assert peak_bytes(call, torch.device("cpu")) == 8000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "-k", "nothing"], "no op's name"),
        (["demo", "--device", "cuda:99"], "cannot use cuda:99"),
        ([], "required"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
