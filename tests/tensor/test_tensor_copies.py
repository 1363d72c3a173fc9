"""Copying, moving, saving and overwriting a QuantizedTensor."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save
from support import DATA
from support.targets import assert_same_bits
from support.weights import (
    DEVICES,
    FP8,
    HAS_E8M0,
    KINDS,
    QUANTIZABLE,
    assert_same_weight,
    cases,
    laid_over,
    make_layers,
    make_weight,
    parts_of,
    quantize,
    relative_error,
)
from torch.utils._python_dispatch import TorchDispatchMode

from comfy_kitchen.ops.common import float8
from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout

each_kind = pytest.mark.parametrize("kind", KINDS)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


def addresses(tensor):
    return {part.data_ptr() for part in parts_of(tensor).values()}


COPIES = {
    "clone": torch.clone,
    "to": lambda w: w.to(w.dtype, copy=True),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "torch.save": lambda w: loaded(saved({"w": w}))["w"],
    "copy_": lambda w: torch.empty_like(w).copy_(w),
}


@each_kind
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_copies_are_equal_and_independent(kind, device, mode):
    outside = make_weight(kind, device)
    with mode():
        for w in (outside, outside.t(), make_weight(kind, device)):
            for name, duplicate in COPIES.items():
                twin = duplicate(w)
                assert_same_weight(twin, w)
                assert not addresses(twin) & addresses(w), name
            assert addresses(w.detach()) == addresses(w.t()) == addresses(w)
            assert w.to(w.device, w.dtype) is w
            assert_same_weight(w.to("cpu", torch.float16).to(device, w.dtype), w)


@pytest.mark.skipif(not HAS_E8M0, reason="the file names float8_e8m0fnu")
def test_pickles_of_format_version_1_keep_their_values():
    """Commit 047e84a saved each layout, and a padded, transposed, expanded and Parameter one, with its values."""
    stored = torch.load(DATA / "pickles_v1.pt", weights_only=False)
    assert len(stored) == 17
    assert isinstance(stored["parameter"][0], torch.nn.Parameter)
    for tensor, values in stored.values():
        assert_same_bits(tensor.dequantize().contiguous(), values)


@each_kind
def test_a_module_survives_copying_saving_and_conversion(kind):
    layer, x = torch.nn.Linear(256, 128, dtype=torch.bfloat16), torch.randn(3, 256).bfloat16()
    layer.weight = torch.nn.Parameter(make_weight(kind), requires_grad=False)
    layer.weight.note = ["a client's"]
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (isinstance(twin.weight, torch.nn.Parameter), twin.weight.note) == (True, ["a client's"])
        assert_same_bits(twin(x), layer(x))
    twin.weight.copy_(make_weight(kind))
    twin.load_state_dict(loaded(saved(layer.state_dict())))
    assert_same_weight(twin.half().bfloat16().weight, layer.weight)
    twin.to("meta").to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert_same_weight(twin.weight, layer.weight)
    assert all(part.is_shared() for part in parts_of(twin.share_memory().weight).values())


@each_kind
def test_a_weight_in_a_buffer_is_saved_and_copied_without_the_buffer(kind):
    w = make_weight(kind)
    resident = laid_over(torch.zeros(2**20, dtype=torch.uint8), w).copy_(w)
    data = saved(resident)
    assert len(data) < 2**16
    assert_same_weight(loaded(data), w)
    assert copy.deepcopy(resident)._qdata.untyped_storage().nbytes() == w.nbytes
    assert {part.device.type for part in parts_of(loaded(data, map_location="meta")).values()} == {"meta"}


def test_a_fresh_process_loads_after_importing_the_package(python, tmp_path):
    w = make_weight("w4a8")
    torch.save({"w": w, "decoded": w.dequantize()}, tmp_path / "w.pt")
    script = "import comfy_kitchen, torch; w, d = torch.load('w.pt', weights_only=True).values(); assert w.equal(d)"
    assert python("-c", script).returncode == 0


@pytest.mark.parametrize("kind", cases("fp8", "nvfp4", "int8", "int8_convrot", "w4a8"))
def test_safetensors_takes_the_state_of_a_transposed_source(kind):
    values = torch.randn(256, 256).t()
    assert save(quantize(values, kind).state_dict("w")) == save(quantize(values.contiguous(), kind).state_dict("w"))
    assert save(quantize(values, kind).t().state_dict("w"))


@each_kind
@pytest.mark.parametrize("device", DEVICES)
def test_codes_and_scales_are_written_together(kind, device):
    p = torch.nn.Parameter(make_weight(kind, device), requires_grad=False)
    before = addresses(p)
    for write in (p.copy_, p.data.copy_, p.detach().copy_, lambda source: p.t().copy_(source.t())):
        other = make_weight(kind)
        other.params.scale.view(-1).view(torch.uint8)[0] ^= 1
        write(other)
        assert_same_weight(p, other)
    assert addresses(p) == before
    p.data = other = make_weight("int8", "cpu", (5, 7), torch.float16)
    assert_same_weight(p, other)
    assert isinstance(p, torch.nn.Parameter)


def test_copy_takes_over_options_and_tensors_that_the_target_lacks():
    values = torch.randn(16, 256)
    pairs = [("int8", "int8_convrot"), ("int8_convrot", "int8"), ("w4a8", "w4a8_offset"), ("w4a8_offset", "w4a8")]
    for target, source in ((quantize(values * 3, a), quantize(values, b)) for a, b in pairs):
        before = target.clone()
        with pytest.raises(RuntimeError, match="view"):
            target.t().copy_(source.t())
        assert_same_weight(target, before)
        target.data.copy_(source)
        assert_same_bits(target.dequantize(), source.dequantize())
        assert not addresses(target) & addresses(source)


def test_a_refused_write_changes_nothing():
    w, plain = make_weight("fp8"), torch.zeros(128, 256)
    before = w.clone()
    for source in (plain, make_weight("int8"), make_weight("fp8_e5m2")):
        with pytest.raises(TypeError, match="src"):
            w.copy_(source)
    with pytest.raises(RuntimeError, match="shape"):
        w.copy_(make_weight("fp8", shape=(1, 256)))
    with pytest.raises(TypeError, match="data"):
        w.data = plain
    with pytest.raises(RuntimeError, match="view"):
        w.t().view(-1).copy_(make_weight("fp8").view(-1))
    assert_same_weight(w, before)


@each_kind
@pytest.mark.parametrize("device", DEVICES)
def test_a_buffer_is_filled_after_construction_and_used_again(kind, device):
    buffer, x = torch.full((2**17,), 255, dtype=torch.uint8, device=device), torch.randn(4, 256).to(device).bfloat16()
    resident = laid_over(buffer, make_weight(kind, device))
    flipped, parameter = resident.t(), torch.nn.Parameter(resident, requires_grad=False)
    for _ in range(2):
        w = make_weight(kind, device)
        laid_over(staging := torch.zeros_like(buffer), w).copy_(w)
        buffer.copy_(staging)
        for result in (F.linear(x, resident), F.linear(x, parameter), x @ flipped):
            assert_same_bits(result, F.linear(x, w))
        assert_same_bits(resident.dequantize(), w.dequantize())


@pytest.mark.parametrize("kind", QUANTIZABLE)
def test_requantizing_keeps_every_option_and_owns_its_tensors(kind):
    w, values = make_weight(kind), torch.randn(128, 256).bfloat16()
    again = w.requantize_from_float(values, scale="recalculate", inplace_ops=True)
    assert_same_weight(again, quantize(values, kind, scale_search=False))
    assert not addresses(again) & addresses(w)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", QUANTIZABLE)
def test_a_seed_makes_requantizing_repeatable_and_unbiased(kind, device):
    values = torch.randn(20, 256 if kind.startswith(("w", "int8_")) else 250, device=device)
    w, state = quantize(values, kind), torch.get_rng_state()
    draws = [w.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed) for seed in range(1, 26)]
    assert_same_weight(w.requantize_from_float(values, stochastic_rounding=1), draws[0])
    mean = torch.stack([draw.dequantize() for draw in draws]).mean(0)
    assert relative_error(mean, values) < 0.6 * relative_error(w.dequantize(), values)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["fp8", "nvfp4", "int8"])
def test_a_write_leaves_the_given_scale_alone(kind):
    values, scale = torch.randn(16, 16), torch.tensor(0.5)
    quantize(values, kind, scale=scale).copy_(quantize(values, kind))
    assert scale == 0.5


def test_layouts_by_class_and_params_by_copy():
    w = QuantizedTensor.from_float(torch.randn(4, 8, requires_grad=True), TensorCoreFP8Layout)
    assert (w._layout_cls, w.requires_grad, w.params.scale.requires_grad) == (FP8, False, False)
    assert dataclasses.replace(w.params, scale=0.5).scale.dtype == torch.float32
    assert w.params.to_device("cpu").scale is w.params.scale
    assert w.params.to_device("meta").scale.is_meta
    for params in (w.params.clone(), copy.deepcopy(w.params)):
        assert params.scale.data_ptr() != w.params.scale.data_ptr()
        assert_same_weight(w._copy_with(params=params), w)


@pytest.mark.parametrize("kind", cases("fp8", "nvfp4", "mxfp8", "w4a8"))
def test_devices_without_float8_copy_bytes(kind, monkeypatch):
    class NoFloat8Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if QuantizedTensor in types:
                return NotImplemented
            assert func.is_view or "empty" in str(func) or "float8" not in str(args[0].dtype), func
            return func(*args, **(kwargs or {}))

    w = make_weight(kind)
    monkeypatch.setattr(float8, "DEVICES_WITH_FLOAT8", frozenset())
    with NoFloat8Copies():
        twins = [COPIES[name](w) for name in ("clone", "to", "deepcopy", "copy_")]
    for twin in twins:
        assert_same_weight(twin, w)


@pytest.mark.gpu
@each_kind
def test_pinned_transfer_on_a_side_stream(kind):
    w, stream = make_weight(kind), torch.cuda.Stream()
    pinned = w.pin_memory()
    assert (w.is_pinned(), pinned.is_pinned()) == (False, True)
    with torch.cuda.stream(stream):
        moved = pinned.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    moved.record_stream(torch.cuda.current_stream())
    assert_same_weight(moved, w)


@each_kind
@pytest.mark.parametrize("device", DEVICES)
def test_a_module_moves_between_forward_and_backward(kind, device):
    """As block swap does in training."""
    model, gradients = make_layers(kind).to(device), []
    weight, x = model[0].weight, torch.randn(3, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
    for moves in ((), ("cpu",), ("cpu", device), (torch.float16, torch.bfloat16), ("meta",)):
        # A linear saves a view of the weight, and a product the weight itself.
        loss = model.to(device)(x).sum() + (weight * x[0]).sum()
        for move in moves:
            model.to(move)
        gradients += torch.autograd.grad(loss, x)
        assert_same_bits(gradients[-1], gradients[0])
    assert model[0].weight is weight
    assert weight._qdata.is_meta


def test_a_move_does_not_lose_the_gradient_of_a_weight():
    model = make_layers("int8").requires_grad_()
    loss = model(torch.randn(3, 256, dtype=torch.bfloat16, requires_grad=True)).sum()
    with pytest.raises(RuntimeError, match="swap"):
        model.to(torch.float16)
    loss.backward()
    assert model[1].weight.grad.any()


@pytest.mark.parametrize("kind", ["awq", "svdquant", "svdquant_tiled"])
def test_calibrated_weights_are_requantized(kind):
    w = make_weight(kind)
    assert relative_error(w.requantize_from_float(w.dequantize()).dequantize(), w.dequantize()) < 0.02
    values = w.dequantize() + 0.05 * torch.randn_like(w)
    nearest, *seeded = (w.requantize_from_float(values, stochastic_rounding=seed) for seed in range(17))
    assert nearest.__tensor_flatten__() == w.__tensor_flatten__()
    assert not addresses(nearest) & addresses(w)
    assert relative_error(nearest.dequantize(), values) < 0.1
    assert relative_error(sum(q.dequantize().float() for q in seeded) / 16, values) < 0.5 * relative_error(
        nearest.dequantize(), values
    )
    with pytest.raises(ValueError, match="tensor"):
        w.requantize_from_float(values[:64])
    with pytest.raises(ValueError, match="transposed"):
        w.t().requantize_from_float(values.t())


def test_the_class_makes_a_parameter_as_accelerate_asks():
    w = make_weight("nvfp4")
    parameter = QuantizedTensor(w, requires_grad=False)
    assert isinstance(parameter, torch.nn.Parameter)
    assert not isinstance(w, torch.nn.Parameter)
    assert addresses(parameter) == addresses(w)
    for arguments in ((w,), (w._qdata, w._layout_cls), (w._qdata, None, w.params)):
        with pytest.raises(TypeError, match="layout_cls and params"):
            QuantizedTensor(*arguments)
