"""NVFP4: E2M1 codes, an e4m3 scale for each 16 columns, and a float32 scale for the tensor."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common import block_scaled
from comfy_kitchen.ops.common.float8 import decode_float8, encode_float8, is_normal, saturating_product
from comfy_kitchen.ops.common.microscaling import F4_E2M1_MAX, fp4_x2_to_f32, pack_uint4
from comfy_kitchen.ops.common.random import noise_key
from comfy_kitchen.ops.common.strides import with_contiguous_rows
from comfy_kitchen.ops.common.swizzle import blocked_shape
from comfy_kitchen.ops.gemm import scaled_mm
from comfy_kitchen.ops.quant.fp8 import FLOAT32, one_number, require_one_element
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats

__all__ = ["dequantize_nvfp4", "quantize_nvfp4", "scaled_mm_nvfp4"]

BLOCK_SIZE = 16
PACKED_E2M1: torch.dtype | None = getattr(torch, "float4_e2m1fn_x2", None)

_BLOCK_BYTES = BLOCK_SIZE // 2
_E4M3 = torch.float8_e4m3fn


def quantize_nvfp4(
    x: Tensor,
    per_tensor_scale: Tensor,
    epsilon: float = 0.0,
    pad_16x: bool = False,
    hi_first: bool = True,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes to NVFP4. Finite values saturate.

    Args:
        x: Float (M, K). Without padding, K is a multiple of 16.
        per_tensor_scale: Float32, with one element, usually `amax(x) / (448 * 6)`.
        epsilon: Has no effect.
        pad_16x: Whether to pad M and K with zeros to multiples of 16.
        hi_first: Whether even columns are in the high nibble.

    Returns:
        Uint8 codes (M, K / 2), and swizzled float8 e4m3 scales (M, K / 16), padded to multiples of 128 by 4. A block
        with NaN or infinity gets NaN as its scale.
    """
    return _QUANTIZE(backend, x, per_tensor_scale, epsilon, pad_16x, hi_first)


