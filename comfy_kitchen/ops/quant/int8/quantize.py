"""INT8 quantization with one scale per row or per tensor."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import ParamConstraint, ValidationResult
from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.integer_rows import (
    MIN_SCALE,
    Quantized,
    dequantize_rows,
    dequantized,
    plan_quantizer,
    quantized_rows_like,
    row_numbers,
    scale_for,
    to_codes,
)
from comfy_kitchen.ops.common.planning import Planned, Run
from comfy_kitchen.ops.common.random import noise_key
from comfy_kitchen.ops.common.strides import new_like, with_contiguous_rows
from comfy_kitchen.ops.common.validation import require_broadcast
from comfy_kitchen.runtime.dtypes import CODE_TO_DTYPE, FLOATS
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import AnyOp, Op
from comfy_kitchen.runtime.rules import MAX_NATIVE_EXTENT, Refusal, floats, row_limits_rule

__all__ = ["dequantize_int8_simple", "quantize_int8_rowwise", "quantize_int8_tensorwise"]

INT8 = frozenset({torch.int8})


def quantize_int8_rowwise(
    x: Tensor, stochastic_rounding: int | None = 0, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Quantizes to INT8, with the scale `amax(row) / 127` for each row.

    Args:
        x: Float (..., K).
        stochastic_rounding: A positive int is the seed of an unbiased rounding. 0 or None rounds to nearest.

    Returns:
        Int8 codes (..., K) and float32 scales (..., 1). A row with NaN or infinity has that as its scale, and zero
        codes.
    """
    return _ROWWISE(backend, x, stochastic_rounding)


class _Rowwise(NamedTuple):
    x: Tensor
    stochastic_rounding: int | None


def _plan_rowwise(kernels: Kernels | None, example: _Rowwise) -> Run[_Rowwise, Quantized]:
    quantize = plan_quantizer(kernels, example.x, seed=example.stochastic_rounding)
    return lambda call, out: quantize(call.x)


_ROWWISE_PLAN = Planned(_Rowwise, _plan_rowwise)


_ROWWISE = Op(
    quantize_int8_rowwise,
    family="int8",
    schema="quantize_int8_rowwise(Tensor x, SymInt? stochastic_rounding=0) -> (Tensor, Tensor)",
    params={"x": floats()},
    eager=_ROWWISE_PLAN.eager,
    specialize=_ROWWISE_PLAN.specialize,
    native_rules=[row_limits_rule],
    fake=lambda x, seed: quantized_rows_like(x),
)


def _row_axes(x: Tensor, scale: Tensor | None) -> int:
    """How many leading axes count rows: as few as leave a row one scale, so that rows are long."""
    extents = () if scale is None else scale.shape
    varying = [x.ndim - back for back, extent in enumerate(reversed(extents)) if extent != 1]
    return max(0, min(max([1, *varying]), x.ndim - 1))


