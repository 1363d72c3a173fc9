"""Quantize a pretrained vision transformer to each format, and compare its features with the original's.

pip install transformers matplotlib
python examples/quantize_dinov2.py
"""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path

import torch
from dinov2 import MODEL, photograph
from torch.nn import functional
from transformers import AutoModel

import comfy_kitchen as ck

FORMATS = ["int8", "fp8", "fp8_e5m2", "mxfp8", "w6a8", "w5a8", "w4a8", "nvfp4", "w4a4", "w3a8"]


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = AutoModel.from_pretrained(MODEL).to(device)
    pixels = functional.interpolate(photograph(), 224, mode="area").to(device)
    exact = original(pixels).last_hidden_state
    print("| Format | File, MB | Error of the weights | Similarity of the features |\n|---|---|---|---|")
    for name in (name for name in FORMATS if name != "mxfp8" or hasattr(torch, "float8_e8m0fnu")):
        model, loaded = copy.deepcopy(original), copy.deepcopy(original)
        errors = [layer.error for layer in ck.quantize_model(model, name) if layer.error is not None]
        with tempfile.TemporaryDirectory() as folder:
            ck.save_model(model, path := Path(folder, "model.safetensors"))
            ck.load_model(loaded, path)
            size = path.stat().st_size / 1e6
        similarity = functional.cosine_similarity(loaded(pixels).last_hidden_state, exact, dim=2).mean()
        print(f"| `{name}` | {size:.1f} | {sum(errors) / len(errors):.1%} | {similarity:.4f} |", flush=True)


if __name__ == "__main__":
    main()
