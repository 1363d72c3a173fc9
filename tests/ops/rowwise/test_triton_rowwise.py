"""Triton's row-wise kernels against the PyTorch versions. Naming the backend rules out a fallback."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.targets import (
    NORMS,
    ROPES,
    as_list,
    as_replayed,
    assert_same_bits,
    broadcastable,
    floats,
    laid_out,
    layouts,
    rotations,
)

import comfy_kitchen as ck
from comfy_kitchen.ops.rowwise.fused import fused_rowwise
from comfy_kitchen.ops.rowwise.norm_rope import norm_rope

triton_kernels = pytest.importorskip("support.triton_kernels")

E4M3 = torch.float8_e4m3fn
few = settings(max_examples=8)


def assert_agree(got, want):
    """Both are rounded once from float32, perhaps to neighbours."""
    size = want.float().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    torch.testing.assert_close(got, want, rtol=torch.finfo(want.dtype).eps, atol=4e-6 * size, equal_nan=True)


def check(triton, name, *arguments, **options):
    before = [item.clone() for item in arguments]
    wanted = as_list(getattr(ck, name.rstrip("_"))(*arguments, **options, backend="eager"))
    results = as_list(triton.call(name, *arguments, **options))
    for got, want in zip(results, wanted, strict=True):
        assert_agree(got, want)
    for argument, original in list(zip(arguments, before, strict=True))[len(results) * name.endswith("_") :]:
        assert_same_bits(argument, original)


def norm_arguments(name, x, scale, shift):
    return (x, scale.flatten()[: x.shape[-1]], x.flip(0), shift) if "gated" in name else (x, scale, shift)


def rope_arguments(name, q, k, table, weights):
    count = 1 if "1" in name else 2
    return *(q, k)[:count], table, *weights[: count * name.startswith("rms")]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("width", [72, 1152, 5120])
def test_norms_of_model_widths(triton, name, width):
    scale, shift, _ = triton.randn(2, 1, 3 * width).chunk(3, -1)
    check(triton, name, *norm_arguments(name, triton.randn(2, 2, width, mean=1, std=2), scale, shift))


@pytest.mark.parametrize("name", NORMS)
@few
@given(data=st.data(), rows=st.lists(st.integers(0, 3), max_size=4), width=st.sampled_from([1, 7, 64, 200]))
def test_norms_of_any_shape_layout_and_dtype(triton, name, data, rows, width):
    def operand(*shape):
        return triton.randn(*shape, dtype=data.draw(floats), layout=data.draw(layouts))

    terms = [operand(*data.draw(broadcastable((*rows, width)))) for _ in range(2)]
    check(triton, name, operand(*rows, width), *[operand(width)] * ("gated" in name), *terms, eps=0.25)


def test_more_axes_than_the_kernels_have(triton):
    x, term = triton.randn(2, 3, 2, 4, 16), triton.randn(2, 1, 2, 1, 16)
    check(triton, "adaln", x, term, term.flip(0))
    check(triton, "apply_rope1_", x.permute(3, 1, 0, 2, 4), rotations(4, 1, 2, 2, 8, device=triton.device))
    check(triton, "apply_rope1", x.permute(3, 1, 0, 2, 4), rotations(4, 3, 2, 2, 8, device=triton.device))


@pytest.mark.parametrize("name", ["adaln", "rms_adaln", "rms_rope1", "rms_rope_split_half1"])
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_rows_that_are_huge_tiny_zero_or_not_finite(triton, name, eps):
    x, weight = triton.randn(1, 1, 8, 72, dtype=torch.float32), triton.randn(72, dtype=torch.float32)
    x[0, 0, :6] *= triton.tensor([6e37, 1e20, 1e-30, 0, 1e4, 1])[:, None]
    x[0, 0, 6, 70], x[0, 0, 7, 3] = torch.inf, torch.nan
    if "rope" in name:
        check(triton, name, x, rotations(1, 1, 1, 36, device=triton.device), weight, epsilon=eps)
    else:
        check(triton, name, x, weight, weight, eps=eps)


@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_a_row_without_spread_gives_the_shift(triton, eps):
    shift = triton.randn(1, 72, dtype=torch.float32)
    assert torch.equal(triton.adaln(torch.full_like(shift, 65504), shift, shift, eps), shift)


@pytest.mark.parametrize("name", ROPES)
def test_rope_of_a_packed_projection(triton, name):
    q, k, v = triton.randn(2, 3, 15, 128).split([9, 3, 3], 2)
    table, values = rotations(2, 3, 1, 64, device=triton.device), v.clone()
    if name.endswith("_"):
        q, k, table = (tensor.transpose(1, 2) for tensor in (q, k, table))
    check(triton, name, *rope_arguments(name, q, k, table, triton.randn(2, 128)))
    assert_same_bits(v, values)


@settings(max_examples=20)
@given(data=st.data(), name=st.sampled_from(ROPES), width=st.sampled_from([2, 10, 24, 128, 520]))
def test_rope_of_any_shape_layout_and_dtype(triton, data, name, width):
    def operand(*shape):
        return triton.randn(*shape, dtype=data.draw(floats), layout=data.draw(layouts))

    rows = data.draw(st.lists(st.integers(1, 3), min_size=3 * name.startswith("rms"), max_size=3))
    table_rows = [data.draw(st.sampled_from([1, extent])) for extent in rows]
    table = rotations(*table_rows, width // 2, device=triton.device, dtype=data.draw(floats))
    q, k, weights = operand(*rows, width), operand(*rows, width), [operand(width), operand(width)]
    check(triton, name, *rope_arguments(name, q, k, laid_out(table, data.draw(layouts)), weights))


@pytest.mark.parametrize(("width", "rot_dim"), [(128, 96), (128, 6), (21, 8), (9, 8)])
def test_partial_rotation(triton, width, rot_dim):
    q, k, table = triton.randn(1, 3, 5, width), triton.randn(1, 3, 2, width), rotations(1, 3, 1, rot_dim // 2)
    check(triton, "rms_rope_split_half_", q, k, table.to(triton.device), triton.randn(width), rot_dim=rot_dim)


@pytest.mark.parametrize(
    ("norm", "across_heads", "head_dim"),
    [(None, False, 40), ("rms", False, 128), ("layer", False, 64), ("rms", True, 128), ("layer", True, 72)],
)
@settings(max_examples=3)
@given(data=st.data(), dtype=floats)
def test_norm_rope(triton, norm, across_heads, head_dim, data, dtype):
    rows = (2, 3, 5)
    x, out = (triton.randn(*rows, head_dim, dtype=dtype, mean=1, layout=data.draw(layouts)) for _ in range(2))
    steps = {name: triton.randn(*data.draw(broadcastable(rows)), head_dim, dtype=dtype) for name in ("weight", "bias")}
    steps["table"] = rotations(*data.draw(broadcastable(rows)), head_dim // 2, device=triton.device).flatten(-3)
    steps.pop(data.draw(st.sampled_from([None, *steps])), None)
    want = torch.empty_like(x)
    norm_rope(x, want, norm, across_heads, **steps, backend="eager")
    norm_rope(x, out, norm, across_heads, **steps, backend="triton")
    assert_agree(out, want)


def fused_steps(triton, kind, width):
    x, up, (weight, bias) = *triton.randn(2, 2, 2, width, std=2), triton.randn(2, width)
    if kind in ("layer", "rms", None):
        scale, shift = triton.randn(2, 1, 2 * width).chunk(2, -1)
        return {"x": x, "norm": kind, "weight": weight, "bias": bias, "scale": scale, "scale_offset": 1, "shift": shift}
    if kind == "gelu":
        return {"x": x, "activation": kind}
    multiplier = up[..., 24:] if kind == "silu" else None
    return {"x": x[..., 24:], "prefix": x[..., :24], "activation": kind, "multiplier": multiplier}


def fused(triton, backend, stored, width, steps, group_size=256):
    dtype = {"float": torch.bfloat16, "fp8": E4M3, "int8": torch.int8}[stored]
    out = torch.zeros(2, 2, width, dtype=dtype, device=triton.device)
    row_scales = torch.zeros(2, 2, 1, device=triton.device) if stored == "int8" else None
    options = {"fp8": {"fp8_scale": triton.tensor(0.01)}, "int8": {"group_size": group_size}}.get(stored, {})
    fused_rowwise(out=out, row_scales=row_scales, **steps, **options, backend=backend)
    return out, row_scales


@pytest.mark.parametrize("stored", ["float", "fp8", "int8"])
@pytest.mark.parametrize(
    ("kind", "width", "group_size"),
    [
        ("layer", 3072, 4),
        ("rms", 256, 256),
        (None, 72, 4),
        ("gelu", 200, 1),
        ("gelu_tanh", 2304, 1),
        ("silu", 48, 16),
    ],
)
def test_fused_rowwise(triton, stored, kind, width, group_size):
    steps = fused_steps(triton, kind, width)
    (got, got_scales), (want, want_scales) = (
        fused(triton, backend, stored, width, steps, group_size) for backend in ("triton", "eager")
    )
    if stored == "float":
        return assert_agree(got, want)
    if stored == "int8":
        assert_agree(got_scales, want_scales)
    # A value on the edge between two codes may take either.
    gaps = (got.view(torch.int8).int() - want.view(torch.int8).int()).abs()[(got.float() != 0) | (want.float() != 0)]
    assert gaps.max() <= 1
    assert gaps.float().mean() < 0.02
    return None


@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
def test_int8_rows_of_zeros_and_of_no_number(triton, spoiler):
    x = triton.randn(2, 2, 512)
    x[0, 0], x[0, 1, 300] = 0, spoiler
    codes, row_scales = fused(triton, "triton", "int8", 512, {"x": x}, 4)
    assert row_scales.isfinite().flatten().tolist() == [True, False, True, True]
    assert codes.any(-1).flatten().tolist() == [False, False, True, True]


def test_e4m3_of_every_float16(triton):
    x = torch.arange(-(2**15), 2**15, device=triton.device).short().view(torch.float16).view(8, -1)
    got, want = (torch.empty_like(x, dtype=E4M3) for _ in range(2))
    fused_rowwise(x, got, fp8_scale=triton.tensor(2.0), backend="triton")
    fused_rowwise(x, want, fp8_scale=triton.tensor(2.0), backend="eager")
    assert_same_bits(got, want)


def test_out_may_be_x_in_a_replay(triton):
    x = triton.randn(2, 2, 3072)
    want, _ = fused(triton, "eager", "float", 3072, {"x": x, "norm": "layer"})
    as_replayed("fused_rowwise")(x, x, norm="layer", backend="triton")
    assert_agree(x, want)


def test_a_row_that_is_too_wide_is_declined(triton):
    x = triton.randn(1, 40000)
    with pytest.raises(ck.NoCapableBackendError, match="x: has more than 32768 columns"):
        triton.adaln(x, x, x)


def wan_block(triton, tokens):
    x, weight, table = triton.randn(2, tokens, 5120), triton.randn(5120), rotations(1, tokens, 1, 64).to(triton.device)
    q = x.unflatten(-1, (40, 128))
    triton.adaln(x, weight, weight)
    triton.rms_rope1(q, table, weight[:128])
    triton.apply_rope_split_half1(q, table)


def test_a_new_length_needs_no_new_kernel(triton):
    def specializations(tokens):
        with triton_kernels.recorded(run=False) as launches:
            wan_block(triton, tokens)
        return [
            [
                value if parameter.is_constexpr else (value == 1, value % 16 == 0)
                for parameter, value in zip(launch.kernel.params, launch.args, strict=True)
                if isinstance(value, int) and not parameter.do_not_specialize
            ]
            for launch in launches
        ]

    assert specializations(1) == specializations(16) == specializations(77)


def test_the_kernels_compile_for_other_cards(triton):
    with triton_kernels.compiled_for():
        wan_block(triton, 2)
        fused(triton, "triton", "int8", 512, fused_steps(triton, "silu", 512))
        fused(triton, "triton", "fp8", 512, fused_steps(triton, "gelu", 512))
