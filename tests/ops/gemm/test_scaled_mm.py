from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import float_formats as exact
from support.float_formats import E4M3, E5M2, needs_e8m0, product_case, refuses
from support.targets import FLOATS, floats, laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen import scaled_mm_v2 as v2
from comfy_kitchen.ops.gemm import scaled_mm
from comfy_kitchen.ops.gemm.shared_alpha import SharedAlpha
from comfy_kitchen.runtime import scratch

FORMATS = ["fp8", "nvfp4", "mxfp8"]
BLOCK_FORMATS = [
    pytest.param("nvfp4", marks=pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="no float4 dtype")),
    pytest.param("mxfp8", marks=needs_e8m0),
]


def assert_product(got, wanted, dtype):
    """Two roundings to `dtype`. Tensor cores sum FP8 products in about 14 bits."""
    assert (got.dtype, got.shape, got.is_contiguous()) == (dtype, wanted.shape, True)
    error = (got.cpu().double() - wanted).norm()
    assert error <= (torch.finfo(dtype).eps + (5e-4 if got.is_cuda else 1e-6)) * wanted.norm()


@pytest.mark.parametrize("name", FORMATS)
@given(
    m=st.sampled_from([0, 1, 19, 130]),
    n=st.sampled_from([0, 7, 32, 144]),
    k=st.sampled_from([0, 32, 96]),
    dtype=floats,
    bias_dtype=st.none() | floats,
    layout=layouts,
)
def test_any_shape_layout_and_dtype(target, name, m, n, k, dtype, bias_dtype, layout):
    arguments, wanted = product_case(name, m, n, k, target.device)
    bias = bias_dtype and target.randn(n, dtype=bias_dtype, layout=layout)
    got = target.call(f"scaled_mm_{name}", *(laid_out(tensor, layout) for tensor in arguments), bias, dtype)
    assert_product(got, wanted if bias is None else wanted + bias.cpu(), dtype)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_operands_are_decoded_in_parts(target, name, dtype, monkeypatch):
    monkeypatch.setattr(scratch, "scratch_bytes", lambda: 1000)
    (arguments, wanted), bias = product_case(name, 300, 264, 160, target.device), target.randn(264, dtype=dtype)
    assert_product(target.call(f"scaled_mm_{name}", *arguments, bias, dtype), wanted + bias.cpu(), dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_the_default_dtype_and_the_gradient_of_the_bias(target, name):
    (arguments, wanted), bias = product_case(name, 5, 16, 64, target.device), target.randn(16).requires_grad_()
    assert_product(getattr(ck.backends.eager, f"scaled_mm_{name}")(*arguments), wanted, torch.bfloat16)
    got, seed = target.call(f"scaled_mm_{name}", *arguments, bias), target.randn(5, 16)
    assert_product(got.detach(), wanted + bias.detach().cpu(), torch.bfloat16)
    torch.testing.assert_close(torch.autograd.grad(got, bias, seed)[0], seed.sum(0))


def test_alpha_replaces_the_tensor_scales_before_float16_could_overflow(target):
    codes, scales = (
        tensor.to(target.device) for tensor in exact.quantize_nvfp4(torch.ones(16, 64), torch.tensor(1e-9))
    )
    unused, alpha = target.tensor(torch.nan), target.tensor([2.0**-24])
    got = target.call("scaled_mm_nvfp4", codes, codes, unused, unused, scales, scales, None, torch.float16, alpha)
    assert (got == 64 * 2688**2 / 2**24).all()


@pytest.mark.parametrize(("left", "right"), [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
@pytest.mark.parametrize("k", [33, 64])
def test_scaled_mm_v2_on_any_fp8_formats_and_sizes(target, left, right, k):
    a, b = target.randn(5, k, dtype=left), target.randn(k, 16, dtype=right)
    scales, wanted = (target.tensor(0.5), target.tensor(3.0)), a.cpu().double() @ b.cpu().double() * 1.5
    with ck.use_backend(target.backend):
        assert_product(v2.scaled_mm_v2(a, b, *scales, out_dtype=torch.float16), wanted, torch.float16)
        assert_product(v2.scaled_mm_v2(a, b, *scales), wanted, left)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_scaled_mm_v2_with_block_recipes(name):
    (a, b, *scales), wanted = product_case(name, 5, 16, 64)
    recipe, swizzle = v2.ScalingType.BlockWise1x32, v2.SwizzleType.SWIZZLE_32_4_4
    if name == "nvfp4":
        a, b, scales = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2), (scales[2::-2], scales[3::-2])
        recipe, swizzle = (
            [v2.ScalingType.BlockWise1x16, v2.ScalingType.TensorWise],
            [swizzle, v2.SwizzleType.NO_SWIZZLE],
        )
    got = v2.scaled_mm_v2(a, b.t(), *scales, None, torch.float32, recipe, recipe, swizzle, swizzle)
    assert_product(got, wanted, torch.float32)


def test_scaled_mm_v2_is_one_graph():
    (a, b, *scales), wanted = product_case("fp8", 5, 16, 64)
    compiled = torch.compile(v2.scaled_mm_v2, fullgraph=True, backend="aot_eager")
    assert_product(compiled(a, b.t(), *scales, out_dtype=torch.float32), wanted, torch.float32)


def test_version_info():
    info = v2.get_pytorch_version_info()
    assert info["has_scaled_mm_v2"] == hasattr(torch.nn.functional, "scaled_mm")
    assert torch.__version__.startswith(info["parsed_version"])
    assert v2.TORCH_2_10.release == (2, 10, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_fp8_takes_torchs_product_where_the_gpu_has_one(dtype, monkeypatch):
    if scaled_mm.capability(torch.device("cuda", 0)) < (8, 9) or torch.version.hip:
        pytest.skip("needs FP8 tensor cores")
    monkeypatch.setattr(scaled_mm, "dequantized_matmul", None)
    (arguments, wanted), bias = product_case("fp8", 19, 32, 64, "cuda"), torch.randn(32).to(dtype)
    assert_product(ck.scaled_mm_fp8(*arguments, bias.cuda(), dtype), wanted + bias, dtype)


@pytest.fixture
def blackwell(monkeypatch):
    """Stands in for torch's block-scaled product, as it was before tensor scales, and lists the calls."""
    calls = []

    def like_blackwell(a, b, scale_a, scale_b, bias=None, *, out_dtype):
        assert a.is_contiguous()
        assert b.t().is_contiguous()
        calls.append(a.dtype)
        if a.dtype == E4M3:
            assert scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu
            result = exact.mxfp8_values(a, scale_a) @ exact.mxfp8_values(b.t(), scale_b).T
        else:
            assert scale_a.dtype == scale_b.dtype == E4M3
            left, right = a.view(torch.uint8), b.t().view(torch.uint8)
            result = exact.nvfp4_values(left, scale_a, False) @ exact.nvfp4_values(right, scale_b, False).T
        return (result if bias is None else result + bias).to(out_dtype)

    monkeypatch.setattr(scaled_mm, "has_block_scaled_mm", lambda device: True)
    monkeypatch.setattr(scaled_mm, "TORCH_SCALED_MM", None)
    monkeypatch.setattr(torch, "_scaled_mm", like_blackwell)
    return calls


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_block_formats_take_torchs_product_where_there_is_one(blackwell, name, dtype):
    ((a, *others), wanted), bias = product_case(name, 19, 32, 64), torch.randn(32).half()
    got = getattr(ck, f"scaled_mm_{name}")(laid_out(a, "permuted"), *others, bias, dtype)
    assert_product(got, wanted + bias, dtype)
    assert len(blackwell) == 1


@pytest.mark.parametrize("name", BLOCK_FORMATS[:1])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("on_second_gpu", [False, True])
def test_tensor_scales_that_torch_cannot_take_cost_no_second_result(
    blackwell, name, has_bias, on_second_gpu, monkeypatch
):
    def noting(*args, **kwargs):
        products.append(block_scaled(*args, **kwargs))
        return products[-1]

    products, block_scaled = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", noting)
    if on_second_gpu:
        monkeypatch.setattr(scaled_mm, "TORCH_SCALED_MM", pytest.fail)
        monkeypatch.setattr(SharedAlpha, "run", lambda *_: None)
    (arguments, wanted), bias = product_case(name, 19, 32, 64), torch.randn(32).bfloat16()
    got = ck.scaled_mm_nvfp4(*arguments, bias if has_bias else None)
    assert_product(got, wanted + bias * has_bias, torch.bfloat16)
    assert [product.data_ptr() for product in products] == [got.data_ptr()]


@pytest.mark.gpu
def test_streams_take_turns_at_torchs_one_alpha_and_other_gpus_keep_off():
    def matmul(value):
        alpha.fill_(value)
        for _ in range(20):
            torch.mm(square, square, out=product)
        return alpha.clone()

    shared, alpha, results = SharedAlpha(), torch.zeros(1, device="cuda"), []
    square, product = torch.ones(2, 2048, 2048, device="cuda")
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for value in range(6):  # the first calls allocate, which orders them anyway
        streams[value % 2].wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(streams[value % 2]):
            results.append(shared.run(alpha.device, partial(matmul, value)))
    torch.cuda.synchronize()
    assert [result.item() for result in results] == list(range(6))
    assert shared.run(torch.device("cuda", 1), pytest.fail) is None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = shared.run(alpha.device, partial(matmul, 7))
    graph.replay()
    assert captured.item() == 7


def failing_torch(monkeypatch, error):
    """Lists the number of rows in each call."""
    rows = []

    def fail(a, *args, **kwargs):
        rows.append(len(a))
        raise error

    monkeypatch.setattr(torch, "_scaled_mm", fail)
    monkeypatch.setattr(scaled_mm, "_refused", {})
    return rows


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@pytest.mark.parametrize(
    ("error", "tried"),
    [
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasLtMatmulAlgoGetHeuristic`"), [3, 5]),
        (RuntimeError("Float8_e4m3fn is only supported for ROCm 6.5 and above"), [3]),
        (NotImplementedError("no kernel"), [3]),
    ],
)
def test_a_lack_of_kernels_warns_once_and_is_remembered(blackwell, name, error, tried, monkeypatch):
    rows = failing_torch(monkeypatch, error)
    with pytest.warns(RuntimeWarning, match=f"torch has no scaled matmul .*{error}") as warned:  # noqa: PT031
        for m in (3, 3, 5, 3, 5):
            arguments, wanted = product_case(name, m, 16, 64)
            assert_product(getattr(ck, f"scaled_mm_{name}")(*arguments), wanted, torch.bfloat16)
    assert (len(warned), rows) == (1, tried)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        ValueError("Invalid scaling configuration"),
    ],
)
def test_any_other_error_is_raised_each_time(blackwell, name, error, monkeypatch):
    failing_torch(monkeypatch, error)
    for _ in range(2):
        with pytest.raises(type(error), match=str(error)):
            getattr(ck, f"scaled_mm_{name}")(*product_case(name, 3, 16, 64)[0])


@pytest.mark.parametrize("name", FORMATS)
def test_bad_arguments_are_named(name):
    (a, b, *scales), _ = product_case(name, 4, 8, 64)
    product = getattr(ck, f"scaled_mm_{name}")
    with refuses("b: the width must be that of a"):
        product(a, b[:, :16], *scales)
    with refuses("bias: shape"):
        product(a, b, *scales, torch.zeros(7))
    with refuses("scale_b: must have"):
        product(a, b, *scales[:-1], scales[-1].new_empty(2))
    with refuses("out_dtype: "):
        product(a, b, *scales, None, torch.int8)
