"""What ComfyUI does with a quantized file, which decides what may be quantized in it.

Only its loaders of diffusion models and of large text encoders read scales. Every other one takes codes for values.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from comfy_kitchen.models.blocks import Blocks, Shapes

# Those that ComfyUI 0.30 loads, less mxfp8 and fp8_e5m2, which are no smaller than fp8 and lose no less.
MIXED_FORMATS = ("int8", "fp8", "nvfp4", "w4a4")
# Where an all-in-one checkpoint keeps the diffusion model.
_MODEL_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")
_STRAY_KEYS = 5
_COMPANION = re.compile(
    r"^(vae|audio_vae|vocoder|first_stage_model|pretransform|cond_stage_model|conditioner|text_encoders?(_\d)?)(\.|$)"
    r"|\.language_backbone\."
)
# PixelDiT's loader cuts this one in two, without its scales.
_NO_LINEAR = re.compile(r"pixel_blocks\.\d+\.adaln_modulation\.0$")
_CROSS_ATTENTION_KEY = re.compile(r"(attn2|cross_?att\w*)\.(to_)?k(v|_proj|ey)?$")
_ALSO_MEASURED = re.compile(r"\.0\.(norm1\.linear|channelwise\.0|self_attn\.to_qkv)$")
# T5 of these widths is loaded without scales: base, ByT5 and XL.
_LESSER_T5_WIDTHS = (768, 1472, 2048)
_DIFFUSERS = "a model with diffusers' key names"


class Kind(NamedTuple):
    """A kind of file that ComfyUI loads without its scales. It has a key for each of `marks`, and none for `unless`."""

    description: str
    marks: tuple[str, ...]
    unless: str = "$^"
    # Whether its loader raises when it knows none of the keys, as opposed to running with random weights.
    is_refused_if_unknown: bool = True

    @property
    def is_renamed(self) -> bool:
        return self.description == _DIFFUSERS

    def fits(self, keys: Collection[str]) -> bool:
        def has(pattern: str) -> bool:
            return any(map(re.compile(pattern).search, keys))

        return all(map(has, self.marks)) and not has(self.unless)


_KINDS = [
    Kind(
        "a LoRA or another adapter",
        (r"(^|[._])lora[._]?(up|down|[AB]|linear_layer)(\.|$)|\.(hada_w1_a|lokr_w[12](_a)?|oft_blocks)$",),
        unless=r"\.base_layer\.weight$",
        is_refused_if_unknown=False,
    ),
    Kind(
        "a CLIP text encoder",
        (r"^(transformer\.)?(text_model\.encoder\.layers|(transformer\.)?resblocks)\.\d|\.0\.mixer\.Wqkv\.",),
        is_refused_if_unknown=False,
    ),
    Kind("a T5Gemma text encoder", (r"\.0\.pre_self_attn_layernorm\.",), is_refused_if_unknown=False),
    Kind(
        "a ControlNet or a model patch",
        (
            r"(^|\.)(controlnet_\w+|control_(model|blocks|layers|img_in|all_x_embedder)|input_hint_block|zero_convs)\."
            r"|^(after_proj_list|lllite_\w+|ip_adapter|position_net|feature_embedder|audio_proj\.proj1)\."
            r"|^(style_embedding|redux_down\.weight)$",
        ),
    ),
    Kind("an audio encoder", (r"(^|\.)(feature_extractor\.conv_layers|encoder\.embed_positions)\.", r"\.conv1?\.")),
    Kind(
        "a VAE",
        (
            r"^(encoder|decoder)\.(conv_in|conv_out|conv1|middle|unpatcher3d|layers\.\d+\.(layers|transformers))\."
            r"|^((post_)?quant_conv|geo_decoder|octree|pre_block|student\.dconv_encoder|vocoder)\."
            r"|^(decoder\.)?blocks\.\d+\.blocks\.\d+\.stack\.|\.attn_block\.attn\.qkv\.",
        ),
    ),
    Kind(
        "an image encoder",
        (
            r"^(id_encoder\.)?vision_model\.encoder\.layers\.|^visual\.transformer\.resblocks\."
            r"|^(encoder\.)?layer\.23\.layer_scale2\.|^bb\.layers\.|^(encoder\.)?backbone\.blocks\.0\.ls1\.",
        ),
        unless=r"(^|\.)model\.layers\.0\.",
    ),
    Kind("an upscaler", (r"^conv_first\.weight$",)),
    Kind(_DIFFUSERS, (r"^(joint_)?transformer_blocks\.0\.", r"^(pos_embed\.proj|x_embedder)\.weight$")),
    Kind(_DIFFUSERS, (r"^noise_refiner\.0\.attention\.norm_k\.",)),
    Kind(_DIFFUSERS, (r"^conv_in\.weight$", r"^down_blocks\.0\.resnets\.")),
]
_LESSER_T5 = Kind("a T5 text encoder smaller than XXL", (), is_refused_if_unknown=False)


def model_prefix(names: Collection[str]) -> str:
    counts = {prefix: sum(name.startswith(prefix) for name in names) for prefix in _MODEL_PREFIXES}
    return max(counts, key=counts.__getitem__) if max(counts.values()) > _STRAY_KEYS else ""


def kind_without_scales(shapes: Shapes) -> Kind | None:
    """`shapes` has every tensor of a file, by its key."""
    prefix = model_prefix(shapes)
    own = {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}
    if own.get("encoder.block.0.layer.0.SelfAttention.k.weight", (0,))[-1] in _LESSER_T5_WIDTHS:
        return _LESSER_T5
    return next((kind for kind in _KINDS if kind.fits(own)), None)


def is_companion(layer: str, prefix: str) -> bool:
    """Whether it belongs to the VAE or a text encoder of an all-in-one checkpoint."""
    return not layer.startswith(prefix) or bool(_COMPANION.search(layer))


def is_no_linear(layer: str) -> bool:
    return bool(_NO_LINEAR.search(layer))


def may_be_measured(layer: str, blocks: Blocks) -> bool:
    """ComfyUI tells models apart by the widths of their inputs, which it reads off the weights that take them."""
    if layer not in blocks:
        return bool(blocks)
    takes_condition = _CROSS_ATTENTION_KEY.search(layer.lower()) or blocks.widens_outside_input(layer)
    return blocks.is_in_first(layer) and bool(takes_condition or _ALSO_MEASURED.search(layer))
