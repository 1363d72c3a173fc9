"""Which kernel tier a card gets."""

import functools
from types import SimpleNamespace

import pytest
import torch
from support.targets import as_card, planner_on_cpu

import comfy_kitchen as ck
from comfy_kitchen.checks.case import Case
from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.ops.gemm import heuristics, integer_gemm
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernel_table import Kernel, KernelTable
from comfy_kitchen.runtime.op import OPS
from comfy_kitchen.runtime.selector import selection
from comfy_kitchen.runtime.variants import TorchBuild

H100 = "NVIDIA H100", 90, 90, True


@pytest.mark.parametrize(
    ("hardware", "assumed", "tier", "capability"),
    [
        (H100, "", "sm90", (9, 0)),
        (H100, "86", "mma", (8, 6)),
        (H100, "120", "mma", (9, 0)),
        (H100, "70", "simt", (7, 0)),
        (("NVIDIA H100", 90, 75, False), "", "mma", (9, 0)),
        (("NVIDIA H100", 90, 70, False), "86", "simt", (8, 6)),
        (("NVIDIA GeForce RTX 3090", 86, 86, True), "90", "mma", (8, 6)),
        (("NVIDIA GeForce RTX 5090", 120, 120, True), "", "mma", (12, 0)),
        (("NVIDIA GeForce RTX 2060", 75, 75, True), "", "mma", (7, 5)),
        (("Tesla T4", 75, 75, True), "", "mma", (7, 5)),
        (("NVIDIA GeForce GTX 1660 Ti", 75, 75, True), "", "simt", (7, 5)),
        (("NVIDIA T1000 8GB", 75, 75, True), "", "simt", (7, 5)),
        (("NVIDIA CMP 30HX", 75, 75, True), "", "simt", (7, 5)),
        (("NVIDIA CMP 40HX", 75, 75, True), "", "mma", (7, 5)),
        (("NVIDIA GeForce GTX 1080", 61, 61, True), "", "simt", (6, 1)),
        (("Orin", 87, 87, True), "", "mma", (8, 7)),
        (H100, "6.1", "simt", (6, 1)),
        (("A future card", 130, 120, True), "", "mma", (13, 0)),
        (("Tesla V100", 70, 70, True), "", "simt", (7, 0)),
    ],
)
def test_no_card_gets_more_than_it_has(monkeypatch, hardware, assumed, tier, capability):
    monkeypatch.setenv("COMFY_KITCHEN_ARCH", assumed)
    info = devices.describe_nvidia(*hardware, 100)
    assert (info.capability, info.tier) == (capability, tier)


def test_a_table_takes_the_first_preferred_kernel_and_lists_all_that_could_run():
    table = KernelTable(
        Kernel("gemv_mma", lambda info, m: info.has_mma and m <= 32, None, preferred=lambda info, m: m <= 8),
        Kernel("gemm_sm90", lambda info, m: info.has_wgmma, None),
        Kernel("gemm_mma", lambda info, m: info.has_mma, None),
    )
    ampere = devices.describe_nvidia("", 86, 86, True, 1)
    assert [table.select(ampere, m).name for m in (8, 9)] == ["gemv_mma", "gemm_mma"]
    assert [kernel.name for kernel in table.candidates(ampere, 9)] == ["gemv_mma", "gemm_mma"]
    with pytest.raises(NotImplementedError, match="none of gemv_mma, gemm_sm90, gemm_mma"):
        table.select(devices.DeviceInfo(), 8)


@functools.cache
def every_case():
    cpu = torch.device("cpu")
    return {case.name: case for family in FAMILIES for case in cases_of(family, torch.bfloat16, cpu)}


def launches(kernels, case, info):
    """The tier and name of each kernel that the case would start on that device."""
    op, planner = OPS[case.op], planner_on_cpu(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "device_info", lambda device: info)
        op.native(planner, *op.bind(*case.arguments, **case.options))
    return [plan[:2] for plan in planner.plans]


@pytest.fixture
def all_tiers(kernels, monkeypatch):
    monkeypatch.delenv("COMFY_KITCHEN_ARCH", raising=False)
    if not any(name.startswith("90a") for name in (selection.chosen or selection.installed[0]).architectures):
        pytest.skip("not built for Hopper")
    return kernels


