"""Gated DeltaNet for a few tokens: a short convolution, then a recurrence on a matrix for each head of values."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.ops.attention.exact import product
from comfy_kitchen.ops.operands import Operands

FLOAT32 = (torch.float32,)


def check_convolution(operands: Operands, proj: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    batch, _, channels = operands.take("proj", proj, [None] * 3)
    taps = operands.take("conv_state", state, (batch, channels, None), [proj.dtype])[2] + 1
    if operands.take("conv_w", weight) not in ((channels, taps), (channels, 1, taps)):
        raise ValueError(
            f"conv_w: shape must be ({channels}, {taps}) or ({channels}, 1, {taps}), not {tuple(weight.shape)}"
        )
    if bias is not None:
        operands.take("conv_b", bias, (channels,))


def convolve(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """From (B, C, S, taps), the oldest first, to (B, C, S)."""
    sums = (windows * weight.float().reshape(len(weight), 1, -1)).sum(3)
    return functional.silu(sums if bias is None else sums + bias[:, None]).to(windows.dtype)


def _check_snapshots(operands: Operands, snapshots: Tensor | None, state: Tensor, steps: int) -> None:
    if (
        snapshots is not None
        and operands.take("snapshots", snapshots, (None, *state.shape), [state.dtype])[0] < steps - 1
    ):
        raise ValueError(f"snapshots: must have room for {steps - 1} states, not {len(snapshots)}")


@torch.no_grad()
def deltanet_conv_step(
    proj: Tensor, conv_state: Tensor, conv_w: Tensor, conv_b: Tensor | None = None, snapshots: Tensor | None = None
) -> Tensor:
    """SiLU of a causal convolution of `proj` (B, S, C), as (B, C, S). `conv_state` (B, C, taps - 1) moves on by S.

    Entry i of `snapshots` gets the state after token i, for all tokens but the last.
    """
    operands = Operands("deltanet_conv_step")
    check_convolution(operands, proj, conv_state, conv_w, conv_b)
    if (steps := proj.shape[1]) < 1:
        raise ValueError("proj: must have at least one token")
    _check_snapshots(operands, snapshots, conv_state, steps)
    windows = torch.cat([conv_state, proj.mT], 2).unfold(2, conv_state.shape[2] + 1, 1)
    if snapshots is not None:
        snapshots[: steps - 1] = windows[:, :, :-1, 1:].permute(2, 0, 1, 3)
    conv_state.copy_(windows[:, :, -1, 1:])
    return convolve(windows, conv_w, conv_b).contiguous()


class Layer(NamedTuple):
    """The arguments that both forms of the recurrence share, in their order."""

    x: Tensor
    w_a: Tensor
    w_b: Tensor
    dt_bias: Tensor
    g_decay: Tensor
    state: Tensor
    key_dim: int
    num_key_heads: int
    scale: float
    z: Tensor
    norm_weight: Tensor
    eps: float

    def check(self, operands: Operands) -> int:
        """Gives the channels of q, k and v together."""
        batch, steps, hidden = operands.take("x", self.x, [None] * 3)
        _, heads, key_width, width = operands.take("state", self.state, (batch, None, None, None), FLOAT32)
        if steps < 1:
            raise ValueError("x: must have at least one token")
        if self.num_key_heads < 1 or heads % self.num_key_heads:
            raise ValueError(
                f"num_key_heads: must divide the {heads} heads of state, which {self.num_key_heads} does not"
            )
        if self.key_dim != self.num_key_heads * key_width:
            raise ValueError(f"key_dim: must be {self.num_key_heads} heads of {key_width}, not {self.key_dim}")
        shapes = {
            "w_a": (heads, hidden),
            "w_b": (heads, hidden),
            "dt_bias": (heads,),
            "g_decay": (heads,),
            "norm_weight": (width,),
        }
        for name, shape in shapes.items():
            operands.take(name, getattr(self, name), shape)
        if operands.take("z", self.z).numel() != batch * steps * heads * width:
            raise ValueError(f"z: must reshape to {batch, steps, heads, width}, unlike {tuple(self.z.shape)}")
        return 2 * self.key_dim + heads * width

    def gates(self) -> Tensor:
        """(B, S, heads, 2): the state's decay, and the update's strength."""
        a, b = (product(self.x.float(), weight.float().t()) for weight in (self.w_a, self.w_b))
        return torch.stack([(self.g_decay * functional.softplus(a + self.dt_bias)).exp(), b.sigmoid()], 3)

    def split(self, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """From (B, C, S) to q and k, (B, S, key heads, 2, channels), and v, (B, S, heads, channels)."""
        tokens = mixed.mT.float()
        pairs = tokens[..., : 2 * self.key_dim].unflatten(2, (2, self.num_key_heads, -1)).transpose(2, 3)
        return pairs, tokens[..., 2 * self.key_dim :].unflatten(2, (self.state.shape[1], -1))

    def tokens(self, mixed: Tensor, gates: Tensor) -> list[Token]:
        pairs, v = self.split(mixed)
        units = functional.normalize(pairs, dim=4, eps=1e-12).repeat_interleave(v.shape[2] // self.num_key_heads, 2)
        fields = units[:, :, :, :1] * self.scale, units[:, :, :, 1:], v.unsqueeze(3), *gates[..., None, None].unbind(3)
        return list(map(Token, *(field.unbind(1) for field in fields)))

    def finish(self, outputs: Tensor) -> Tensor:
        """For (B, S, heads, channels)."""
        normalized = outputs * (outputs.square().mean(3, keepdim=True) + self.eps).rsqrt() * self.norm_weight
        return (normalized * functional.silu(self.z.float().reshape(outputs.shape))).to(self.x.dtype)


class Token(NamedTuple):
    """Each is (B, heads, 1, channels or 1)."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    strength: Tensor

    def advance(self, state: Tensor) -> Tensor:
        state = state * self.decay
        return state.addcmul_(self.k.mT, self.strength * (self.v - _read(state, self.k)))

    def output(self, state: Tensor) -> Tensor:
        return _read(state, self.q).squeeze(2)


def _read(state: Tensor, key: Tensor) -> Tensor:
    """Not as a matrix product, which TF32 would round."""
    return (state * key.mT).sum(2, keepdim=True)


@torch.no_grad()
def gated_delta_decode_fused(
    mixed_qkv: Tensor,
    x: Tensor,
    w_a: Tensor,
    w_b: Tensor,
    dt_bias: Tensor,
    g_decay: Tensor,
    state: Tensor,
    key_dim: int,
    num_key_heads: int,
    scale: float,
    z: Tensor,
    norm_weight: Tensor,
    eps: float,
    snapshots: Tensor | None = None,
) -> Tensor:
    """Runs the tokens of `mixed_qkv` (B, C, S) through `state` (B, heads, DK, DV). Gives (B, S, heads, DV).

    Entry i of `snapshots` gets the state after token i, for all tokens but the last.
    """
    layer = Layer(x, w_a, w_b, dt_bias, g_decay, state, key_dim, num_key_heads, scale, z, norm_weight, eps)
    operands, current, outputs = Operands("gated_delta_decode_fused"), state, []
    channels, steps = layer.check(operands), x.shape[1]
    operands.take("mixed_qkv", mixed_qkv, (len(x), channels, steps))
    _check_snapshots(operands, snapshots, state, steps)
    for step, token in enumerate(layer.tokens(mixed_qkv, layer.gates())):
        current = token.advance(current)
        outputs.append(token.output(current))
        if snapshots is not None and step < steps - 1:
            snapshots[step] = current
    result = layer.finish(torch.stack(outputs, 1))
    state.copy_(current)
    return result
