import ctypes
import importlib
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import comfy_kitchen as ck
from comfy_kitchen.cli.machine import Runtime, mapped_runtimes
from comfy_kitchen.runtime import devices, variants
from comfy_kitchen.runtime.selector import select
from comfy_kitchen.runtime.variants import TorchBuild, find_installed

TOOLKITS = {"cu12": "12.9", "cu13": "13.0", "rocm": "7.0"}
CU12, CU13, ROCM, CPU = (
    TorchBuild("cuda", "12.4"),
    TorchBuild("cuda", "13.0"),
    TorchBuild("hip", "7.1.2"),
    TorchBuild(None, ""),
)


def install(folder, variant, package=None, **changes):
    """A variant whose module is plain Python."""
    home = folder / (package or f"comfy_kitchen_{variant}")
    home.mkdir()
    record = {"variant": variant, "version": ck.__version__, "toolkit": TOOLKITS[variant], "architectures": ["90"]}
    (home / "build.json").write_text(json.dumps(record | changes))
    (home / "__init__.py").touch()
    (home / "_C.py").touch()
    return home


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only place where variants are found."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    packages = (variants.SOURCE_BUILD, *variants.PLUGINS)
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(packages)}
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(packages)]:
        del sys.modules[name]
    sys.modules.update(hidden)


def selected(build, override=""):
    importlib.invalidate_caches()
    return select(build, find_installed(), override)


@pytest.mark.parametrize(
    ("build", "variant", "backend"), [(CU12, "cu12", "cu12"), (CU13, "cu13", "cuda"), (ROCM, "rocm", "hip")]
)
def test_only_the_variant_that_matches_torch_is_imported(site, build, variant, backend):
    for name in TOOLKITS:
        install(site, name)
    selection = selected(build)
    assert (selection.chosen.variant, selection.backend, selection.problems) == (variant, backend, [])
    assert [name for name in TOOLKITS if f"comfy_kitchen_{name}" in sys.modules] == [variant]
    assert len(selection.rejections) == 2


def test_a_source_build_wins_and_a_plugin_stands_in_when_it_is_broken(site):
    install(site, "cu13")
    source_build = install(site, "cu13", variants.SOURCE_BUILD)
    (source_build / "_C.py").write_text("raise ImportError('libcudart.so.13: cannot open')")
    selection = selected(CU13)
    assert selection.chosen.package == "comfy_kitchen_cu13"
    assert "libcudart.so.13" in selection.rejections[variants.SOURCE_BUILD]
    (source_build / "_C.py").write_text("")
    assert selected(CU13).chosen.package == variants.SOURCE_BUILD


@pytest.mark.parametrize(
    ("build", "variant", "changes", "cause"),
    [
        (CU12, "cu13", {}, "built with CUDA 13.0, and torch for CUDA 12.4"),
        (ROCM, "rocm", {"toolkit": "6.2"}, "built with ROCm 6.2, and torch for ROCm 7.1.2"),
        (CU13, "cu13", {"version": "0.2.44+0"}, "version 0.2.44+0"),
        (CU13, "cu13", {"architectures": None}, "build.json is unreadable"),
        (TorchBuild("cuda", "11.8"), "cu12", {}, "No variant serves torch built for CUDA 11.8"),
    ],
)
def test_an_unusable_variant_is_one_problem_with_a_remedy(site, build, variant, changes, cause):
    install(site, variant, **changes)
    selection = selected(build)
    (problem,) = selection.problems
    assert selection.module is None
    assert cause in problem
    assert variants.remedy(build) in problem


# Looks for a DLL where Windows looks for a module's imports, and can let go of it.
NEEDS_HIP = """
import ctypes, weakref
runtime = ctypes.CDLL("amdhip64_7.dll")
release = weakref.finalize(runtime, ctypes.windll.kernel32.FreeLibrary, ctypes.c_void_p(runtime._handle))
"""


@pytest.mark.skipif(sys.platform != "win32", reason="Linux has the rpath")
@pytest.mark.parametrize("folder", ["torch/lib", "_rocm_sdk_core/bin"])
def test_windows_finds_hip_where_torch_keeps_it(site, tmp_path_factory, monkeypatch, folder):
    torchs_site = tmp_path_factory.mktemp("apart from the plugin")
    monkeypatch.setattr(torch, "__file__", str(torchs_site / "torch" / "__init__.py"))
    (install(site, "rocm") / "_C.py").write_text(NEEDS_HIP)
    assert "amdhip64_7.dll" in selected(ROCM).rejections["comfy_kitchen_rocm"]

    runtime = torchs_site / folder / "amdhip64_7.dll"
    runtime.parent.mkdir(parents=True)
    shutil.copy(Path(sys.base_prefix, "python3.dll"), runtime)
    selection = selected(ROCM)
    assert (selection.backend, selection.problems) == ("hip", [])
    assert Runtime(str(runtime), True) in mapped_runtimes()
    selection.module.release()
    with pytest.raises(FileNotFoundError):
        ctypes.CDLL(runtime.name)


