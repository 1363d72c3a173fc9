from unittest.mock import patch

import pytest
import torch

import comfy_kitchen as ck
from comfy_kitchen.tensor.base import LAYOUTS
from conformance import recordings
from conformance.harness import GROUPS, Inputs, load_group

CASES = {group: load_group(group) for group in GROUPS}
RUNS = [
    pytest.param(group, case, device, id=f"{device}-{group}-{case.name}", marks=marks)
    for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
    for group, cases in CASES.items()
    for case in cases
    if device == "cuda" or not case.gpu_only
]


@pytest.mark.parametrize(("group", "case", "device"), RUNS)
def test_case(group, case, device, registry):
    assert_as_recorded(group, case, device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("group", GROUPS)
def test_cases_with_triton_as_the_only_kernels(group, triton, registry):
    failures = {}
    for case in CASES[group]:
        registry.set_priority(["triton", "eager"])
        registry.enable("triton")
        try:
            assert_as_recorded(group, case, "cuda")
        except Exception as error:
            failures[case.name] = repr(error)
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())


def assert_as_recorded(group, case, device):
    index, store = recordings.load(group)
    try:
        with patch.dict(LAYOUTS):  # some cases register layouts of their own
            got = recordings.flatten(case.call(ck, Inputs(case.name, device)), case.name)
    except (AttributeError, ck.NoCapableBackendError) as error:
        if "float8_e8m0fnu" in str(error) and not hasattr(torch, "float8_e8m0fnu"):
            pytest.skip("MXFP8 needs torch 2.7")
        raise
    assert recordings.mismatch(got, index[case.name], store, case.tol if device == "cpu" else case.gpu_tol) is None


@pytest.mark.parametrize("group", GROUPS)
def test_every_recording_has_its_case(group):
    assert {case.name for case in CASES[group]} == recordings.load(group)[0].keys()


@pytest.mark.parametrize(
    ("result", "tol", "complaint"),
    [
        ((torch.ones(4), 3), 0, None),
        ((torch.ones(4) * 1.01, 3), 0.02, None),
        ((torch.ones(4) * 1.03, 3), 0.02, "off by 0.03"),
        ((torch.ones(4) + 2**-23, 3), 0, "off by"),
        ((torch.ones(4) * torch.nan, 3), 1, "off by nan"),
        ((torch.ones(4).half(), 3), 1, "torch.float16"),
        ((torch.ones(2, 2), 3), 1, "[2, 2]"),
        ((torch.ones(4), 4), 1, "is 4, recorded 3"),
        ((torch.ones(4),), 1, "returned"),
    ],
)
def test_a_difference_from_the_recording_is_found(tmp_path, result, tol, complaint):
    recordings.save("group", {"case": recordings.flatten((torch.ones(4), 3), "case")}, tmp_path)
    index, store = recordings.load("group", tmp_path)
    found = recordings.mismatch(recordings.flatten(result, "case"), index["case"], store, tol)
    assert complaint in found if complaint else found is None


def test_our_own_results_are_never_recorded(python, request):
    done = python("-m", "conformance.record", "signatures", path=[request.path.parent.parent])
    assert (done.returncode, done.stdout) == (1, "")
    assert "Put upstream's folder in PYTHONPATH" in done.stderr
