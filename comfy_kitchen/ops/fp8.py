"""FP8 with one scale per tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.constraints import ParamConstraint
from comfy_kitchen.ops.rows import new_like, row_blocks
from comfy_kitchen.runtime.dtypes import FLOATS, FP8
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats

__all__ = ["dequantize_per_tensor_fp8", "quantize_per_tensor_fp8"]

_SMALLEST_FLOAT32 = 2.0**-149


def quantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn, *, backend: str | None = None
) -> Tensor:
    """`x / scale` as FP8, saturating. `scale` is one float32. NaN stays NaN, and zeros stay zeros at any scale."""
    return _QUANTIZE(backend, x, scale, output_type)


def dequantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16, *, backend: str | None = None
) -> Tensor:
    """`x * scale` in `output_type`. `scale` is one float. A product of finite factors saturates."""
    return _DEQUANTIZE(backend, x, scale, output_type)


def _check(x: Tensor, scale: Tensor, output_type: torch.dtype) -> None:
    if scale.numel() != 1:
        raise Refusal("scale", f"must have one element, not shape {tuple(scale.shape)}")


def _result(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    return new_like(x, output_type)


def _is_normal(value: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return (value.abs() >= limits.tiny) & (value.abs() <= limits.max)


def _quantize_eager(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    scale = scale.to(x.device).reshape(())
    # Stored checkpoints were made with the reciprocal in x's dtype. Where that cannot hold it, divide instead.
    reciprocal = scale.reciprocal()
    fits = _is_normal(reciprocal, x.dtype)
    factor = torch.where(fits, reciprocal.to(x.dtype).float(), 1.0)
    divisor = torch.where(fits, 1.0, torch.where(scale == 0, _SMALLEST_FLOAT32, scale))
    limit, out = torch.finfo(output_type).max, new_like(x, output_type)
    source, target = x.unsqueeze(-1), out.unsqueeze(-1)
    for block in row_blocks(target):
        block.of(target).copy_((block.of(source).float() * factor).div_(divisor).clamp_(-limit, limit).to(x.dtype))
    return out


def _dequantize_eager(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    scale = scale.to(x.device, torch.float32).reshape(())
    factor = torch.where(_is_normal(scale, output_type), scale.to(output_type).float(), scale)
    limit = torch.where(scale.isfinite(), scale.new_full((), torch.finfo(output_type).max), scale.abs())
    out = new_like(x, output_type)
    source, target = x.unsqueeze(-1), out.unsqueeze(-1)
    for block in row_blocks(target):
        values = block.of(source).float()
        product = values * factor
        saturated = product.clamp(-limit, limit)
        # Only e5m2 has infinities.
        block.of(target).copy_(
            torch.where(values.isinf(), product, saturated) if x.dtype == torch.float8_e5m2 else saturated
        )
    return out


def _quantize_native(kernels: Any, x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    out = new_like(x, output_type)
    kernels.quantize_fp8(x.contiguous(), scale.to(x.device), out)
    return out


def _dequantize_native(kernels: Any, x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    out = new_like(x, output_type)
    kernels.dequantize_fp8(x.contiguous(), scale.to(x.device), out)
    return out


_QUANTIZE = Op(
    quantize_per_tensor_fp8,
    schema="quantize_fp8(Tensor x, Tensor scale, SymInt output_dtype_code) -> Tensor",
    params={"x": floats(), "scale": ParamConstraint(frozenset({torch.float32})), "output_type": ParamConstraint(FP8)},
    check=_check,
    eager=_quantize_eager,
    native=_quantize_native,
    fake=_result,
    any_device=["scale"],
)

_DEQUANTIZE = Op(
    dequantize_per_tensor_fp8,
    schema="dequantize_fp8(Tensor x, Tensor scale, SymInt output_dtype_code) -> Tensor",
    params={"x": ParamConstraint(FP8), "scale": floats(), "output_type": ParamConstraint(FLOATS)},
    check=_check,
    eager=_dequantize_eager,
    native=_dequantize_native,
    fake=_result,
    any_device=["scale"],
)
