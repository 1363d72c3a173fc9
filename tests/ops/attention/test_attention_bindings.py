"""No bad argument reaches an attention kernel. None of this needs a GPU."""

import math
import re
from functools import partial

import pytest
import torch
from support.built_tiers import has_tier, require_tier
from support.targets import as_card, on_gpu, plans_without_gpu


def floats(*shape):
    return torch.zeros(shape)


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def codes(blocks):
    return torch.zeros(2, blocks, 64, 64, dtype=torch.int8)


def key_blocks(blocks, prefix=""):
    return {f"{prefix}keys": codes(blocks), f"{prefix}key_meta": floats(2, blocks, 8), f"{prefix}values": codes(blocks)}


def tokens(name):
    return {name: torch.zeros(1, 2, 200, 64, dtype=torch.bfloat16), "order": None, "block_lengths": words(4)}


TAIL = {"tail_stats": floats(2, 4, 2), "tail_acc": floats(2, 4, 64)}
VALUE_RANGES = {"value_ranges": floats(2, 2, 64)}
CODED = {"queries": codes(4), "query_scales": floats(2, 4, 64), "softmax_scale": 1.0, "blocks": 4, "heads": 2}
FLOATING = {**CODED, "queries": tokens("x")["x"], "query_scales": None}
PROBLEM = {
    **key_blocks(5),
    **VALUE_RANGES,
    **tokens("out"),
    "first_head": 0,
    "bias": floats(1, 2, 200, 300),
    "block_mask": words(2, 4, 1),
    **TAIL,
    **key_blocks(2, "extra_"),
    "for_each_pair": True,
    "extra_bias": floats(2, 4, 64),
    "lse": floats(2, 4, 64),
    "is_causal": False,
}
VALUE_BOUNDS = {"value_bounds": words(2, 3, 64)}
X = tokens("x")["x"]
FLAGS = torch.zeros(1, 2, 201, dtype=torch.uint8)
VALID = {
    "compact_keys": {"mask": floats(2, 1, 1, 200), "kept": words(2, 202), "bias": floats(2, 1, 1, 200)},
    "scan_mask": {"mask": floats(1, 4, 100, 200), "block_mask": words(4, 2, 1), "attended": FLAGS},
    "block_means": {"means": floats(2, 4, 64), "weights": floats(2, 4, 64), **tokens("x")},
    "smooth_k": {"means": floats(2, 4, 64), "key_means": floats(2, 64), "variances": floats(2, 64)},
    "sample_keys": {
        "k": X,
        "kept": words(1, 202),
        "attended": None,
        "v": X,
        "key_means": floats(2, 64),
        **VALUE_BOUNDS,
    },
    "quantize_queries": {
        "codes": codes(4),
        "scales": floats(2, 4, 64),
        "softmax_scale": 1.0,
        **tokens("x"),
    },
    "quantize_keys": {
        "codes": codes(4),
        "key_meta": floats(2, 4, 8),
        "key_means": floats(2, 64),
        **VALUE_BOUNDS,
        "value_means": floats(2, 4, 64),
        **tokens("k"),
        "kept": None,
        "attended": None,
        "v": X,
    },
    "quantize_values": {
        "codes": codes(4),
        **VALUE_RANGES,
        **VALUE_BOUNDS,
        **tokens("v"),
        "block_lengths": None,
        "kept": None,
        "attended": FLAGS,
    },
    "route_blocks": {
        "scores": floats(2, 4, 5),
        "query_means": floats(2, 4, 64),
        "variances": floats(2, 64),
        "key_meta": floats(2, 5, 8),
        "scale": 1.0,
        "tau": 1.0,
        "top_count": -1,
        **{
            f"{name}_{end}": block
            for name in ("sink_blocks", "sink_q", "band")
            for end, block in (("start", 1), ("end", 2))
        },
        "block_mask": words(2, 4, 1),
        "tail_stats": TAIL["tail_stats"],
        "entropies": None,
        "candidates": words(2, 2, 1),
        "references": floats(2, 4),
    },
    "promote_keys_mma": {
        "query_means": floats(2, 4, 64),
        "scale": 1.0,
        **key_blocks(5),
        **VALUE_RANGES,
        "references": floats(2, 4),
        "candidates": words(2, 2, 1),
        "promoted": words(2, 2, 64),
        **TAIL,
    },
    "gather_keys": {**key_blocks(5), **key_blocks(2, "extra_"), "indices": words(2, 2, 64)},
    "int8_attention_mma": {**CODED, **PROBLEM},
    "int8_attention_mma from floats": {**FLOATING, **PROBLEM},
    "int8_attention_sm90": {"num_sms": 132, **CODED, **PROBLEM},
    "int8_attention_sm90 from floats": {"num_sms": 132, **FLOATING, **PROBLEM},
}
VALID |= {name.replace("_mma", "_simt"): call for name, call in VALID.items() if "_mma" in name}
OPERANDS = [(binding, name) for binding, call in VALID.items() for name in call if torch.is_tensor(call[name])]


def tier_of(binding):
    return next((tier for tier in ("sm90", "mma") if f"_{tier}" in binding), "simt")


def plan(kernels, binding, **changes):
    name = binding.split()[0]
    require_tier(kernels, tier_of(name))
    arguments = {**VALID[binding], **changes}.values()
    return kernels.plan(name, *(on_gpu(item) if torch.is_tensor(item) else item for item in arguments))


