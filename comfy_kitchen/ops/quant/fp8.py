"""FP8 with one scale per tensor, row or column."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_kitchen.constraints import ParamConstraint
from comfy_kitchen.ops.common.chunking import row_blocks
from comfy_kitchen.ops.common.float8 import decode_float8, encode_float8, is_normal, saturating_product, step_at
from comfy_kitchen.ops.common.shortcuts import surely
from comfy_kitchen.ops.common.strides import new_like
from comfy_kitchen.ops.common.validation import require_count, require_shape
from comfy_kitchen.runtime.dtypes import FLOATS, FP8
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, rule_from_check

__all__ = ["dequantize_per_tensor_fp8", "quantize_per_tensor_fp8", "stochastic_rounding_fp8"]

FLOAT32 = ParamConstraint(frozenset({torch.float32}))

# Stands in for a scale of zero. It is normal, because MPS flushes subnormals.
_SMALLEST_FLOAT32 = 2.0**-126
_CODES = 256


def quantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn, *, backend: str | None = None
) -> Tensor:
    """Quantizes `x / scale` to FP8, saturating. NaN stays NaN, and zeros stay zeros at any scale.

    Args:
        x: Float, of any shape.
        scale: Float32: one element, or one for each row or column, with x's rank, such as (N, 1).
        output_type: `torch.float8_e4m3fn` or `torch.float8_e5m2`.

    Returns:
        The shape of x in `output_type`.
    """
    return _QUANTIZE(backend, x, scale, output_type)


def quantize_fp8_with_scale(
    x: Tensor, scale: Tensor, output_type: torch.dtype, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`quantize_per_tensor_fp8` under one scale, and a copy of that beside the codes, for no second launch."""
    return _WITH_SCALE(backend, x, scale, output_type)


def dequantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16, *, backend: str | None = None
) -> Tensor:
    """Dequantizes FP8: `x * scale`.

    Args:
        x: Float8 e4m3 or e5m2, of any shape.
        scale: Float: one element, or one for each row or column, with x's rank, such as (N, 1).
        output_type: The float dtype of the result.

    Returns:
        The shape of x in `output_type`. A product of finite factors saturates.
    """
    return _DEQUANTIZE(backend, x, scale, output_type)


def stochastic_rounding_fp8(
    x: Tensor, rng: Tensor, output_type: torch.dtype = torch.float8_e4m3fn, *, backend: str | None = None
) -> Tensor:
    """Rounds `float16(x)` to one of its two FP8 neighbours, saturating.

    The neighbour further from zero is taken if the fraction of the way to it, plus `rng / 256`, reaches 1.

    Args:
        x: Float, of any shape.
        rng: Uint8 noise in x's shape. It is not changed.
        output_type: `torch.float8_e4m3fn` or `torch.float8_e5m2`.

    Returns:
        The shape of x in `output_type`.
    """
    return _STOCHASTIC(backend, x, rng, output_type)


def require_one_element(**scales: Tensor | None) -> None:
    for name, scale in scales.items():
        require_count(name, scale, 1, error=Refusal)


def one_number(scale: Tensor, device: torch.device) -> Tensor:
    return scale.to(device, torch.float32).reshape(())


def _check(x: Tensor, scale: Tensor, output_type: torch.dtype) -> None:
    fits = scale.ndim == x.ndim > 1 and all(scale.shape[axis] in (1, x.shape[axis]) for axis in range(x.ndim))
    if scale.numel() != 1 and not (fits and 1 in scale.shape[-2:]):
        shapes = f"{tuple(x.shape)}, not shape {tuple(scale.shape)}"
        raise Refusal("scale", f"must have one element, or one for each row or column of {shapes}")


def _check_native(scale: Tensor) -> None:
    require_one_element(scale=scale)


def _for_blocks(scale: Tensor, x: Tensor) -> Tensor:
    """In float32, to go with `x.unsqueeze(-1)`."""
    return one_number(scale, x.device) if scale.numel() == 1 else scale.to(x.device, torch.float32).unsqueeze(-1)


