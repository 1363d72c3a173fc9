"""What the PyTorch versions ask of MPS, Intel Arc and GPUs without our kernels, with the CPU standing in for them."""

from types import SimpleNamespace

import pytest
import torch
from support.integers import exact_rotation
from support.targets import FLOATS, assert_same_bits
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import comfy_kitchen as ck
from comfy_kitchen import float_utils
from comfy_kitchen.checks.case import eager
from comfy_kitchen.checks.cases import FAMILIES, cases_of
from comfy_kitchen.ops.common import float8, hadamard
from comfy_kitchen.ops.common.shortcuts import surely
from comfy_kitchen.ops.gemm import int_mm
from comfy_kitchen.ops.vae import group_norm
from comfy_kitchen.runtime import devices, torch_compat

CPU = torch.device("cpu")
# These move their arguments to the CPU, and compute there.
ON_THE_HOST = {"delaunay3d", "min_cut"}
# These read values only of CPU tensors. The ops on meshes read them anywhere.
READ_VALUES = {"dequantize_int8_embedding", "quantize_w4a8_int8_weight"}


class Recording(TorchDispatchMode):
    """Each op of torch that computes, with each dtype that it reads or writes."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.namespace == "aten" and not func.is_view and "empty" not in name:
            self.used |= {(name, item.dtype) for item in tree_leaves((args, kwargs, result)) if torch.is_tensor(item)}
        return result

    def lacking(self):
        return {
            (name, dtype)
            for name, dtype in self.used
            if dtype == torch.float64
            or "float8" in str(dtype)
            or name in ("segment_reduce", "_int_mm")
            or (dtype == torch.uint8 and ("rshift" in name or "right_shift" in name))
        }


@pytest.fixture
def as_on_mps(monkeypatch):
    monkeypatch.setattr(float8, "DEVICES_WITH_FLOAT8", frozenset())
    monkeypatch.setattr(hadamard, "DEVICES_WITH_SLOW_MATMUL", frozenset())
    monkeypatch.setattr(group_norm, "DEVICES_WITH_SLOW_VARIANCE", frozenset())
    monkeypatch.setattr(devices, "has_float64", lambda device: False)
    monkeypatch.setattr(int_mm, "has_int_mm", lambda device: False)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_op_or_dtype_that_they_lack_and_no_wait_for_a_value(as_on_mps, family):
    for case in cases_of(family, torch.float16, CPU):
        if case.op not in ON_THE_HOST:
            with Recording() as recording:
                eager(case.op, *case.arguments, **case.options)
            assert not recording.lacking(), case.name
            waits = any(name in ("_local_scalar_dense", "nonzero", "equal") for name, _ in recording.used)
            assert family == "geometry" or case.op in READ_VALUES or not waits, case.name


def test_nibbles_without_shifting_uint8_to_the_right():
    every = torch.arange(256, dtype=torch.uint8)
    with Recording() as recording:
        halves, swapped = float_utils.unpack_uint4(every), float_utils.swap_nibbles(every)
    assert recording.used
    assert not recording.lacking()
    assert halves.tolist() == [half for byte in range(256) for half in divmod(byte, 16)]
    assert swapped.tolist() == [byte % 16 * 16 + byte // 16 for byte in range(256)]


def test_which_devices_have_float64(monkeypatch):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: SimpleNamespace(has_fp64=device.index))
    names = "cpu", "cuda", "mps", "xpu:0", "xpu:1"
    assert [devices.has_float64(torch.device(name)) for name in names] == [True, True, False, False, True]


def test_tetrahedra_stay_on_the_cpu_without_float64(as_on_mps):
    with FakeTensorMode(shape_env=ShapeEnv()):
        results = torch.ops.comfy_kitchen.delaunay3d(torch.empty(9, 3, device="meta"))
    assert [result.device for result in results] == [CPU] * 3


def test_only_a_cpu_tensor_outside_a_trace_is_looked_at():
    true = torch.ones(2, dtype=torch.bool)
    assert (surely(torch.clone, true), surely(torch.logical_not, true)) == (True, False)
    assert not surely(torch.clone, true.to("meta"))
    with Recording():
        assert not surely(torch.clone, true)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("size", [1e-30, 1e-5, 1, 1e4, 1e30])
def test_skipping_the_guards_changes_no_bit(dtype, size):
    x, (gain, shift) = (torch.randn(5, 256) * size).to(dtype), torch.randn(2, 256).to(dtype)
    codes, scale, code = (
        torch.randint(-128, 128, x.shape, dtype=torch.int8),
        torch.tensor(float(size)),
        ck.DTYPE_TO_CODE[dtype],
    )
    for name, *arguments in [
        ("adaln", x, gain, shift),
        ("rms_adaln", x, gain, shift),
        ("quantize_per_tensor_fp8", x, scale),
        ("quantize_int8_rowwise", x),
        ("quantize_int8_tensorwise", x),
        ("quantize_int8_convrot_weight", x, 64),
        ("rotate_int8_convrot_weight", x, 64),
        ("dequantize_int8_simple_dtype", codes, scale, code),
        ("dequantize_int8_convrot_weight_dtype", codes, scale, 64, code),
    ]:
        quick = eager(name, *arguments)
        with Recording():
            guarded = eager(name, *arguments)
        for got, want in zip(tree_leaves(quick), tree_leaves(guarded), strict=True):
            assert_same_bits(got, want)


@pytest.mark.parametrize("group", [4, 64, 1024])
def test_rotating_by_a_matmul(as_on_mps, group):
    codes, x = torch.randint(-128, 128, (3, 2048), dtype=torch.int8), torch.randn(3, 2048).bfloat16()
    with Recording() as recording, torch.autocast("cpu"):
        steps, rotated = (hadamard.rotate(rows, group, any_order=True) for rows in (codes, x))
    assert ("mm", torch.float32) in recording.used
    assert torch.equal(steps, hadamard.rotate(codes, group))
    torch.testing.assert_close(rotated, exact_rotation(x, group).float())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_only_a_layers_input_of_16_bits_is_summed_in_another_order(as_on_mps, dtype):
    x = torch.randn(4, 512).to(dtype)
    x[1], x[2, 7] = torch.finfo(dtype).max, torch.inf
    with Recording() as of_input:
        codes, scales = eager("quantize_linear_input", x, True)
    with Recording() as of_weight:
        wanted_codes, wanted_scales = eager("quantize_int8_convrot_weight", x, 256)
    assert [("mm", torch.float32) in item.used for item in (of_input, of_weight)] == [dtype != torch.float32, False]
    assert (codes.int() - wanted_codes).abs().max() <= 1
    torch.testing.assert_close(scales, wanted_scales, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("slow_devices", [{"cpu"}, set()])
def test_both_ways_to_a_variance_survive_an_offset_and_an_outlying_row(slow_devices, monkeypatch):
    monkeypatch.setattr(group_norm, "DEVICES_WITH_SLOW_VARIANCE", slow_devices)
    x = torch.randn(1, 8, 3, 17, 9) + 1000
    x[:, :, 1, 0], x[:, :, 2] = -5000, 1000.1
    variance, mean = torch.var_mean(x.double().unflatten(1, (2, 4)), (2, 4, 5), correction=0)
    wanted = torch.stack([mean, (variance + 1e-6).rsqrt()], 3)[0].transpose(0, 1)
    torch.testing.assert_close(eager("group_norm_stats3d", x, 2).double(), wanted, rtol=1e-5, atol=0)


def exact(a, b):
    return (a.double() @ b.double()).int()


def saturating(a, b):
    """As processors without VNNI: a is made unsigned, and each sum of two products is kept in 16 bits."""
    products = (a.int() + 128)[:, :, None] * b.int()
    return (products.unflatten(1, (-1, 2)).sum(2).clamp(-(2**15), 2**15 - 1).sum(1) - 128 * b.sum(0)).int()


def missing(a, b):
    raise NotImplementedError("The operator 'aten::_int_mm' is not currently implemented for the MPS device.")


@pytest.mark.parametrize(
    ("matmul", "seconds", "is_taken"),
    [(exact, 1, True), (exact, 3, False), (saturating, 1, False), (missing, 1, False)],
)
def test_int_mm_is_taken_where_it_is_right_and_quicker(matmul, seconds, is_taken, monkeypatch):
    monkeypatch.setattr(torch_compat, "int_mm", matmul)
    monkeypatch.setattr(int_mm, "_seconds", lambda call: seconds if call.func is matmul else 2)
    assert int_mm.has_int_mm.__wrapped__(CPU) == is_taken
