"""What the sixteen RoPE entries compute. An entry's name says which form it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims
from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.normalize import normalize
from comfy_kitchen.ops.common.planning import by_name, native_by_name
from comfy_kitchen.ops.common.strides import new_like
from comfy_kitchen.ops.common.validation import require_broadcast, require_epsilon, require_shape
from comfy_kitchen.runtime import scratch
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import AnyOp, Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule

Result = TypeVar("Result")

_SCHEMA_PARAMETERS = {
    "k_scale": "Tensor? k_scale=None",
    "epsilon": "float epsilon=1e-06",
    "rot_dim": "SymInt rot_dim=0",
}


class _Call(NamedTuple):
    """The parameters of the forms with two tensors. Those with one have no k."""

    q: Tensor
    k: Tensor | None
    table: Tensor
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    eps: float = 0.0
    rot_dim: int = 0

    @property
    def sides(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each tensor with the weight of its norm."""
        if self.k is None:
            return [(self.q, self.q_scale)]
        return [(self.q, self.q_scale), (self.k, self.q_scale if self.k_scale is None else self.k_scale)]


def _one_tensor(x: Tensor, freqs_cis: Tensor, scale: Tensor | None = None, epsilon: float = 0.0) -> _Call:
    return _Call(x, None, freqs_cis, scale, None, epsilon)


def _parts(x: Tensor, pairs: int, split_half: bool) -> list[Tensor]:
    """The first channel of each pair, the second, and any that are not rotated."""
    if not split_half:
        return [x[..., 0::2], x[..., 1::2]]
    return [x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]]


def _rotated_parts(x: Tensor, table: Tensor, weight: Tensor | None, eps: float, split_half: bool) -> list[Tensor]:
    y = x.float() if weight is None else normalize(x, eps) * weight.float()
    # The table may have more leading axes than x, of extent 1.
    table = table.float().reshape(table.shape[-x.ndim - 2 :])
    a, b, *rest = _parts(y, table.shape[-3], split_half)
    if x.is_cpu and not split_half:
        a, b = a.contiguous(), b.contiguous()
    return [*((table[..., i, 0] * a).add_(table[..., i, 1] * b) for i in range(2)), *rest]


def _rotate(x: Tensor, table: Tensor, weight: Tensor | None, eps: float, split_half: bool) -> Tensor:
    parts = _rotated_parts(x, table, weight, eps, split_half)
    return (torch.cat(parts, -1) if split_half else torch.stack(parts, -1)).to(x.dtype).reshape(x.shape)


def _in_planes(table: Tensor, x: Tensor) -> Tensor:
    """With the pairs adjacent in memory, as vectorized loops need, if the table is reused enough to repay a copy."""
    if table.numel() > x.numel() // 2 or table.numel() * torch.float32.itemsize > scratch.scratch_bytes() // 2:
        return table
    planes = table.movedim((-2, -1), (0, 1))
    return new_like(planes, torch.float32).copy_(planes).movedim((0, 1), (-2, -1))


