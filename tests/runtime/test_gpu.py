"""What only a GPU can show: streams, graph capture, 64-bit offsets, and living beside torch."""

import pytest
import torch
from support.targets import GPU_BACKEND, SAMPLED, as_list, assert_same_bits, rotations, sample_arguments

import comfy_kitchen as ck

pytestmark = pytest.mark.gpu


def native(name, *arguments):
    return as_list(getattr(ck, name)(*arguments, backend=GPU_BACKEND))


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        if torch.is_tensor(target):
            target.copy_(source)


@pytest.mark.parametrize("name", SAMPLED)
def test_the_native_backend_is_the_default(name):
    explanation = ck.explain(name, *sample_arguments(name, "cuda"))
    assert (explanation.backend, explanation.tier) == (GPU_BACKEND, "simt")


@pytest.mark.parametrize("name", SAMPLED)
def test_kernels_wait_for_earlier_work_on_a_side_stream(name):
    arguments, fresh = sample_arguments(name, "cuda"), sample_arguments(name, "cuda")
    native(name, *arguments)  # loading a kernel synchronizes, which would hide a wrong stream
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        overwrite(arguments, fresh)
        results = native(name, *arguments)
    torch.cuda.synchronize()
    for got, want in zip(results, native(name, *fresh), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("name", SAMPLED)
def test_graph_replay_on_new_inputs(name):
    arguments, graph = sample_arguments(name, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = native(name, *arguments)
    for _ in range(2):
        fresh = sample_arguments(name, "cuda")
        if "fp8" in name:
            fresh[1].uniform_(0.01, 0.1)
        overwrite(arguments, fresh)
        graph.replay()
        for got, want in zip(results, native(name, *fresh), strict=True):
            assert_same_bits(got, want)


def test_a_refused_call_leaves_the_gpu_usable(kernels):
    x = torch.randn(4, 64, device="cuda")
    with pytest.raises(ValueError, match="shift: device"):
        kernels.adaln(x, x, x.cpu(), torch.empty_like(x), 1e-6, True)
    with pytest.raises(RuntimeError, match="invalid device"):
        kernels.probe(torch.cuda.device_count())
    assert torch.empty(64, device="cuda").fill_(1).sum().item() == 64
    torch.testing.assert_close(ck.adaln(x, x, x, backend=GPU_BACKEND), ck.adaln(x, x, x, backend="eager"))


def test_a_declined_call_falls_back_and_explain_says_why(registry):
    registry.disable("triton")
    x = torch.randn(1, 1, 1, 1, 1, 1, 1, 2, 64, device="cuda")
    explanation = ck.explain(ck.adaln, x, x, x)
    assert (explanation.backend, explanation.declined[GPU_BACKEND]) == ("eager", "x: has more than 8 axes")
    torch.testing.assert_close(ck.adaln(x, x, x).squeeze(), ck.adaln(*[x.squeeze()] * 3))
    odd = x.squeeze()[:, :7]
    assert "multiple of 16 bytes" in ck.explain(ck.adaln, odd, odd, odd).declined[f"{GPU_BACKEND}/vector"]


@pytest.mark.parametrize("width", [4096, 4098])  # the vector and the scalar kernels
def test_more_than_2_to_the_31_elements(width):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    x = torch.empty(2**19 + 70, width, device="cuda", dtype=torch.bfloat16).normal_()
    assert x[:-64].numel() > 2**31
    vector, scale = x[0].clone(), torch.tensor(0.02, device="cuda")
    head = 128 if width == 4096 else 2 * 683
    table = rotations(1, 1, 1, head // 2, device="cuda")
    calls = {
        "adaln": lambda x: native("adaln", x, vector, x),
        "gated": lambda x: native("rms_gated_residual", x, vector, x, vector),
        "int8": lambda x: native("quantize_int8_rowwise", x),
        "fp8": lambda x: native("dequantize_per_tensor_fp8", *native("quantize_per_tensor_fp8", x, scale), scale),
        "rope": lambda x: native("rms_rope1", x.view(len(x), 1, -1, head), table, vector[:head]),
    }
    for call in calls.values():
        results = call(x)
        for part in (slice(0, 64), slice(-64, None)):
            for got, want in zip(results, call(x[part].clone()), strict=True):
                assert_same_bits(got[part], want)
        del results, got
    del x
    torch.cuda.empty_cache()
