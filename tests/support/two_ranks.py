"""One of two processes that broadcast and shard quantized models. tests/tensor/test_distributed.py starts them."""

import copy

import pytest
import torch
import torch.distributed as dist

import comfy_kitchen as ck
from comfy_kitchen.tensor import QuantizedTensor
from support import ranks, user_layout
from support.weights import HAS_E8M0, QUANTIZERS, assert_same_results, make_weight

KINDS = [kind for kind in (*QUANTIZERS, "awq", "svdquant") if HAS_E8M0 or kind != "mxfp8"]


class Adapted(torch.nn.Module):
    """A frozen layer, and a term that is trained."""

    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.bias = torch.nn.Parameter(torch.randn(len(weight)))
        self.seen = []

    def forward(self, x):
        self.seen.append(self.weight.detach().clone())
        return torch.nn.functional.linear(x, self.weight) + self.bias


def broadcast(kind):
    weights = []
    for seed in range(2):
        torch.manual_seed(seed)
        weights.append(make_weight(kind, shape=(160, 256)))
    own = weights[dist.get_rank()].clone()
    dist.broadcast(own, 1)
    assert_same_results(own, weights[1])
    own = weights[dist.get_rank()].clone()
    dist.broadcast(own.t(), 0, async_op=True).wait()
    assert_same_results(own, weights[0])


def built_in(kind, shape):
    return make_weight(kind, shape=shape, dtype=torch.float32)


def users(name, shape):
    user_layout.register()
    ck.quantize_model(layer := torch.nn.Linear(shape[1], shape[0]), name)
    return layer.weight.detach()


def shard(kind, make=built_in):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    # Half of 320 rows is no whole tile of scales.
    whole = torch.nn.Sequential(Adapted(make(kind, (256, 256))), Adapted(make(kind, (320, 256))))
    sharded = copy.deepcopy(whole)
    ck.prepare_for_fsdp(sharded)
    for module in (*sharded, sharded):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    for _ in range(2):
        x = torch.randn(5, 256)
        got, want = sharded(x), whole(x)
        assert torch.equal(got, want)
        got.square().sum().backward(), want.square().sum().backward()
        torch.testing.assert_close(sharded[0].bias.grad.full_tensor(), whole[0].bias.grad)
    for layer, original in zip(sharded, whole, strict=True):
        assert isinstance(layer.seen[-1], QuantizedTensor)
        assert_same_results(layer.seen[-1], original.weight)
        assert layer.weight.to_local().qdata.untyped_storage().nbytes() * 2 == original.weight.nbytes
        assert torch.equal(layer.weight.full_tensor(), original.weight.dequantize())
    sharded.load_state_dict(copy.deepcopy(sharded.state_dict()))
    assert torch.equal(sharded(x), want)


def mixed_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    whole, x = Adapted(built_in("w4a8", (128, 256))), torch.randn(3, 256)
    ck.prepare_for_fsdp(sharded := copy.deepcopy(whole))
    fully_shard(sharded, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert torch.equal(sharded(x), whole.bfloat16()(x.bfloat16()))


def unequal_rows():
    from torch.distributed.fsdp import fully_shard

    ck.prepare_for_fsdp(model := Adapted(built_in("int8", (129, 256))))
    with pytest.raises(ValueError, match=r"^weight: .* equal runs of rows"):
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))


def other_collectives():
    torch.manual_seed(0)
    weight = make_weight("int8")
    for write in (lambda: dist.all_reduce(weight), lambda: dist.all_gather([weight, weight], weight)):
        with pytest.raises(RuntimeError, match="cannot write to a QuantizedTensor"):
            write()
    dist.all_gather(copies := [torch.empty_like(weight.dequantize()) for _ in range(2)], weight)
    assert torch.equal(copies[1], weight.dequantize())


STEPS = {f"broadcast-{kind}": (broadcast, kind) for kind in KINDS} | {"other_collectives": (other_collectives,)}
if torch.__version__ >= "2.6":
    STEPS |= {f"shard-{kind}": (shard, kind) for kind in KINDS} | {
        f.__name__: (f,) for f in (mixed_precision, unequal_rows)
    }
    STEPS |= {f"shard-{name}": (shard, name, users) for name in ("affine", "row_scaled")}

if __name__ == "__main__":
    ranks.serve(STEPS)
