"""Quantize the files of a diffusers transformer, and load the result without ever holding the float model.

pip install diffusers
python examples/quantize_diffusers.py [FOLDER]

FOLDER is the `transformer` folder of a Flux model. Without it, a small one with random weights stands in.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

import comfy_kitchen as ck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_quantized(folder: Path, target: Path) -> Any:
    if not target.exists():
        ck.quantize_checkpoint(folder, target, "int8")
    with torch.device("meta"):
        model = FluxTransformer2DModel.from_config(FluxTransformer2DModel.load_config(folder))
    ck.load_model(model.bfloat16(), target, device=DEVICE)
    return model.eval()  # for FluxPipeline.from_pretrained(..., transformer=model)


@torch.no_grad()
def denoise(model: Any) -> torch.Tensor:
    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)

    config, one = model.config, torch.ones(1, device=DEVICE)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(8.0), torch.arange(8.0)).to(DEVICE)
    text = noise(1, 16, config.joint_attention_dim), noise(1, config.pooled_projection_dim)
    guidance = 3.5 * one if config.guidance_embeds else None
    return model(noise(1, 64, config.in_channels), *text, one / 2, places, 0 * places[:16], guidance).sample.float()


def main() -> None:
    if len(sys.argv) > 1:
        model = load_quantized(Path(sys.argv[1]), Path("transformer-int8.safetensors"))
        print(f"one step gives {tuple(denoise(model).shape)}")
        return
    torch.manual_seed(0)
    original = FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=2, joint_attention_dim=256)
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(Path(folder, "transformer"), max_shard_size="10MB")
        model = load_quantized(Path(folder, "transformer"), Path(folder, "int8.safetensors"))
    exact = denoise(original.bfloat16().to(DEVICE))
    print(f"relative error: {(denoise(model) - exact).norm() / exact.norm():.2%}")


if __name__ == "__main__":
    main()
