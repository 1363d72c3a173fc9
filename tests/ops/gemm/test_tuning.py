"""Timing the GEMMs on the card: what competes, when, and that nothing but the time changes."""

import contextlib
import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import transformer
from support.built_tiers import require_tier
from support.targets import as_card, assert_same_bits, planner_on_cpu

import comfy_kitchen as ck
from comfy_kitchen.checks.cases import cases_of
from comfy_kitchen.checks.compare import compare_run
from comfy_kitchen.checks.gemm import EVERY_TILE
from comfy_kitchen.cli import main, tune
from comfy_kitchen.ops.gemm import heuristics, timing, tuning
from comfy_kitchen.ops.gemm.heuristics import Launch
from comfy_kitchen.runtime import devices, tuning_cache
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.tuning_cache import Choice, Problem

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
M, N, K = 200, 1024, 1024
CALLS = tuning.USES_BEFORE_TIMING + 1


def card(arch):
    return devices.describe_nvidia("", arch, arch, True, 46)


def test_what_competes():
    def bindings(name, arch, m):
        launches = heuristics.candidates(name, card(arch), m, 16384, 512)  # too shallow to split
        return list(dict.fromkeys(launch.binding for launch in launches))

    assert bindings("int8", 86, 8) == ["int8_gemv_mma", "int8_gemm_mma"]
    assert bindings("int8", 86, 32) == ["int8_gemm_mma", "int8_gemv_mma"]
    assert bindings("int8", 90, 33) == ["gemm_sm90", "int8_gemm_mma"]
    assert bindings("int8", 70, 33) == ["int8_gemm_simt"]
    assert bindings("float", 90, 33) == ["gemm_sm90"]
    assert bindings("int4", 86, 32) == bindings("int8_by_int4", 86, 33) == []


def test_only_a_clear_gain_replaces_the_estimate():
    estimate, other = Launch("estimate"), Launch("other")
    assert [timing.winner({estimate: 100, other: time}) for time in (120, 99, 90)] == [estimate, estimate, other]


@pytest.mark.parametrize(
    ("family", "gemms"),
    [
        *((family, ["int8"]) for family in ("int8_linear", "prequantized", "mm_int8", "w4a8")),
        ("w4a4", ["int8", "int4"]),
    ],
)
def test_the_first_use_check_starts_every_tile_of_a_model(kernels, family, gemms, monkeypatch):
    def tiles(launches):
        return {(binding, options[:2]) for binding, options in launches}

    monkeypatch.setattr(devices, "device_info", lambda device: card(86))
    require_tier(kernels, "mma")
    started, launch, planner = [], tuning.launch, planner_on_cpu(kernels)
    monkeypatch.setattr(tuning, "launch", lambda *given: (started.append(given[1]), launch(*given)))
    for case in (case for case in cases_of(family, torch.bfloat16, CPU) if EVERY_TILE in case.label):
        for context in case.contexts.values():
            with context():
                OPS[case.op].native(planner, *OPS[case.op].bind(*case.arguments, **case.options))
    for name in gemms:
        for size in [(4608, 9216, 3072), (77, 4096, 10240), (256, 1280, 5120), (32760, 5120, 13824)]:
            assert tiles(heuristics.candidates(name, card(86), *size)) <= tiles(started)


def test_a_fault_of_one_tile_fails_the_case_and_is_named():
    @contextlib.contextmanager
    def adding(error):
        errors.append(error)
        yield

    errors, case = [], next(cases_of("mm_int8", torch.float16, CPU))
    case = replace(case, contexts={name: partial(adding, error) for name, error in (("sound", 0), ("faulty", 1))})
    outcome = compare_run(case, lambda a, b: a.int() @ b.int() + errors[-1], CPU)
    assert (outcome.passed, errors) == (False, [0, 1])
    assert outcome.summary.startswith("with faulty, the error is")


def test_the_command_needs_a_gpu(capsys):
    assert main(["tune", "--device", "cpu"]) == 2
    assert "no GPU" in capsys.readouterr().err


