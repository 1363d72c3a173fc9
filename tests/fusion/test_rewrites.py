"""Random blocks, made of the steps that rewrites look for, give the same results once rewritten."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.transformer import error, reasons
from torch import nn
from torch.nn import functional

import comfy_kitchen as ck

WIDTH = 64


def heads(x):
    return x.unflatten(-1, (1, WIDTH)).transpose(1, 2)


def attend(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


# Each takes the block, two earlier values, and a row for each image.
STEPS = {
    "linear": lambda block, a, b, row: block.layer(a),
    "gated linear": lambda block, a, b, row: b + row * block.layer(a),
    "gated linear in place": lambda block, a, b, row: b.addcmul_(block.layer(a), row),
    "residual in place": lambda block, a, b, row: b.add_(block.layer(a)),
    "layer norm": lambda block, a, b, row: block.norm(a),
    "RMS norm": lambda block, a, b, row: functional.rms_norm(a, (WIDTH,), block.norm.weight, 1e-5),
    "modulation": lambda block, a, b, row: a * (1 + row) + row,
    "scale in place": lambda block, a, b, row: a.mul_(row),
    "sum": lambda block, a, b, row: a + b,
    "scaled sum": lambda block, a, b, row: torch.add(a, b, alpha=2),
    "GELU": lambda block, a, b, row: functional.gelu(a, approximate="tanh"),
    "SwiGLU": lambda block, a, b, row: functional.silu(a) * b.tanh(),
    "SiLU in place": lambda block, a, b, row: functional.silu(a, inplace=True),
    "copy": lambda block, a, b, row: a.clone(),
    "other strides": lambda block, a, b, row: a.transpose(0, 1).contiguous().transpose(0, 1),
    "part in place": lambda block, a, b, row: (a[..., :32].mul_(2), a)[1],
    "cat of columns": lambda block, a, b, row: block.wide(torch.cat([a, functional.gelu(b)], -1)),
    "cat of tokens": lambda block, a, b, row: torch.cat([block.layer(a), block.norm(b)], 1)[:, 1::2],
    "attention": lambda block, a, b, row: attend(heads(a), *[torch.cat([heads(block.layer(a)), heads(b)], 2)] * 2),
}


class Random(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.norm = recipe, nn.LayerNorm(WIDTH)
        self.layer, self.wide = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x, y, row):
        values = [x, y]
        for name, first, second in self.recipe:
            values.append(STEPS[name](self, values[-1 - first % len(values)], values[-1 - second % len(values)], row))
        return values[-1], values[len(values) // 2]


RECIPES = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 3)), min_size=2, max_size=7
)


@settings(max_examples=300)
@given(RECIPES, st.sampled_from([(1, 1), (1, 5), (2, 3), (2, 256)]))
@torch.no_grad()
def test_any_block(recipe, shape):
    torch.manual_seed(0)
    model = nn.ModuleList([Random(recipe)])
    ck.accelerate(model)
    for _ in range(2):
        first = torch.randn(*shape, WIDTH), torch.randn(*shape, WIDTH), torch.randn(shape[0], 1, WIDTH)
        second = [x.clone() for x in first]
        got, wanted = model[0](*first), Random.forward(model[0], *second)
        torch.testing.assert_close([*got, *first], [*wanted, *second], atol=2e-4, rtol=2e-4)
    assert reasons(model)[0] in (None, "none of its steps can be fused on this device")


@settings(max_examples=80)
@given(RECIPES, st.sampled_from([(1, 1), (2, 3), (2, 256)]))
@torch.no_grad()
def test_any_block_of_integer_layers_with_a_lora(recipe, shape):
    torch.manual_seed(0)
    model = nn.ModuleList([Random([*recipe, ("gated linear in place", 1, 0)])])
    ck.quantize_model(model, "int8", include="*", min_size=1)
    factors = {"layer.lora_up": (WIDTH, 8), "layer.lora_down": (8, WIDTH)}
    factors |= {"wide.lora_up": (WIDTH, 8), "wide.lora_down": (8, 2 * WIDTH)}
    ck.load_lora(model, {f"0.{name}.weight": torch.randn(size) * 0.2 for name, size in factors.items()})
    first = torch.randn(*shape, WIDTH), torch.randn(*shape, WIDTH), torch.randn(shape[0], 1, WIDTH)
    second = [x.clone() for x in first]
    got, wanted = ck.accelerate(model)[0](*first), Random.forward(model[0], *second)
    assert max(map(error, [*got, *first], [*wanted, *second])) < 0.04
    assert "LoRA in the epilogue" in ck.acceleration_report(model).blocks[0].fusions


@pytest.mark.parametrize("overlap", [lambda x: (x[:, :4], x[:, :4]), lambda x: (x[:, :4], x[:, 1:])])
@torch.no_grad()
def test_arguments_that_overlap_only_in_a_later_call(overlap):
    model = nn.ModuleList([Random([("layer norm", 1, 0), ("scale in place", 1, 0), ("gated linear", 1, 0)])])
    row, first = torch.randn(1, 1, WIDTH), torch.randn(1, 5, WIDTH)
    ck.accelerate(model)[0](torch.randn(1, 5, WIDTH)[:, :4], torch.randn(1, 5, WIDTH)[:, :4], row)
    wanted = Random.forward(model[0], *overlap(first.clone()), row)
    torch.testing.assert_close(model[0](*overlap(first), row), wanted)