class _Form:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self.names = [name for name in inspect.signature(function).parameters if name != "backend"]
        self.count = self.names.index("freqs_cis")
        self.norm = self.name.startswith("rms")
        self.split_half = "split_half" in self.name
        self.in_place = self.name.endswith("_")
        self.weight_names = self.names[self.count + 1 : 2 * self.count + 1]

    def schema(self) -> str:
        parameters = [
            f"Tensor({'ab'[i]}!) {name}"
            if self.in_place and i < self.count
            else _SCHEMA_PARAMETERS.get(name, f"Tensor {name}")
            for i, name in enumerate(self.names)
        ]
        returns = "()" if self.in_place else "Tensor" if self.count == 1 else "(Tensor, Tensor)"
        return f"{self.name}({', '.join(parameters)}) -> {returns}"

    def table_for(self, x: Tensor, call: _Call) -> Tensor:
        table, shape, table_shape = call.table, x.shape, call.table.shape
        # A table may be longer than the tensor along axis 2, for adjacent pairs only.
        if not self.split_half and len(table_shape) - 2 == len(shape) > 3 and table_shape[2] > shape[2] != 1:
            table = table.narrow(2, 0, shape[2])
        if table_shape[-3] == 1:
            table = table.expand(*table.shape[:-3], (call.rot_dim or shape[-1]) // 2, 2, 2)
        return table

    def check(self, call: _Call) -> None:
        if call.table.shape[-2:] != (2, 2):
            raise Refusal("freqs_cis", f"shape must be (..., pairs, 2, 2), not {tuple(call.table.shape)}")
        require_epsilon("epsilon", call.eps)
        for i, (x, weight) in enumerate(call.sides):
            width = x.shape[-1]
            if call.rot_dim % 2 or not 0 <= call.rot_dim <= width:
                raise Refusal("rot_dim", f"must be even and from 0 to {width}, not {call.rot_dim}")
            if (call.rot_dim or width) % 2:
                raise Refusal(self.names[i], f"the last axis must be even, not {width}")
            pairs = (call.rot_dim or width) // 2
            require_broadcast("freqs_cis", self.table_for(x, call).shape, (*x.shape[:-1], pairs, 2, 2))
            if self.norm:
                require_shape(self.weight_names[i], weight, (width,))

    def _returned(self, results: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return results[0] if self.count == 1 else tuple(results)

    def fake(self, call: _Call) -> Tensor | tuple[Tensor, ...]:
        return self._returned([new_like(x) for x, _ in call.sides])

    def formula(self, call: _Call) -> Tensor | tuple[Tensor, ...]:
        return self._returned(
            [_rotate(x, self.table_for(x, call), weight, call.eps, self.split_half) for x, weight in call.sides]
        )

    def eager(self, call: _Call) -> Tensor | tuple[Tensor, ...]:
        results = [x if self.in_place else new_like(x) for x, _ in call.sides]
        for (x, weight), out in zip(call.sides, results, strict=True):
            table = _in_planes(self.table_for(x, call), x)
            for block in row_blocks(x):
                parts = _rotated_parts(block.of(x), block.of(table, 3), weight, call.eps, self.split_half)
                for target, part in zip(_parts(block.of(out), table.shape[-3], self.split_half), parts, strict=True):
                    target.copy_(part)
        return self._returned(results)

    def native(self, kernels: Kernels, call: _Call) -> Tensor | tuple[Tensor, ...]:
        q, k, _, q_scale, k_scale, eps, _ = call
        q_table, q_out = self.table_for(q, call), q if self.in_place else new_like(q)
        if k is None:
            kernels.rope(self.split_half, eps, q, q_table, q_scale, q_out)
            return q_out
        k_table, k_out = self.table_for(k, call), k if self.in_place else new_like(k)
        k_scale = q_scale if k_scale is None else k_scale
        kernels.rope(self.split_half, eps, q, q_table, q_scale, q_out, k, k_table, k_scale, k_out)
        return q_out, k_out


def declare(*functions: Callable[..., Result]) -> dict[str, AnyOp[Result]]:
    ops: dict[str, AnyOp[Result]] = {}
    for function in functions:
        form = _Form(function)
        fields: Callable[..., _Call] = _one_tensor if form.count == 1 else _Call
        params = dict.fromkeys(form.names[: form.count], floats(ExactDims(4) if form.norm else MinDims(1)))
        params["freqs_cis"] = floats(ExactDims(6) if form.norm else MinDims(3))
        ops[form.name] = Op(
            function,
            family="rope",
            schema=form.schema(),
            params=params | dict.fromkeys(form.weight_names, floats(ExactDims(1))),
            check=by_name(fields, form.check),
            formula=by_name(fields, form.formula),
            eager=by_name(fields, form.eager),
            native=native_by_name(fields, form.native),
            native_rules=[row_limits_rule],
            fake=by_name(fields, form.fake),
        )
    return ops
