"""Swap comfy-kitchen's RoPE and RMSNorm into a pretrained language model, and compare its logits with the original's.

pip install transformers safetensors
python examples/smollm2.py [--capture activations.safetensors]
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import comfy_kitchen as ck

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPTURED_LAYERS = (2, 12, 28)
TEXT = (
    "To make a loaf of bread, mix 500 g of flour with 350 g of water, 10 g of salt and a little yeast. Leave the "
    "dough overnight in a cool place, fold it twice, and shape it on a floured board. Meanwhile heat the oven, with "
    "a heavy pot inside, to 250 degrees.\n\nWhy does the crust turn brown? Sugars and proteins react in the heat, "
    "and the steam under the lid keeps the surface soft for long enough to let the loaf rise. After 45 minutes, tap "
    "its base: it should"
)


def rope_table(cos: Tensor, sin: Tensor) -> Tensor:
    """transformers repeats each angle for both halves of a head: (B, N, D) becomes (B, 1, N, D/2, 2, 2)."""
    cos, sin = cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))[:, None]


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return ck.apply_rope_split_half(q, k, rope_table(cos, sin))


def rms_norm(layer: Any, x: Tensor) -> Tensor:
    # rms_adaln multiplies by 1 + scale.
    return ck.rms_adaln(x, layer.weight.float() - 1, x.new_zeros(1), layer.variance_epsilon)


@contextmanager
def kitchen_ops() -> Iterator[None]:
    with (
        patch.object(modeling_llama, "apply_rotary_pos_emb", rope),
        patch.object(modeling_llama.LlamaRMSNorm, "forward", rms_norm),
    ):
        yield


def capture(model: Any, tokens: Tensor, path: str) -> None:
    """Saves what some layers see, in bfloat16. Unlike Gaussian inputs, it has outliers."""
    tensors = {}

    def keep(name: str, value: Tensor) -> None:
        tensors[name] = value.to("cpu", torch.bfloat16).contiguous()

    for index in CAPTURED_LAYERS:
        layer = model.model.layers[index]
        keep(f"{index}.norm_weight", layer.input_layernorm.weight)
        for name, module in (("hidden", layer.input_layernorm), ("mlp", layer.mlp.down_proj)):
            module.register_forward_pre_hook(lambda _, inputs, key=f"{index}.{name}": keep(key, inputs[0]))
        for name, module in (("q", layer.self_attn.q_proj), ("k", layer.self_attn.k_proj)):
            module.register_forward_hook(lambda _, __, output, key=f"{index}.{name}": keep(key, output))
    model.model.rotary_emb.register_forward_hook(lambda _, __, angles: tensors.update(table=rope_table(*angles).cpu()))
    model(tokens)
    save_file(tensors, path, metadata={"model": MODEL, "license": "Apache-2.0"})


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--capture", metavar="FILE", help="also save some layers' activations")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device, torch.float32)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)

    original = model(tokens).logits
    with kitchen_ops():
        swapped = model(tokens).logits
    error = ((swapped - original).norm() / original.norm()).item()
    agreeing = int((swapped.argmax(-1) == original.argmax(-1)).sum())
    print(f"relative error of the logits: {error:.1e}")
    print(f"same next token at {agreeing} of {tokens.numel()} positions")
    if arguments.capture:
        capture(model, tokens, arguments.capture)
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
