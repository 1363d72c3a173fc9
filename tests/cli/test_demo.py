import json
import re
from argparse import Namespace

import pytest
import torch

import comfy_kitchen as ck
from comfy_kitchen.cli import demo_speed, main
from comfy_kitchen.cli.workload import Workload, parse_device


def test_a_cpu_shows_memory_and_error_but_no_times(capsys):
    assert main(["demo", "--device", "cpu", "--shape", " Small", "--dtype", "FP32", "--json"]) == 0
    captured = capsys.readouterr()
    report = json.loads(captured.out)
    rows = report["rows"]
    assert (report["gpu"], report["comfy_kitchen"]) == ("cpu", ck.__version__)
    bits = {"bfloat16": 16, "int8": 8, "w6a8": 6.5, "w5a8": 5.5, "w4a8": 4.5, "w3a8": 3.5}
    assert {name: rows[name]["bits"] for name in bits} == pytest.approx(bits, abs=0.45)
    for figure in ("weight_error", "error"):
        errors = [rows[name][figure] for name in bits]
        assert 0 < errors[0] < 0.003 < errors[1] < 0.02
        assert errors == sorted(errors)
    assert re.findall(r"^(\w+) .* MiB .* GB .*%$", captured.err, re.M) == list(rows)
    assert not re.search(r"\d ms|speed-up", captured.err)


def assert_all_blocks_fused(rows):
    assert [(row["fused_blocks"], row["blocks"]) for row in rows.values()] == [(0, 2)] + [(2, 2)] * 5


def compare(target, dtype):
    lines, workload = [], Workload(Namespace(device=parse_device(target.device), shape="small", dtype=dtype))
    with ck.use_backend(target.backend), torch.inference_mode():
        return demo_speed.compare(workload, lines.append), "\n".join(lines)


@pytest.fixture
def timed_once(monkeypatch):
    monkeypatch.setattr(demo_speed, "median_seconds", lambda call, device, budget_seconds: 1.0)


@pytest.mark.usefixtures("timed_once")
def test_every_block_is_fused(target):
    rows, text = compare(target, "fp32")
    assert_all_blocks_fused(rows)
    if target.device == "cuda" and not target.is_native:
        assert "fused: nothing" in text
        assert "  a CUDA graph" in text
        return
    plain, fused, int8, w4a8, exact, sparse = (row["error"] for row in rows.values())
    assert plain == 0 <= fused < 1e-5 < int8 < 0.02 < w4a8 < 0.15
    assert exact == sparse == int8  # too few tokens for either approximate attention
    sizes = [row["weights_mib"] for row in rows.values()]
    assert sizes == pytest.approx([24, 24, 6, 3.4, 6, 6], abs=0.1)
    assert "accelerate, INT8: 2 of 2 blocks fused" in text
    assert "not fused" not in text
    assert f"Backend: {target.backend}" in text


@pytest.mark.usefixtures("timed_once")
def test_blocks_that_ran_as_before_are_not_counted(target):
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        rows, text = compare(target, "fp32")
    assert [row["fused_blocks"] for row in rows.values()] == [0] * 6
    assert text.count("as before, since there is a hook on all modules") == 5


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["small", "flux"])
def test_a_gpu_shows_times(capsys, shape):
    assert main(["demo", "--shape", shape, "--json"]) == 0
    captured = capsys.readouterr()
    rows = json.loads(captured.out)["rows"]
    assert_all_blocks_fused(rows)
    assert all(row["ms"] > 0 and row["peak_mib"] > 0 for row in rows.values())
    assert rows["accelerate"]["error"] < 0.02
    assert 0 < rows["accelerate, INT8"]["error"] < 0.03
    if shape == "flux":  # long enough for sparse attention
        assert rows["accelerate, INT8, exact"]["error"] < rows["accelerate, INT8, sparse"]["error"] < 0.1
    assert re.findall(r" ms .*x .* MiB .* MiB .*% +(\d) of 2$", captured.err, re.M) == ["0"] + ["2"] * 5
