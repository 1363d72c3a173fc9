"""Adapters that define a matrix Δ (out, in).

A bypass gives `base + scale * x @ Δ.T`, multiplied in x's dtype. A merge gives `weight + scale * Δ`, multiplied in the
widest dtype of the factors. Under autocast, x and the factors are cast first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.adapters.chunking import assemble, is_plain_call, weight_chunks
from comfy_kitchen.ops.common.strides import as_matrix, with_zeros_after_rows
from comfy_kitchen.ops.common.validation import Operands, require_shape
from comfy_kitchen.ops.gemm.merge import add_terms, conversion_bytes, merge_low_rank


def _matmul_dtype(*tensors: Tensor) -> torch.dtype:
    kind = tensors[0].device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(with_zeros_after_rows(x), weight)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _checked(function: str, name: str, first: Tensor, scale: float, **factors: Tensor) -> Operands:
    operands = Operands(function)
    operands.take_numbers(scale=scale)
    if not operands.take(name, first):
        raise operands.refuse(name, "must have at least one axis")
    for factor_name, factor in factors.items():
        operands.take(factor_name, factor, (None, None))
    return operands


def _lora_shape(up: Tensor, down: Tensor, name: str = "down") -> tuple[int, int]:
    _require(up.shape[1] == len(down), f"{name}: must have the {up.shape[1]} rows of the rank, not {len(down)}")
    return len(up), down.shape[1]


def _loha_shape(w1_up: Tensor, w1_down: Tensor, w2_up: Tensor, w2_down: Tensor) -> tuple[int, int]:
    shape, second = _lora_shape(w1_up, w1_down, "w1_down"), _lora_shape(w2_up, w2_down, "w2_down")
    _require(shape == second, f"w2_up, w2_down: must make a matrix of {shape}, not of {second}")
    return shape


def _lokr_shape(w1: Tensor, w2: Tensor) -> tuple[int, int]:
    return len(w1) * len(w2), w1.shape[1] * w2.shape[1]


def _check_bypass(operands: Operands, x: Tensor, shape: tuple[int, int], base: Tensor | None) -> None:
    _require(x.shape[-1] == shape[1], f"x: must have {shape[1]} columns, not shape {tuple(x.shape)}")
    if base is not None:
        operands.take("base", base)
        require_shape("base", base, (*x.shape[:-1], shape[0]), RuntimeError)


def _finish_bypass(y: Tensor, scale: float, base: Tensor | None) -> Tensor:
    return y * scale if base is None else torch.add(base, y, alpha=scale).to(base.dtype)


def _as_matrix(weight: Tensor, shape: tuple[int, int]) -> Tensor:
    _require(weight.numel() == shape[0] * shape[1], f"weight: must reshape to {shape}, unlike {tuple(weight.shape)}")
    return weight.reshape(shape)


def _merge_in_chunks(matrix: Tensor, terms_of: Callable[[slice], Sequence[Tensor]], scale: float) -> Tensor:
    return assemble(
        lambda rows: add_terms(matrix[rows], terms_of(rows), scale), weight_chunks(*matrix.shape), matrix.dtype
    )


def _merge_matmuls(matrix: Tensor, ups: Sequence[Tensor], downs: Sequence[Tensor], scale: float) -> Tensor:
    def terms_of(rows: slice) -> list[Tensor]:
        return [_linear(up[rows], down.t()) for up, down in zip(ups, downs, strict=True)]

    if not is_plain_call(matrix, *ups, *downs):
        return _merge_in_chunks(matrix, terms_of, scale)
    second_up, second_down = (ups[1], downs[1]) if len(ups) > 1 else (None, None)
    return merge_low_rank(matrix, ups[0], downs[0], second_up, second_down, float(scale))


def lora_bypass(x: Tensor, up: Tensor, down: Tensor, scale: float = 1.0, base: Tensor | None = None) -> Tensor:
    """LoRA beside a layer: `base + scale * x @ Δ.T` for `Δ = up @ down`, which is never built.

    Args:
        x: (..., in), float32, float16 or bfloat16. The matmuls run in its dtype, or in that of autocast.
        up: Float (out, rank).
        down: Float (rank, in).
        scale: The adapter's strength.
        base: Float (..., out): the layer's own output. None counts as zero.

    Returns:
        (..., out), in base's dtype or else in that of the matmuls.
    """
    _check_bypass(_checked("lora_bypass", "x", x, scale, up=up, down=down), x, _lora_shape(up, down), base)
    dtype = _matmul_dtype(x)
    return _finish_bypass(_linear(_linear(x.to(dtype), down.to(dtype)), up.to(dtype)), scale, base)


def add_low_rank(result: Tensor, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`result + x @ (up @ down).T`, for a layer's own fresh result, which it may overwrite. The factors have its dtype.

    `accelerate` knows the steps of the in-place form, and moves them into an integer GEMM's epilogue.
    """
    hidden = with_zeros_after_rows(as_matrix(_linear(x.to(down.dtype), down).to(up.dtype)))
    if result.is_contiguous() and is_plain_call(result, hidden, up):
        as_matrix(result).addmm_(hidden, up.t())
        return result
    return torch.addmm(as_matrix(result), hidden, up.t()).to(result.dtype).view(result.shape)


