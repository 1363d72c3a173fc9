"""Gated DeltaNet for speculative decoding. A step first commits the rows that were accepted from the step before, then
evaluates a tree of drafts without keeping them. docs/decoding.md has the control words and the buffers.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.ops.decoding.deltanet import FLOAT32, Layer, check_convolution, convolve
from comfy_kitchen.ops.operands import Operands

SLOTS = 16
CONTROL_WORDS = 2 + 3 * SLOTS
_KEEP = 32


class _Control(NamedTuple):
    """Clamped, since an index out of range would end the GPU's context."""

    pending: Tensor
    own_half: Tensor
    accepted: Tensor
    parents: Tensor
    rows: Tensor
    keeps: Tensor

    @staticmethod
    def read(operands: Operands, ctl: Tensor, name: str, steps: int) -> _Control:
        operands.take("ctl", ctl, (CONTROL_WORDS,), [torch.int32])
        if not 1 <= steps <= SLOTS:
            raise ValueError(f"{name}: must have from 1 to {SLOTS} tokens, not {steps}")
        pending, parity, accepted, parents, program = ctl.long().split([1, 1, SLOTS, SLOTS, SLOTS])
        history = pending.clamp(0, SLOTS), parity & 1, accepted.clamp(0, SLOTS - 1)
        program = program[:steps]
        return _Control(
            *history, parents[:steps].clamp(-1, steps - 1), (program % _KEEP).clamp_max(steps - 1), program >= _KEEP
        )

    def earlier(self, buffer: Tensor, axis: int) -> Tensor:
        """The accepted rows, and then others. `axis` is that of the rows within a half."""
        return buffer.index_select(0, 1 - self.own_half)[0].index_select(axis, self.accepted)

    def write(self, buffer: Tensor, axis: int, rows: Tensor) -> None:
        buffer.narrow(axis + 1, 0, rows.shape[axis]).index_copy_(0, self.own_half, rows[None])


def gated_delta_deferred_buffers(
    batch: int, channels: int, heads: int, num_key_heads: int, dtype: torch.dtype, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`qkv_buf`, `proj_buf`, `gates_buf` and `sumsq_buf`, which carry a step's rows to the next."""
    return (
        torch.empty(2, batch, channels, SLOTS, dtype=dtype, device=device),
        torch.empty(2, batch, SLOTS, channels, dtype=dtype, device=device),
        torch.empty(2, batch, SLOTS, heads, 2, dtype=torch.float32, device=device),
        torch.empty(2, batch, SLOTS, num_key_heads, 2, dtype=torch.float32, device=device),
    )


@torch.no_grad()
def deltanet_conv_step_deferred(
    proj: Tensor,
    conv_state: Tensor,
    conv_w: Tensor,
    conv_b: Tensor | None,
    proj_buf: Tensor,
    qkv_buf: Tensor,
    ctl: Tensor,
) -> None:
    """Moves the accepted inputs into `conv_state`, and convolves each row of `proj` (B, S, C) with its ancestors."""
    operands = Operands("deltanet_conv_step_deferred")
    check_convolution(operands, proj, conv_state, conv_w, conv_b)
    (batch, steps, channels), kept = proj.shape, conv_state.shape[2]
    operands.take("proj_buf", proj_buf, (2, batch, SLOTS, channels), [proj.dtype])
    operands.take("qkv_buf", qkv_buf, (2, batch, channels, SLOTS), [proj.dtype])
    control = _Control.read(operands, ctl, "proj", steps)

    history = torch.cat([conv_state, control.earlier(proj_buf, 1).mT], 2)
    committed = history.index_select(2, control.pending + torch.arange(kept, device=proj.device))
    # Rows count from 0, and the committed inputs back from -1.
    lineage = [torch.arange(steps, device=proj.device)]
    for _ in range(kept):
        lineage.insert(0, control.parents[lineage[0].clamp_min(0)].where(lineage[0] >= 0, lineage[0] - 1))
    mixed = convolve(torch.cat([committed, proj.mT], 2)[:, :, torch.stack(lineage, 1) + kept], conv_w, conv_b)
    conv_state.copy_(committed)
    control.write(qkv_buf, 2, mixed)
    control.write(proj_buf, 1, proj)


@torch.no_grad()
def gated_delta_decode_deferred(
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
    qkv_buf: Tensor,
    gates_buf: Tensor,
    sumsq_buf: Tensor,
    ctl: Tensor,
) -> Tensor:
    """Runs the accepted rows through `state`, then this step's program on a copy. Gives (B, S, heads, DV)."""
    layer = Layer(x, w_a, w_b, dt_bias, g_decay, state, key_dim, num_key_heads, scale, z, norm_weight, eps)
    operands = Operands("gated_delta_decode_deferred")
    channels, (batch, steps, _) = layer.check(operands), x.shape
    operands.take("qkv_buf", qkv_buf, (2, batch, channels, SLOTS))
    operands.take("gates_buf", gates_buf, (2, batch, SLOTS, state.shape[1], 2), FLOAT32)
    operands.take("sumsq_buf", sumsq_buf, (2, batch, SLOTS, num_key_heads, 2), FLOAT32)
    control = _Control.read(operands, ctl, "x", steps)

    committed = state
    for index, token in enumerate(layer.tokens(control.earlier(qkv_buf, 2), control.earlier(gates_buf, 1))):
        committed = token.advance(committed).where(index < control.pending, committed)
    mixed, gates = qkv_buf.index_select(0, control.own_half)[0, :, :, :steps], layer.gates()
    current, outputs = committed, []
    for token, keeps in zip(
        layer.tokens(mixed[:, :, control.rows], gates[:, control.rows]), control.keeps, strict=True
    ):
        advanced = token.advance(current)
        outputs.append(token.output(advanced))
        current = advanced.where(keeps, current)
    in_program_order = torch.stack(outputs, 1)
    result = layer.finish(torch.zeros_like(in_program_order).index_copy_(1, control.rows, in_program_order))
    control.write(sumsq_buf, 1, layer.split(mixed)[0].square().sum(4))
    control.write(gates_buf, 1, gates)
    state.copy_(committed)
    return result