GEMM = "int8_gemm_simt int8_gemm_mma int8_gemm_mma int8_gemm_sm90 int8_gemm_mma"
UNPACK = "int4_groups_to_floats"
# The last kernel on sm_70, sm_75, sm_86, sm_90 and sm_120.
PLANS = {
    "int8_linear, 3 rows": "int8_gemm_simt" + " int8_gemv_mma" * 4,
    "int8_linear, 70 rows": GEMM,
    "int8_linear, odd": GEMM,
    "convrot_w4a4_linear, 20 rows": "int8_gemm_simt" + " int4_gemv_mma" * 4,
    "convrot_w4a4_linear, 70 rows": "int8_gemm_simt int4_gemm_mma int4_gemm_mma int8_gemm_sm90 int8_gemm_mma",
    "convrot_w4a4_linear, INT8 input": GEMM,
    "w4a8_int8_linear, 20 rows": "int8_gemm_simt" + " w4a8_gemv_mma" * 4,
    "w4a8_int8_linear, 70 rows": GEMM,
    "gemv_awq_w4a16, 20 rows": f"{UNPACK} {UNPACK}" + " awq_gemv_mma" * 3,
    "gemv_awq_w4a16, 3 rows": "awq_gemv_simt awq_gemv_simt" + " awq_gemv_mma" * 3,
    "svdquant_w4a4_linear": f"{UNPACK} {UNPACK}" + " svdquant_gemm_mma" * 3,
    "int8_attention, head_dim 128": " ".join(
        f"int8_attention_{tier}" for tier in ("simt", "mma", "mma", "sm90", "mma")
    ),
}


def case_named(name):
    cases = every_case()
    if name == "int8_linear, odd":
        x, weight, scale, bias, dtype = cases["int8_linear, 70 rows"].arguments
        return Case("int8_linear", (x[:, 3:], weight[1:, 3:], scale[1:], bias[1:], dtype))
    if name == "convrot_w4a4_linear, INT8 input":
        return Case("convrot_w4a4_linear", cases["convrot_w4a4_linear, 70 rows"].arguments, {"linear_dtype": "int8"})
    return cases[name]


@pytest.mark.parametrize("name", PLANS)
def test_each_card_gets_a_kernel_that_it_has(all_tiers, name):
    for arch, kernel in zip([70, 75, 86, 90, 120], PLANS[name].split(), strict=True):
        started = launches(all_tiers, case_named(name), devices.describe_nvidia("", arch, arch, True, 132))
        assert started[-1] == ("simt" if kernel == UNPACK else kernel.rpartition("_")[2], kernel), arch
        assert {tier for tier, _ in started} <= {"simt", *["mma"] * (arch >= 75), *["sm90"] * (arch == 90)}, arch


def test_an_unknown_newer_gpu_gets_the_best_kernels_that_it_can_run(all_tiers):
    """An sm_130 runs the PTX of sm_120, and so must get what that card gets."""
    known, unknown = (devices.describe_nvidia("", arch, 120, True, 132) for arch in (120, 130))
    assert unknown._replace(capability=known.capability, arch=known.arch) == known
    started = set()
    for case in every_case().values():
        if OPS[case.op].family in ("attention", "neighborhood", "decoding") or "linear" in case.op:
            started.update(plans := launches(all_tiers, case, unknown))
            assert plans == launches(all_tiers, case, known), case.name
    names = {name for _, name in started}
    assert names >= {"int8_gemm_mma", "int8_attention_mma", "split_kv_mma", "neighborhood_attention_mma"}
    assert not names & {"int8_gemm_simt", "int8_attention_simt"}
    assert {tier for tier, _ in started} == {"simt", "mma"}


@pytest.mark.gpu
def test_the_driver_tells_which_code_runs():
    device = torch.device("cuda", 0)
    if torch.version.cuda:
        major, minor = torch.cuda.get_device_capability(device)
        assert 61 <= devices.device_info(device).compiled <= 10 * major + minor
        with as_card(70):
            assert devices.device_info(device).tier == "simt"


