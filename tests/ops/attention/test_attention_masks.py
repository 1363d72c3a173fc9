"""What the 8-bit kernels find in a mask, against the definitions in PyTorch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.built_tiers import require_tier
from support.exact_attention import attention_kernel, dense, error, qkv
from support.targets import FLOATS, as_card, laid_out, layouts, plans_without_gpu
from torch.nn import functional

from comfy_kitchen.ops.attention import masks, native, native_masks

kinds = st.sampled_from([torch.bool, *FLOATS])
fills = st.sampled_from([-math.inf, -1e4, "minimum"])


def as_mask(keep, dtype, fill, layout):
    if dtype == torch.bool:
        return laid_out(keep, layout)
    fill = torch.finfo(dtype).min if fill == "minimum" else fill
    return laid_out(torch.randn(keep.shape, device=keep.device).where(keep, fill).to(dtype), layout)


def masking_of(target, mask, heads=1, key_heads=1):
    """From a real call, whose attention kernel is left out."""
    found, prepared = [], native_masks.prepared
    q, k, v = qkv(target, *mask.shape[2:], 8, heads, key_heads, len(mask))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_masks, "prepared", lambda *given: found.append(prepared(*given)) or found[0])
        patch.setattr(native, "quantize_kv", lambda *_, **__: native.QuantizedKV(None, None, None, None))
        patch.setattr(native, "attend", lambda *_, **__: None)
        target.call("int8_attention", q, k, v, attn_mask=mask, precision="int8")
    return found[0]


@pytest.fixture
def on_kernels(tiered):
    if not tiered.is_native:
        pytest.skip("the PyTorch version reads the mask as it is")
    return tiered


@given(keys=st.integers(1, 300) | st.integers(8190, 8200), dtype=kinds, fill=fills, layout=layouts)
def test_a_key_mask_is_compacted_in_order(on_kernels, keys, dtype, fill, layout):
    keep = torch.rand(3, 1, 1, keys) < torch.tensor([0.0, 0.4, 1.0]).view(3, 1, 1, 1)
    mask = as_mask(keep.to(on_kernels.device), dtype, fill, layout)
    (attended, is_flat), found = masks.attended_keys(mask), masking_of(on_kernels, mask)
    for item, flags in enumerate(attended if is_flat is None else attended | is_flat):
        want, kept = flags[0].nonzero()[:, 0], found.attended.kept[item]
        assert kept[: kept[-2]].tolist() == want.tolist()
        assert kept[-1] == (mask.dtype == torch.bool or not mask[item, 0, 0, want].any())
        assert (found.bias is None) == (dtype == torch.bool)
        assert found.bias is None or found.bias[item, 0, 0, : len(want)].tolist() == mask[item, 0, 0, want].tolist()


@given(
    rows=st.sampled_from([1, 2, 70]),
    keys=st.integers(1, 300) | st.sampled_from([2048, 2056, 2115]),
    key_heads=st.integers(1, 2),
    dtype=kinds,
    fill=fills,
    layout=layouts,
    has_empty_row=st.booleans(),
)
def test_the_blocks_and_keys_of_any_mask(on_kernels, rows, keys, key_heads, dtype, fill, layout, has_empty_row):
    keep = torch.rand(1, 2, rows, keys) < 0.01 / rows
    keep[..., keys // 2] = True
    keep[0, 1, -1] &= not has_empty_row
    mask = as_mask(keep.to(on_kernels.device), dtype, fill, layout)
    (attended, is_flat), found = masks.attended_keys(mask), masking_of(on_kernels, mask, 2, key_heads)
    flags = torch.cat([attended, torch.zeros_like(attended[..., :1]) if is_flat is None else is_flat], 2)
    assert torch.equal(found.attended.flags.bool(), flags.view(1, key_heads, -1, keys + 1).any(2))
    for block, part in enumerate(mask.split(64, 2)):
        attended, is_flat = masks.attended_keys(part)
        needed = functional.pad(attended if is_flat is None else attended | is_flat, (0, -keys % 64))
        assert torch.equal(found.sparsity.block_mask[:, block], native.pack_bits(needed.view(2, -1, 64).any(2)))


def test_each_item_counts_its_live_blocks(on_kernels, monkeypatch):
    found, quantize_kv = [], native.quantize_kv
    monkeypatch.setattr(native, "quantize_kv", lambda *a, **kw: found.append(quantize_kv(*a, **kw)) or found[-1])
    q, k, v = qkv(on_kernels, 8, 200, 64, batch=4)
    mask = (torch.arange(200) < torch.tensor([[0], [64], [65], [200]])).to(q.device)[:, None, None]
    on_kernels.call("int8_attention", q, k.where(mask.mT, math.nan), v, attn_mask=mask, precision="int8")
    meta = found[0].blocks.key_meta[::2]
    assert meta[..., :4].isfinite().all()
    assert meta.view(torch.int32)[..., 4].tolist() == [[0] * 4, [64, 0, 0, 0], [64, 1, 0, 0], [64, 64, 64, 8]]
    assert meta.view(torch.int32)[:, 0, 6].tolist() == [1, 1, 2, 4]


@pytest.mark.parametrize("fill", [False, -math.inf])
def test_a_band_whose_keys_lie_between_the_samples(any_card, fill):
    """K's large offset is only removed if the sample finds the odd keys."""
    q, k, v = qkv(any_card, 200, 600, 64, heads=4, dtype=torch.float16)
    k += 40 * any_card.randn(1, 2, 1, 64, dtype=k.dtype)
    rows, columns = torch.arange(200, device=q.device)[:, None], torch.arange(600, device=q.device)
    keep = ((3 * rows - columns).abs() < 70) & (columns % 2 == 1) & (rows // 64 != 1)
    mask = keep if fill is False else torch.where(keep, 0, fill)
    got = any_card.call("int8_attention", q, k, v, attn_mask=mask, precision="int8", kernel=attention_kernel(any_card))
    assert error(got, dense(q, k, v, attn_mask=keep)) < 0.02
    assert not got[:, :, 64:128].any()


@pytest.mark.parametrize(
    ("shape", "first"), [(None, []), ((3, 1, 1, 200), ["compact_keys"]), ((200, 200), ["scan_mask"])], ids=str
)
def test_the_launches_of_a_batch(kernels, shape, first):
    require_tier(kernels, "simt")
    x, mask = torch.randn(3, 2, 200, 64), shape and torch.ones(shape)
    with as_card(70):
        plans = plans_without_gpu(kernels, "int8_attention", x, x, x, attn_mask=mask, precision="int8")
    assert plans == [*first, "sample_keys", "attention_keys", "attention_values", "int8_attention_simt"]
