"""The attention kernels step by step, at full size, and beside torch's other work."""

import pytest
import torch
from support.exact_attention import blocky, dense, error, sol
from support.targets import GPU_BACKEND, Target, assert_same_bits

import comfy_kitchen as ck
from comfy_kitchen.ops.attention import layout, native, quantize
from comfy_kitchen.runtime import devices

pytestmark = pytest.mark.gpu
GPU = Target("cuda", GPU_BACKEND)
INT8 = {"precision": "int8"}


def dequantized(packed, head):
    return (
        quantize.dequantize_queries(packed.q[head], packed.q_scale[head]),
        quantize.dequantize_keys(packed.k[head], packed.k_scale[head]),
        quantize.dequantize_values(packed.v[head], packed.v_scale[head]),
    )


@pytest.mark.parametrize("head_dim", [40, 128, 256])
def test_the_codes_are_those_of_the_pytorch_version(head_dim):
    q, k, v = (GPU.randn(1, 2, 192, head_dim, dtype=torch.float32, mean=0.3) for _ in range(3))
    ours, theirs = (ck.prequantize_int8_attention(q, k, v, **INT8, backend=name) for name in (GPU_BACKEND, "eager"))
    (own_q, own_k, own_v), (other_q, other_k, other_v) = dequantized(ours, 1), dequantized(theirs, 1)
    assert error(own_v, other_v) < 1e-3
    # The two rotations may differ, but not the scores.
    exact = q[0, 1] @ (k[0, 1] - k[0, 1].mean(0)).t() * head_dim**-0.5
    assert error(own_q @ own_k.t(), exact) < 1.1 * error(other_q @ other_k.t(), exact)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("sizes", [(64, 64), (64, 128), (200, 700)], ids=str)
def test_either_backend_reads_the_others_codes(native_tier, head_dim, sizes):
    q, k, v = (GPU.randn(1, 2, count, head_dim, dtype=torch.float32) for count in (*sizes, sizes[1]))
    for writer in (GPU_BACKEND, "eager"):
        packed = ck.prequantize_int8_attention(q, k, v, **INT8, backend=writer)
        got, want = (ck.int8_attention_from_prequantized(packed, backend=name) for name in (GPU_BACKEND, "eager"))
        assert error(got, want) < 0.01


@pytest.mark.parametrize("multiprocessors", [1, 4, 7, 132])
@pytest.mark.parametrize("head_dim", [64, 256])
def test_however_the_blocks_are_dealt_out(multiprocessors, head_dim, monkeypatch):
    q, k, v = (GPU.randn(1, 5, 650, head_dim) for _ in range(3))
    want, info = ck.int8_attention(q, k, v, **INT8), devices.device_info(q.device)
    monkeypatch.setattr(devices, "device_info", lambda device: info._replace(multiprocessors=multiprocessors))
    assert_same_bits(ck.int8_attention(q, k, v, **INT8), want)


def test_gathered_keys_keep_their_values(kernels):
    k, v = (GPU.randn(1, 2, 300, 128) for _ in range(2))
    kv, extra = native.quantize_kv(kernels, k, v), layout.KVBlocks.empty(k, 2, 2, 128)
    indices = torch.rand(2, 300, device="cuda").argsort()[:, :128].int()
    indices[:, 100:] = -1
    kernels.gather_keys(*kv.blocks, *extra, indices)
    assert extra.key_meta.view(torch.int32)[..., 4].tolist() == [[64, 36]] * 2
    rows = indices[1, :100].long()
    keys, values = (
        [quantize.dequantize_keys(source.keys[1], source.key_meta[1]) for source in (extra, kv.blocks)],
        [quantize.dequantize_values(source.values[1], kv.value_ranges[1]) for source in (extra, kv.blocks)],
    )
    assert error(keys[0][:100], keys[1][rows]) < 0.015
    assert_same_bits(values[0][:100], values[1][rows])


def require_memory(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB")


def test_300_000_keys_at_56_heads(native_tier):
    require_memory(20)
    k, v = (torch.empty(1, 300_000, 56, 128, device="cuda", dtype=torch.bfloat16).normal_() for _ in range(2))
    q = GPU.randn(1, 130, 56, 128)
    assert k.numel() > 2**31
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    assert error(GPU.call("int8_attention", *by_head, **INT8)[:, -1:], dense(*(x[:, -1:] for x in by_head))) < 0.02
    options = {"topk_ratio": 0.1, "q_offset": 299_000}
    want = ck.sol_attn(*(x[:, :, -1:] for x in (q, k, v)), **options, backend="eager")
    assert error(GPU.call("sol_attn", q, k, v, **options)[:, :, -1:], want) < 0.02
    del k, v, by_head
    torch.cuda.empty_cache()


@pytest.mark.parametrize("options", [{}, {"token_aug": 64}, {"topk_ratio": 0.2}], ids=str)
def test_graphs_replay_on_new_inputs(options):
    def both(q, k, v):
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        dense = ck.int8_attention(*by_head), *ck.int8_attention(*by_head, is_causal=True, return_lse=True, **INT8)
        return ck.sol_attn(q, k, v, **options), *dense

    tensors, graph = [blocky(GPU, 1, 1000, 2, 128) for _ in range(3)], torch.cuda.CUDAGraph()
    both(*tensors)
    with torch.cuda.graph(graph):
        results = both(*tensors)
    for x in tensors:
        x.copy_(blocky(GPU, 1, 1000, 2, 128))
    graph.replay()
    for got, want in zip(results, both(*tensors), strict=True):
        assert_same_bits(got, want)


def test_a_refusal_leaves_the_cuda_context_working(kernels):
    q, k, v = (blocky(GPU, 1, 300, 2, 64) for _ in range(3))
    keys, x = layout.KVBlocks.empty(k, 2, 5, 64), k.transpose(1, 2)
    for key_means in (
        torch.zeros(2, 64, device="cuda").half(),
        torch.zeros(2, 128, device="cuda")[:, ::2],
        q[0, 0, :1],
    ):
        with pytest.raises((TypeError, ValueError), match=r"^key_means: "):
            kernels.quantize_keys(keys.keys, keys.key_meta, key_means, None, None, x, None, None, None, None, x)
    assert error(GPU.call("sol_attn", q, k, v), sol(q, k, v)) < 0.02


BESIDE_TORCH = """
import sys, torch, comfy_kitchen as ck
q, k, v = torch.randn(3, 1, 4096, 2, 128, device="cuda", dtype=torch.bfloat16)
want = ck.sol_attn(q, k, v, tau=4.0, backend="eager").float()
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream() if sys.argv[1] == "side" else torch.cuda.default_stream()):
    for _ in range(3):
        got = ck.sol_attn(q, k, v, tau=4.0, backend=sys.argv[2])
        filled = torch.empty(1024, device="cuda").fill_(1)
        torch.cuda.synchronize()
        assert filled.sum() == 1024 and (got - want).norm() < 0.02 * want.norm()
"""


@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize("environment", [{}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}], ids=["cached", "uncached"])
def test_torch_works_after_each_call_in_a_fresh_process(python, stream, environment):
    done = python("-c", BESIDE_TORCH, stream, GPU_BACKEND, **environment)
    assert done.returncode == 0, done.stderr