def restart():
    """As a new process."""
    tuning._shared_gemm.cache_clear()
    tuning_cache._cache_for.cache_clear()
    ck.registry.choices.clear()
    tuning.budget.uses.clear()


@pytest.fixture(params=[None, 86])
def tuner(request, monkeypatch, tmp_path):
    """Tuning is on, and the last launch always wins. `timed` and `started` list what happens."""
    if not devices.device_info(GPU).has_mma or devices.device_info(GPU).arch <= (request.param or 0):
        pytest.skip("needs tiles to choose from, and stands in only for older cards")
    seen, time_launches, launch = SimpleNamespace(timed=[], started=[]), timing.time_launches, tuning.launch

    def rigged(kernels, launches, *others):
        times = time_launches(kernels, launches, *others)
        seen.timed.append((launches, tuple(times)))
        assert min(times.values()) > 0
        return {**times, list(times)[-1]: 0.01}

    monkeypatch.setenv("COMFY_KITCHEN_TUNE", "on")
    monkeypatch.setenv("COMFY_KITCHEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "budget", tuning.Budget(60))
    monkeypatch.setattr(timing, "time_launches", rigged)
    monkeypatch.setattr(tuning, "launch", lambda *given: (seen.started.append(given[1]), launch(*given)))
    with as_card(request.param):
        restart()
        yield seen
    restart()


def randn(*shape):
    return torch.randn(shape, device=GPU, dtype=torch.float16)


def layer(name="int8", m=M):
    """A call without arguments. Few rows get a larger weight, or they would not be worth timing."""
    n = N if m > 32 else 4 * N
    x, codes, scale = randn(1, m, K), randn(n, K).mul(30).char(), randn(n).float() / 1000
    bias, residual, gate, weight = randn(n), randn(1, m, n), randn(n), randn(n, K)
    rows, terms = ck.quantize_linear_input(x), (codes, scale, bias, x.dtype)

    def in_place():
        out = residual.clone()
        return ck.int8_linear(x, *terms, residual=out, residual_scale=gate, out=out)

    return {
        "int8": lambda: ck.int8_linear(x, *terms, residual=residual, residual_scale=gate),
        "in place": in_place,
        "prequantized": lambda: ck.int8_linear_prequantized(*rows, *terms),
        "mm_int8": lambda: ck.mm_int8(rows[0].view(m, K), codes.t()),
        "w4a4": lambda: ck.convrot_w4a4_linear(x, codes[:, : K // 2].contiguous(), scale, bias),
        "float": lambda: ck.fp16_linear(x, weight, bias, residual, gate),
    }[name]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "m"),
    [
        *((name, M) for name in ("int8", "in place", "prequantized", "mm_int8", "w4a4", "float")),
        ("int8", 3),
        ("int8", 20),
    ],
)
def test_timing_changes_the_launch_and_no_bit(tuner, name, m):
    if name == "float" and not devices.device_info(GPU).has_wgmma:
        pytest.skip("torch's GEMM serves it")
    call = layer(name, m)
    wanted, state, before = call(), torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(CALLS):
        assert torch.equal(call(), wanted)
    [(launches, agreeing)] = tuner.timed
    assert agreeing == launches
    assert (tuner.started[0], tuner.started[-1]) == (launches[0], launches[-1])
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert torch.cuda.memory_allocated() <= before
    assert torch.cuda.max_memory_allocated() - before < 1.25 * timing.BUFFER_BYTES
    restart()
    assert_same_bits(call(), wanted)
    assert (len(tuner.timed), tuner.started[-1]) == (1, launches[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["writes nothing", "raises"])
def test_a_launch_that_disagrees_does_not_compete(tuner, monkeypatch, fault):
    def faulty(kernels, candidate, *others):
        if candidate != last:
            launch(kernels, candidate, *others)
        elif fault == "raises":
            raise RuntimeError("too many resources requested for launch")

    *sound, last = heuristics.candidates("int8", devices.device_info(GPU), M, N, K)
    launch, call = timing.launch, layer()
    monkeypatch.setattr(timing, "launch", faulty)
    for _ in range(CALLS):
        call()
    assert list(tuner.timed[0][1]) == sound


@pytest.mark.gpu
def test_a_capture_and_explain_time_nothing_and_freeze_nothing(tuner):
    call, x, codes = layer(), randn(M, K), randn(N, K).char()
    wanted = call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [call() for _ in range(CALLS)]
    for _ in range(CALLS):
        ck.explain("int8_linear", x, codes, randn(N).float())
    graph.replay()
    assert_same_bits(captured[-1], wanted)
    assert not tuner.timed
    call()
    assert tuner.started[-1] == tuner.timed[0][0][-1]


@pytest.mark.gpu
@pytest.mark.parametrize("cause", ["setting", "budget", "memory"])
def test_the_estimate_serves_where_timing_may_not_run(tuner, monkeypatch, tmp_path, cause):
    def run_out(*_):
        raise torch.OutOfMemoryError("full")

    if cause == "setting":
        monkeypatch.setenv("COMFY_KITCHEN_TUNE", "off")
    elif cause == "budget":
        tuning.budget.seconds = 0
    else:
        monkeypatch.setattr(timing, "time_launches", run_out)
    call = layer()
    for _ in range(CALLS):
        call()
    assert (len(set(tuner.started)), tuner.timed, list(tmp_path.iterdir())) == (1, [], [])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["int8_gemm_mma 7 7", "int8_gemv_mma", "probe", "unwritable"])
def test_a_stale_or_unwritable_cache_does_no_harm(tuner, tmp_path, fault):
    if fault == "unwritable":
        (tmp_path / "cache").touch()
    else:
        tuning_cache.cache_of(GPU).add(Choice(Problem("int8", M, N, K), fault, {fault: 1.0}))
    restart()
    call = layer()
    assert all(map(call().equal, [call() for _ in range(CALLS)]))
    assert tuner.started[-1] == tuner.timed[0][0][-1]


@pytest.mark.gpu
def test_the_command_times_what_was_used_and_bench_reports_it(tuner, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(tune, "_SECONDS_EACH", 0)
    for problem in [("int8", 77, N, K), ("int8", 77, N, 7), ("gone", 77, N, K), ("int8", 1 << 27, N, 1 << 20)]:
        tuning_cache.cache_of(GPU).add(Choice(Problem(*problem), "old", {"old": 1.0}))
    assert main(["tune", "--shape", "small"]) == 0
    assert str(tmp_path) in capsys.readouterr().out
    restart()
    assert main(["bench", "--shape", "small", "-k", "rms_adaln", "--json"]) == 0
    report = json.loads(text := capsys.readouterr().out)
    sizes = {(row["m"], row["n"], row["k"]) for row in report["tuned"] if row["launch"] != "old"}
    assert sizes == {(77, N, K), (256, 1536, 512), (256, 512, 512), (256, 2048, 512), (256, 512, 2048)}
    assert (report["gpu"], report["variant"]) == (torch.cuda.get_device_name(0), selection.chosen.variant)
    assert report["driver"][0].isdigit()
    assert tmp_path.name not in text


@pytest.mark.gpu
@pytest.mark.parametrize("uses", [1, tuning.USES_BEFORE_TIMING])
@torch.no_grad()
def test_an_accelerated_model_is_tuned_and_gives_the_same_bits(tuner, monkeypatch, uses):
    def run(tune):
        monkeypatch.setenv("COMFY_KITCHEN_TUNE", tune)
        restart()
        torch.manual_seed(0)
        model = transformer.twins(GPU, torch.float16, "int8", cuda_graphs=True)[1]
        given = transformer.inputs(GPU, torch.float16)
        return torch.stack([model(*given) for _ in range(6)]), transformer.reasons(model)

    monkeypatch.setattr(tuning, "_MIN_PRODUCTS", 0)
    monkeypatch.setattr(tuning, "USES_BEFORE_TIMING", uses)
    (wanted, _), (got, reasons) = run("off"), run("on")
    assert_same_bits(got, wanted)
    assert tuner.timed
    assert not any(reasons)
