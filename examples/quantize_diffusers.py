"""Quantize a diffusers transformer while it loads, without ever holding the float model, then save and load it again.

pip install diffusers accelerate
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

from comfy_kitchen.integrations.diffusers import KitchenConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_quantized(folder: Path, target: Path) -> Any:
    options = {"torch_dtype": torch.bfloat16, "device_map": DEVICE}
    if not target.exists():
        model = FluxTransformer2DModel.from_pretrained(folder, quantization_config=KitchenConfig("int8"), **options)
        model.save_pretrained(target)
        del model
    model = FluxTransformer2DModel.from_pretrained(target, **options)
    model.set_attention_backend("comfy_kitchen")
    return model  # for FluxPipeline.from_pretrained(..., transformer=model)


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
        model = load_quantized(Path(sys.argv[1]), Path("transformer-int8"))
        print(f"one step gives {tuple(denoise(model).shape)}")
        return
    torch.manual_seed(0)
    original = FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=2, joint_attention_dim=256)
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(Path(folder, "transformer"), max_shard_size="10MB")
        model = load_quantized(Path(folder, "transformer"), Path(folder, "int8"))
    exact = denoise(original.bfloat16().to(DEVICE))
    print(f"relative error: {(denoise(model) - exact).norm() / exact.norm():.2%}")


if __name__ == "__main__":
    main()
