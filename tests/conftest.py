import importlib
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import GPU_BACKEND, Target, as_card

import comfy_kitchen as ck
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.selector import selection

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-native", action="store_true", help="fail, not skip, if no native module is installed")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if not GPU_BACKEND:
            (pytest.fail if item.config.getoption("require_native") else pytest.skip)(selection.why_not_loaded())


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


@pytest.fixture(params=[*TARGETS, pytest.param(86, id="native-86", marks=pytest.mark.gpu)])
def tiered(request):
    """As `target`, for the ops that need matrix units. Hopper also runs the kernels that RTX cards get."""
    if request.param != 86:
        if request.param.is_native and not ck.int8_attention_is_available():
            pytest.skip("this card has no matrix kernels")
        yield request.param
        return
    if devices.card(torch.device("cuda", 0)).tier != "sm90":
        pytest.skip("the native target is that tier already")
    with as_card(86):
        yield Target("cuda", GPU_BACKEND)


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
def python(tmp_path):
    """Runs Python in a fresh process that imports the same comfy_kitchen as the tests."""

    def run(*arguments, path=(), **environment):
        folders = [*map(str, path), os.path.dirname(os.path.dirname(ck.__file__)), os.environ.get("PYTHONPATH", "")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **environment}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run