def lora_merge(weight: Tensor, up: Tensor, down: Tensor, scale: float = 1.0) -> Tensor:
    """Merges a LoRA into a weight: `weight + scale * Δ` for `Δ = up @ down`.

    Args:
        weight: float32, float16 or bfloat16, of any shape that reshapes to (out, in). It is not changed.
        up: Float (out, rank).
        down: Float (rank, in).
        scale: The adapter's strength.

    Returns:
        A new tensor, in the weight's shape and dtype.
    """
    _checked("lora_merge", "weight", weight, scale, up=up, down=down)
    dtype = _matmul_dtype(up, down)
    matrix, up, down = _as_matrix(weight, _lora_shape(up, down)), up.to(dtype), down.to(dtype)
    return _merge_matmuls(matrix, [up], [down], scale).reshape(weight.shape)


def _loha_rows(factors: tuple[Tensor, ...], dtype: torch.dtype) -> Callable[[slice], Tensor]:
    w1_up, w1_down, w2_up, w2_down = (factor.to(dtype) for factor in factors)
    return lambda rows: _linear(w1_up[rows], w1_down.t()) * _linear(w2_up[rows], w2_down.t())


def loha_bypass(
    x: Tensor,
    w1_up: Tensor,
    w1_down: Tensor,
    w2_up: Tensor,
    w2_down: Tensor,
    scale: float = 1.0,
    base: Tensor | None = None,
) -> Tensor:
    """LoHa beside a layer: `base + scale * x @ Δ.T` for `Δ = (w1_up @ w1_down) * (w2_up @ w2_down)`.

    Args:
        x: (..., in), float32, float16 or bfloat16. The matmuls run in its dtype, or in that of autocast.
        w1_up: Float (out, rank1).
        w1_down: Float (rank1, in).
        w2_up: Float (out, rank2).
        w2_down: Float (rank2, in).
        scale: The adapter's strength.
        base: Float (..., out): the layer's own output. None counts as zero.

    Returns:
        (..., out), in base's dtype or else in that of the matmuls.
    """
    operands = _checked("loha_bypass", "x", x, scale, w1_up=w1_up, w1_down=w1_down, w2_up=w2_up, w2_down=w2_down)
    factors, dtype = (w1_up, w1_down, w2_up, w2_down), _matmul_dtype(x)
    shape, rows_of, x = _loha_shape(*factors), _loha_rows(factors, dtype), x.to(dtype)
    _check_bypass(operands, x, shape, base)
    return _finish_bypass(
        assemble(lambda rows: _linear(x, rows_of(rows)), weight_chunks(*shape), dtype, -1), scale, base
    )