@pytest.fixture
def mixed_machine(monkeypatch):
    """An H100, an RTX 2060 and a card that the build does not cover, with the first as the current one."""

    def probe(index):
        if index == 2:
            raise RuntimeError("no kernel image is available")
        return [90, 75][index]

    facts = [("H100", 9, 0, 132), ("GeForce RTX 2060", 7, 5, 30), ("GeForce GTX 1080", 6, 1, 20)]
    names = "name", "major", "minor", "multi_processor_count"
    found = [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in facts]
    chosen = SimpleNamespace(package="plugin", variant="cu13", architectures=("75-real", "90a-real"))
    monkeypatch.delenv("COMFY_KITCHEN_ARCH", raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    for name, function in {
        "get_device_properties": lambda device: found[getattr(device, "index", device)],
        "is_available": lambda: True,
        "device_count": lambda: 3,
        "current_device": lambda: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(selection, "module", SimpleNamespace(probe=probe, imitate=lambda arch: None))
    monkeypatch.setattr(selection, "chosen", chosen)
    monkeypatch.setattr(devices, "device_info", functools.cache(devices.device_info.__wrapped__))
    monkeypatch.setattr(devices, "unsupported_reason", functools.cache(devices.unsupported_reason.__wrapped__))
    return found


def test_each_gpu_of_a_machine_has_its_own_facts_and_plans(mixed_machine, registry, monkeypatch):
    hopper, turing = (devices.device_info(torch.device("cuda", index)) for index in (0, 1))
    assert [(info.tier, info.multiprocessors) for info in (hopper, turing)] == [("sm90", 132), ("mma", 30)]
    plans = [heuristics.candidates("int8", info, 4096, 4096, 4096)[0] for info in (hopper, turing, hopper)]
    assert plans[0] == plans[2] == ("gemm_sm90", (132, 128, 256))
    assert plans[1] == ("int8_gemm_mma", (128, 256))
    for op in (op for op in OPS.values() if op.native):
        monkeypatch.setattr(op, "implementations", {"eager": op.implementations["eager"]})
        op.implement_natively("simulated", selection.module)
    probes = [getattr(ck, name) for name in ck.__all__ if name.endswith("_is_available")]
    assert [probe() for probe in probes] == [True] * 7
    with pytest.warns(RuntimeWarning, match="cannot run on GPU 2"):
        answers = [ck.int8_attention_is_available(device) for device in (None, 2, "cuda:1", "cuda:3")]
    assert answers == [True, False, True, False]


@pytest.mark.parametrize(
    ("cuda", "capability", "advice"),
    [
        ("13.0", (6, 1), "a torch for CUDA 12.6, and then the cu12 variant"),
        ("13.0", (7, 0), "a torch for CUDA 12.6, and then the cu12 variant"),
        ("13.0", (8, 7), "To build the cu13 kernels"),
        ("12.6", (6, 1), "To build the cu12 kernels"),
        ("12.6", (6, 0), "need sm_61"),
    ],
)
def test_a_card_outside_the_build_gets_advice_that_can_work(mixed_machine, monkeypatch, cuda, capability, advice):
    mixed_machine[2].major, mixed_machine[2].minor = capability
    monkeypatch.setattr(selection, "torch_build", TorchBuild("cuda", cuda))
    with pytest.warns(RuntimeWarning, match=advice):
        assert devices.unsupported_reason(2)


def test_choices_are_remembered_for_each_device():
    keys = [OPS["adaln"]._key(None, (x,)) for x in (torch.empty(4), torch.empty(4, device="meta"), torch.empty(4))]
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize(
    ("name", "is_cdna"),
    [
        ("gfx942:sramecc+:xnack-", True),
        ("gfx90a", True),
        ("gfx950", True),
        ("gfx1030", False),
        ("gfx1201", False),
        ("gfx906", False),
    ],
)
def test_only_amds_large_cards_leave_int8_matmuls_to_torch(mixed_machine, monkeypatch, name, is_cdna):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(integer_gemm, "has_int_mm", lambda device: True)
    mixed_machine[1].gcnArchName, device = name, torch.device("cuda", 1)
    assert (devices.device_info(device).tier, devices.device_info(device).gfx) == ("simt", name.partition(":")[0])
    assert integer_gemm.has_matrix_kernels(object(), device, 64) is not is_cdna
