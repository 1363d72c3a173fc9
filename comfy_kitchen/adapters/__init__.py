"""LoRA, LoHa, LoKr, OFT, DoRA and IA3. All are differentiable in every tensor and compilable."""

from comfy_kitchen.adapters.low_rank import loha_bypass, loha_merge, lokr_bypass, lokr_merge, lora_bypass, lora_merge
from comfy_kitchen.adapters.rescaling import channel_scale, oft_apply, weight_decompose

__all__ = [
    "channel_scale",
    "loha_bypass",
    "loha_merge",
    "lokr_bypass",
    "lokr_merge",
    "lora_bypass",
    "lora_merge",
    "oft_apply",
    "weight_decompose",
]