def loha_merge(
    weight: Tensor, w1_up: Tensor, w1_down: Tensor, w2_up: Tensor, w2_down: Tensor, scale: float = 1.0
) -> Tensor:
    """Merges a LoHa into a weight: `weight + scale * Δ` for `Δ = (w1_up @ w1_down) * (w2_up @ w2_down)`.

    Args:
        weight: float32, float16 or bfloat16, of any shape that reshapes to (out, in). It is not changed.
        w1_up: Float (out, rank1).
        w1_down: Float (rank1, in).
        w2_up: Float (out, rank2).
        w2_down: Float (rank2, in).
        scale: The adapter's strength.

    Returns:
        A new tensor, in the weight's shape and dtype.
    """
    _checked("loha_merge", "weight", weight, scale, w1_up=w1_up, w1_down=w1_down, w2_up=w2_up, w2_down=w2_down)
    dtype = _matmul_dtype(w1_up, w1_down, w2_up, w2_down)
    factors = [factor.to(dtype) for factor in (w1_up, w1_down, w2_up, w2_down)]
    matrix = _as_matrix(weight, _loha_shape(*factors))
    return _merge_matmuls(matrix, factors[::2], factors[1::2], scale).reshape(weight.shape)


def lokr_bypass(x: Tensor, w1: Tensor, w2: Tensor, scale: float = 1.0, base: Tensor | None = None) -> Tensor:
    """LoKr beside a layer: `base + scale * x @ Δ.T` for `Δ = kron(w1, w2)`, which is never built.

    Args:
        x: (..., in), float32, float16 or bfloat16. The matmuls run in its dtype, or in that of autocast.
        w1: Float (out1, in1).
        w2: Float (out2, in2), with `out = out1 * out2` and `in = in1 * in2`.
        scale: The adapter's strength.
        base: Float (..., out): the layer's own output. None counts as zero.

    Returns:
        (..., out), in base's dtype or else in that of the matmuls.
    """
    _check_bypass(_checked("lokr_bypass", "x", x, scale, w1=w1, w2=w2), x, _lokr_shape(w1, w2), base)
    dtype = _matmul_dtype(x)
    groups = x.to(dtype).reshape(*x.shape[:-1], w1.shape[1], w2.shape[1])
    return _finish_bypass(_linear(_linear(groups, w2.to(dtype)).mT, w1.to(dtype)).mT.flatten(-2), scale, base)


def _merge_kronecker(matrix: Tensor, w1: Tensor, w2: Tensor, scale: float) -> Tensor:
    """A row of Δ is a row of w1, stretched, times a row of w2, tiled."""
    blocks = matrix.reshape(len(w1), len(w2), matrix.shape[1])
    merged, stretched = blocks.new_empty(blocks.shape), w1.repeat_interleave(w2.shape[1], 1)[:, None]
    element_bytes = w2.element_size() + len(w1) * conversion_bytes(matrix, w2)
    for rows in weight_chunks(len(w2), matrix.shape[1], element_bytes):
        add_terms(blocks[:, rows], [stretched, w2[rows].repeat(1, w1.shape[1])], scale, merged[:, rows])
    return merged


def lokr_merge(weight: Tensor, w1: Tensor, w2: Tensor, scale: float = 1.0) -> Tensor:
    """Merges a LoKr into a weight: `weight + scale * Δ` for `Δ = kron(w1, w2)`.

    Args:
        weight: float32, float16 or bfloat16, of any shape that reshapes to (out, in). It is not changed.
        w1: Float (out1, in1).
        w2: Float (out2, in2), with `out = out1 * out2` and `in = in1 * in2`.
        scale: The adapter's strength.

    Returns:
        A new tensor, in the weight's shape and dtype.
    """
    _checked("lokr_merge", "weight", weight, scale, w1=w1, w2=w2)
    dtype = _matmul_dtype(w1, w2)
    matrix, w1, w2 = _as_matrix(weight, _lokr_shape(w1, w2)), w1.to(dtype), w2.to(dtype)
    if is_plain_call(matrix, w1, w2) and len(w1) <= len(w2):
        return _merge_kronecker(matrix, w1, w2, scale).view(weight.shape)

    def terms_of(chunk: slice) -> list[Tensor]:
        rows = torch.arange(chunk.start, chunk.stop, device=w1.device)
        return [(w1[rows // len(w2), :, None] * w2[rows % len(w2), None]).flatten(1)]

    return _merge_in_chunks(matrix, terms_of, scale).reshape(weight.shape)
