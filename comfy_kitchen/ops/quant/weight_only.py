"""A float input of few rows times an FP8, NVFP4 or MXFP8 weight, which one kernel dequantizes as it goes."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common import block_scaled
from comfy_kitchen.ops.common.chunking import ceil_div
from comfy_kitchen.ops.common.strides import aligned
from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.gemm.epilogue import epilogue_for
from comfy_kitchen.ops.gemm.float_gemm import dequantized_layer
from comfy_kitchen.ops.gemm.launch import HALVES, is_operand
from comfy_kitchen.ops.gemm.layer import float_linear
from comfy_kitchen.ops.quant import mxfp8, nvfp4
from comfy_kitchen.ops.quant.fp8 import FLOAT32, dequantize_per_tensor_fp8, require_one_element
from comfy_kitchen.runtime import devices, scratch
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.dtypes import FP8
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule

__all__: list[str] = []

# As in csrc/gemm/sm90/weight_only.cu.
_TILE_M, _SMALL_TILE_M, _TILE_N, _TILE_K, _VECTOR = 128, 32, 64, 128, 8


def weight_only_linear(
    x: Tensor,
    codes: Tensor,
    scale: Tensor | None,
    block_scales: Tensor | None,
    bias: Tensor | None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.linear` of a matrix with a weight that is FP8 with `scale`, MXFP8 with `block_scales`, or NVFP4 with both."""
    return _LINEAR(backend, x, codes, scale, block_scales, bias)


def _has_kernel(info: DeviceInfo, dtype: torch.dtype, m: int, n: int, k: int) -> bool:
    return info.has_wgmma and dtype in HALVES and m * n * k > 0 and n % _VECTOR == 0 and k % _TILE_K == 0


def beats_dequantizing(info: DeviceInfo, dtype: torch.dtype, m: int, n: int, k: int, has_blocks: bool) -> bool:
    """By microseconds on an H100. The kernel spares two passes over the weight, but multiplies slower than cuBLAS."""
    if not _has_kernel(info, dtype, m, n, k):
        return False
    waves = ceil_div(ceil_div(m, _TILE_M) * ceil_div(n, _TILE_N), info.multiprocessors)
    step = (0.51 if m <= _SMALL_TILE_M else 1.1) + (0.16 if has_blocks else 0)
    chunks = ceil_div(n * k * dtype.itemsize, scratch.scratch_bytes())
    return waves * (3 + k / _TILE_K * step) < 1 + 5 * chunks + n * k * (1 + max(0.85, m / 256)) * 1e-6


def _check(x: Tensor, codes: Tensor, scale: Tensor | None, block_scales: Tensor | None, bias: Tensor | None) -> None:
    require_one_element(scale=scale)
    if scale is None and block_scales is None:
        raise Refusal("scale", "is required without block_scales")
    is_nvfp4 = scale is not None and block_scales is not None
    if codes.dtype not in (FP8 if block_scales is None else [torch.uint8 if is_nvfp4 else torch.float8_e4m3fn]):
        raise Refusal("codes", f"dtype {codes.dtype} does not go with these scales")
    if x.shape[1] != (width := codes.shape[1] * (2 if is_nvfp4 else 1)):
        raise Refusal("x", f"must have {width} columns, not shape {tuple(x.shape)}")
    if block_scales is not None:
        block_bytes = _block_bytes(codes)
        block_scaled.require_whole_blocks("codes", codes.shape[1], block_bytes)
        block_scaled.require_block_scales("block_scales", block_scales, codes, block_bytes)
    require_shape("bias", bias, codes.shape[:1])


def _block_bytes(codes: Tensor) -> int:
    return nvfp4.BLOCK_SIZE // 2 if codes.dtype == torch.uint8 else mxfp8.BLOCK_SIZE


def _dequantize(
    backend: str | None, codes: Tensor, scale: Tensor | None, blocks: Tensor | None, dtype: torch.dtype, rows: slice
) -> Tensor:
    if blocks is None:
        assert scale is not None
        return dequantize_per_tensor_fp8(codes[rows], scale, dtype, backend=backend)
    blocks = block_scaled.scales_of(block_scaled.flat_bytes(blocks), rows, codes.shape[1] // _block_bytes(codes))
    if scale is None:
        return mxfp8.dequantize_mxfp8(codes[rows], blocks, dtype, backend=backend)
    return nvfp4.dequantize_nvfp4(codes[rows], scale, blocks, dtype, backend=backend)


def _result(x: Tensor, codes: Tensor, *_: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[0]))


def _formula(x: Tensor, codes: Tensor, scale: Tensor | None, blocks: Tensor | None, bias: Tensor | None) -> Tensor:
    return float_linear(x, _dequantize(None, codes, scale, blocks, x.dtype, slice(0, codes.shape[0])), bias)


def _linear(
    kernels: Kernels | None, x: Tensor, codes: Tensor, scale: Tensor | None, blocks: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`kernels` is None for the PyTorch version."""
    out, is_packed = _result(x, codes), codes.is_contiguous() and is_operand(codes)
    if (
        kernels is None
        or not is_packed
        or not _has_kernel(devices.device_info(x.device), x.dtype, len(x), len(codes), x.shape[1])
    ):
        dequantize = partial(_dequantize, None if kernels else "eager", codes, scale, blocks, x.dtype)
        return dequantized_layer(kernels, x, dequantize, epilogue_for(out, bias))
    kernels.weight_only_gemm_sm90(
        aligned(x),
        codes,
        None if scale is None else scale.to(x.device),
        None if blocks is None else aligned(blocks),
        None if bias is None else aligned(bias.to(x.dtype)),
        out,
    )
    return out


_LINEAR = Op(
    weight_only_linear,
    family="weight_only",
    schema="weight_only_linear(Tensor x, Tensor codes, Tensor? scale, Tensor? block_scales, Tensor? bias) -> Tensor",
    params={
        "x": floats(ExactDims(2)),
        "codes": ParamConstraint(FP8 | {torch.uint8}, shape_rules=(ExactDims(2),)),
        "scale": FLOAT32,
        "block_scales": ParamConstraint(frozenset({torch.uint8})),
        "bias": floats(),
    },
    check=_check,
    formula=_formula,
    constants=["codes", "scale", "block_scales"],
    eager=partial(_linear, None),
    native=_linear,
    native_rules=[row_limits_rule],
    fake=_result,
    any_device=["scale"],
)
