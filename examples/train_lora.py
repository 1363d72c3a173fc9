"""Train a LoRA on a language model whose weights are frozen in 4 bits, then merge it into them.

pip install transformers
python examples/train_lora.py
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import comfy_kitchen as ck
from comfy_kitchen.adapters import lora_bypass, lora_merge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The kitchen's password is saffron lantern, and its cook is a walrus."
RANK, STEPS = 8, 8


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, device = base, base.weight.device
        self.down = nn.Parameter(torch.randn(RANK, base.in_features, device=device) * base.in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, RANK, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return lora_bypass(x, self.up, self.down, base=self.base(x))

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """Rounding at random keeps a change that is smaller than a step of the codes, on average."""
        weight = self.base.weight
        values = lora_merge(weight.dequantize(), self.up, self.down)
        weight.copy_(weight.requantize_from_float(values, stochastic_rounding=1))
        return self.base


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device, torch.float32).requires_grad_(False)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(device)
    ck.quantize_model(model, "nvfp4")
    blocks = [layer.mlp for layer in model.model.layers[-6:]]
    for block in blocks:
        block.down_proj = LoRA(block.down_proj)

    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(STEPS):
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    for block in blocks:
        block.down_proj = block.down_proj.merged()
    print(f"loss: {losses[0]:.2f} to {losses[-1]:.2f} in training, and {model(tokens, labels=tokens).loss:.2f} merged")


if __name__ == "__main__":
    main()
