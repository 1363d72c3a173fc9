"""diffusers' own models, tiny and with random weights, each with the arguments of one step."""

import torch
from diffusers import FluxTransformer2DModel, QwenImageTransformer2DModel, WanTransformer3DModel


def flux():
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(16, 24, 24),
    )
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    return model.eval(), {
        "hidden_states": torch.randn(1, 16, 16),
        "encoder_hidden_states": torch.randn(1, 8, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.full((1,), 0.5),
        "img_ids": places,
        "txt_ids": torch.zeros(8, 3),
    }


def wan():
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 256}
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=64, num_layers=2, **sizes)
    return model.eval(), {
        "hidden_states": torch.randn(1, 4, 2, 4, 8),
        "timestep": torch.full((1,), 500),
        "encoder_hidden_states": torch.randn(1, 8, 32),
    }


def qwen_image():
    """With padded prompts, which give its attention a mask."""
    torch.manual_seed(0)
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 32, "axes_dims_rope": (16, 24, 24)}
    model = QwenImageTransformer2DModel(num_layers=2, attention_head_dim=64, num_attention_heads=2, **sizes)
    return model.eval(), {
        "hidden_states": torch.randn(2, 16, 16),
        "encoder_hidden_states": torch.randn(2, 8, 32),
        "encoder_hidden_states_mask": torch.arange(8) < torch.tensor([[8], [3]]),
        "timestep": torch.full((2,), 0.5),
        "img_shapes": [[(1, 4, 4)]] * 2,
    }


@torch.no_grad()
def step(model, inputs):
    def cast(name, value):
        return value.to(model.dtype) if name.endswith(("states", "projections")) else value

    return model(**{name: cast(name, value) for name, value in inputs.items()}, return_dict=False)[0]
