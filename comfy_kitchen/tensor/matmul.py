"""`t`, `linear`, `mm` and `addmm` for layouts that supply only their own linear."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_kitchen.ops import fp16_linear
from comfy_kitchen.ops.common.strides import as_matrix
from comfy_kitchen.ops.gemm.launch import weight_chunks
from comfy_kitchen.ops.quant.weight_only import beats_dequantizing, weight_only_linear
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.runtime.torch_compat import in_dual_level
from comfy_kitchen.tensor.dispatch import aten
from comfy_kitchen.tensor.layout import Handler, QuantizedLayout, get_layout_class
from comfy_kitchen.tensor.quantized import QuantizedTensor, dequantize_to, run_dequantized
from comfy_kitchen.tensor.repeated import expand
from comfy_kitchen.tensor.rows import dequantize_row_range
from comfy_kitchen.tensor.scales import aligned

# Takes x, the right operand of `linear` or, if the flag is set, of `mm`, and a bias. It may decline with None.
_Route = Callable[[Tensor, Tensor, bool, Any], Tensor | None]


def is_transposed(tensor: QuantizedTensor) -> bool:
    return bool(getattr(tensor._params, "transposed", False))


def has_layout(tensor: Any, layout: type[QuantizedLayout]) -> bool:
    return isinstance(tensor, QuantizedTensor) and layout in get_layout_class(tensor._layout_cls).__mro__


def float_input_ops(layout: type[QuantizedLayout]) -> dict[Any, Handler]:
    """The handlers of a layout that has `linear_float_input`."""
    matmul = layout.linear_float_input

    def route(x: Tensor, weight: Tensor, for_mm: bool, bias: Tensor | None) -> Tensor | None:
        if (
            not isinstance(weight, QuantizedTensor)
            or bool(weight._params.transposed) != for_mm
            or weight._qdata.ndim == 3
        ):
            return None
        return matmul(x, weight._qdata, weight._params, bias) if x.dtype in FLOATS else None

    return _handlers(route, dequantizes_input=True)


def quantized_input_ops(layout: type[QuantizedLayout]) -> dict[Any, Handler]:
    """The handlers of a layout that has `linear_quantized_input`."""
    matmul = layout.linear_quantized_input

    def route(x: Any, weight: Any, for_mm: bool, bias: Tensor | None) -> Tensor | None:
        if not isinstance(x, QuantizedTensor) and isinstance(weight, QuantizedTensor):
            result = _linear_of_few_rows(x, weight, for_mm, bias)
            return _linear_in_chunks(x, weight, for_mm, bias) if result is None else result
        if not (has_layout(x, layout) and has_layout(weight, layout)) or is_transposed(x) or x.dtype not in FLOATS:
            return None
        if not hasattr(weight._params, "transposed"):
            if not for_mm:
                return matmul(x, weight._qdata, weight._params, bias)
            params = weight._params
            if params.scale.numel() != 1:
                params = dataclasses.replace(params, **_with_transposed_codes(params))
            return matmul(x, weight._qdata.t(), params, bias)
        return matmul(x, weight._qdata, weight._params, bias) if is_transposed(weight) == for_mm else None

    return _handlers(route, dequantizes_input=False)


def _linear_of_few_rows(x: Tensor, weight: QuantizedTensor, for_mm: bool, bias: Tensor | None) -> Tensor | None:
    """A float matmul that reads the codes themselves. None where dequantizing first is faster, or the only way."""
    if not x.is_cuda or not all(isinstance(extent, int) for extent in (*x.shape, *weight.shape)):
        return None
    outputs, inputs = reversed(weight.shape) if for_mm else weight.shape
    layout, info = weight.layout_cls, devices.device_info(x.device)
    if not beats_dequantizing(info, x.dtype, x.shape[:-1].numel(), outputs, inputs, layout.SWIZZLED_SCALES):
        return None
    weight = transpose(weight, (weight,), {}) if for_mm else weight
    codes = weight._qdata
    # A subclass with a `dequantize` of its own may mean other values by the same codes.
    owner = next(cls for cls in layout.__mro__ if "dequantize" in vars(cls))
    if "_weight_only_scales" not in vars(owner) or is_transposed(weight) or not codes.is_contiguous():
        return None
    width = codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)
    if (*codes.shape[:-1], width) != (outputs, inputs) or not (scales := layout._weight_only_scales(weight._params)):
        return None
    scale, block_scales = scales
    result = weight_only_linear(as_matrix(x), codes, scale, block_scales, None if bias is None else bias.to(x.dtype))
    return result.view(*x.shape[:-1], outputs)


def _linear_in_chunks(x: Tensor, weight: QuantizedTensor, for_mm: bool, bias: Tensor | None) -> Tensor | None:
    """A float matmul with a weight too large to dequantize at once. None for any other."""
    if x.dtype not in FLOATS or not all(isinstance(extent, int) for extent in weight.shape):
        return None
    outputs, inputs = reversed(weight.shape) if for_mm else weight.shape
    parts = weight_chunks(outputs, inputs * x.element_size())
    if len(parts) == 1:
        return None
    weight = transpose(weight, (weight,), {}) if for_mm else weight
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], outputs))
    for rows in parts:
        if (values := dequantize_row_range(weight, rows, x.dtype)) is None:
            return None
        fp16_linear(x, values, None if bias is None else bias[rows].to(x.dtype), out=out[..., rows])
        del values
    return out


def transpose(tensor: QuantizedTensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(tensor._params.orig_shape) != 2:
        return run_dequantized(aten.t.default, args, kwargs)
    if hasattr(tensor._params, "transposed"):
        return tensor._rearranged_view(tensor._qdata, _with_flag_flipped)
    return tensor._rearranged_view(tensor._qdata.t(), _with_transposed_codes)


def _with_flag_flipped(params: Any) -> dict[str, Any]:
    return {"orig_shape": tuple(params.orig_shape[::-1]), "transposed": not params.transposed}


def _with_transposed_codes(params: Any) -> dict[str, Any]:
    scale, shape = params.scale, params.orig_shape
    return {"orig_shape": tuple(shape[::-1]), "scale": scale if scale.numel() == 1 else aligned(scale, shape).t()}


def _dequantized(*operands: Any) -> list[Any]:
    """All in the dtype of a plain factor, or else of the left one. The first two operands are the factors."""
    left, right = operands[:2]
    dtype = (right if isinstance(left, QuantizedTensor) and not isinstance(right, QuantizedTensor) else left).dtype
    if not dtype.is_floating_point:
        raise TypeError(f"a QuantizedTensor can only be multiplied by a float tensor, not by {dtype}")
    return [
        dequantize_to(operand, dtype)
        if isinstance(operand, QuantizedTensor)
        else None
        if operand is None
        else operand.to(dtype)
        for operand in operands
    ]


def _handlers(route: _Route, dequantizes_input: bool) -> dict[Any, Handler]:
    def fast(x: Tensor, weight: Tensor, for_mm: bool, addend: Tensor | None) -> Tensor | None:
        """None also for operands that do not fit together, so that the error is torch's own."""
        if in_dual_level():  # x may be a tangent, which must not be quantized or shifted
            return None
        shape, x_shape = weight.shape, x.shape
        if len(shape) != 2 or not x_shape or (for_mm and len(x_shape) != 2):
            return None
        outputs, inputs = reversed(shape) if for_mm else shape
        if x_shape[-1] != inputs:
            return None
        if addend is None or addend.shape == (outputs,):
            return route(x, weight, for_mm, addend)
        result = route(x, weight, for_mm, None)
        return None if result is None else result.add_(addend)

    def has_stray_operand(x: Tensor, addend: Tensor | None) -> bool:
        """Once those are dequantized, the op goes to the layout of the weight."""
        return isinstance(addend, QuantizedTensor) or (dequantizes_input and isinstance(x, QuantizedTensor))

    def without_strays(x: Tensor, weight: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        if isinstance(addend, QuantizedTensor):
            return x, weight, addend.dequantize()
        if isinstance(weight, QuantizedTensor):
            return x.dequantize(), weight, addend
        x, weight, addend = _dequantized(x, weight, addend)
        return x, weight, addend

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if (bias is not None or type(x) is not Tensor) and has_stray_operand(x, bias):
            return F.linear(*without_strays(x, weight, bias))
        if (result := fast(x, weight, False, bias)) is not None:
            return result
        x, weight, bias = _dequantized(x, weight, bias)
        # Torch would multiply a strided batch item by item, reading the weight for each and summing in another order.
        return F.linear(x.contiguous(), weight, bias)

    def mm(x: Tensor, weight: Tensor) -> Tensor:
        if has_stray_operand(x, None):
            return torch.mm(*without_strays(x, weight, None)[:2])
        result = fast(x, weight, True, None)
        return torch.mm(*_dequantized(x, weight)) if result is None else result

    def addmm(addend: Tensor, x: Tensor, weight: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        if has_stray_operand(x, addend):
            x, weight, addend = without_strays(x, weight, addend)
        elif alpha == 1 and beta == 1 and (result := fast(x, weight, True, addend)) is not None:
            return result
        else:
            x, weight, addend = _dequantized(x, weight, addend)
        return torch.addmm(addend, x, weight, beta=beta, alpha=alpha)

    def as_handler(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda first, args, kwargs: function(*args, **kwargs)

    return {
        aten.t.default: transpose,
        aten.expand.default: expand,
        aten.linear.default: as_handler(linear),
        aten.mm.default: as_handler(mm),
        aten.addmm.default: as_handler(addmm),
    }