def test_nothing_is_wrong_without_a_variant_or_without_gpu_support(site):
    (site / "comfy_kitchen_cu12").mkdir()  # left by an uninstall
    assert selected(CU13).problems == selected(CU13).installed == []
    install(site, "cu13")
    assert (selected(CPU).module, selected(CPU).problems) == (None, [])


@pytest.mark.parametrize(
    ("override", "chosen", "warning"),
    [
        (' "NONE" ', None, None),
        ("Auto", "cu13", None),
        ("CU13\r\n", "cu13", None),
        ("cu12", "cu12", "forces comfy_kitchen_cu12, but it was built with CUDA 12.9"),
        ("rocm", None, "rocm, which is not installed"),
        ("cuda", "cu13", "is ignored: use cu12, cu13, rocm or none"),
    ],
)
def test_the_override(site, override, chosen, warning):
    install(site, "cu12")
    install(site, "cu13")
    selection = selected(CU13, override)
    assert (selection.chosen and selection.chosen.variant) == chosen
    assert [warning in problem for problem in selection.problems] == ([True] if warning else [])


def test_a_gpu_that_the_build_cannot_run_on_is_reported_once(site, monkeypatch):
    def probe(index):
        if index == 1:
            raise RuntimeError("no kernel image")

    install(site, "cu13")
    selection = selected(CU13)
    selection.module = SimpleNamespace(probe=probe)
    monkeypatch.setattr(devices, "selection", selection)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=8, minor=6))
    devices.unsupported_reason.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="built for 90, cannot run on GPU 1.*pip install") as caught:
            reasons = [devices.unsupported_reason(index) for index in (0, 1, 1)]
    finally:
        devices.unsupported_reason.cache_clear()
    assert [bool(reason) for reason in reasons] == [False, True, True]
    assert len(caught) == 1


def test_import_leaves_the_process_alone(python):
    done = python(
        "-Werror::RuntimeWarning",
        "-c",
        """
import os, sys, torch
before = dict(os.environ)
import comfy_kitchen as ck
x = torch.ones(2, 8)
ck.adaln(x, x, x)
assert dict(os.environ) == before and "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
assert {"ascend", "cuda", "eager", "hip", "tilelang", "triton"} <= set(ck.list_backends())
""",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", [[], ["-Werror::RuntimeWarning"]])
def test_a_broken_binary_gives_one_warning_and_the_pytorch_versions(python, tmp_path, flags):
    home = install(tmp_path, "cu12", variants.SOURCE_BUILD)
    (home / "_C.py").rename(home / f"_C{importlib.machinery.EXTENSION_SUFFIXES[-1]}")
    program = """
import torch
torch.version.cuda, torch.version.hip = "12.8", None
import comfy_kitchen as ck
print(ck.quantize_int8_rowwise(torch.ones(1))[0].item(), ck.list_backends()["cuda"]["unavailable_reason"])
"""
    done = python(*flags, "-c", program, path=[tmp_path], COMFY_KITCHEN_VARIANT="")
    assert done.stdout.startswith("127 comfy_kitchen_native is not used: it failed to load"), done.stderr
    assert done.stderr.count("failed to load") == done.stderr.count("pip install") == 1


def test_cu12_stays_on_when_a_client_disables_cuda(python, tmp_path):
    install(tmp_path, "cu12", variants.SOURCE_BUILD)
    program = """
import torch
torch.version.cuda, torch.version.hip = "12.8", None
import comfy_kitchen as ck
choice = lambda: ck.registry.get_capable_backend("adaln")
ck.registry.disable("cuda")
seen = [choice(), ck.backends.cuda._EXT_AVAILABLE]
ck.set_backend_priority(["eager", "cuda"])
with ck.use_backend("cuda"):
    seen.append(choice())
ck.set_backend_priority(["cuda", "eager"])
seen.append(choice())
ck.disable_backend("cu12")
print(*seen, choice())
"""
    done = python("-c", program, path=[tmp_path], COMFY_KITCHEN_VARIANT="")
    assert done.stdout.split() == ["cu12", "True", "cu12", "cu12", "eager"], done.stderr


def test_an_op_that_torch_refuses_still_runs_and_spares_the_others(python):
    program = """
import torch
register = torch.library.register_fake
def refuse_adaln(name, *args, **kwargs):
    if name.endswith("::adaln"):
        raise ValueError("unsupported schema")
    return register(name, *args, **kwargs)
torch.library.register_fake = refuse_adaln
import comfy_kitchen as ck
x = torch.ones(2, 8)
print(ck.adaln(x, x, x).sum().item(), ck.rms_adaln(x.requires_grad_(), x, x).requires_grad)
"""
    done = python("-c", program)
    assert done.stdout.split() == ["16.0", "True"], done.stderr
    assert "adaln could not be registered" in done.stderr