def _as_matrices(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    axes = _row_axes(x, scale)
    matrix = x.reshape(x.shape[:axes].numel(), x.shape[axes:].numel())
    if scale.numel() == 1:
        return matrix, scale.reshape(1, 1)
    scale = scale.reshape(scale.shape[-x.ndim :])
    if scale.shape[-1] != 1:
        return matrix, scale.expand(x.shape).reshape(matrix.shape)
    return matrix, scale.expand(*x.shape[:axes], *[1] * (x.ndim - axes)).reshape(matrix.shape[0], 1)


def _matrix_rule(name: str, kwargs: Mapping[str, Any]) -> ValidationResult:
    x, scale = kwargs.get(name), kwargs.get("scale")
    if scale is not None and scale.ndim and scale.shape[-1] != 1:
        return ValidationResult.fail("scale", "varies along the last axis")
    if x is not None:
        axes = _row_axes(x, scale)
        if max(x.shape[:axes].numel(), x.shape[axes:].numel()) > MAX_NATIVE_EXTENT:
            return ValidationResult.fail(name, "has 2^31 or more rows or columns")
    return ValidationResult.ok()


def quantize_int8_tensorwise(
    x: Tensor,
    scale: Tensor | float | str | None = None,
    stochastic_rounding: int | None = 0,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes `x / scale` to INT8.

    NaN or infinity in x shows in an automatic scale. Under a given one, infinity saturates and NaN becomes -128.

    Args:
        x: Float, of any shape.
        scale: A number, a float tensor that broadcasts to x, or None or "recalculate" for `amax(x) / 127`.
        stochastic_rounding: A positive int is the seed of an unbiased rounding. 0 or None rounds to nearest.

    Returns:
        Int8 codes in x's shape, and the scale as float32.
    """
    return _TENSORWISE(backend, x, _as_tensor(scale, x), stochastic_rounding)


def _as_tensor(scale: object, x: Tensor) -> Any:
    if isinstance(scale, str):
        if scale != "recalculate":
            raise ValueError(f"scale: must be a number, a tensor, None or 'recalculate', not {scale!r}")
        scale = None
    elif isinstance(scale, (float, int, numbers.Real)) and isinstance(x, Tensor):
        scale = x.new_full((), float(scale), dtype=torch.float32)
    return scale


def _check_tensorwise(x: Tensor, scale: Tensor | None, seed: int | None) -> None:
    if scale is not None:
        require_broadcast("scale", scale.shape, x.shape)


def _tensorwise_results(x: Tensor, scale: Tensor | None, seed: int | None = None) -> tuple[Tensor, Tensor]:
    return new_like(x, torch.int8), x.new_empty(() if scale is None else scale.shape, dtype=torch.float32)


def _tensorwise_eager(x: Tensor, given: Tensor | None, seed: int | None) -> tuple[Tensor, Tensor]:
    codes, scale = _tensorwise_results(x, given)
    if given is not None:
        scale.copy_(given)
    elif x.numel():
        scale.copy_(scale_for(torch.stack(x.aminmax() if x.is_contiguous() else (x.amin(), x.amax())).abs().amax()))
    else:
        scale.fill_(MIN_SCALE)
    matrix, scales = _as_matrices(x, scale.masked_fill(scale == 0, torch.finfo(x.dtype).tiny))
    target, key, rows = codes.view(matrix.shape), noise_key(seed), row_numbers(matrix)
    for block in row_blocks(matrix):
        steps = to_codes(block.of(matrix), x.dtype, block.of(scales), 8, key, block.of(rows), fitted=given is None)
        block.of(target).copy_(steps)
    return codes, scale


def _tensorwise_native(kernels: Kernels, x: Tensor, given: Tensor | None, seed: int | None) -> tuple[Tensor, Tensor]:
    codes, scale = _tensorwise_results(x, given)
    matrix, scales = _as_matrices(x, scale.fill_(MIN_SCALE) if given is None else scale.copy_(given))
    matrix, key = with_contiguous_rows(matrix), noise_key(seed)
    if given is None:
        kernels.int8_amax_scale(matrix, scale)
    kernels.quantize_int8_scaled(matrix, scales.contiguous(), codes.view(matrix.shape), key is not None, key or 0)
    return codes, scale


_TENSORWISE = Op(
    quantize_int8_tensorwise,
    family="int8",
    schema="quantize_int8_tensorwise(Tensor x, Tensor? scale=None, SymInt? stochastic_rounding=0) -> (Tensor, Tensor)",
    params={"x": floats(), "scale": floats()},
    prepare=lambda x, scale, seed: (x, _as_tensor(scale, x), seed),
    check=_check_tensorwise,
    eager=_tensorwise_eager,
    native=_tensorwise_native,
    native_rules=[partial(_matrix_rule, "x")],
    fake=_tensorwise_results,
    any_device=["scale"],
)


def dequantize_int8_simple(q: Tensor, scale: Tensor, *, backend: str | None = None) -> Tensor:
    """Dequantizes INT8: `q * scale`.

    Args:
        q: Int8, of any shape.
        scale: Float, broadcasting with q.

    Returns:
        Float32, in the broadcast shape.
    """
    return _DEQUANTIZE(backend, q, scale)


def dequantize_int8_simple_dtype(
    q: Tensor, scale: Tensor, output_dtype_code: int, *, backend: str | None = None
) -> Tensor:
    """`dequantize_int8_simple`, rounded once to a dtype.

    Args:
        q: Int8, of any shape.
        scale: Float, broadcasting with q.
        output_dtype_code: 0 for float32, 1 for float16 or 2 for bfloat16.

    Returns:
        The broadcast shape in that dtype. A product with a finite scale saturates.
    """
    return _DEQUANTIZE_TO(backend, q, scale, output_dtype_code)


def float_dtype(code: int) -> torch.dtype:
    dtype = CODE_TO_DTYPE.get(int(code))
    if dtype is None or dtype not in FLOATS:
        raise ValueError(f"output_dtype_code: must be 0 (float32), 1 (float16) or 2 (bfloat16), not {code}")
    return dtype


def _check_dequantize(q: Tensor, scale: Tensor, code: int = 0) -> None:
    if any(a != b and 1 not in (a, b) for a, b in zip(reversed(q.shape), reversed(scale.shape), strict=False)):
        raise Refusal("scale", f"shape {tuple(scale.shape)} does not broadcast with {tuple(q.shape)}")


def _dequantize_result(q: Tensor, scale: Tensor, code: int = 0) -> Tensor:
    return new_like(torch.broadcast_tensors(q, scale)[0], float_dtype(code))


def _dequantize(kernels: Kernels | None, q: Tensor, scale: Tensor, code: int = 0) -> Tensor:
    out = _dequantize_result(q, scale, code)
    codes, scales = _as_matrices(q.expand(out.shape), scale.to(q.device))
    dequantize_rows(kernels, codes, scales, out.view(codes.shape))
    return out


def _dequantize_formula(q: Tensor, scale: Tensor, code: int = 0) -> Tensor:
    return dequantized(q, scale).to(float_dtype(code))


def _declare_dequantize(function: Callable[..., Tensor], more_parameters: str = "") -> AnyOp[Tensor]:
    return Op(
        function,
        family="int8",
        schema=f"{function.__name__}(Tensor q, Tensor scale{more_parameters}) -> Tensor",
        params={"q": ParamConstraint(INT8), "scale": floats()},
        check=_check_dequantize,
        formula=_dequantize_formula,
        eager=partial(_dequantize, None),
        native=_dequantize,
        native_rules=[partial(_matrix_rule, "q")],
        fake=_dequantize_result,
        any_device=["scale"],
    )


_DEQUANTIZE = _declare_dequantize(dequantize_int8_simple)
_DEQUANTIZE_TO = _declare_dequantize(dequantize_int8_simple_dtype, ", SymInt output_dtype_code")
