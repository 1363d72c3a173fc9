"""`comfy-kitchen check`, and the check that a family of kernels gets at its first use."""

import functools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support.targets import GPU_BACKEND, as_card, plans_without_gpu, sample_arguments

import comfy_kitchen as ck
from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.checks.compare import compare, difference
from comfy_kitchen.cli import main
from comfy_kitchen.runtime import devices, self_check
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection

CPU, FIRST, SECOND = torch.device("cpu"), torch.device("cuda", 0), torch.device("cuda", 1)
HOPPER, RTX = (devices.describe_nvidia("", arch, arch, True, 1) for arch in (90, 86))
RADEON = devices.describe_amd("gfx1100", (11, 0), 1)
reason_against = functools.partial(self_check.unsupported_reason, selection.backend)


@pytest.mark.parametrize("arch", [75, 86, 90])
@pytest.mark.parametrize("family", ["int8_linear", "prequantized", "mm_int8", "w4a4"])
def test_each_forced_launch_reaches_a_binding(kernels, arch, family):
    if not hasattr(kernels, "gemm_sm90" if arch == 90 else "int8_gemm_mma"):
        pytest.skip("not built for that card")
    with as_card(arch), pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "device_info", lambda _: devices.describe_nvidia("", arch, arch, True, 132))
        forced = [(case, each) for case in cases_of(family, torch.float16, CPU) for each in case.contexts.values()]
        assert forced
        for case, context in forced:
            with context():
                assert plans_without_gpu(kernels, case.op, *case.arguments, **case.options)


def test_every_native_op_has_a_case_in_its_family():
    covered = {(family, case.op) for family in FAMILIES for case in cases_of(family, torch.float16, CPU)}
    missing = {(op.family, name) for name, op in OPS.items() if op.native} ^ covered
    assert {family for family, _ in missing} <= (set() if hasattr(torch, "float8_e8m0fnu") else {"mxfp8"})


def test_what_counts_as_a_difference():
    want = torch.randn(100, 100)
    assert difference(want.clone(), want) == difference(0 * want, 0 * want) == 0
    assert difference(want * 1.01, want) == pytest.approx(0.01, rel=1e-3)
    for bad in (math.nan, math.inf, 9.0):
        assert difference(want.clone().index_put_((torch.tensor(3),) * 2, torch.tensor(bad)), want) > 0.2
    assert difference(want.half(), want) == difference(want[1:], want) == math.inf
    assert difference(torch.arange(8).char().clamp_min(2), torch.arange(8).char()) == 0.25


def test_an_error_fails_a_case_but_a_lack_of_memory_is_raised():
    def module_raising(message):
        def binding(*_):
            raise RuntimeError(message)

        return SimpleNamespace(plan=lambda *_: ("simt", "vector"), adaln=binding)

    case = next(cases_of("norm", torch.float16, CPU))
    outcome = compare(case, module_raising("no kernel image\nmore"), CPU)
    assert (outcome.passed, outcome.summary) == (False, "RuntimeError: no kernel image")
    with pytest.raises(torch.OutOfMemoryError):
        compare(case, module_raising("launching a kernel: out of memory"), CPU)


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setenv("COMFY_KITCHEN_SELF_CHECK", "auto")
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(ck.registry, "choices", {})


@pytest.fixture
def machine(first_use, monkeypatch):
    """Two simulated GPUs. `faults` has what their checks find, and `asked` lists those."""
    machine = SimpleNamespace(infos=[RTX, RADEON], faults={}, asked=[])

    def find_fault(backend, family, device):
        machine.asked.append((family, device.index))
        fault = machine.faults.get((family, device.index))
        return fault() if callable(fault) else fault

    monkeypatch.setattr(self_check, "find_fault", find_fault)
    monkeypatch.setattr(devices, "device_info", lambda device: machine.infos[device.index])
    return machine


def test_a_fault_warns_once_and_stops_one_family_on_one_gpu(machine):
    machine.faults["rope", 1] = "noise"
    message = r"rope kernels failed .* GPU 1 \(noise\).*comfy-kitchen check"
    with pytest.warns(RuntimeWarning, match=message) as caught, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: reason_against("rope", SECOND), range(8)))
    assert len(caught) == 1
    assert [reason_against(*key) for key in [("rope", FIRST), ("norm", SECOND)] * 2] == [None] * 4
    assert machine.asked == [("rope", 1), ("rope", 0), ("norm", 1)]


