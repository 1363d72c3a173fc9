"""A diffusion transformer block with random weights, written against either set of ops."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, cast

from torch import Tensor
from torch.nn import functional

from comfy_kitchen.cli.workload import HEAD_WIDTH, Workload


@dataclass(frozen=True)
class Block:
    """Flux's sizes, modulation, QK norm and RoPE. Each branch is also normalized before its gate, as in Z-Image."""

    qkv: Tensor
    projection: Tensor
    mlp_up: Tensor
    mlp_down: Tensor
    head_norms: Tensor
    branch_norms: Tensor
    modulation: Tensor
    table: Tensor

    @staticmethod
    def random(workload: Workload) -> Block:
        width = workload.shape.width

        def weight(outputs: int, inputs: int) -> Tensor:
            return workload.randn(outputs, inputs, std=inputs**-0.5)

        return Block(
            qkv=weight(3 * width, width),
            projection=weight(width, width),
            mlp_up=weight(4 * width, width),
            mlp_down=weight(width, 4 * width),
            head_norms=workload.randn(2, HEAD_WIDTH, mean=1, std=0.1),
            branch_norms=workload.randn(2, width, mean=1, std=0.1),
            modulation=workload.randn(6, 1, 1, width, std=0.5),
            table=workload.rope_table(),
        )

    def in_float32(self) -> Block:
        return Block(**{field.name: getattr(self, field.name).float() for field in fields(self)})

    def __call__(self, ops: Any, x: Tensor) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self.modulation
        x = ops.rms_gated_residual(self._attend(ops, ops.adaln(x, scale, shift)), self.branch_norms[0], x, gate)
        branch = self._mlp(ops.adaln(x, mlp_scale, mlp_shift))
        return cast(Tensor, ops.rms_gated_residual(branch, self.branch_norms[1], x, mlp_gate))

    def _attend(self, ops: Any, x: Tensor) -> Tensor:
        q, k, v = functional.linear(x, self.qkv).unflatten(-1, (3, -1, HEAD_WIDTH)).unbind(2)
        q, k = ops.rms_rope(q, k, self.table, *self.head_norms)
        mixed = functional.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return functional.linear(mixed.transpose(1, 2).flatten(2), self.projection)

    def _mlp(self, x: Tensor) -> Tensor:
        return functional.linear(functional.gelu(functional.linear(x, self.mlp_up), approximate="tanh"), self.mlp_down)
