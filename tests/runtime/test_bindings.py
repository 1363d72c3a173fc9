"""The native boundary, without a GPU: every refusal, and the choice of kernel."""

import pytest
import torch
from support.targets import FLOATS, SAMPLED, laid_out, on_gpu, plans_without_gpu, sample_arguments

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def rope_side(name):
    tensors = empty(2, 4, 64), empty(2, 1, 32, 2, 2), empty(64), empty(2, 4, 64)
    return dict(zip([name, f"{name}_table", f"{name}_scale", f"{name}_out"], tensors, strict=True))


VALID = {
    "adaln": {
        "x": empty(4, 64),
        "scale": empty(64),
        "shift": empty(4, 64),
        "out": empty(4, 64),
        "eps": 0.1,
        "subtract_mean": True,
    },
    "rms_gated_residual": {
        "activation": empty(4, 64),
        "norm_weight": empty(64),
        "residual": empty(4, 64),
        "gate": empty(64),
        "out": empty(4, 64),
        "eps": 0.1,
    },
    "rope": dict(split_half=False, epsilon=0.1, **rope_side("q"), **rope_side("k")),
    "quantize_fp8": {
        "x": empty(4, 64),
        "scale": empty(dtype=torch.float32),
        "out": empty(4, 64, dtype=FP8),
        "scale_copy": None,
    },
    "dequantize_fp8": {"x": empty(4, 64, dtype=FP8), "scale": empty(1), "out": empty(4, 64)},
    "quantize_int8_rowwise": {
        "x": empty(4, 64),
        "codes": empty(4, 64, dtype=torch.int8),
        "scales": empty(4, 1, dtype=torch.float32),
        "stochastic": False,
        "noise_key": 0,
    },
}
OPERANDS = [(binding, name) for binding, call in VALID.items() for name in call if torch.is_tensor(call[name])]


def call(kernels, binding, **changes):
    """With CPU tensors. The device is checked last, so each other fault is reported first."""
    getattr(kernels, binding)(*{**VALID[binding], **changes}.values())


def plan(kernels, binding, **changes):
    pretended = {name: on_gpu(value) if torch.is_tensor(value) else value for name, value in VALID[binding].items()}
    return kernels.plan(binding, *{**pretended, **changes}.values())


@pytest.mark.parametrize("binding", VALID)
def test_a_valid_call_lacks_only_a_gpu(kernels, binding):
    assert plan(kernels, binding) == ("simt", "vector", None, None)
    with pytest.raises(ValueError, match="device must be a GPU"):
        call(kernels, binding)


@pytest.mark.parametrize(("binding", "name"), OPERANDS)
def test_each_operand_is_refused_by_name(kernels, binding, name):
    good = VALID[binding][name]
    for error, message, bad in [
        (TypeError, "dtype must be", good.double()),
        (TypeError, "must be a strided tensor", "text"),
        (ValueError, "rank must be at most 8", good.new_empty((1,) * 9)),
        (ValueError, "has no memory", good.to("meta")),
    ]:
        with pytest.raises(error, match=f"^{name}: {message}"):
            call(kernels, binding, **{name: bad})
    if good.element_size() > 1:
        with pytest.raises(ValueError, match=f"^{name}: address must be aligned"):
            plan(kernels, binding, **{name: on_gpu(good, address=good.data_ptr() + 1)})
    if good.ndim:
        with pytest.raises(ValueError, match=f"^{name}: .* must not be negative"):
            plan(kernels, binding, **{name: on_gpu(good, strides=(-1,) * good.ndim)})
    with pytest.raises(ValueError, match=f"^{name}: device must be"):
        plan(kernels, binding, **{name: good})
    with pytest.raises(ValueError, match=f"^{name}: device must be that of|device must be that of {name}$"):
        plan(kernels, binding, **{name: on_gpu(good, index=1)})


