"""Time and error of attention against the number of tokens, beside cuDNN's.

    python benchmarks/attention_sweep.py sweep.json

The inputs are a made-up video: smooth along the tokens, with noise, and with keys that resemble their queries. How much
sparse attention loses depends on the data, so read its error as an example.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch
from measuring import attention_error, device_us, make_parser, save
from torch import Tensor
from torch.nn import attention, functional

import comfy_kitchen as ck

TOKENS = [512, 1024, 2048, 3072, 4096, 8192, 16384, 32768]
HEADS, HEAD_DIMS = 24, (64, 128)


def video(tokens: int, head_dim: int) -> list[Tensor]:
    """q, k and v as (1, tokens, heads, head_dim)."""

    def smooth() -> Tensor:
        knots = torch.randn(1, HEADS * head_dim, tokens // 128 + 2, device="cuda")
        return functional.interpolate(knots, tokens, mode="linear").mT.unflatten(2, (HEADS, head_dim))

    content = 0.7 * smooth()
    return [(x + 0.6 * torch.randn_like(x)).bfloat16().contiguous() for x in (content, content, smooth())]


def by_head(attend: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        return attend(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


METHODS: dict[str, Callable[..., Tensor]] = {
    "cuDNN, bfloat16": partial(by_head, functional.scaled_dot_product_attention),
    "int8_attention": partial(by_head, ck.int8_attention),
    'precision="exact"': partial(by_head, partial(ck.int8_attention, precision="exact")),
    'precision="int8"': partial(by_head, partial(ck.int8_attention, precision="int8")),
    "sol_attn, tau=1": ck.sol_attn,
    "sol_attn, tau=1, token_aug=128": partial(ck.sol_attn, token_aug=128),
}


@torch.inference_mode()
def main() -> None:
    output = make_parser(__doc__).parse_args().output
    torch.manual_seed(0)
    times, errors = {}, {}
    for head_dim, tokens in itertools.product(HEAD_DIMS, TOKENS):
        tensors = video(tokens, head_dim)
        for name, method in METHODS.items():
            key = f"{head_dim}/{name}/{tokens}"
            errors[key] = attention_error(method(*tensors), *tensors)
            times[key] = device_us(partial(method, *tensors), 0.03)
            print(f"{key:44}{times[key]:10.1f} us{errors[key]:8.2%}", flush=True)
    save(output, us=times, error=errors)


if __name__ == "__main__":
    main()
