import contextlib
import functools
import importlib
import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import emulation
from support.targets import GPU_BACKEND, Target, as_card

import comfy_kitchen as ck
from comfy_kitchen.runtime import devices, triton_backend
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection

# They change the library's state for good, so they run only where they are named.
collect_ignore = ["integrations/comfyui"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A wrong kernel must fail its test, not be replaced. tests/runtime/test_checks.py turns this on.
os.environ["COMFY_KITCHEN_SELF_CHECK"] = "off"
# Which kernel serves a test must not depend on a clock, and no test touches the user's cache.
os.environ["COMFY_KITCHEN_TUNE"] = os.environ["COMFY_KITCHEN_CACHE"] = "off"


NO_GPU = "needs a GPU"


def _why_gpu_cases_cannot_run():
    if not torch.cuda.is_available():
        return NO_GPU
    return None if GPU_BACKEND else selection.why_not_loaded()


def pytest_addoption(parser):
    parser.addoption("--require-native", action="store_true", help="fail, not skip, if no native module is installed")
    parser.addoption("--require-gpu", action="store_true", help="fail at once without a GPU and a loaded variant")


def pytest_configure(config):
    if config.getoption("require_gpu") and (reason := _why_gpu_cases_cannot_run()):
        raise pytest.UsageError(f"--require-gpu: {reason}")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # threads of subprocesses would spin while they wait for a core


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests of leaks and of huge tensors need the GPU to themselves."""
    return 0 if torch.cuda.is_available() else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_gpu_cases_cannot_run()):
        (pytest.fail if reason != NO_GPU and item.config.getoption("require_native") else pytest.skip)(reason)


def pytest_terminal_summary(terminalreporter):
    reason = _why_gpu_cases_cannot_run()
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(report.longrepr[2] == f"Skipped: {reason}" for report in skipped):
        lacking = "a GPU" if reason == NO_GPU else "a loaded variant"
        terminalreporter.write_line(
            f"Skipped for lack of {lacking}: {count:,} cases. See `make test-gpu`.", yellow=True
        )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


TARGETS = [
    pytest.param(Target("cpu", "eager"), id="cpu"),
    pytest.param(Target("cuda", "eager"), id="gpu-eager", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", GPU_BACKEND), id="native", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    """One list of cases runs on every device and backend."""
    return request.param


@pytest.fixture(scope="session")
def emulated():
    """Gives the extension module of an emulated AMD card, by name."""
    if sys.platform != "linux" or not shutil.which("g++") or not emulation.PYTHON_HEADER.exists():
        pytest.skip("needs Linux, g++ and Python's headers")
    folder = emulation.built()
    return functools.cache(functools.partial(emulation.Emulated, folder))


NATIVE_TIERS = [
    TARGETS[-1],
    *(pytest.param(arch, id=f"native-{arch}", marks=pytest.mark.gpu) for arch in (70, 86)),
]


@contextlib.contextmanager
def _on_tier(tier):
    if isinstance(tier, Target):
        yield tier
    elif devices.device_info(torch.device("cuda", 0)).tier != "sm90":
        pytest.skip("only Hopper stands in for other cards")
    else:
        with as_card(tier):
            yield Target("cuda", GPU_BACKEND)


@pytest.fixture(params=NATIVE_TIERS)
def native_tier(request):
    """The GPU's own kernels, and on Hopper also those that other cards get."""
    with _on_tier(request.param) as target:
        yield target


TIERS = [*TARGETS[:-1], *NATIVE_TIERS, pytest.param("RDNA3", id="emulated")]


@contextlib.contextmanager
def _on_any_tier(tier, request, monkeypatch):
    if tier in emulation.CARDS:
        emulation.register("emulated", request.getfixturevalue("emulated")(tier), monkeypatch)
    with _on_tier(Target("cpu", "emulated") if tier in emulation.CARDS else tier) as target:
        yield target


def _emulate_rtx(monkeypatch):
    monkeypatch.setattr(devices, "device_info", lambda device: devices.describe_nvidia("", 86, 86, False, 4))


@pytest.fixture(params=TIERS)
def tiered(request, registry, monkeypatch):
    """Every target, every tier, and an emulated AMD card."""
    with _on_any_tier(request.param, request, monkeypatch) as target:
        yield target


@pytest.fixture
def ops(tiered, monkeypatch):
    """`tiered`, where the emulator counts as a small RTX card, for the kernels of that tier which it can run."""
    if tiered.backend == "emulated":
        _emulate_rtx(monkeypatch)
    return tiered


@pytest.fixture(params=[*TIERS, "emulated-rtx"])
def any_card(request, registry, monkeypatch):
    """The emulator as both, for dense attention."""
    if is_rtx := request.param == "emulated-rtx":
        _emulate_rtx(monkeypatch)
    with _on_any_tier("RDNA3" if is_rtx else request.param, request, monkeypatch) as target:
        yield target


@pytest.fixture(scope="session")
def kernels(request):
    """The extension module, also where the selector passes it over because torch has no GPU support."""
    if selection.module:
        return selection.module
    if selection.installed:
        return importlib.import_module(f"{selection.installed[0].package}._C")
    return (pytest.fail if request.config.getoption("require_native") else pytest.skip)("no native module is installed")


@pytest.fixture
def registry():
    """The process-wide registry, put back as it was afterwards."""
    saved = {name: value.copy() for name, value in vars(ck.registry).items() if hasattr(value, "copy")}
    yield ck.registry
    vars(ck.registry).update(saved, choices={})


@pytest.fixture
def triton(registry, monkeypatch):
    """Triton's kernels on the GPU, or else in its interpreter. A call reaches them by name or in `use_backend`."""
    pytest.importorskip("triton", minversion="3.6")  # the support uses its internals
    from support.triton_kernels import interpreted

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in triton_backend.DECLARED:
        monkeypatch.setattr(OPS[name], "implementations", dict(OPS[name].implementations))
    triton_backend.offer({device})
    registry.attach_module("triton", None)  # its functions are those of the import
    registry.set_priority([name for name in registry.selection_state()[0] if name != "triton"])
    with interpreted() if device == "cpu" else contextlib.nullcontext():
        yield Target(device, "triton")
    launchers = {name: OPS[name].implementations["triton"].run for name in triton_backend.DECLARED}
    assert not {name: run.failures for name, run in launchers.items() if run.failures}, "another backend stood in"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a fresh process that imports the same comfy_kitchen as the tests."""

    def run(*arguments, path=(), **environment):
        folders = [*map(str, path), os.path.dirname(os.path.dirname(ck.__file__)), os.environ.get("PYTHONPATH", "")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **environment}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run
