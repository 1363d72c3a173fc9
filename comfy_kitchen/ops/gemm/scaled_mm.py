"""The two ways to multiply FP8, NVFP4 or MXFP8 matrices: torch's scaled matmul, or dequantizing them in chunks."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.ops.common.block_scaled import tile_chunks
from comfy_kitchen.ops.common.float8 import encode_float8
from comfy_kitchen.ops.common.strides import aligned, with_standard_strides
from comfy_kitchen.ops.common.swizzle import blocked_shape
from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.gemm.epilogue import epilogue_for
from comfy_kitchen.ops.gemm.float_gemm import float_gemm
from comfy_kitchen.ops.gemm.shared_alpha import SharedAlpha
from comfy_kitchen.runtime import devices, fallback, scratch, torch_compat
from comfy_kitchen.runtime.dtypes import FP8
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.rules import Refusal

TORCH_SCALED_MM: Callable[..., Tensor] | None = getattr(torch.nn.functional, "scaled_mm", None)
ScalingType: Any = getattr(torch.nn.functional, "ScalingType", None) or enum.Enum(
    "ScalingType", {"TensorWise": 0, "BlockWise1x16": 2, "BlockWise1x32": 3}
)
SwizzleType: Any = getattr(torch.nn.functional, "SwizzleType", None) or enum.Enum(
    "SwizzleType", {"NO_SWIZZLE": 0, "SWIZZLE_32_4_4": 1}
)

_MM_TAKES_OUT_DTYPE = hasattr(torch.ops.aten.mm, "dtype_out")

# For each device and set of dtypes that torch has refused: the sizes, or None for all.
_refused: dict[tuple[Any, ...], set[tuple[int, ...]] | None] = {}
_MAX_REFUSED_SIZES = 4096
_shared_alpha = SharedAlpha()


def capability(device: torch.device) -> tuple[int, int]:
    return devices.device_info(device).capability


def has_block_scaled_mm(device: torch.device) -> bool:
    return devices.device_info(device).has_block_scaled_matmul


def check_matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    if a.shape[1] != b.shape[1]:
        raise Refusal("b", f"the width must be that of a, {a.shape[1]}, not {b.shape[1]}")
    require_shape("bias", bias, b.shape[:1])


def matmul_result(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype or torch.bfloat16)


def bias_formula(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    """Has the matmul's derivative, though not its value: codes and scales are constants."""
    total = a.new_zeros((), dtype=torch.float32) if bias is None else bias.float()
    return total.expand(a.shape[0], b.shape[0]).to(out_dtype or torch.bfloat16)


