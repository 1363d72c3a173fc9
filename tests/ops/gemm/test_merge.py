"""The merge of LoRA and LoHa, on the kernel and in PyTorch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.targets import floats, laid_out, layouts

import comfy_kitchen as ck
from comfy_kitchen.ops.gemm.merge import merge_low_rank
from comfy_kitchen.runtime import devices

ranks = st.sampled_from([1, 4, 16, 24, 64, 72, 128])


def whole_numbers(target, dtype, *shape):
    return torch.randint(-1, 2, shape).to(target.device, dtype)


@given(
    shape=st.tuples(st.sampled_from([0, 1, 33, 64, 130]), st.sampled_from([0, 8, 12, 128, 200])),
    ranks=st.lists(ranks | st.sampled_from([0, 130]), min_size=1, max_size=2),
    dtypes=st.tuples(floats, floats),
    layouts=st.tuples(st.just("packed") | layouts, layouts),
)
def test_whole_numbers_merge_exactly(ops, shape, ranks, dtypes, layouts):
    weight = laid_out(whole_numbers(ops, dtypes[0], *shape), layouts[0])
    factors, delta = [], 0.5
    for rank in ranks:
        up, down = (whole_numbers(ops, dtypes[1], *size) for size in [(shape[0], rank), (rank, shape[1])])
        factors += [laid_out(up, layouts[1]), laid_out(down, layouts[1])]
        delta = delta * (up.double() @ down.double())
    merged = merge_low_rank(weight, *(*factors, None, None)[:4], 0.5, backend=ops.backend)
    torch.testing.assert_close(merged, (weight.double() + delta).to(weight.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("pairs", [1, 2])
def test_the_kernel_serves_16_bit_factors_and_rounds_as_torch_does(ops, dtype, pairs, monkeypatch):
    weight = ops.randn(150, 264, dtype=dtype)
    factors = [ops.randn(*shape, dtype=dtype) for shape in [(150, 20), (20, 264)] * pairs]
    factors[0][7] = torch.nan
    arguments = weight, *(*factors, None, None)[:4], -0.1
    wanted, info = merge_low_rank(*arguments, backend="eager"), devices.device_info(weight.device)
    if ops.is_native and info.has_mma and (info.has_bf16_mma or dtype == torch.float16):
        monkeypatch.setattr(torch, "mm", lambda *_, **__: pytest.fail("torch served the call"))
    merged = merge_low_rank(*arguments, backend=ops.backend)
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(merged, wanted, rtol=2 * eps, atol=4 * eps, equal_nan=True)
    assert merged.isnan().sum() == 264


def test_factors_that_do_not_fit_are_named():
    m = torch.zeros(8, 8)
    for name, factors in [
        ("down", (m, m[:4], None, None)),
        ("second_down", (m, m, m, None)),
        ("second_down", (m, m, m.half(), m.half())),
    ]:
        with pytest.raises(ck.NoCapableBackendError, match=f" {name}: "):
            merge_low_rank(m, *factors, 1.0)
