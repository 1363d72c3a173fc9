"""A call that fails at any allocation, copy or launch leaks nothing, harms no argument, and can be made again."""

import contextlib
import gc
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from support.weights import (
    DEVICES,
    FORMAT_OPS,
    ONE_PER_LAYOUT,
    assert_same_results,
    make_weight,
    op_call,
    parts_of,
    quantize,
    tensors_in,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import comfy_kitchen as ck
from comfy_kitchen.runtime import dispatch
from comfy_kitchen.runtime.selector import selection

PACKAGE = os.path.dirname(ck.__file__)
MIB = 2**20
# device: failing cycles for each step, and the shape of a weight. On a GPU that is 64 MiB of bfloat16.
SIZES = {"cpu": (1, (128, 256)), "cuda": (8, (4096, 8192))}


class Injected(torch.OutOfMemoryError):
    pass


class Steps(TorchDispatchMode):
    """Counts every torch op that is not a view and every native launch, and makes step number `failing` raise."""

    active = None

    def __init__(self, failing=None):
        super().__init__()
        self.failing, self.count, self.first_at, self.storages = failing, 0, {}, []

    def step(self, name):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        caller = frame and frame.f_back
        self.first_at.setdefault((name, frame and (frame.f_code, frame.f_lasti, caller.f_lasti)), self.count)
        self.count += 1
        if self.count - 1 == self.failing:
            raise Injected(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if not func.is_view:
            self.step(str(func))
        result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in func._schema.returns):
            self.storages += [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_in(result)]
        return result

    def run(self, call):
        """Whether the call came through, which after a failure needs a fallback."""
        Steps.active = self
        try:
            with self, contextlib.suppress(Injected):
                call()
                return True
            return False
        finally:
            Steps.active = None

    @property
    def survivors(self):
        return sum(not storage.expired() for storage in self.storages)


@pytest.fixture(autouse=True)
def _visible_steps(monkeypatch):
    def counted(name, binding):
        def launch(*arguments):
            if Steps.active:
                Steps.active.step(f"launch {name}")
            return binding(*arguments)

        return launch

    # Under a dispatch mode an op would hide its steps behind the custom-op boundary.
    monkeypatch.setattr(dispatch, "has_dispatch_mode", lambda: 0)
    for name, binding in list(vars(selection.module).items()) if selection.module else []:
        if callable(binding) and name[0] != "_" and name not in ("plan", "probe", "imitate"):
            monkeypatch.setattr(selection.module, name, counted(name, binding))
    # Memory must come back at once, not whenever a collection finds a cycle.
    gc.disable()
    yield
    gc.enable()


def gpu_memory():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]


def run_cycles(call, step_numbers, cycles):
    for number in step_numbers:
        for _ in range(cycles):
            steps = Steps(number)
            came_through = steps.run(call)
            assert came_through if number is None else steps.count > number
            assert steps.survivors == 0, f"tensors outlive a failure at step {number}"


def check_failures(call, sources, device, every_step=False):
    """Fails the first step from each place in the code, or else every step. Returns the steps of a success."""
    saved, wanted, control = tuple(source.clone() for source in sources), call(), Steps()
    assert control.run(call)
    numbers = [None, *(range(control.count) if every_step else control.first_at.values())]
    cycles = SIZES[device][0]
    if device == "cpu":
        run_cycles(call, numbers, cycles)
    else:
        # Another process can move the driver's figure once. A leak moves it every time.
        for _ in range(3):
            allocated, free = gpu_memory()
            run_cycles(call, numbers, cycles)
            allocated_after, free_after = gpu_memory()
            assert allocated_after == allocated
            if free_after == free:
                break
        assert free_after == free
    assert_same_results(tuple(sources), saved)
    assert_same_results(call(), wanted)
    return control


@pytest.mark.parametrize("device", DEVICES)
def test_the_check_finds_a_leak_and_a_harmed_source(device):
    kept, source = [], torch.zeros(16, device=device)

    def leaks():
        kept.append(source + 1)
        source + 2
        kept.pop()

    def harms():
        source.add_(1)
        source.sub_(1)

    with pytest.raises(AssertionError, match="outlive"):
        check_failures(leaks, [source], device, every_step=True)
    with pytest.raises(AssertionError):
        check_failures(harms, [source], device, every_step=True)


@pytest.mark.parametrize("kind", ONE_PER_LAYOUT)
@pytest.mark.parametrize(
    ("origin", "destination"),
    [("cpu", "cpu"), *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in [("cpu", "cuda"), ("cuda", "cpu")])],
)
def test_each_copy_of_a_transfer(kind, origin, destination):
    device = "cuda" if "cuda" in (origin, destination) else "cpu"
    columns = 8192 if kind in ("fp8", "mxfp8", "int8_convrot") else 16384
    weight = make_weight(kind, device, (8192, columns) if device == "cuda" else (128, 256)).to(origin)
    assert device == "cpu" or weight.nbytes == 64 * MIB
    steps = check_failures(lambda: weight.to(destination, copy=True), [weight], device, every_step=True)
    assert steps.count == len(parts_of(weight))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMAT_OPS)
def test_each_step_of_an_op(device, name):
    function, arguments = op_call(name, device, SIZES[device][1])

    def call():
        # The random bytes may be consumed.
        return function(arguments[0], arguments[1].clone()) if name.startswith("stochastic") else function(*arguments)

    steps = check_failures(call, tensors_in(arguments), device)
    assert steps.count
    if ck.explain(name, *arguments).kernel:
        assert any(step.startswith("launch") for step, _ in steps.first_at)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_each_step_of_a_layer_that_quantizes_its_input(device, kind):
    weight = make_weight(kind, device, SIZES[device][1])
    x = torch.randn(weight.shape, device=device, dtype=weight.dtype)
    assert check_failures(lambda: F.linear(quantize(x, kind), weight), [x, weight], device).count > 3


@pytest.mark.parametrize("device", DEVICES)
def test_each_step_of_attention(device):
    x = torch.randn(1, 300, 2, 64, device=device, dtype=torch.bfloat16)
    assert check_failures(lambda: ck.int8_attention(*[x.transpose(1, 2)] * 3, precision="int8"), [x], device).count > 3
    assert check_failures(lambda: ck.sol_attn(x, x, x, token_aug=64), [x], device).count > 3


@pytest.mark.parametrize("device", DEVICES)
def test_each_step_of_memmove(device):
    source = torch.randn(SIZES[device][1], device=device, dtype=torch.bfloat16)
    target = torch.zeros_like(source)
    assert check_failures(lambda: ck.memmove(target, source), [source], device, every_step=True).count
    assert torch.equal(target, source)
