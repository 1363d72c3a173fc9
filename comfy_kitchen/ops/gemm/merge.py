"""Adding a matmul of low rank, or the elementwise product of two, to a weight: the merges of LoRA and LoHa."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims
from comfy_kitchen.ops.common.chunking import scratch_chunks
from comfy_kitchen.ops.common.strides import aligned, new_like, with_zeros_after_rows
from comfy_kitchen.ops.gemm.launch import as_operand, is_operand
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule

__all__: list[str] = []

# Of a chunk's temporaries, for each element, if all are float32.
ELEMENT_BYTES = 12
# The kernel's small tile suits a merge that is bound by memory. Beyond this rank the matmuls dominate.
_MAX_KERNEL_RANK = 128
_VECTOR = 8


def merge_low_rank(
    weight: Tensor,
    up: Tensor,
    down: Tensor,
    second_up: Tensor | None,
    second_down: Tensor | None,
    scale: float,
    *,
    backend: str | None = None,
) -> Tensor:
    """`weight + scale * (up @ down) * (second_up @ second_down)`, or without the second pair, in the weight's dtype."""
    return _MERGE(backend, weight, up, down, second_up, second_down, scale)


def add_terms(matrix: Tensor, terms: Sequence[Tensor], scale: float, out: Tensor | None = None) -> Tensor:
    """Adds one term, or the product of two."""
    if len(terms) == 1:
        return torch.add(matrix, terms[0], alpha=scale, out=out)
    return torch.addcmul(matrix, terms[0], terms[1], value=scale, out=out)


def conversion_bytes(matrix: Tensor, factor: Tensor) -> int:
    """For each element of a sum. A CPU converts mixed dtypes through copies, and a GPU as it reads."""
    return 0 if matrix.is_cuda or matrix.dtype == factor.dtype else ELEMENT_BYTES


def _pairs(
    up: Tensor, down: Tensor, second_up: Tensor | None, second_down: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    return [(up, down)] if second_up is None or second_down is None else [(up, down), (second_up, second_down)]


def _check(weight: Tensor, up: Tensor, down: Tensor, up2: Tensor | None, down2: Tensor | None, scale: float) -> None:
    if (up2 is None) != (down2 is None):
        raise Refusal("second_down", "must be given together with second_up")
    for prefix, (left, right) in zip(("", "second_"), _pairs(up, down, up2, down2), strict=False):
        if (left.shape[0], right.shape[1]) != weight.shape or left.shape[1] != right.shape[0]:
            raise Refusal(f"{prefix}down", f"must make a matrix of {tuple(weight.shape)} with {prefix}up")
        if not left.dtype == right.dtype == up.dtype:
            raise Refusal(f"{prefix}down", f"all factors must have the dtype of up, {up.dtype}")


def _formula(
    weight: Tensor, up: Tensor, down: Tensor, up2: Tensor | None, down2: Tensor | None, scale: float
) -> Tensor:
    return add_terms(weight, [left @ right for left, right in _pairs(up, down, up2, down2)], scale).to(weight.dtype)


def _matmul(up: Tensor, down: Tensor, out: Tensor | None = None) -> Tensor:
    """Autocast leaves a call with `out` alone."""
    return torch.mm(with_zeros_after_rows(up), down, out=up.new_empty(len(up), down.shape[1]) if out is None else out)


def _eager(weight: Tensor, up: Tensor, down: Tensor, up2: Tensor | None, down2: Tensor | None, scale: float) -> Tensor:
    merged, pairs = new_like(weight), _pairs(up, down, up2, down2)
    # The result has room for the first matmul.
    held = [_matmul(*pairs.pop(0), merged)] if up.dtype == weight.dtype else []
    row_bytes = weight.shape[1] * (len(pairs) * up.element_size() + conversion_bytes(weight, up))
    for rows in scratch_chunks(len(weight), row_bytes):
        add_terms(
            weight[rows],
            [*(whole[rows] for whole in held), *(_matmul(left[rows], right) for left, right in pairs)],
            scale,
            merged[rows],
        )
    return merged


def _native(
    kernels: Kernels, weight: Tensor, up: Tensor, down: Tensor, up2: Tensor | None, down2: Tensor | None, scale: float
) -> Tensor:
    info, pairs = devices.device_info(weight.device), _pairs(up, down, up2, down2)
    if not (
        info.has_mma
        and (up.dtype == torch.float16 or (up.dtype == torch.bfloat16 and info.has_bf16_mma))
        and all(0 < len(right) <= _MAX_KERNEL_RANK for _, right in pairs)
        and weight.numel()
        and weight.shape[1] % _VECTOR == 0
        and weight.is_contiguous()
        and is_operand(weight)
        and abs(scale) <= torch.finfo(torch.float32).max
    ):
        return _eager(weight, up, down, up2, down2, scale)
    first, *others = [(aligned(as_operand(left)), aligned(right)) for left, right in pairs]
    second_up, second_down = others[0] if others else (None, None)
    merged = new_like(weight)
    kernels.merge_low_rank_mma(weight, *first, second_up, second_down, scale, merged)
    return merged


_MERGE = Op(
    merge_low_rank,
    family="merge",
    schema="merge_low_rank(Tensor weight, Tensor up, Tensor down, Tensor? second_up, Tensor? second_down, float scale)"
    " -> Tensor",
    params={name: floats(ExactDims(2)) for name in ("weight", "up", "down", "second_up", "second_down")},
    check=_check,
    formula=_formula,
    eager=_eager,
    native=_native,
    native_rules=[row_limits_rule],
    fake=lambda weight, *_: new_like(weight),
)
