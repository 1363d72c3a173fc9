"""AWQ W4A16: unsigned 4-bit weights with a scale and a zero for each group, and 16-bit activations."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims, ValidationResult
from comfy_kitchen.ops.convrot import INT8_MATRIX
from comfy_kitchen.ops.int4_groups import decode_groups, group_values
from comfy_kitchen.ops.layer import check_layer, float_linear, layer_result
from comfy_kitchen.ops.matrices import check_shape, row_slices
from comfy_kitchen.ops.rounding import saturate
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["dequantize_awq_w4a16", "gemv_awq_w4a16"]

# Bytes of codes that a product decodes at a time. A vocabulary's projection would otherwise take gigabytes.
_BLOCK_BYTES = 1 << 25


def dequantize_awq_w4a16(
    qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int = 64, *, backend: str | None = None
) -> Tensor:
    """The weight `(code - 8) * scale + zero`, shaped [N, K], in the dtype of `wscales`.

    `qweight` is int8 [N, K / 2]. `wscales` and `wzeros` are [K / group_size, N].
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
    backend: str | None = None,
) -> Tensor:
    """`F.linear` with the weight of `dequantize_awq_w4a16`, for any number of rows, in the dtype of `wscales`."""
    return _LINEAR(backend, x, qweight, wscales, wzeros, bias, group_size)


def _check_weight(qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int) -> None:
    rows, columns = qweight.shape[0], 2 * qweight.shape[1]
    if group_size < 1 or columns % group_size:
        raise ValueError(f"group_size: must divide the weight's {columns} columns, which {group_size} does not")
    check_shape("wscales", wscales, (columns // group_size, rows))
    check_shape("wzeros", wzeros, wscales.shape)


def _whole_words_rule(kwargs: Mapping[str, Any]) -> ValidationResult:
    if kwargs.get("group_size", 64) % 8:
        return ValidationResult.fail("group_size", "is not a multiple of 8")
    return ValidationResult.ok()


def _weight_result(qweight: Tensor, wscales: Tensor, *_: object) -> Tensor:
    return wscales.new_empty(qweight.shape[0], 2 * qweight.shape[1])


def _dequantize(kernels: Any, qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int) -> Tensor:
    out = _weight_result(qweight, wscales)
    return decode_groups(kernels, out, group_size, qweight, wscales, zeros=wzeros.to(out.dtype))


def _weight_formula(qweight: Tensor, wscales: Tensor, wzeros: Tensor, group_size: int) -> Tensor:
    return group_values(group_size, qweight, wscales, zeros=wzeros).to(wscales.dtype)


def _check_linear(
    x: Tensor, qweight: Tensor, wscales: Tensor, wzeros: Tensor, bias: Tensor | None, group_size: int
) -> None:
    _check_weight(qweight, wscales, wzeros, group_size)
    check_layer(x, qweight.shape[0], 2 * qweight.shape[1], bias)


def _linear_result(x: Tensor, qweight: Tensor, wscales: Tensor, *_: object) -> Tensor:
    return layer_result(x, qweight.shape[0], wscales.dtype)


def _linear_formula(
    x: Tensor, qweight: Tensor, wscales: Tensor, wzeros: Tensor, bias: Tensor | None, group_size: int
) -> Tensor:
    return float_linear(x.to(wscales.dtype), dequantize_awq_w4a16(qweight, wscales, wzeros, group_size), bias)


def _linear(
    kernels: Any, x: Tensor, qweight: Tensor, wscales: Tensor, wzeros: Tensor, bias: Tensor | None, group_size: int
) -> Tensor:
    if x.dtype != wscales.dtype:
        x = saturate(x.float(), wscales.dtype)

    def outputs(rows: slice) -> Tensor:
        weight = _dequantize(kernels, qweight[rows], wscales[:, rows], wzeros[:, rows], group_size)
        return float_linear(x, weight, None if bias is None else bias.reshape(-1).expand(len(qweight))[rows])

    if qweight.numel() <= _BLOCK_BYTES:
        return float_linear(x, _dequantize(kernels, qweight, wscales, wzeros, group_size), bias).contiguous()
    out = _linear_result(x, qweight, wscales)
    for rows in row_slices(qweight, _BLOCK_BYTES):
        out[..., rows] = outputs(rows)
    return out


_WEIGHT_PARAMS = {
    "qweight": INT8_MATRIX,
    "wscales": floats(ExactDims(2)),
    "wzeros": floats(ExactDims(2)),
}

_DEQUANTIZE = Op(
    dequantize_awq_w4a16,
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
    schema="gemv_awq_w4a16(Tensor x, Tensor qweight, Tensor wscales, Tensor wzeros, Tensor? bias=None, "
    "SymInt group_size=64) -> Tensor",
    params={"x": floats(MinDims(1)), **_WEIGHT_PARAMS, "bias": floats()},
    check=_check_linear,
    formula=_linear_formula,
    eager=partial(_linear, None),
    native=_linear,
    native_rules=[_whole_words_rule, row_limits_rule],
    fake=_linear_result,
)