@pytest.mark.parametrize(
    ("info", "platform", "typed", "is_checked"),
    [
        (HOPPER, "linux", "", False),
        (HOPPER, "win32", "", True),
        (HOPPER, "linux", ' "ON" ', True),
        (RTX, "linux", "Auto\r\n", True),
        (RADEON, "linux", "", True),
        (RTX, "win32", "0 ", False),
    ],
)
def test_only_what_the_project_has_run_goes_unchecked(monkeypatch, info, platform, typed, is_checked):
    monkeypatch.setenv("COMFY_KITCHEN_SELF_CHECK", typed)
    monkeypatch.setattr(self_check, "sys", SimpleNamespace(platform=platform))
    assert self_check.needs_check(selection.backend, info) is is_checked
    assert self_check.needs_check("another", info) is (typed != "0 ")


def test_a_setting_that_makes_no_sense_is_named_and_ignored(monkeypatch):
    monkeypatch.setenv("COMFY_KITCHEN_SELF_CHECK", "maybe")
    with pytest.warns(RuntimeWarning, match="COMFY_KITCHEN_SELF_CHECK"):
        assert self_check.needs_check(selection.backend, RTX)


def test_a_lack_of_memory_settles_nothing(machine):
    def run_out():
        raise torch.OutOfMemoryError("full")

    machine.faults["norm", 0] = run_out
    with pytest.raises(torch.OutOfMemoryError):
        reason_against("norm", FIRST)
    machine.faults.clear()
    assert reason_against("norm", FIRST) is None
    assert len(machine.asked) == 2


def test_a_check_has_none_of_the_callers_state_and_starts_no_other(machine):
    def look():
        assert reason_against("fp8", FIRST) is None
        seen.append((torch.is_autocast_enabled("cpu"), torch.empty(1).device))

    seen, machine.faults["norm", 0] = [], look
    with torch.autocast("cpu"), torch.device("meta"):
        assert reason_against("norm", FIRST) is None
    assert seen == [(False, CPU)]
    assert machine.asked == [("norm", 0)]


def test_cases_leave_torchs_generator_and_ignore_its_default_dtype():
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        cases = [case for family in FAMILIES for case in cases_of(family, torch.bfloat16, CPU)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
    assert not [case.name for case in cases for x in case.arguments if torch.is_tensor(x) and x.dtype == torch.float64]


def test_without_a_gpu_nothing_is_called_checked(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 2
    assert "no GPU to check" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, 70, 86])
def test_this_gpu_passes(arch, capsys):
    if arch and devices.device_info(FIRST).arch <= arch:
        pytest.skip("a card stands in only for older ones")
    with as_card(arch):
        status = main(["check", "--device", "cuda:0"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert torch.cuda.get_device_name(0) in output
    assert all(f"| {name}" in output for name, op in OPS.items() if op.native and op.family != "mxfp8")


@pytest.fixture
def checked_gpu(first_use, monkeypatch):
    monkeypatch.setenv("COMFY_KITCHEN_SELF_CHECK", "on")


@pytest.fixture
def wrong_adaln(checked_gpu, monkeypatch):
    """The kernel gets its scale and its shift the wrong way round."""
    right = selection.module.adaln
    monkeypatch.setattr(selection.module, "adaln", lambda x, scale, shift, *rest: right(x, shift, scale, *rest))


@pytest.mark.gpu
def test_a_wrong_kernel_never_serves_a_call(wrong_adaln, capsys):
    arguments = sample_arguments("adaln", "cuda")
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with pytest.warns(RuntimeWarning, match="norm kernels failed their check"), torch.autocast("cuda"):
        ck.adaln(*arguments)
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(ck.adaln(*arguments), ck.adaln(*arguments, backend="eager"))
        assert "adaln, width 64" in ck.explain("rms_adaln", *arguments).declined[GPU_BACKEND]
        assert ck.explain("rms_rope", *sample_arguments("rms_rope", "cuda")).backend == GPU_BACKEND
    assert main(["check"]) == 1
    assert "**FAILED**" in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| adaln"))


@pytest.mark.gpu
def test_a_check_waits_until_a_capture_is_over(wrong_adaln):
    arguments = sample_arguments("adaln", "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ck.adaln(*arguments)
    with pytest.warns(RuntimeWarning, match="norm kernels"):
        assert torch.equal(ck.adaln(*arguments), ck.adaln(*arguments, backend="eager"))


@pytest.mark.gpu
def test_a_probe_is_true_only_if_the_kernels_run(checked_gpu, registry, monkeypatch):
    registry.disable("triton")
    assert ck.int8_attention_is_available()
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(selection.module, "quantize_keys", lambda codes, meta, *_: (codes.zero_(), meta.zero_()))
    with pytest.warns(RuntimeWarning, match="attention kernels"):
        assert not ck.int8_attention_is_available()
    assert not ck.sol_attn_is_available()
