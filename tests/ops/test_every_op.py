"""Rules for every PyTorch version, tried on the small cases of `comfy_kitchen.checks`, which leave no op out."""

import contextlib

import pytest
import torch
from support.op_calls import calls
from support.targets import FLOATS, GPU_BACKEND, as_list, assert_same_bits, laid_out

import comfy_kitchen as ck
from comfy_kitchen.checks.cases import FAMILIES

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def results(op, arguments, arrange=lambda tensor: tensor):
    given = [arrange(item.clone()) if torch.is_tensor(item) else item for item in arguments.values()]
    return [item for item in as_list(op("eager", *given)) if item is not None]


@contextlib.contextmanager
def other_defaults():
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_results_ignore_autocast_and_defaults(family, dtype):
    other_half = torch.bfloat16 if dtype == torch.float16 else torch.float16
    for op, arguments in calls(family, dtype):
        wanted = results(op, arguments)
        for state in (torch.autocast("cpu", other_half), other_defaults()):
            with state:
                found = results(op, arguments)
            for got, want in zip(found, wanted, strict=True):
                assert_same_bits(got, want)


@pytest.mark.parametrize("layout", ["misaligned", "strided_last", "permuted"])
def test_a_view_gives_what_its_copy_gives(family, layout):
    for op, arguments in calls(family, torch.float32):
        found = results(op, arguments, lambda tensor: laid_out(tensor, layout))
        for got, want in zip(found, results(op, arguments), strict=True):
            torch.testing.assert_close(got, want)


def test_a_tensor_without_values_or_of_another_type_is_named(family):
    for op, arguments in calls(family, torch.float32):
        for name in [name for name, item in arguments.items() if torch.is_tensor(item)]:
            is_first = name == op.names[0]
            for wrong in [[1.0], *([] if is_first else [arguments[name].to("meta")])]:
                # What a schema calls `target` is the caller's `out`.
                named = "(target|out)" if name == "target" else name
                with pytest.raises((ck.NoCapableBackendError, ValueError), match=f"(^| ){named}: "):
                    op("eager", *{**arguments, name: wrong}.values())


def test_cpu_and_meta_tensors_run_in_pytorch_also_with_a_variant_loaded(family):
    for op, arguments in calls(family, torch.float32):
        wanted = results(op, arguments)
        # The number of tetrahedra depends on the values.
        for device in ("cpu",) if op.name == "delaunay3d" else ("cpu", "meta"):
            given = [item.to(device, copy=True) if torch.is_tensor(item) else item for item in arguments.values()]
            answers = ck.registry.consult(op.name, dict(zip(op.names, given, strict=True)))
            assert not GPU_BACKEND or f"device must be cuda, not {device}" in str(answers[GPU_BACKEND])
            found = [item for item in as_list(op(None, *given)) if item is not None]
            for got, want in zip(found, wanted, strict=True):
                assert (got.shape, got.dtype, got.device.type) == (want.shape, want.dtype, device)
                if device == "cpu":
                    assert_same_bits(got, want)


def test_the_kernels_demand_a_gpu_of_every_tensor_that_they_do_not_move(family):
    if not GPU_BACKEND:
        pytest.skip("no variant is loaded")
    for op, arguments in calls(family, torch.float32):
        listed = op.implementations[GPU_BACKEND].constraints.params
        assert listed[op.names[0]].devices is None
        assert {name for name, item in arguments.items() if torch.is_tensor(item)} <= set(listed)
