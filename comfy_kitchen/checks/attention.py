"""Cases of attention. 8 bits cost about 1.5%."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from comfy_kitchen.checks.case import Case, Inputs, eager
from comfy_kitchen.runtime import devices

_LIMIT = 0.04
_INT8 = {"precision": "int8"}


def dense(inputs: Inputs) -> Iterator[Case]:
    for head_dim in (256, 64, 128):
        q, k, v = inputs.floats(1, 2, 70, head_dim), *(inputs.floats(1, 1, 200, head_dim) for _ in range(2))
        yield Case("int8_attention", (q, k, v), _INT8, f"head_dim {head_dim}", _LIMIT)
    yield Case("int8_attention", (q, k, v, None, inputs.floats(70, 200)), _INT8, "masked", _LIMIT)
    yield Case("int8_attention", (q, k, v, None, inputs.floats(200) > 0), _INT8, "padded", _LIMIT)
    yield Case("int8_attention_with_lse", (q, k, v), {**_INT8, "is_causal": True, "tokens_first": True}, limit=_LIMIT)
    if devices.device_info(inputs.device).has_wgmma:
        narrow = tuple(x.half() if x.dtype == torch.float32 else x for x in (q, k, v))  # float32 has no such kernel
        yield Case("int8_attention", narrow, {"precision": "exact"}, "exact")
    others = (1, 2, 70, 200, 128), inputs.dtype
    yield Case("attend_quantized", (*eager("quantize_attention", q, k, v), *others), limit=_LIMIT)
    yield Case(
        "quantize_attention",
        (q, k, v),
        limit=_LIMIT,
        decode=lambda *codes: [eager("attend_quantized", *codes, *others)],
    )


def sparse(inputs: Inputs) -> Iterator[Case]:
    q, k, v = (inputs.floats(1, 420, 1, 128) for _ in range(3))
    # Some keys stand out for every query, so that rounding cannot decide which ones are promoted.
    q[..., :16], k[..., :16] = 1, 0
    k[:, 5::64, :, :16] = 3
    yield Case("sol_attn", (q, k, v), {"topk_ratio": 0.3}, limit=_LIMIT)
    yield Case("sol_attn", (q, k, v), {"tau": 9.0, "token_aug": 64}, "token_aug", _LIMIT)
    yield Case("sol_attn_in_order", (q, k, v, inputs.order(420).view(1, 1, -1)), {"tau": 9.0}, limit=_LIMIT)
    yield Case("vsa2_attn", (q, k, v, q, (4, 8, 12), 36, 1), limit=_LIMIT)


def neighborhood(inputs: Inputs) -> Iterator[Case]:
    # Float16 stands in for float32, which has no kernel. One case has it anyway, for cards without bfloat16.
    own = torch.float16 if inputs.dtype == torch.float32 else inputs.dtype
    for head_dim, dtype in ((24, torch.float16), (64, own), (128, own)):
        (q, k, v), label = inputs.floats(3, 1, 3, 6, 7, 2, head_dim, dtype=dtype), f"head_dim {head_dim}"
        yield Case("na3d", (q, k, v, (2, 3, 5), (True, False, False)), label=label)
        yield Case(
            "window_attention",
            (q[:, 1:], k[..., :1, :], v[..., :1, :], [(3, 3), (5, 2), (4, 7)], 2, False),
            label=label,
        )