def quantize_nvfp4_stochastic(
    x: Tensor, per_tensor_scale: Tensor, pad_16x: bool, seed: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`quantize_nvfp4` with the same scales, and codes that a positive `seed` rounds without bias."""
    return _STOCHASTIC(backend, x, per_tensor_scale, pad_16x, seed)


def dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
    *,
    backend: str | None = None,
) -> Tensor:
    """Undoes `quantize_nvfp4`, keeping any padding.

    Args:
        qx: Uint8 (M, K / 2), with K a multiple of 16.
        per_tensor_scale: Float32, with one element.
        block_scales: Float8 e4m3 or uint8: the swizzled scales from `quantize_nvfp4`.
        output_type: The float dtype of the result.
        hi_first: Whether even columns are in the high nibble.

    Returns:
        (M, K) in `output_type`. A product of finite factors saturates.
    """
    return _DEQUANTIZE(backend, qx, per_tensor_scale, block_scales, output_type, hi_first)


def scaled_mm_nvfp4(
    a: Tensor,
    b: Tensor,
    tensor_scale_a: Tensor,
    tensor_scale_b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Computes `a @ b.T + bias` for NVFP4 matrices.

    Args:
        a: Uint8 (M, K / 2), with K a multiple of 16.
        b: Uint8 (N, K / 2).
        tensor_scale_a: Float32, with one element.
        tensor_scale_b: Float32, with one element.
        block_scale_a: Float8 e4m3 or uint8: the swizzled scales from `quantize_nvfp4`.
        block_scale_b: The same for b.
        bias: Float (N,).
        out_dtype: The float dtype of the result. None means bfloat16.
        alpha: Float, with one element. It replaces `tensor_scale_a * tensor_scale_b`.

    Returns:
        (M, N) in `out_dtype`. Only `bias` gets a gradient.
    """
    return _MATMUL(backend, a, b, tensor_scale_a, tensor_scale_b, block_scale_a, block_scale_b, bias, out_dtype, alpha)


def _check_quantize(x: Tensor, scale: Tensor, pad: bool) -> None:
    require_one_element(per_tensor_scale=scale)
    if not pad:
        block_scaled.require_whole_blocks("x", x.shape[1], BLOCK_SIZE, "; pad_16x=True pads it")


def _quantize_results(x: Tensor, pad: bool) -> tuple[Tensor, Tensor]:
    height, width = block_scaled.padded_shape(x, BLOCK_SIZE, pad)
    scales = x.new_empty(blocked_shape(height, width // BLOCK_SIZE), dtype=_E4M3)
    return x.new_empty((height, width // 2), dtype=torch.uint8), scales


def _nearest_e2m1(magnitudes: Tensor) -> Tensor:
    # The code is a concave function of the value, in three straight pieces; an even offset keeps the ties.
    codes = torch.minimum((magnitudes * 2).round_(), magnitudes.round().add_(2))
    return torch.minimum(codes, (magnitudes * 0.5).round_().add_(4)).clamp_max_(7)


def _position_in_e2m1(magnitudes: Tensor) -> Tensor:
    """The code, with the fraction of the way to the next."""
    return torch.minimum(torch.minimum(magnitudes * 2, magnitudes + 2), magnitudes * 0.5 + 4).clamp_max_(7)


def _quantize_chunk(
    scale: Tensor, hi_first: bool, blocks: Tensor, rounding: block_scaled.Rounding | None
) -> tuple[Tensor, Tensor]:
    magnitudes = blocks.abs()
    amax = magnitudes.amax(-1, keepdim=True)
    # By a tensor, because a GPU would turn division by a Python number into multiplication by its reciprocal.
    sixth = amax / amax.new_full((), F4_E2M1_MAX)
    wanted = (sixth / scale).masked_fill_(sixth == 0, 0).masked_fill_(~amax.isfinite(), torch.nan)
    scales = encode_float8(wanted, _E4M3)
    step = scale * decode_float8(scales.view(_E4M3))
    magnitudes.div_(step)
    codes = rounding(_position_in_e2m1(magnitudes)) if rounding else _nearest_e2m1(magnitudes)
    codes.add_(blocks.signbit(), alpha=8)
    return pack_uint4(codes.masked_fill_(~(step > 0), 0).to(torch.uint8), hi_first), scales


def _quantize(
    kernels: Kernels | None, x: Tensor, scale: Tensor, pad: bool, seed: int = 0, hi_first: bool = True
) -> tuple[Tensor, Tensor]:
    """Here and below, `kernels` is None for the PyTorch version."""
    (codes, scales), key = _quantize_results(x, pad), noise_key(seed)
    if kernels is None:
        quantize = partial(_quantize_chunk, one_number(scale, x.device), hi_first)
        block_scaled.quantize_blocks(x, codes, scales, BLOCK_SIZE, quantize, key)
    else:
        rows = with_contiguous_rows(x)
        kernels.quantize_nvfp4(rows, codes, scales, scale.to(x.device), hi_first, key is not None, key or 0)
    return codes, scales


def _quantize_to_nearest(
    kernels: Kernels | None, x: Tensor, scale: Tensor, epsilon: float, pad: bool, hi_first: bool
) -> tuple[Tensor, Tensor]:
    return _quantize(kernels, x, scale, pad, hi_first=hi_first)


def _check_operand(name: str, codes: Tensor, scales_name: str, scales: Tensor) -> None:
    block_scaled.require_whole_blocks(name, codes.shape[1], _BLOCK_BYTES)
    block_scaled.require_block_scales(scales_name, scales, codes, _BLOCK_BYTES)


def _check_dequantize(qx: Tensor, scale: Tensor, block_scales: Tensor, dtype: torch.dtype, hi_first: bool) -> None:
    require_one_element(per_tensor_scale=scale)
    _check_operand("qx", qx, "block_scales", block_scales)


def _dequantize_result(qx: Tensor, dtype: torch.dtype) -> Tensor:
    return qx.new_empty((qx.shape[0], qx.shape[1] * 2), dtype=dtype)


def _dequantize_chunk(scale: Tensor, dtype: torch.dtype, hi_first: bool, codes: Tensor, scales: Tensor) -> Tensor:
    relative = decode_float8(scales.view(_E4M3))
    # Upstream rounds both scales to the output's dtype. Where that would lose them, they stay in float32.
    rounded = (scale.to(dtype).float() * relative).to(dtype).float()
    fits = is_normal(scale, dtype) & is_normal(rounded, dtype)
    step = torch.where(fits, rounded, saturating_product(relative, scale, torch.float32))
    return saturating_product(fp4_x2_to_f32(codes, hi_first), step, dtype)


def _dequantize(
    kernels: Kernels | None, qx: Tensor, scale: Tensor, block_scales: Tensor, dtype: torch.dtype, hi_first: bool
) -> Tensor:
    out = _dequantize_result(qx, dtype)
    if kernels is None:
        dequantize = partial(_dequantize_chunk, one_number(scale, qx.device), dtype, hi_first)
        block_scaled.dequantize_blocks(qx, block_scales, out, BLOCK_SIZE, dequantize)
    else:
        kernels.dequantize_nvfp4(
            with_contiguous_rows(qx), block_scales.contiguous(), out, scale.to(qx.device), hi_first
        )
    return out


def _check_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    blocks_a: Tensor,
    blocks_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    alpha: Tensor | None,
) -> None:
    scaled_mm.check_matmul(a, b, bias)
    require_one_element(tensor_scale_a=scale_a, tensor_scale_b=scale_b, alpha=alpha)
    _check_operand("a", a, "block_scale_a", blocks_a)
    _check_operand("b", b, "block_scale_b", blocks_b)


def _operand(kernels: Kernels | None, codes: Tensor, flat_scales: Tensor, one: Tensor) -> scaled_mm.Operand:
    def dequantize(rows: slice, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
        scales = block_scaled.scales_of(flat_scales, rows, codes.shape[1] // _BLOCK_BYTES)
        return _dequantize(kernels, codes[rows], one if factor is None else factor, scales, dtype, True)

    return scaled_mm.Operand(codes.shape[0], dequantize)


def _matmul(
    kernels: Kernels | None,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    blocks_a: Tensor,
    blocks_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    alpha: Tensor | None,
) -> Tensor:
    if alpha is None:
        alpha = one_number(scale_a, a.device) * one_number(scale_b, a.device)
    alpha = one_number(alpha, a.device)
    one, blocks_a, blocks_b = (
        torch.ones_like(alpha),
        block_scaled.flat_bytes(blocks_a),
        block_scaled.flat_bytes(blocks_b),
    )
    if PACKED_E2M1 and scaled_mm.has_block_scaled_mm(a.device):
        matrix = partial(scaled_mm.scale_matrix, blocks=a.shape[1] // _BLOCK_BYTES, dtype=_E4M3)
        # The hardware reads the low nibble first. Swapping neighbours in both operands changes no sum.
        result = scaled_mm.hardware_matmul(
            a.view(PACKED_E2M1),
            b.view(PACKED_E2M1),
            ([matrix(blocks_a, len(a)), alpha], [matrix(blocks_b, len(b)), one]),
            [scaled_mm.ScalingType.BlockWise1x16, scaled_mm.ScalingType.TensorWise],
            [scaled_mm.SwizzleType.SWIZZLE_32_4_4, scaled_mm.SwizzleType.NO_SWIZZLE],
            bias,
            out_dtype or torch.bfloat16,
        )
        if result is not None:
            return result
    left, right = _operand(kernels, a, blocks_a, one), _operand(kernels, b, blocks_b, one)
    out = scaled_mm.matmul_result(a, b, out_dtype)
    return scaled_mm.dequantized_matmul(kernels, left, right, a.shape[1] * 2, alpha, bias, out)


_CODES = ParamConstraint(frozenset({torch.uint8}), shape_rules=(ExactDims(2),))
_BLOCK_SCALES = ParamConstraint(frozenset({_E4M3, torch.uint8}))

_QUANTIZE = Op(
    quantize_nvfp4,
    family="nvfp4",
    schema="quantize_nvfp4(Tensor x, Tensor per_tensor_scale, float epsilon, bool pad_16x, bool hi_first)"
    " -> (Tensor, Tensor)",
    params={"x": floats(ExactDims(2)), "per_tensor_scale": FLOAT32},
    check=lambda x, scale, epsilon, pad, hi_first: _check_quantize(x, scale, pad),
    eager=partial(_quantize_to_nearest, None),
    native=_quantize_to_nearest,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda x, scale, epsilon, pad, hi_first: _quantize_results(x, pad),
    any_device=["per_tensor_scale"],
)

_STOCHASTIC: Op[tuple[Tensor, Tensor], Tensor, Tensor, bool, int] = Op(
    quantize_nvfp4_stochastic,
    family="nvfp4",
    schema="quantize_nvfp4_stochastic(Tensor x, Tensor per_tensor_scale, bool pad_16x, SymInt seed)"
    " -> (Tensor, Tensor)",
    params={"x": floats(ExactDims(2)), "per_tensor_scale": FLOAT32},
    check=lambda x, scale, pad, seed: _check_quantize(x, scale, pad),
    eager=partial(_quantize, None),
    native=_quantize,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda x, scale, pad, seed: _quantize_results(x, pad),
    any_device=["per_tensor_scale"],
)

_DEQUANTIZE = Op(
    dequantize_nvfp4,
    family="nvfp4",
    schema="dequantize_nvfp4(Tensor qx, Tensor per_tensor_scale, Tensor block_scales, SymInt output_dtype_code,"
    " bool hi_first) -> Tensor",
    params={
        "qx": _CODES,
        "per_tensor_scale": FLOAT32,
        "block_scales": _BLOCK_SCALES,
        "output_type": ParamConstraint(FLOATS),
    },
    check=_check_dequantize,
    eager=partial(_dequantize, None),
    native=_dequantize,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda qx, scale, block_scales, dtype, hi_first: _dequantize_result(qx, dtype),
    any_device=["per_tensor_scale"],
)

_MATMUL = Op(
    scaled_mm_nvfp4,
    family="nvfp4",
    schema="scaled_mm_nvfp4(Tensor a, Tensor b, Tensor tensor_scale_a, Tensor tensor_scale_b, Tensor block_scale_a,"
    " Tensor block_scale_b, Tensor? bias, SymInt output_dtype_code, Tensor? alpha) -> Tensor",
    params={
        "a": _CODES,
        "b": _CODES,
        "tensor_scale_a": FLOAT32,
        "tensor_scale_b": FLOAT32,
        "block_scale_a": _BLOCK_SCALES,
        "block_scale_b": _BLOCK_SCALES,
        "bias": floats(),
        "out_dtype": ParamConstraint(FLOATS),
        "alpha": floats(),
    },
    check=_check_matmul,
    eager=partial(_matmul, None),
    native=_matmul,
    native_rules=[block_scaled.tile_limits_rule],
    fake=lambda a, b, scale_a, scale_b, blocks_a, blocks_b, bias, dtype, alpha: scaled_mm.matmul_result(a, b, dtype),
    formula=lambda a, b, scale_a, scale_b, blocks_a, blocks_b, bias, dtype, alpha: scaled_mm.bias_formula(
        a, b, bias, dtype
    ),
    constants=["tensor_scale_a", "tensor_scale_b", "block_scale_a", "block_scale_b", "alpha"],
    any_device=["tensor_scale_a", "tensor_scale_b", "alpha"],
)