def torch_scaled_mm(
    a: Tensor,
    b: Tensor,
    scales: tuple[Any, Any],
    recipes: tuple[Any, Any],
    swizzles: tuple[Any, Any],
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """`torch.nn.functional.scaled_mm` on any torch. Each pair is for a and for b, which is [K, N]."""
    (scale_a, *outer_a), (scale_b, *outer_b) = (item if isinstance(item, Sequence) else [item] for item in scales)
    if TORCH_SCALED_MM:
        arguments = a, b, scales[0], recipes[0], scales[1], recipes[1], *swizzles, bias, out_dtype
        matmul = functools.partial(TORCH_SCALED_MM, *arguments)
        if (result := _shared_alpha.run(a.device, matmul) if outer_a or outer_b else matmul()) is not None:
            return result
    elif not outer_a and not outer_b:
        return torch_compat.scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
    # Without the tensor scales the accumulator would overflow float16. Bfloat16 has the range of float32.
    acc_dtype = torch.bfloat16 if out_dtype == torch.bfloat16 else torch.float32
    acc = torch_compat.scaled_mm(a, b, scale_a, scale_b, out_dtype=acc_dtype)
    # With an axis, it makes the one pass that follows compute in float32.
    alpha = functools.reduce(torch.mul, outer_a + outer_b).reshape(1)
    out = acc if acc_dtype == out_dtype else torch.empty_like(acc, dtype=out_dtype)
    return torch.mul(acc, alpha, out=out) if bias is None else torch.addcmul(bias, acc, alpha, out=out)


def scale_matrix(flat_scales: Tensor, rows: int, blocks: int, dtype: torch.dtype) -> Tensor:
    return aligned(flat_scales).view(blocked_shape(rows, blocks)).view(dtype)


def hardware_matmul(
    a: Tensor,
    b: Tensor,
    scales: tuple[Any, Any],
    recipe: Any,
    swizzle: Any,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor | None:
    """`a @ b.T` by torch's scaled matmul, or None if that does not serve the call.

    Torch's own demands are met up front. What its build and cuBLAS have kernels for cannot be asked.
    """
    if not (a.numel() and b.numel()) or a.shape[1] % 16 or b.shape[0] % 16 or out_dtype in FP8:
        return None
    fused = bias is None or bias.dtype == out_dtype != torch.float32
    acc_dtype, block_scaled = out_dtype if fused else torch.float32, recipe != ScalingType.TensorWise
    kind, size = (a.device, a.dtype, b.dtype, block_scaled, acc_dtype), (*a.shape, len(b), fused and bias is not None)
    if _refused and ((sizes := _refused.get(kind, ())) is None or size in sizes):
        return None
    left, right = with_standard_strides(aligned(a)), aligned(b).t()
    fused_bias = aligned(bias) if fused and bias is not None else None
    try:
        acc = torch_scaled_mm(left, right, scales, (recipe, recipe), (swizzle, swizzle), fused_bias, acc_dtype)
    except (RuntimeError, ValueError) as error:
        if not fallback.is_unsupported(error):
            raise
        _remember_refusal(kind, size, error)
        return None
    return acc if fused or bias is None else acc.add_(bias).to(out_dtype)


def _remember_refusal(kind: tuple[Any, ...], size: tuple[int, ...], error: Exception) -> None:
    if kind not in _refused:
        device, left, right, _, result = kind
        fallback.warn_of_fallback(f"scaled matmul of {left} and {right} to {result} on {device}", error)
    sizes = _refused.get(kind) or set()
    sizes.add(size)
    _refused[kind] = sizes if fallback.is_refused_by_blas(error) and len(sizes) < _MAX_REFUSED_SIZES else None


@dataclass(frozen=True)
class Operand:
    """`dequantize(rows, factor, dtype)` gives some rows, times a float32 `factor` unless that is None."""

    rows: int
    dequantize: Callable[[slice, Tensor | None, torch.dtype], Tensor]


def dequantized_matmul(
    kernels: Kernels | None, a: Operand, b: Operand, width: int, alpha: Tensor | None, bias: Tensor | None, out: Tensor
) -> Tensor:
    """`out = alpha * a @ b.T + bias`. Dequantized values are exact in bfloat16, so tensor cores can take them.

    With `kernels`, a bfloat16 result saves a pass over memory by rounding `alpha * b` instead.
    """
    if out.is_meta:
        return out
    has_bfloat16 = capability(out.device) >= (8, 0)
    direct = has_bfloat16 and out.dtype == torch.bfloat16 and (alpha is None or kernels is not None)
    direct = direct and width > 0 and (bias is None or bias.dtype == out.dtype)
    has_out_dtype = has_bfloat16 and width > 0 and _MM_TAKES_OUT_DTYPE and not torch.version.hip
    dtype = torch.bfloat16 if direct or has_out_dtype else torch.float32
    # Elements in a chunk of each operand, and in the float32 accumulator.
    limit = scratch.scratch_bytes() // (2 * dtype.itemsize + (0 if direct else torch.float32.itemsize))

    def matmul(left: Tensor, right: Tensor, chunk_bias: Tensor | None, target: Tensor) -> None:
        if direct:
            float_gemm(kernels, left, right.t(), epilogue_for(target, chunk_bias))
            return
        acc = target.new_empty(target.shape, dtype=torch.float32)
        torch.mm(left, right, torch.float32, out=acc) if has_out_dtype else torch.mm(left, right, out=acc)
        if alpha is not None:
            acc *= alpha
        if chunk_bias is not None:
            acc += chunk_bias
        if target.dtype in FP8:
            target.view(torch.uint8).copy_(encode_float8(acc, target.dtype))
        else:
            target.copy_(acc)

    for columns in tile_chunks(b.rows if a.rows else 0, width, limit):
        right = b.dequantize(columns, alpha if direct else None, dtype).t()
        chunk_bias = None if bias is None else bias[columns]
        for rows in tile_chunks(a.rows, width if direct else max(width, right.shape[1]), limit):
            matmul(a.dequantize(rows, None, dtype), right, chunk_bias, out[rows, columns])
        del right
    return out
