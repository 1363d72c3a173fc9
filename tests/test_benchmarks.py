"""The page's figures are those of benchmarks/results/, and the scripts can run on upstream."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(path for path in (ROOT / "benchmarks").glob("*.py") if path.name != "tiles.py")
STEP = {"ms": 100.0, "error": 0.012, "working_mib": 1000, "warm_up_s": 2.0, "new_prompt_s": -0.01}


def python_in(root, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True, check=False)


def report(root, *options):
    return python_in(root, "-m", "benchmarks.report", *options)


@pytest.fixture
def tree(tmp_path):
    for name in ("benchmarks", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def drop_in(tree, name, **figures):
    (tree / "benchmarks" / "results" / f"{name}.json").write_text(json.dumps({"gpu": "Card", **figures}))


def test_the_tables_and_plots_are_those_of_the_results():
    done = report(ROOT, "--check")
    assert done.returncode == 0, done.stderr


def test_new_results_are_stale_until_one_command_shows_them(tree):
    rows = json.loads((tree / "benchmarks" / "results" / "measure.json").read_text())["us"]
    for name, us in {"measure": 10, "measure-arch86": 20, "measure-upstream": 30}.items():
        drop_in(tree, name, us=dict.fromkeys(rows, us), copy_bytes_per_second=1e12)
    drop_in(tree, "step", rows={"flux/int8": STEP}, options={"memory": "resident", "lora": False, "node": True})
    drop_in(tree, "step-upstream", rows={"flux/int8": STEP | {"ms": 190.0}})
    drop_in(tree, "shapes", us={"attention/sdxl": 50, "attention/sdxl/cudnn": 75})
    drop_in(tree, "shapes-upstream", us={"attention/sdxl": 100})
    sweep = {f"{head_dim}/{name}/512": us for head_dim in (64, 128) for name, us in (("cuDNN", 4), ("ours", 2))}
    drop_in(tree, "attention_sweep", us=sweep, error=dict.fromkeys(sweep, 0.01))

    assert "Stale: performance.md, performance.svg, attention.svg." in report(tree, "--check").stderr
    assert [report(tree).returncode, report(tree, "--check").returncode] == [0, 0]
    page = (tree / "docs" / "performance.md").read_text("utf-8")
    assert "| INT8 | 10.0 | 3.00x | 10.0 | 3.00x |" in page
    assert "| INT8, with the kernels of an RTX 30 | 20.0 | 1.50x | 20.0 | 1.50x |" in page
    assert "| torch's, in bfloat16 | 10.0 | | 10.0 | |" in page
    assert "With `--node`; upstream with no options:" in page
    assert "| flux, int8 | 100 (190) | 1.90x | 1.2% (1.2%) | 1,000 (1,000) | 2.0 (2.0) | 0.0 (0.0) |" in page
    assert "| attention, sdxl | 50.0 | 2.00x | 1.50x cudnn |" in page


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("measure-upstream", "different GPUs"), ("mesure", "nothing shows mesure.json"), ("demo-wan", "has no rows")],
)
def test_results_that_do_not_fit_are_refused(tree, name, complaint):
    drop_in(tree, name)
    done = report(tree)
    assert done.returncode == 1
    assert complaint in done.stderr


@pytest.mark.parametrize(("ours", "status"), [(100.0, 0), (130.0, 1)])
def test_a_missed_target_fails(tmp_path, ours, status):
    for name, ms in {"ours": ours, "upstream": 200.0}.items():
        rows = dict.fromkeys(["flux/int8", "qwen/int8", "flux/bf16", "qwen/bf16"], STEP | {"ms": ms})
        (tmp_path / name).write_text(json.dumps({"gpu": "Card", "rows": rows}))
    done = python_in(tmp_path, ROOT / "benchmarks" / "targets.py", "ours", "upstream", "step_dynamic")
    assert (done.returncode, done.stdout.count("MISS")) == (status, 2 * status)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_scripts_import_only_what_upstream_has(script):
    nodes = list(ast.walk(ast.parse(script.read_text("utf-8"))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name for name in modules if name.startswith("comfy_kitchen.")} <= {"comfy_kitchen.tensor"}


def test_scripts_can_be_imported(python):
    """But for step.py, which needs ComfyUI."""
    names = [path.stem for path in (ROOT / "benchmarks").glob("*.py") if path.name != "step.py"]
    done = python("-c", f"import {', '.join(names)}", path=[ROOT / "benchmarks"])
    assert done.returncode == 0, done.stderr