def _result(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    return new_like(x, output_type)


def _quantize_eager(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    scale = _for_blocks(scale, x)
    # Stored checkpoints were made with the reciprocal in x's dtype. Where that cannot hold it, divide instead.
    reciprocal = scale.reciprocal()
    fits = is_normal(reciprocal, x.dtype)
    factor = torch.where(fits, reciprocal.to(x.dtype).float(), 1.0)
    divisor = torch.where(fits, 1.0, torch.where(scale == 0, _SMALLEST_FLOAT32, scale))
    out = new_like(x, output_type)
    source, target = x.unsqueeze(-1), out.view(torch.uint8).unsqueeze(-1)
    all_fit = surely(torch.all, fits)
    for block in row_blocks(target):
        if all_fit:
            quotient = block.of(source) * block.of(factor).to(x.dtype)
        else:
            quotient = (block.of(source).float() * block.of(factor)).div_(block.of(divisor)).to(x.dtype)
        block.of(target).copy_(encode_float8(quotient, output_type, overwrite=True))
    return out


def _dequantize_eager(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    scale = _for_blocks(scale, x)
    return _scaled(x, torch.where(is_normal(scale, output_type), scale.to(output_type).float(), scale), output_type)


def _looked_up(x: Tensor, table: Tensor) -> Tensor:
    out = new_like(x, table.dtype)
    source, target = x.view(torch.uint8).unsqueeze(-1), out.unsqueeze(-1)
    for block in row_blocks(target):
        torch.index_select(table, 0, block.of(source).int().flatten(), out=block.of(target).view(-1))
    return out


def _scaled(x: Tensor, factors: Tensor, output_type: torch.dtype) -> Tensor:
    if factors.ndim == 0 and x.numel() > _CODES:
        every_code = torch.arange(_CODES, dtype=torch.int32, device=x.device).to(torch.uint8).view(x.dtype)
        return _looked_up(x, _scaled(every_code, factors, output_type))
    out = new_like(x, output_type)
    source, target = x.unsqueeze(-1), out.unsqueeze(-1)
    for block in row_blocks(target):
        values, factor = decode_float8(block.of(source)), block.of(factors)
        saturated = saturating_product(values, factor, output_type)
        # Only e5m2 has infinities.
        block.of(target).copy_(
            torch.where(values.isinf(), values * factor, saturated) if x.dtype == torch.float8_e5m2 else saturated
        )
    return out


def _stochastic_eager(x: Tensor, rng: Tensor, output_type: torch.dtype) -> Tensor:
    out = new_like(x, output_type)
    source, noise, target = x.unsqueeze(-1), rng.unsqueeze(-1), out.view(torch.uint8).unsqueeze(-1)
    for block in row_blocks(target):
        values = block.of(source).half().float()
        magnitudes = values.abs().clamp_max_(torch.finfo(output_type).max)
        step = step_at(magnitudes, output_type)
        rounded = magnitudes.div_(step).add_(block.of(noise), alpha=1 / 256).floor_().mul_(step)
        block.of(target).copy_(encode_float8(torch.where(values < 0, -rounded, rounded), output_type))
    return out


def _quantize_native(kernels: Kernels, x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    out = new_like(x, output_type)
    kernels.quantize_fp8(x.contiguous(), scale.to(x.device), out, None)
    return out


def _with_scale_results(x: Tensor, scale: Tensor, output_type: torch.dtype) -> tuple[Tensor, Tensor]:
    return new_like(x, output_type), scale.new_empty(scale.shape, device=x.device)


def _with_scale_eager(x: Tensor, scale: Tensor, output_type: torch.dtype) -> tuple[Tensor, Tensor]:
    copy = scale.new_empty(scale.shape, device=x.device).copy_(scale)
    return _quantize_eager(x, copy, output_type), copy


def _with_scale_native(kernels: Kernels, x: Tensor, scale: Tensor, output_type: torch.dtype) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return _with_scale_eager(x, scale, output_type)
    out, copy = _with_scale_results(x, scale, output_type)
    kernels.quantize_fp8(x.contiguous(), scale.to(x.device), out, copy)
    return out, copy


def dequantize_fp8_native(kernels: Kernels, x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    if scale.numel() != 1:
        # With the kernel's rounding, so that one row of a matrix gives the same alone.
        return _scaled(x, _for_blocks(scale, x), output_type)
    out = new_like(x, output_type)
    kernels.dequantize_fp8(x.contiguous(), scale.to(x.device), out)
    return out


def _stochastic_native(kernels: Kernels, x: Tensor, rng: Tensor, output_type: torch.dtype) -> Tensor:
    out = new_like(x, output_type)
    kernels.stochastic_rounding_fp8(x.contiguous(), rng.contiguous(), out)
    return out


ONE_SCALE_RULE = rule_from_check(_check_native, {}, ["scale"])

_QUANTIZE = Op(
    quantize_per_tensor_fp8,
    family="fp8",
    schema="quantize_fp8(Tensor x, Tensor scale, SymInt output_dtype_code) -> Tensor",
    params={"x": floats(), "scale": FLOAT32, "output_type": ParamConstraint(FP8)},
    check=_check,
    eager=_quantize_eager,
    native=_quantize_native,
    native_rules=[ONE_SCALE_RULE],
    fake=_result,
    any_device=["scale"],
)

_WITH_SCALE = Op(
    quantize_fp8_with_scale,
    family="fp8",
    schema="quantize_fp8_with_scale(Tensor x, Tensor scale, SymInt output_dtype_code) -> (Tensor, Tensor)",
    params={"x": floats(), "scale": FLOAT32, "output_type": ParamConstraint(FP8)},
    check=lambda x, scale, output_type: require_one_element(scale=scale),
    eager=_with_scale_eager,
    native=_with_scale_native,
    fake=_with_scale_results,
    any_device=["scale"],
)

_DEQUANTIZE = Op(
    dequantize_per_tensor_fp8,
    family="fp8",
    schema="dequantize_fp8(Tensor x, Tensor scale, SymInt output_dtype_code) -> Tensor",
    params={"x": ParamConstraint(FP8), "scale": floats(), "output_type": ParamConstraint(FLOATS)},
    check=_check,
    eager=_dequantize_eager,
    native=dequantize_fp8_native,
    fake=_result,
    any_device=["scale"],
)

_STOCHASTIC = Op(
    stochastic_rounding_fp8,
    family="fp8",
    schema="stochastic_rounding_fp8(Tensor x, Tensor rng, SymInt output_dtype_code) -> Tensor",
    params={"x": floats(), "rng": ParamConstraint(frozenset({torch.uint8})), "output_type": ParamConstraint(FP8)},
    check=lambda x, rng, output_type: require_shape("rng", rng, x.shape),
    eager=_stochastic_eager,
    native=_stochastic_native,
    fake=_result,
)
