"""Blocks with resident weights, replayed as CUDA graphs."""

import gc
import weakref

import pytest
import torch
from support.transformer import error, inputs, twins
from torch import nn

import comfy_kitchen as ck
from comfy_kitchen.fusion.accelerator import Accelerator
from comfy_kitchen.fusion.host import Host, Intercept, Options

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*(unfused|CUDA graph)")]


def without_graph(model):
    return [block.no_cuda_graph for block in ck.acceleration_report(model).blocks]


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("format", [None, "int8", "w4a8"])
def test_a_graph_gives_the_programs_bits_and_results_of_its_own(format):
    plain, fast = twins("cuda", torch.bfloat16, format, cuda_graphs=True)
    ck.accelerate(plain, cuda_graphs=False)
    calls = [inputs("cuda", torch.bfloat16, image=300, text=text) for text in (7, 7, 9, 7, 9, 9)]
    results = [fast.blocks[1](*given) for given in calls]
    for given, got in zip(calls, results, strict=True):
        assert all(map(torch.equal, got, plain.blocks[1](*given)))
        assert torch.equal(fast(*given), plain(*given))
    assert without_graph(fast) == [None] * 3
    assert without_graph(plain) == ["they are turned off"] * 3


@pytest.mark.parametrize("leave", [ck.restore, lambda model: model.cpu()])
def test_their_memory_goes_with_the_model(leave):
    def left_over():
        before = allocated()
        fast = twins("cuda", torch.bfloat16, cuda_graphs=True)[1]
        weights = allocated() - before
        for _ in range(3):
            fast(*inputs("cuda", torch.bfloat16, image=4000))
        assert without_graph(fast) == [None] * 3
        leave(fast)
        return allocated() - before - weights * next(fast.parameters()).is_cuda

    left_over()  # cuBLAS keeps a workspace for the stream
    assert left_over() < 2**16


def test_the_first_pass_holds_no_memory_for_graphs():
    fast, given = twins("cuda", torch.bfloat16, "int8", cuda_graphs=True)[1], inputs("cuda", torch.bfloat16, image=4000)
    fast(*given)
    assert without_graph(fast) == ["it has not run often enough"] * 3
    before = allocated()
    fast(*given)
    assert without_graph(fast) == [None] * 3
    assert allocated() - before >= given[0].nbytes


def test_a_graph_outlives_those_of_another_model(monkeypatch):
    """Torch frees cuBLAS's workspace with any graph. Here it does so in the versions before 2.12 too."""
    reset = torch.cuda.CUDAGraph.reset
    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", lambda it: (torch._C._cuda_clearCublasWorkspaces(), reset(it)))

    class Deep(nn.Linear):
        """Few outputs and a long K, which cuBLAS splits and sums in its workspace."""

        def forward(self, x):
            return super().forward(nn.functional.layer_norm(x, x.shape[1:]) * x[0] + x[1]).repeat(1, 2**8)

    def model_with_graphs():
        model = nn.Sequential(*(nn.Sequential(Deep(2**14, 64)) for _ in range(2))).cuda().bfloat16()
        wanted = model.requires_grad_(False)(x)
        ck.accelerate(model, cuda_graphs=True)
        assert max(error(model(x), wanted) for _ in range(3)) < 1e-2
        assert without_graph(model) == [None] * 2
        return model, wanted

    x = torch.randn(16, 2**14, device="cuda", dtype=torch.bfloat16)
    (gone, _), (kept, wanted) = model_with_graphs(), model_with_graphs()
    ck.restore(gone)
    torch._C._cuda_clearCublasWorkspaces()
    allocated()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(2**25, dtype=torch.uint8, device="cuda") for _ in range(8)]
    assert error(kept(x), wanted) < 1e-2
    assert not any(map(torch.any, bystanders))


def test_inside_the_callers_own_graph():
    fast = twins("cuda", torch.bfloat16, "int8", cuda_graphs=True)[1]
    static, other = (inputs("cuda", torch.bfloat16) for _ in range(2))
    wanted, graph = [fast(*other) for _ in range(2)][-1], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = fast(*static)
    for target, source in zip(static, other, strict=True):
        target.copy_(source)
    graph.replay()
    assert torch.equal(got, wanted)


class Table(nn.Module):
    def forward(self, positions):
        angles = [
            positions[:, None] / 100 ** torch.linspace(0, 1, size, device=positions.device) for size in (8, 8, 24)
        ]
        return torch.cat([part for angle in angles for part in (angle.cos(), angle.sin())], -1)


class Fetched(nn.Module):
    """Its layers are brought to the GPU for each use, and stay there if they are resident."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64, elementwise_affine=False), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        hidden = nn.functional.silu(nn.functional.linear(self.norm(x), *Store.fetch(self.up)))
        return x + nn.functional.linear(hidden, *Store.fetch(self.down))


class Store:
    resident, held = weakref.WeakKeyDictionary(), []

    @staticmethod
    def fetch(layer):
        return Store.resident.get(layer) or (layer.weight.cuda(), layer.bias.cuda())

    @staticmethod
    def lease(recorder, fetch, layer):
        def acquire(layer):
            Store.held.append(layer)
            return fetch(layer)

        def is_resident(layer, given):
            return given is None or given is Store.resident.get(layer)

        given = recorder.lease(layer, acquire, lambda layer, _: Store.held.remove(layer), is_resident)
        Store.held.remove(layer)
        return given


def test_fetched_weights_get_a_graph_for_as_long_as_they_stay():
    model = nn.Sequential(Fetched(), Fetched()).requires_grad_(False)
    plain, x = lambda x: Fetched.forward(model[1], Fetched.forward(model[0], x)), torch.randn(9, 64, device="cuda")
    host = Host([Intercept(Store, "fetch", Store.lease)], ignored=[Store.fetch])
    accelerator = Accelerator(model, Options(cuda_graphs=True, host=host))
    accelerator.install()

    def has_graphs():
        assert max(error(model(x), plain(x)) for _ in range(3)) < 1e-5
        assert not Store.held
        assert [block.reason for block in accelerator.report().blocks] == [None, None]
        return [block.no_cuda_graph is None for block in accelerator.report().blocks]

    assert has_graphs() == [False, False]
    for scale in (1, 2):
        layers = [layer for block in model for layer in (block.up, block.down)]
        Store.resident.update({layer: (scale * layer.weight.cuda(), layer.bias.cuda()) for layer in layers})
        assert has_graphs() == [True, True]
    del Store.resident[model[1].down]
    assert has_graphs() == [True, False]


def test_an_embedder_becomes_a_graph():
    model = nn.Module()
    model.table, model.blocks = Table(), twins("cuda")[0].blocks
    ck.accelerate(model, cuda_graphs=True)
    for positions in torch.randn(3, 50, device="cuda"):
        assert torch.equal(model.table(positions), Table()(positions))
    assert without_graph(model) == [None]


def test_blocks_with_programs_of_their_own_share_one_pool():
    def held(strengths):
        fast = twins("cuda", torch.bfloat16, cuda_graphs=True)[1]
        for block, strength in zip(fast.blocks, strengths, strict=True):
            block.strength = strength
        before = allocated()
        for _ in range(3):
            fast(*inputs("cuda", torch.bfloat16, image=4000))
        assert without_graph(fast) == [None] * 3
        return allocated() - before

    held([1.0] * 3)  # cuBLAS keeps a workspace for the stream
    assert held([1.0, 2.0, 3.0]) < 1.1 * held([1.0] * 3)
