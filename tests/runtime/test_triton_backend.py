"""What surrounds Triton's kernels, with a launcher of this file in place of the library's."""

import logging
from types import SimpleNamespace

import pytest
import torch
from support.targets import as_replayed, sample_arguments

import comfy_kitchen as ck
from comfy_kitchen.cli import check, doctor, main
from comfy_kitchen.fusion import steps
from comfy_kitchen.integrations.comfyui.accelerate import _Patch
from comfy_kitchen.runtime import devices, self_check, triton_backend, triton_support
from comfy_kitchen.runtime.op import OPS

jit = pytest.importorskip("triton", minversion="3.6").jit
tl = pytest.importorskip("triton.language")
JITFunction = pytest.importorskip("triton.runtime.jit").JITFunction
triton_kernels = pytest.importorskip("support.triton_kernels")

GPU = torch.device("cuda", 0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def nvidia(arch):
    """Without the native module."""
    return devices.describe_nvidia("", arch, 0, False, 1)


@jit
def _copy(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < count), at < count)


def through_a_kernel(name):
    def launch(*arguments, out=None):
        x = OPS[name].implementations["eager"].run(*arguments).contiguous()
        y = torch.empty_like(x)
        _copy[(-(-x.numel() // 4096),)](x, y, x.numel(), BLOCK=4096)
        return y if out is None else out.copy_(y)

    return launch


adaln, rms_adaln, fp16_linear, int8_attention = map(
    through_a_kernel, names := ("adaln", "rms_adaln", "fp16_linear", "int8_attention")
)


@pytest.fixture
def x(triton, registry, monkeypatch):
    """An input on a device where the launchers above are the only kernels."""
    declared = {name: triton_backend.Declaration(f"{__name__}:{name}", (), True) for name in names}
    with monkeypatch.context() as patch:
        for name in names:
            patch.setattr(OPS[name], "implementations", dict(OPS[name].implementations))
        patch.setattr(triton_backend, "DECLARED", declared)
        patch.setattr(triton_backend, "_warned_of", set())
        patch.setattr(self_check, "_verdicts", {})
        triton_backend.offer({triton.device})
        registry.set_priority(["triton", "eager"])
        yield triton.randn(4, 64, dtype=torch.float32)


@pytest.fixture
def break_launches(x):
    """Each launch then raises the error inside Triton, and is counted."""
    tries = []

    def apply(error):
        def fail(*args, **kwargs):
            tries.append(error)
            raise error

        patch.setattr(JITFunction, "run", fail)
        return tries

    with pytest.MonkeyPatch.context() as patch:
        yield apply


def test_it_ranks_between_the_native_kernels_and_eager():
    *native, second_last, last = ck.registry.selection_state()[0]
    assert (second_last, last) == ("triton", "eager")
    assert {"cuda", "cu12", "hip"} & set(native)


def test_triton_is_not_imported_until_a_call_needs_it(python):
    program = """
import sys, torch, comfy_kitchen as ck
x = torch.ones(2, 8)
ck.adaln(x, x, x), ck.list_backends(), ck.int8_attention_is_available("cpu")
assert "triton" not in sys.modules and not torch.cuda.is_initialized()
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("__version__ = '3.10.0+git1'", None),
        ('"""Doc."""\r\n__version__ = "3.2.0"\r\n', "3.2.0 is too old"),
        (None, "not installed"),  # an uninstall's empty folder
    ],
)
def test_the_version_is_read_without_an_import(monkeypatch, tmp_path, text, reason):
    origin = text and tmp_path / "__init__.py"
    if origin:
        origin.write_text(text)
    monkeypatch.setattr(triton_support.importlib.util, "find_spec", lambda name: SimpleNamespace(origin=origin))
    monkeypatch.setattr(triton_support, "version", triton_support.version.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert reason in triton_support.why_absent() if reason else triton_support.why_absent() is None


@pytest.mark.parametrize(
    ("info", "reason"),
    [
        (nvidia(75), "not sm_75"),
        (nvidia(86), None),
        (devices.describe_amd("gfx1030", (10, 3), 1), "not gfx1030"),
        (devices.describe_amd("gfx1201", (12, 0), 1), None),
    ],
)
def test_an_unsupported_card_is_named(x, monkeypatch, info, reason):
    monkeypatch.setattr(devices, "device_info", lambda device: info)
    monkeypatch.setattr(triton_support, "gpus", lambda: [GPU])
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        state = ck.list_backends()["triton"]
    explanation = ck.explain("adaln", x, x, x)
    assert (state["available"], explanation.backend) == (not reason, "eager" if reason else "triton")
    assert not reason or (reason in state["unavailable_reason"] and reason in explanation.declined["triton"])


def test_only_hopper_goes_unchecked(monkeypatch):
    monkeypatch.delenv("COMFY_KITCHEN_SELF_CHECK")
    monkeypatch.setattr(self_check, "sys", SimpleNamespace(platform="linux"))
    others = nvidia(89), nvidia(120), devices.describe_amd("gfx90a", (9, 0), 1), devices.DeviceInfo()
    assert [self_check.needs_check("triton", info) for info in (nvidia(90), *others)] == [False, *[True] * 4]


def test_a_kernel_that_does_not_start_is_tried_and_reported_once(x, break_launches):
    replayed = OPS["adaln"].resolve(x, x, x, 1e-6).run
    tries = break_launches(RuntimeError("Failed to find C compiler."))
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler") as caught:
        results = [ck.adaln(x, x, x), ck.adaln(x, x, x), replayed(x, x, x, 1e-6), ck.rms_adaln(x, x, x)]
    assert (len(caught), len(tries)) == (1, 2)
    assert all(torch.equal(result, ck.adaln(x, x, x, backend="eager")) for result in results[:3])
    assert "C compiler" in ck.explain("adaln", x, x, x).declined["triton"]


def test_the_next_backend_fills_out(x, break_launches):
    break_launches(RuntimeError("out of resource: shared memory"))
    out = torch.zeros(4, 4, device=x.device)
    with pytest.warns(RuntimeWarning, match="shared memory"):
        ck.fp16_linear(x, x, out=out)
    assert torch.equal(out, ck.fp16_linear(x, x, backend="eager"))


def test_a_call_that_may_be_half_done_is_not_repeated(x, break_launches):
    triton_backend.implement("apply_rope_", f"{__name__}:apply_rope_")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OPS["apply_rope_"], "implementations", dict(OPS["apply_rope_"].implementations))
        triton_backend.offer({x.device.type})
        break_launches(OSError("no ptxas"))
        arguments = sample_arguments("apply_rope_", x.device)
        with pytest.warns(RuntimeWarning), pytest.raises(ck.NoCapableBackendError, match="partly written"):
            ck.apply_rope_(*arguments)
        assert ck.explain("apply_rope_", *arguments).backend == "eager"


def apply_rope_(q, k, table):
    q.neg_()
    _copy[(1,)](k, k, 1, BLOCK=1)


def test_asked_for_by_name_it_never_falls_back(x, break_launches):
    break_launches(OSError("no ptxas"))
    with pytest.warns(RuntimeWarning), pytest.raises(ck.NoCapableBackendError, match="no ptxas"):
        ck.adaln(x, x, x, backend="triton")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_a_lack_of_memory_is_raised_and_forgotten(x, break_launches, error):
    break_launches(error)
    with pytest.raises(torch.OutOfMemoryError):
        ck.adaln(x, x, x)
    assert ck.explain("adaln", x, x, x).backend == "triton"


def test_a_launchers_own_refusal_is_raised(x, monkeypatch):
    def refuse(*arguments):
        raise ValueError("x: overlaps")

    monkeypatch.setitem(globals(), "adaln", refuse)
    with pytest.raises(ValueError, match="x: overlaps"):
        ck.adaln(x, x, x)
    assert ck.explain("adaln", x, x, x).backend == "triton"


def test_a_failure_in_the_first_use_check_is_reported_once(x, break_launches, monkeypatch):
    monkeypatch.setenv("COMFY_KITCHEN_SELF_CHECK", "on")
    tries = break_launches(OSError("no ptxas"))
    with pytest.warns(RuntimeWarning, match="norm kernels failed their check.*no ptxas") as caught:
        ck.adaln(x, x, x), ck.rms_adaln(x, x, x)
    assert (len(caught), len(tries)) == (1, 1)


def test_a_triton_that_cannot_start_is_withdrawn(x, monkeypatch):
    monkeypatch.setattr(devices, "device_info", lambda device: nvidia(86))
    monkeypatch.setattr(triton_support, "why_not_started", lambda: "no compiler")
    with pytest.warns(RuntimeWarning, match="no compiler") as caught:
        reasons = {OPS[name].implementations["triton"].unsupported_reason(GPU) for name in names}
    assert (reasons, len(caught)) == ({"no compiler"}, 1)
    assert ck.list_backends()["triton"]["unavailable_reason"] == "no compiler"


def test_a_launch_makes_its_tensors_device_current(monkeypatch):
    events = []

    class Guard:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            events.append(self.index)

        def __exit__(self, *error):
            events.append("back")

    module = SimpleNamespace(current_device=lambda: 0, device=Guard)
    monkeypatch.setattr(triton_backend, "_module_if_several", lambda device: module)
    launcher = triton_backend.Launcher("adaln", "")
    launcher._function = lambda x: events.append("launch")
    for index in (0, 1):
        launcher(SimpleNamespace(device=torch.device("cuda", index)))
    assert events == ["launch", 1, "launch", "back"]


def test_a_compiled_or_replayed_call_launches_the_kernel(x):
    compiled = torch.compile(lambda x: ck.adaln(x, x, x) + 1, fullgraph=True, backend="aot_eager")
    with triton_kernels.recorded() as launches:
        assert torch.equal(compiled(x), as_replayed("adaln")(x, x, x, backend="triton") + 1)
    assert len(launches) == 2


@needs_gpu
def test_a_graph_captures_the_launch_on_its_own_stream(x):
    ck.adaln(x, x, x, backend="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ck.adaln(x, x, x, backend="triton")
    x.normal_()
    graph.replay()
    assert torch.equal(result, ck.adaln(x, x, x, backend="eager"))


def test_a_disabled_triton_is_no_kernel_to_a_probe(x, monkeypatch):
    monkeypatch.delitem(OPS["int8_attention"].implementations, ck.runtime.selector.selection.backend, raising=False)
    assert ck.int8_attention_is_available(x.device)
    ck.disable_backend("triton")
    assert not ck.int8_attention_is_available(x.device)
    assert ck.explain("adaln", x, x, x).backend == "eager"


@pytest.mark.parametrize(("arch", "kernel"), [(86, "INT8"), (120, "INT8"), (90, "cuDNN"), (100, "exact")])
def test_accelerate_takes_its_attention_where_int8_is_faster(x, monkeypatch, arch, kernel):
    monkeypatch.setattr(devices, "device_info", lambda device: nvidia(arch))
    q = torch.empty(1, 1, 4096, 64, dtype=torch.float16, device=x.device)
    monkeypatch.setattr(steps, "_cudnn_takes", lambda q, k, v: True)
    assert steps.Attention("auto", None)._choose(q, q, q, None) == kernel


def test_check_lists_its_cases(x, monkeypatch, capsys):
    monkeypatch.setattr(triton_support, "gpus", lambda: [x.device])
    monkeypatch.setattr(triton_support, "why_absent", lambda: None)
    monkeypatch.setattr(triton_support, "why_not_started", lambda: None)
    monkeypatch.setattr(devices, "name_of", str)
    monkeypatch.setattr(check, "compare_backend", only_adaln(check.compare_backend))
    assert main(["check", "--triton"]) == 0
    assert "| adaln" in capsys.readouterr().out
    with monkeypatch.context() as patch:
        patch.setattr(JITFunction, "run", lambda kernel, x, y, *args, **kwargs: y.zero_())
        assert main(["check", "--triton"]) == 1
    assert "**FAILED**" in capsys.readouterr().out


def only_adaln(compare):
    return lambda backend, case, device: compare(backend, case, device) if case.op == "adaln" else None


@pytest.fixture
def card_without_native_kernels(x, monkeypatch):
    monkeypatch.setattr(devices, "device_info", lambda device: nvidia(86))
    monkeypatch.setattr(devices, "unsupported_reason", lambda index: "not built for it")
    monkeypatch.setattr(devices, "usable", lambda device: device)
    monkeypatch.setattr(triton_support, "gpus", lambda: [GPU])
    monkeypatch.setattr(triton_support, "why_absent", lambda: None)
    monkeypatch.setattr(triton_support, "why_not_started", lambda: None)


def test_doctor_names_comfyuis_flag(card_without_native_kernels, monkeypatch):
    report = doctor.examine()
    assert report["triton"]["serves"]
    assert "--enable-triton-backend" in report["notes"][-1]
    monkeypatch.setattr(triton_support, "why_absent", lambda: "Triton is not installed")
    assert "but Triton is not installed" in doctor.examine()["notes"][-1]


@pytest.mark.parametrize("is_disabled", [False, True])
def test_the_node_names_the_flag_while_it_is_missing(card_without_native_kernels, caplog, is_disabled):
    if is_disabled:
        ck.disable_backend("triton")
    patch, model = _Patch(None), torch.nn.Identity()
    patch._accelerators[model] = SimpleNamespace(report=lambda: SimpleNamespace(blocks=[]))
    with caplog.at_level(logging.INFO):
        patch.after_sampling(SimpleNamespace(model=SimpleNamespace(diffusion_model=model), load_device=GPU))
    assert ("--enable-triton-backend" in caplog.text) is is_disabled