@pytest.mark.parametrize("binding", VALID)
def test_a_valid_call_lacks_only_a_gpu(kernels, binding):
    assert plan(kernels, binding)[0] == tier_of(binding)
    with pytest.raises(ValueError, match="device must be a GPU"):
        getattr(kernels, binding.split()[0])(*VALID[binding].values())


@pytest.mark.parametrize(("binding", "name"), OPERANDS)
def test_each_operand_is_refused_by_name(kernels, binding, name):
    good, attempt = VALID[binding][name], partial(plan, kernels, binding)
    with pytest.raises(TypeError, match=f"^{name}: dtype must be"):
        attempt(**{name: good.double()})
    spread = on_gpu(good, strides=tuple(2 * stride for stride in good.stride()))
    for bad in [spread] if good.dtype == torch.uint8 else [spread, on_gpu(good, address=good.data_ptr() + 1)]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            attempt(**{name: bad})
    with pytest.raises(ValueError, match=f"^{name}: device must be that of|device must be that of {name}$"):
        attempt(**{name: on_gpu(good, index=1)})


@pytest.mark.parametrize(("binding", "name"), OPERANDS)
def test_an_operand_that_is_too_small_or_empty_is_refused(kernels, binding, name):
    """Where the first operand sets a size, the refusal names the one that disagrees with it."""
    good = VALID[binding][name]
    for axis in range(good.ndim):
        with pytest.raises(ValueError, match=f"^{name}: "):
            plan(kernels, binding, **{name: good.narrow(axis, 0, 0).contiguous()})
    axis = max(range(good.ndim), key=lambda axis: (good.shape[axis], -axis)) if name != "promoted" else 1
    with pytest.raises(ValueError, match=r"^\w+: "):
        plan(kernels, binding, **{name: good.narrow(axis, 0, good.shape[axis] // 2).contiguous()})


@pytest.mark.parametrize(
    ("binding", "name", "values"),
    [
        ("route_blocks", "sink_blocks_start", [-1, 2**31]),
        ("route_blocks", "sink_blocks_end", [0]),
        ("route_blocks", "sink_q_start", [-1]),
        ("route_blocks", "sink_q_end", [0]),
        ("route_blocks", "top_count", [-2, 6]),
        ("route_blocks", "tau", [math.nan, math.inf]),
        ("route_blocks", "scale", [math.nan]),
        ("route_blocks", "entropies", [floats(2, 5)]),
        ("quantize_keys", "order", [words(2, 100), words(3, 200), words(2, 400)[:, ::2], words(2, 0)]),
        ("quantize_keys", "kept", [words(1, 202)]),
        ("sample_keys", "attended", [FLAGS]),
        ("scan_mask", "attended", [FLAGS.new_zeros(1, 3, 201)]),
        ("compact_keys", "mask", [floats(2, 2, 1, 200), floats(2, 1, 2, 200)]),
        ("quantize_queries", "softmax_scale", [math.inf]),
        ("promote_keys_mma", "promoted", [words(2, 2, 320)]),
        ("int8_attention_mma", "first_head", [-1, 1]),
        ("int8_attention_mma from floats", "blocks", [0, 2**24 + 1]),
        ("int8_attention_mma from floats", "heads", [0, 2**30]),
        ("int8_attention_mma from floats", "softmax_scale", [math.nan]),
        ("int8_attention_sm90", "num_sms", [0]),
    ],
)
def test_values_out_of_range(kernels, binding, name, values):
    for bad in values:
        with pytest.raises(ValueError, match=f"^{re.escape(name)}: "):
            plan(kernels, binding, **{name: bad})


@pytest.mark.parametrize(
    "binding", [name for name in VALID if "floats" not in name and not {"mask", "k"} & {*list(VALID[name])[:1]}]
)
def test_more_blocks_than_the_indices_hold(kernels, binding):
    name, good = next(item for item in VALID[binding].items() if torch.is_tensor(item[1]))
    huge = torch.empty(2, 2**24 + 1, *good.shape[2:], dtype=good.dtype, device="meta")
    with pytest.raises(ValueError, match=f"^{name}: has more blocks than 32-bit indices hold"):
        plan(kernels, binding, **{name: on_gpu(good, shape=huge.shape, strides=huge.stride())})


@pytest.mark.parametrize("arch", [70, 75, 86, 90, 120])
def test_every_op_passes_its_own_bindings(kernels, arch):
    tier = "simt" if arch == 70 else "sm90" if arch == 90 and has_tier(kernels, "sm90") else "mma"
    require_tier(kernels, tier)
    x = torch.randn(2, 300, 3, 72).half()
    lengths = torch.full((5,), 9, dtype=torch.int32)
    with as_card(arch):
        for name, arguments, options in [
            ("int8_attention", (), {"attn_mask": torch.ones(300, 3, 1, dtype=torch.bool), "precision": "int8"}),
            ("int8_attention_with_lse", (), {"is_causal": True, "precision": "int8"}),
            ("sol_attn", (), {"key_bias": torch.ones(300), "block_len": lengths, "coarse_gate": x, "token_aug": 128}),
            ("sol_attn", (), {"key_order_from": 64}),
            ("vsa2_attn", (x, (3, 9, 11), 3, 1), {}),
        ]:
            assert plans_without_gpu(kernels, name, x, x, x, *arguments, **options)[-1] == f"int8_attention_{tier}"
