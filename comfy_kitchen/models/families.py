"""The models that both ComfyUI and diffusers have: what each calls their tensors, and diffusers' config for them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from comfy_kitchen.models.blocks import Shapes
from comfy_kitchen.models.header import CheckpointError

# ComfyUI's name of a layer or tensor, and diffusers' names of its rows from top to bottom, apart by spaces.
Table = Mapping[str, str]

HEAD_DIM = 128
# An empty tensor, by which ComfyUI knows the Qwen-Image models that have `zero_cond_t`.
ZERO_TIMESTEP = "__index_timestep_zero__"
_INDEX = re.compile(r"\w+\.(\d+)\.")


class Joined(NamedTuple):
    """One tensor of ComfyUI's."""

    parts: tuple[str, ...]  # diffusers' keys
    is_swapped: bool  # whether its halves have changed places


class Family(NamedTuple):
    name: str
    marks: tuple[str, ...]  # layers in `table` that tell it from other models
    table: Table  # "#" stands for the number of a block
    config: Callable[[Shapes], dict[str, Any]]
    swapped: Collection[str] = ()

    def config_of(self, shapes: Shapes, path: Path) -> dict[str, Any]:
        """diffusers' config of the model that ComfyUI finds in a file. `shapes` has every tensor, by ComfyUI's key."""
        try:
            return self.config(shapes)
        except KeyError as error:
            raise CheckpointError(f"{path} resembles {self.name}, but lacks {error}") from None
        except (IndexError, ValueError):
            raise CheckpointError(f"{path} resembles {self.name}, but its tensors have other axes") from None

    def _entries(self, keys: Collection[str]) -> dict[str, Joined]:
        """For all blocks that `keys` may have."""
        numbers = {found[1] for key in keys if (found := _INDEX.match(key))}
        return {
            name.replace("#", number) + suffix: Joined(
                tuple(part.replace("#", number) + suffix for part in parts.split()), name in self.swapped
            )
            for name, parts in self.table.items()
            for number in (sorted(numbers, key=int) if "#" in name else [""])
            for suffix in (".weight", ".bias", "")
        }

    def comfyui_keys(self, keys: Collection[str]) -> dict[str, Joined]:
        """The tensors of which diffusers' `keys` hold at least a part."""
        return {key: joined for key, joined in self._entries(keys).items() if any(p in keys for p in joined.parts)}


def original_key(key: str) -> str:
    """Flux's own files call the weight of these norms `scale`. ComfyUI has always read that, and now both."""
    return re.sub(r"(\.(query|key)_norm)\.weight$", r"\1.scale", key)


def _within(comfyui: str, diffusers: str, table: Table) -> dict[str, str]:
    return {comfyui + name: " ".join(diffusers + part for part in parts.split()) for name, parts in table.items()}


def _alike(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


def _depth(shapes: Shapes, stack: str) -> int:
    return len({key.split(".")[1] for key in shapes if key.startswith(f"{stack}.")})


def _flux_config(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["img_in.weight"]
    return {
        "_class_name": "FluxTransformer2DModel",
        "patch_size": 1,
        "in_channels": channels,
        "out_channels": 64,
        "num_layers": _depth(shapes, "double_blocks"),
        "num_single_layers": _depth(shapes, "single_blocks"),
        "attention_head_dim": HEAD_DIM,
        "num_attention_heads": width // HEAD_DIM,
        "joint_attention_dim": shapes["txt_in.weight"][1],
        "pooled_projection_dim": shapes["vector_in.in_layer.weight"][1],
        "guidance_embeds": "guidance_in.in_layer.weight" in shapes,
        "axes_dims_rope": [16, 56, 56],
    }


_FLUX_EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}
_FLUX_DOUBLE_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_FLUX_SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "linear2": "proj_out",
}
_FLUX = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    **_within("time_in.", "time_text_embed.timestep_embedder.", _FLUX_EMBEDDER),
    **_within("vector_in.", "time_text_embed.text_embedder.", _FLUX_EMBEDDER),
    **_within("guidance_in.", "time_text_embed.guidance_embedder.", _FLUX_EMBEDDER),
    **_within("double_blocks.#.", "transformer_blocks.#.", _FLUX_DOUBLE_BLOCK),
    **_within("single_blocks.#.", "single_transformer_blocks.#.", _FLUX_SINGLE_BLOCK),
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}