@pytest.mark.parametrize(
    ("binding", "name", "bad", "message"),
    [
        ("adaln", "x", empty(), "rank must be at least 1"),
        ("adaln", "x", empty(1, 1).expand(2**31, 64), "fewer than 2\\^31 rows"),
        ("adaln", "scale", empty(63), "does not broadcast"),
        ("adaln", "shift", empty(2, 4, 64), "does not broadcast"),
        ("adaln", "out", empty(3, 64), r"shape must be \(4, 64\), not \(3, 64\)"),
        ("adaln", "out", empty(64, 4).t(), "must be contiguous"),
        ("adaln", "out", empty(4, 64, dtype=torch.float16), "dtype must be bfloat16, not float16"),
        ("adaln", "eps", -1.0, "not negative"),
        ("adaln", "eps", "small", "must be a number"),
        ("adaln", "subtract_mean", 1, "must be a bool"),
        ("rms_gated_residual", "norm_weight", empty(1, 64), "shape must be"),
        ("rms_gated_residual", "residual", empty(5, 64), "does not broadcast"),
        ("rms_gated_residual", "gate", empty(4), "does not broadcast"),
        ("rms_gated_residual", "out", empty(4, 128)[:, :64], "must be contiguous"),
        ("rope", "q_table", empty(2, 2), "pairs, 2, 2"),
        ("rope", "q_table", empty(2, 1, 32, 2, 1), "pairs, 2, 2"),
        ("rope", "k_table", empty(2, 1, 33, 2, 2), "more pairs"),
        ("rope", "k_table", empty(3, 1, 32, 2, 2), "does not broadcast"),
        ("rope", "k_scale", empty(32), "shape must be"),
        ("rope", "q_out", empty(2, 1, 64).expand(2, 4, 64), "must not be expanded"),
        ("rope", "k_out", empty(2, 3, 64), "shape must be"),
        ("quantize_fp8", "x", empty(64, 4).t(), "must be contiguous"),
        ("quantize_fp8", "scale", empty(0, dtype=torch.float32), "must have 1 element"),
        ("quantize_fp8", "out", empty(4, 63, dtype=FP8), "shape must be"),
        ("dequantize_fp8", "scale", empty(2), "must have 1 element"),
        ("dequantize_fp8", "out", empty(256), "shape must be"),
        ("quantize_int8_rowwise", "codes", empty(260, dtype=torch.int8)[4:].view(4, 64), "aligned to 16 bytes"),
        ("quantize_int8_rowwise", "scales", empty(3, dtype=torch.float32), "must have 4 element"),
        ("quantize_int8_rowwise", "scales", empty(8, dtype=torch.float32)[::2], "must be contiguous"),
        ("quantize_int8_rowwise", "noise_key", 2**70, "must be from 0 to 4294967295"),
    ],
)
def test_ranks_extents_strides_and_ranges(kernels, binding, name, bad, message):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        call(kernels, binding, **{name: bad})


def test_the_number_of_arguments(kernels):
    arguments = list(VALID["adaln"].values())
    with pytest.raises(TypeError, match="subtract_mean: argument is missing"):
        kernels.adaln(*arguments[:-1])
    with pytest.raises(TypeError, match="too many arguments"):
        kernels.adaln(*arguments, 1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", SAMPLED)
def test_each_ops_native_path_satisfies_its_binding(kernels, name, dtype):
    assert plans_without_gpu(kernels, name, *sample_arguments(name, dtype=dtype)) in (["vector"], ["mixed"])


@pytest.mark.parametrize(
    ("layout", "norm_kernel", "rope_kernel"),
    [("padded_rows", "vector", "vector"), ("misaligned", "scalar", "scalar"), ("strided_last", "vector", "scalar")],
)
def test_views_choose_a_kernel_that_can_read_them(kernels, layout, norm_kernel, rope_kernel):
    x = laid_out(torch.randn(3, 64), layout)
    assert plans_without_gpu(kernels, "adaln", x, torch.randn(64), torch.randn(64)) == [norm_kernel]
    assert plans_without_gpu(kernels, "apply_rope1_", x, torch.randn(3, 32, 2, 2)) == [rope_kernel]
