"""MXFP8: e4m3 data, and a power of two for each 32 columns."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common import block_scaled
from comfy_kitchen.ops.common.float8 import decode_float8, encode_float8, saturating_product, step_at
from comfy_kitchen.ops.common.microscaling import e8m0_to_f32
from comfy_kitchen.ops.common.random import noise_key
from comfy_kitchen.ops.common.strides import new_like, with_contiguous_rows
from comfy_kitchen.ops.common.swizzle import blocked_shape
from comfy_kitchen.ops.gemm import scaled_mm
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats

__all__ = ["dequantize_mxfp8", "quantize_mxfp8", "scaled_mm_mxfp8"]

BLOCK_SIZE = 32
E8M0: torch.dtype | None = getattr(torch, "float8_e8m0fnu", None)

_E4M3 = torch.float8_e4m3fn


def quantize_mxfp8(x: Tensor, pad_32x: bool = False, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Quantizes to MXFP8. It needs torch 2.7, for the dtype of the scales.

    Args:
        x: Float (M, K). Without padding, K is a multiple of 32.
        pad_32x: Whether to pad M and K with zeros to multiples of 32.

    Returns:
        Float8 e4m3 (M, K), and swizzled `float8_e8m0fnu` scales (M, K / 32), padded to multiples of 128 by 4. A block
        with NaN or infinity dequantizes as NaN.
    """
    return _QUANTIZE(backend, x, pad_32x)