def _wan_config(shapes: Shapes) -> dict[str, Any]:
    (width, channels), depth = shapes["patch_embedding.weight"][:2], _depth(shapes, "blocks")
    config = {
        "_class_name": "WanTransformer3DModel",
        "patch_size": [1, 2, 2],
        "in_channels": channels,
        "out_channels": shapes["head.head.bias"][0] // 4,
        "num_layers": depth,
        "attention_head_dim": HEAD_DIM,
        "num_attention_heads": width // HEAD_DIM,
        "ffn_dim": shapes["blocks.0.ffn.0.bias"][0],
        "text_dim": shapes["text_embedding.0.weight"][1],
        "freq_dim": 256,
        "cross_attn_norm": True,
        "eps": 1e-6,
    }
    if "img_emb.proj.0.bias" in shapes:
        config |= {"image_dim": shapes["img_emb.proj.0.bias"][0], "added_kv_proj_dim": width}
    if "img_emb.emb_pos" in shapes:
        config["pos_embed_seq_len"] = shapes["img_emb.emb_pos"][1]
    if hints := _depth(shapes, "vace_blocks"):
        config["_class_name"] = "WanVACETransformer3DModel"
        config["vace_layers"] = list(range(0, depth, max(depth // hints, 1)))
        config["vace_in_channels"] = shapes["vace_patch_embedding.weight"][1]
    return config


_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", **_alike("norm_q norm_k")}
_WAN_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK = {
    "modulation": "scale_shift_table",
    **_within("self_attn.", "attn1.", _WAN_ATTENTION),
    "norm3": "norm2",
    **_within("cross_attn.", "attn2.", _WAN_ATTENTION | _WAN_IMAGE_ATTENTION),
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
}
_WAN_IMAGE_EMBEDDER = {
    "emb_pos": "pos_embed",
    "proj.0": "norm1",
    "proj.1": "ff.net.0.proj",
    "proj.3": "ff.net.2",
    "proj.4": "norm2",
}
_WAN = {
    **_alike("patch_embedding vace_patch_embedding"),
    **_within("text_embedding.", "condition_embedder.text_embedder.", {"0": "linear_1", "2": "linear_2"}),
    **_within("time_embedding.", "condition_embedder.time_embedder.", {"0": "linear_1", "2": "linear_2"}),
    "time_projection.1": "condition_embedder.time_proj",
    **_within("img_emb.", "condition_embedder.image_embedder.", _WAN_IMAGE_EMBEDDER),
    **_within("blocks.#.", "blocks.#.", _WAN_BLOCK),
    **_within("vace_blocks.#.", "vace_blocks.#.", _WAN_BLOCK | {"before_proj": "proj_in", "after_proj": "proj_out"}),
    "head.modulation": "scale_shift_table",
    "head.head": "proj_out",
}


def _qwen_image_config(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["img_in.weight"]
    is_layered = "time_text_embed.addition_t_embedding.weight" in shapes
    return {
        "_class_name": "QwenImageTransformer2DModel",
        "patch_size": 2,
        "in_channels": channels,
        "out_channels": 16,
        "num_layers": _depth(shapes, "transformer_blocks"),
        "attention_head_dim": HEAD_DIM,
        "num_attention_heads": width // HEAD_DIM,
        "joint_attention_dim": shapes["txt_norm.weight"][0],
        "axes_dims_rope": [16, 56, 56],
        "zero_cond_t": ZERO_TIMESTEP in shapes,
        "use_additional_t_cond": is_layered,
        "use_layer3d_rope": is_layered,
    }


_QWEN_IMAGE_BLOCK = {
    **_alike("img_mod.1 img_mlp.net.0.proj img_mlp.net.2 txt_mod.1 txt_mlp.net.0.proj txt_mlp.net.2"),
    **_within("attn.", "attn.", _alike("to_q to_k to_v to_out.0 norm_q norm_k")),
    **_within("attn.", "attn.", _alike("add_q_proj add_k_proj add_v_proj to_add_out norm_added_q norm_added_k")),
}
_QWEN_IMAGE = {
    **_alike("img_in txt_norm txt_in time_text_embed.addition_t_embedding"),
    **_alike("time_text_embed.timestep_embedder.linear_1 time_text_embed.timestep_embedder.linear_2"),
    **_within("transformer_blocks.#.", "transformer_blocks.#.", _QWEN_IMAGE_BLOCK),
    **_alike("norm_out.linear proj_out"),
}


def _z_image_config(shapes: Shapes) -> dict[str, Any]:
    width = shapes["cap_pad_token"][-1]
    return {
        "_class_name": "ZImageTransformer2DModel",
        "all_patch_size": [2],
        "all_f_patch_size": [1],
        "in_channels": 16,
        "dim": width,
        "n_layers": _depth(shapes, "layers"),
        "n_refiner_layers": _depth(shapes, "noise_refiner"),
        "n_heads": width // HEAD_DIM,
        "n_kv_heads": width // HEAD_DIM,
        "cap_feat_dim": shapes["cap_embedder.0.weight"][0],
        "norm_eps": 1e-5,
        "rope_theta": 256.0,
        "t_scale": 1000.0,
        "axes_dims": [32, 48, 48],
        "axes_lens": [1536, 512, 512],
    }


_Z_IMAGE_BLOCK = {
    "attention.qkv": "attention.to_q attention.to_k attention.to_v",
    "attention.q_norm": "attention.norm_q",
    "attention.k_norm": "attention.norm_k",
    "attention.out": "attention.to_out.0",
    **_alike("feed_forward.w1 feed_forward.w2 feed_forward.w3 adaLN_modulation.0"),
    **_alike("attention_norm1 attention_norm2 ffn_norm1 ffn_norm2"),
}
_Z_IMAGE = {
    "x_embedder": "all_x_embedder.2-1",
    **_alike("x_pad_token cap_pad_token t_embedder.mlp.0 t_embedder.mlp.2 cap_embedder.0 cap_embedder.1"),
    **_within("noise_refiner.#.", "noise_refiner.#.", _Z_IMAGE_BLOCK),
    **_within("context_refiner.#.", "context_refiner.#.", _Z_IMAGE_BLOCK),
    **_within("layers.#.", "layers.#.", _Z_IMAGE_BLOCK),
    **_within("final_layer.", "all_final_layer.2-1.", _alike("linear adaLN_modulation.1")),
}

FAMILIES = (
    # Flux's last modulation gives the shift first, and diffusers' the scale.
    Family(
        "Flux", ("single_blocks.#.linear2", "img_in"), _FLUX, _flux_config, swapped={"final_layer.adaLN_modulation.1"}
    ),
    Family("Wan", ("time_projection.1", "head.head"), _WAN, _wan_config),
    Family("Qwen-Image", ("transformer_blocks.#.img_mod.1", "txt_norm"), _QWEN_IMAGE, _qwen_image_config),
    Family("Z-Image", ("noise_refiner.#.attention.out", "x_embedder"), _Z_IMAGE, _z_image_config),
)
NAMES = ", ".join(family.name for family in FAMILIES)


def _weight_of(layer: str) -> str:
    return f"{layer.replace('#', '0')}.weight"


def in_diffusers(keys: Collection[str]) -> Family | None:
    """The family that has these keys in diffusers."""
    for family in FAMILIES:
        if all(_weight_of(family.table[mark]) in keys for mark in family.marks):
            return family
    return None


def in_comfyui(keys: Collection[str]) -> tuple[Family, str] | None:
    """The family that has these keys in ComfyUI, and what stands before them."""
    for family in FAMILIES:
        first, *others = map(_weight_of, family.marks)
        for prefix in (key.removesuffix(first) for key in keys if f".{key}".endswith(f".{first}")):
            if all(prefix + mark in keys for mark in others):
                return family, prefix
    return None
