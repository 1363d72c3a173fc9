"""The files that describe a release agree with the manifest, and their own tools accept them."""

import json
import re
import shutil
import sys

import pytest
from building import MANIFEST, ROOT, VERSION, refusal, succeed

BUILD_WHEELS = [sys.executable, ROOT / "packaging" / "build_wheels.py"]


def test_every_variant_has_a_plugin_project_and_an_extra():
    projects = {path.parent.name: path.read_text() for path in ROOT.glob("packaging/*/pyproject.toml")}
    assert set(projects) == set(MANIFEST)
    for variant, text in projects.items():
        assert f'name = "comfy-kitchen-{variant}"' in text
        assert f'CK_PACKAGE = "comfy_kitchen_{variant}"' in text
        assert f'{variant} = ["comfy-kitchen-{variant}==' in (ROOT / "pyproject.toml").read_text()


def test_the_recipe_builds_every_cuda_variant():
    listed = re.search(r"ck_variant:\n((?:  - .*\n)+)", (ROOT / "recipe" / "conda_build_config.yaml").read_text())
    assert re.findall(r"\w+", listed[1]) == [name for name, entry in MANIFEST.items() if entry["platform"] == "cuda"]


def test_the_workflow_matrix_covers_every_variant_and_system():
    matrix = json.loads(succeed(sys.executable, ROOT / "packaging" / "matrix.py"))["include"]
    runners = {(job["variant"], job["system"]): job["runner"] for job in matrix}
    assert set(runners) == {(name, system) for name, entry in MANIFEST.items() for system in entry["systems"]}
    assert runners["cu13", "linux-aarch64"].endswith("-arm")
    assert runners["cu12", "windows-amd64"].startswith("windows")


def test_an_unknown_variant_is_refused_before_anything_is_fetched(tmp_path):
    output = refusal(*BUILD_WHEELS, "front,CU11", COMFY_KITCHEN_TOOLCHAINS=tmp_path)
    assert "'cu11' is not a variant; choose from cu12, cu13, rocm" in output
    assert not list(tmp_path.iterdir())


def test_fetching_without_an_installer_says_what_is_missing(tmp_path):
    script = ROOT / "packaging" / "toolchains.py"
    output = refusal(sys.executable, script, "cu13", PATH=tmp_path, COMFY_KITCHEN_TOOLCHAINS=tmp_path)
    assert "takes micromamba, mamba or conda" in output


@pytest.fixture
def nix(tree, tmp_path):
    """Runs a nix command on a copy of the flake, with the stub in place of nixpkgs."""
    if not shutil.which("nix"):
        pytest.skip("needs nix")
    flake = tree.rename(tmp_path / "flake")
    for name in ("flake.nix", "flake.lock"):
        shutil.copy(ROOT / name, flake)
    stub = shutil.copytree(ROOT / "tests" / "packaging" / "nixpkgs_stub", tmp_path / "nixpkgs")
    (tmp_path / "registry.json").write_text('{"version": 2, "flakes": []}')
    program = ["nix", "--extra-experimental-features", "nix-command flakes", "--offline", "--store", tmp_path / "store"]
    program += ["--option", "flake-registry", tmp_path / "registry.json"]

    def run(*words, stubbed=True):
        override = ["--override-input", "nixpkgs", f"path:{stub}"] if stubbed else ["--no-update-lock-file"]
        return succeed(*program, *words, *override, cwd=flake, XDG_CACHE_HOME=tmp_path / "cache")

    return run


def test_the_flake_evaluates_and_its_lock_fits(nix):
    assert "github:NixOS/nixpkgs/" in nix("flake", "metadata", stubbed=False)
    nix("flake", "check", "--no-build")

    def settings(output):
        summary = "builtins.mapAttrs (_: builtins.mapAttrs (_: it: it.env // { version = it.version or null; }))"
        return json.loads(nix("eval", "--json", f".#{output}", "--apply", summary).splitlines()[-1])

    packages, shells = settings("packages"), settings("devShells")
    for outputs in (packages, shells):
        assert set(outputs["x86_64-linux"]) == {"default", "cpu", *MANIFEST}
        assert set(outputs["aarch64-linux"]) == {"default", "cpu", "cu12", "cu13"}
        x86 = outputs["x86_64-linux"]
        assert x86["cu12"]["CUDACXX"].endswith("cuda_nvcc-12/bin/nvcc")
        assert x86["cu13"]["CUDACXX"].endswith("cuda_nvcc-13/bin/nvcc")
        assert [x86[name]["COMFY_KITCHEN_BUILD"] for name in ("cpu", "cu13", "rocm")] == ["none", "cuda", "rocm"]
    assert packages["x86_64-linux"]["cpu"]["version"] == VERSION
