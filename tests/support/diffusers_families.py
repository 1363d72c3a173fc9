"""Small models of diffusers, of the families that ComfyUI has too and at sizes that it can run."""

import diffusers
import torch

HEADS = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 2}
WAN = HEADS | {"ffn_dim": 384, "text_dim": 192}
QWEN = HEADS | {"joint_attention_dim": 192}
MODELS = {
    "flux": (
        "FluxTransformer2DModel",
        HEADS
        | {"num_single_layers": 2, "joint_attention_dim": 192, "pooled_projection_dim": 64, "guidance_embeds": True},
    ),
    "wan": ("WanTransformer3DModel", WAN),
    "wan_flf": (
        "WanTransformer3DModel",
        WAN | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 256, "pos_embed_seq_len": 514},
    ),
    "wan_vace": ("WanVACETransformer3DModel", WAN | {"vace_layers": [0]}),
    "qwen": ("QwenImageTransformer2DModel", QWEN),
    "qwen_2511": ("QwenImageTransformer2DModel", QWEN | {"zero_cond_t": True}),
    "zimage": (
        "ZImageTransformer2DModel",
        {"dim": 384, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "cap_feat_dim": 192},
    ),
}


@torch.no_grad()
def build(name, **changes):
    """No two of its tensors are alike, as the norms are at first."""
    torch.manual_seed(0)
    class_name, config = MODELS[name]
    model = getattr(diffusers, class_name)(**config | changes).eval()
    for key, tensor in model.named_parameters():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        else:
            tensor.normal_(float(key.endswith("weight")), 0.1)
    return model


def inputs(name):
    generator = torch.Generator().manual_seed(1)
    shapes = {"latent": (1, 36 if name == "wan_flf" else 16, 1, 8, 12), "text": (1, 512 if "wan" in name else 7, 192)}
    shapes |= {"pooled": (1, 64), "frames": (1, 514, 1280), "hint": (1, 96, 1, 8, 12), "reference": (1, 16, 1, 8, 12)}
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()} | {
        "time": torch.tensor([0.75])
    }


def _tokens(latent):
    return torch.pixel_unshuffle(latent[:, :, 0], 2).flatten(2).mT


def _latent(tokens):
    return torch.pixel_shuffle(tokens[:, :24].mT.unflatten(2, (4, 6)), 2)[:, :, None]


@torch.no_grad()
def velocity(model, name):
    """Called as its pipeline calls it."""
    given = inputs(name)
    latent, text, time = given["latent"], given["text"], given["time"]
    if name == "flux":
        places = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(6.0))
        return _latent(model(_tokens(latent), text, given["pooled"], time, places, torch.zeros(7, 3), 4 * time).sample)
    if name == "zimage":
        return -model([latent[0]], 1 - time, [text[0]], return_dict=False)[0][0][None]
    if name.startswith("qwen"):
        images = [latent, given["reference"]] if name == "qwen_2511" else [latent]
        tokens, shapes = torch.cat([_tokens(image) for image in images], 1), [[(1, 4, 6)] * len(images)]
        return _latent(model(tokens, text, timestep=time, img_shapes=shapes).sample)
    more = {
        "wan_flf": {"encoder_hidden_states_image": given["frames"].view(2, 257, 1280)},
        "wan_vace": {"control_hidden_states": given["hint"]},
    }
    return model(latent, 1000 * time, text, **more.get(name, {})).sample