def quantize_mxfp8_stochastic(
    x: Tensor, pad_32x: bool, seed: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`quantize_mxfp8` with the same scales, and codes that a positive `seed` rounds without bias."""
    return _STOCHASTIC(backend, x, pad_32x, seed)


def dequantize_mxfp8(
    qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16, *, backend: str | None = None
) -> Tensor:
    """Undoes `quantize_mxfp8`, keeping any padding.

    Args:
        qx: Float8 e4m3 (M, K), with K a multiple of 32.
        block_scales: E8M0 or uint8: the swizzled scales from `quantize_mxfp8`.
        output_type: The float dtype of the result.

    Returns:
        (M, K) in `output_type`. A product of finite factors saturates.
    """
    return _DEQUANTIZE(backend, qx, block_scales, output_type)


def scaled_mm_mxfp8(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Computes `a @ b.T + bias` for MXFP8 matrices.

    Args:
        a: Float8 e4m3 (M, K), with K a multiple of 32.
        b: Float8 e4m3 (N, K).
        block_scale_a: E8M0 or uint8: the swizzled scales from `quantize_mxfp8`.
        block_scale_b: The same for b.
        bias: Float (N,).
        out_dtype: The float dtype of the result. None means bfloat16.

    Returns:
        (M, N) in `out_dtype`. Only `bias` gets a gradient.
    """
    return _MATMUL(backend, a, b, block_scale_a, block_scale_b, bias, out_dtype)


_NO_E8M0 = f"MXFP8 scales need torch.float8_e8m0fnu, which came with torch 2.7; this is {torch.__version__}"


def _check_quantize(x: Tensor, pad: bool) -> None:
    if E8M0 is None:
        raise Refusal("x", _NO_E8M0)
    if not pad:
        block_scaled.require_whole_blocks("x", x.shape[1], BLOCK_SIZE, "; pad_32x=True pads it")


def _quantize_results(x: Tensor, pad: bool) -> tuple[Tensor, Tensor]:
    if E8M0 is None:  # tracing comes here without a check
        raise RuntimeError(_NO_E8M0)
    height, width = block_scaled.padded_shape(x, BLOCK_SIZE, pad)
    return x.new_empty((height, width), dtype=_E4M3), x.new_empty(
        blocked_shape(height, width // BLOCK_SIZE), dtype=E8M0
    )


def _quantize_chunk(blocks: Tensor, rounding: block_scaled.Rounding | None) -> tuple[Tensor, Tensor]:
    amax = blocks.abs().amax(-1, keepdim=True)
    # 448 is 1.75 * 2^8, and the addend carries into the exponent just where the significand is above 1.75.
    exponents = ((amax.view(torch.int32) + 0x1FFFFF) >> 23).sub_(8).clamp_min_(1)
    exponents.masked_fill_(~amax.isfinite(), 255).masked_fill_(amax == 0, 0)
    reciprocal = ((254 - exponents).clamp_min_(0) << 23).view(torch.float32)
    values = (blocks * reciprocal).masked_fill_(amax == 0, 0)
    if rounding:
        step = step_at(values, _E4M3)
        values = rounding(values.abs().div_(step)).mul_(step).copysign_(values)
    return encode_float8(values, _E4M3), exponents.to(torch.uint8)


def _quantize(kernels: Kernels | None, x: Tensor, pad: bool, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Here and below, `kernels` is None for the PyTorch version."""
    (data, scales), key = _quantize_results(x, pad), noise_key(seed)
    if kernels is None:
        block_scaled.quantize_blocks(x, data, scales, BLOCK_SIZE, _quantize_chunk, key)
    else:
        kernels.quantize_mxfp8(with_contiguous_rows(x), data, scales.view(torch.uint8), key is not None, key or 0)
    return data, scales


def _check_operand(name: str, data: Tensor, scales_name: str, scales: Tensor) -> None:
    block_scaled.require_whole_blocks(name, data.shape[1], BLOCK_SIZE)
    block_scaled.require_block_scales(scales_name, scales, data, BLOCK_SIZE)


def _dequantize_chunk(dtype: torch.dtype, data: Tensor, scales: Tensor) -> Tensor:
    return saturating_product(decode_float8(data.view(_E4M3)), e8m0_to_f32(scales), dtype)


def _dequantize(kernels: Kernels | None, qx: Tensor, block_scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = new_like(qx, dtype)
    if kernels is None:
        block_scaled.dequantize_blocks(qx, block_scales, out, BLOCK_SIZE, partial(_dequantize_chunk, dtype))
    else:
        kernels.dequantize_mxfp8(with_contiguous_rows(qx), block_scales.view(torch.uint8).contiguous(), out)
    return out


def _check_matmul(
    a: Tensor, b: Tensor, scales_a: Tensor, scales_b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    scaled_mm.check_matmul(a, b, bias)
    _check_operand("a", a, "block_scale_a", scales_a)
    _check_operand("b", b, "block_scale_b", scales_b)


def _operand(kernels: Kernels | None, data: Tensor, flat_scales: Tensor) -> scaled_mm.Operand:
    def dequantize(rows: slice, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
        return _dequantize(
            kernels, data[rows], block_scaled.scales_of(flat_scales, rows, data.shape[1] // BLOCK_SIZE), dtype
        )

    return scaled_mm.Operand(data.shape[0], dequantize)


def _matmul(
    kernels: Kernels | None,
    a: Tensor,
    b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    scales_a, scales_b = block_scaled.flat_bytes(scales_a), block_scaled.flat_bytes(scales_b)
    if E8M0 and scaled_mm.has_block_scaled_mm(a.device):
        matrix = partial(scaled_mm.scale_matrix, blocks=a.shape[1] // BLOCK_SIZE, dtype=E8M0)
        scales = matrix(scales_a, len(a)), matrix(scales_b, len(b))
        recipe, swizzle = scaled_mm.ScalingType.BlockWise1x32, scaled_mm.SwizzleType.SWIZZLE_32_4_4
        result = scaled_mm.hardware_matmul(a, b, scales, recipe, swizzle, bias, out_dtype or torch.bfloat16)
        if result is not None:
            return result
    left, right = _operand(kernels, a, scales_a), _operand(kernels, b, scales_b)
    out = scaled_mm.matmul_result(a, b, out_dtype)
    return scaled_mm.dequantized_matmul(kernels, left, right, a.shape[1], None, bias, out)


_DATA = ParamConstraint(frozenset({_E4M3}), shape_rules=(ExactDims(2),))
_BLOCK_SCALES = ParamConstraint(frozenset({E8M0 or torch.uint8, torch.uint8}))

_QUANTIZE: Op[tuple[Tensor, Tensor], Tensor, bool] = Op(
    quantize_mxfp8,
    family="mxfp8",
    schema="quantize_mxfp8(Tensor x, bool pad_32x) -> (Tensor, Tensor)",
    params={"x": floats(ExactDims(2))},
    check=_check_quantize,
    eager=partial(_quantize, None),
    native=_quantize,
    native_rules=[block_scaled.tile_limits_rule],
    fake=_quantize_results,
)

_STOCHASTIC: Op[tuple[Tensor, Tensor], Tensor, bool, int] = Op(
    quantize_mxfp8_stochastic,
    family="mxfp8",
    schema="quantize_mxfp8_stochastic(Tensor x, bool pad_32x, SymInt seed) -> (Tensor, Tensor)",
    params={"x": floats(ExactDims(2))},
    check=lambda x, pad, seed: _check_quantize(x, pad),
    eager=partial(_quantize, None),
    native=_quantize,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda x, pad, seed: _quantize_results(x, pad),
)

_DEQUANTIZE = Op(
    dequantize_mxfp8,
    family="mxfp8",
    schema="dequantize_mxfp8(Tensor qx, Tensor block_scales, SymInt output_dtype_code) -> Tensor",
    params={"qx": _DATA, "block_scales": _BLOCK_SCALES, "output_type": ParamConstraint(FLOATS)},
    check=lambda qx, block_scales, dtype: _check_operand("qx", qx, "block_scales", block_scales),
    eager=partial(_dequantize, None),
    native=_dequantize,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda qx, block_scales, dtype: new_like(qx, dtype),
)

_MATMUL = Op(
    scaled_mm_mxfp8,
    family="mxfp8",
    schema="scaled_mm_mxfp8(Tensor a, Tensor b, Tensor block_scale_a, Tensor block_scale_b, Tensor? bias,"
    " SymInt output_dtype_code) -> Tensor",
    params={
        "a": _DATA,
        "b": _DATA,
        "block_scale_a": _BLOCK_SCALES,
        "block_scale_b": _BLOCK_SCALES,
        "bias": floats(),
        "out_dtype": ParamConstraint(FLOATS),
    },
    check=_check_matmul,
    eager=partial(_matmul, None),
    native=_matmul,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda a, b, scales_a, scales_b, bias, dtype: scaled_mm.matmul_result(a, b, dtype),
    formula=lambda a, b, scales_a, scales_b, bias, dtype: scaled_mm.bias_formula(a, b, bias, dtype),
    constants=["a", "b", "block_scale_a", "block_scale_b"],
)
