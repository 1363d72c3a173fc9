"""AWQ W4A16: unsigned 4-bit weights with a scale and a zero for each group, and 16-bit activations."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims, ValidationResult
from comfy_kitchen.ops.common.int4_groups import dequantize_groups, group_values
from comfy_kitchen.ops.common.rounding import saturate
from comfy_kitchen.ops.common.strides import as_matrix
from comfy_kitchen.ops.common.validation import INT8_MATRIX, require_shape
from comfy_kitchen.ops.gemm.epilogue import epilogue_for
from comfy_kitchen.ops.gemm.float_gemm import dequantized_layer
from comfy_kitchen.ops.gemm.heuristics import takes_gemv
from comfy_kitchen.ops.gemm.launch import as_operand, is_operand
from comfy_kitchen.ops.gemm.layer import check_layer, float_linear, layer_result, layer_shape
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.devices import DeviceInfo
from comfy_kitchen.runtime.kernel_table import Kernel, KernelTable
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["dequantize_awq_w4a16", "gemv_awq_w4a16"]

_MMA_VECTOR, _MAX_SIMT_ROWS = 32, 8


def dequantize_awq_w4a16(
    qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int = 64, *, backend: str | None = None
) -> Tensor:
    """Dequantizes an AWQ weight: `(code - 8) * scale + zero`.

    Args:
        qweight: Int8 (N, K / 2): unsigned nibbles.
        wscales: Float (K / group_size, N).
        wzeros: Float (K / group_size, N).
        group_size: Columns in each group. It divides K.

    Returns:
        (N, K) in the dtype of `wscales`.
    """
    return _DEQUANTIZE(backend, qweight, wscales, wzeros, group_size)


def gemv_awq_w4a16(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor,
    bias: Tensor | None = None,
    group_size: int = 64,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`F.linear` with the weight of `dequantize_awq_w4a16`, for any number of rows.

    Args:
        x: Float (..., K).
        qweight: Int8 (N, K / 2): unsigned nibbles.
        wscales: Float (K / group_size, N).
        wzeros: Float (K / group_size, N).
        bias: Float, with 1 or N elements.
        group_size: Columns in each group. It divides K.

    Returns:
        (..., N) in the dtype of `wscales`.
    """
    return _LINEAR.into(out, backend, x, qweight, wscales, wzeros, bias, group_size)


def _check_weight(qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int) -> None:
    rows, columns = qweight.shape[0], 2 * qweight.shape[1]
    if group_size < 1 or columns % group_size:
        raise ValueError(f"group_size: must divide the weight's {columns} columns, which {group_size} does not")
    require_shape("wscales", wscales, (columns // group_size, rows), ValueError)
    require_shape("wzeros", wzeros, wscales.shape, ValueError)


def _whole_words_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    if kwargs.get("group_size", 64) % 8:
        return ValidationResult.fail("group_size", "is not a multiple of 8")
    return ValidationResult.ok()


def _weight_result(qweight: Tensor, wscales: Tensor, *_: object) -> Tensor:
    return wscales.new_empty(qweight.shape[0], 2 * qweight.shape[1])


def _dequantize(kernels: Kernels | None, qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int) -> Tensor:
    out = _weight_result(qweight, wscales)
    return dequantize_groups(kernels, out, group_size, qweight, wscales, zeros=wzeros.to(out.dtype))


def _weight_formula(qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int) -> Tensor:
    return group_values(group_size, qweight, wscales, zeros=wzeros).to(wscales.dtype)


def _check_linear(
    x: Tensor, qweight: Tensor, wscales: Tensor, wzeros: Tensor, bias: Tensor | None, group_size: int
) -> None:
    _check_weight(qweight, wscales, wzeros, group_size)
    check_layer(x, qweight.shape[0], 2 * qweight.shape[1], bias)


def _linear_formula(
    x: Tensor, qweight: Tensor, wscales: Tensor, wzeros: Tensor, bias: Tensor | None, group_size: int
) -> Tensor:
    return float_linear(x.to(wscales.dtype), dequantize_awq_w4a16(qweight, wscales, wzeros, group_size), bias)


def _takes_mma_gemv(info: DeviceInfo, x: Tensor, group_size: int) -> bool:
    has_dtype = x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and info.has_bf16_mma)
    return takes_gemv(info, len(x)) and has_dtype and group_size % _MMA_VECTOR == 0


# What runs is the name of the binding.
_GEMV: KernelTable[[Tensor, int], str | None] = KernelTable(
    Kernel("awq_gemv_mma", _takes_mma_gemv, "awq_gemv_mma"),
    Kernel("awq_gemv_simt", lambda info, x, group_size: len(x) <= _MAX_SIMT_ROWS, "awq_gemv_simt"),
    Kernel("dequantize", lambda info, x, group_size: True, None),
)


def _linear(
    kernels: Kernels | None,
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor,
    bias: Tensor | None,
    group_size: int,
    *,
    out: Tensor | None = None,
) -> Tensor:
    dtype = wscales.dtype
    epilogue = epilogue_for(layer_result(x, len(qweight), dtype) if out is None else out, bias)
    x = as_matrix(x if x.dtype == dtype else saturate(x.float(), dtype))
    is_readable = kernels is not None and len(x) > 0 and len(qweight) > 0 and is_operand(qweight)
    if is_readable and (gemv := _GEMV.select(devices.device_info(x.device), x, group_size).run):
        scales, zeros = wscales.contiguous(), wzeros.to(dtype).contiguous()
        getattr(kernels, gemv)(as_operand(x), qweight, int(group_size), scales, zeros, *epilogue)
        return epilogue.out

    def dequantize(chunk: slice) -> Tensor:
        return _dequantize(kernels, qweight[chunk], wscales[:, chunk], wzeros[:, chunk], group_size)

    return dequantized_layer(kernels, x, dequantize, epilogue)


_WEIGHT_PARAMS = {
    "qweight": INT8_MATRIX,
    "wscales": floats(ExactDims(2)),
    "wzeros": floats(ExactDims(2)),
}

_DEQUANTIZE = Op(
    dequantize_awq_w4a16,
    family="awq",
    schema="dequantize_awq_w4a16(Tensor qweight, Tensor wscales, Tensor wzeros, SymInt group_size=64) -> Tensor",
    params=_WEIGHT_PARAMS,
    check=_check_weight,
    formula=_weight_formula,
    eager=partial(_dequantize, None),
    native=_dequantize,
    native_rules=[_whole_words_rule, row_limits_rule],
    fake=_weight_result,
)

_LINEAR = Op(
    gemv_awq_w4a16,
    family="awq",
    schema="gemv_awq_w4a16(Tensor x, Tensor qweight, Tensor wscales, Tensor wzeros, Tensor? bias=None, "
    "SymInt group_size=64) -> Tensor",
    params={"x": floats(MinDims(1)), **_WEIGHT_PARAMS, "bias": floats()},
    check=_check_linear,
    formula=_linear_formula,
    eager=partial(_linear, None),
    native=_linear,
    native_rules=[_whole_words_rule, row_limits_rule],
    result=lambda x, qweight, wscales, *_: (layer_shape(x, qweight.shape[0]), wscales.dtype),
)
