"""FP8 codes of any rank, with a scale for the tensor or for each row."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from comfy_kitchen.ops import dequantize_per_tensor_fp8, quantize_per_tensor_fp8, scaled_mm_fp8
from comfy_kitchen.ops.quant.fp8 import quantize_fp8_with_scale
from comfy_kitchen.runtime.dtypes import FP8
from comfy_kitchen.runtime.torch_compat import shares_storage
from comfy_kitchen.tensor.declaration import Format
from comfy_kitchen.tensor.dispatch import aten
from comfy_kitchen.tensor.experts import dequantize_experts
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.registration import register_layout_class, register_shortcut
from comfy_kitchen.tensor.scales import Scale, aligned, scales_to_fit, tensor_scale
from comfy_kitchen.tensor.stochastic import is_seed, round_stochastically


class TensorCoreFP8Layout(QuantizedLayout):
    """FP8 codes of any rank, with a float32 scale for the tensor or for each row."""

    MIN_SM_VERSION = (8, 9)
    FORMATS = (
        Format("float8_e4m3fn", "fp8", codes_dtype=torch.float8_e4m3fn, clips_inputs=True),
        Format(
            "float8_e5m2",
            "fp8_e5m2",
            options={"dtype": torch.float8_e5m2},
            codes_dtype=torch.float8_e5m2,
            clips_inputs=True,
        ),
    )
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 0}
    KEEPS_FLOAT_INPUT = True

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is float32: a scalar, (N, 1) or (N,)."""

        def _validate_tensor_fields(self) -> None:
            self._keep_scale_in_float32()

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        scale: Scale = None,
        dtype: torch.dtype = torch.float8_e4m3fn,
        stochastic_rounding: int | None = 0,
        **kwargs: Any,
    ) -> tuple[Tensor, Params]:
        """Quantizes to FP8.

        Args:
            tensor: Float values of any shape.
            scale: A number, a tensor for all or for each row, or None or "recalculate" to fit the amax.
            dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
            stochastic_rounding: If positive, the seed of an unbiased rounding.
            **kwargs: Ignored.

        Returns:
            The codes, in the shape of `tensor`, and the `Params`.
        """
        if dtype not in FP8:
            raise ValueError(f"dtype: must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype}")
        if isinstance(scale, Tensor) and scale.numel() == 1 and scale.dtype == torch.float32:
            qdata, scale = quantize_fp8_with_scale(tensor, scale.detach(), dtype)
        else:
            scale = tensor_scale(tensor, scale, torch.finfo(dtype).max)
            qdata = quantize_per_tensor_fp8(tensor, aligned(scale, tensor.shape), dtype)
        if is_seed(stochastic_rounding) and tensor.numel():
            scales, run = _scale_of_each_run(aligned(scale, tensor.shape), tensor.shape)
            round_stochastically(qdata.view(-1, run), tensor.reshape(-1, run), scales, stochastic_rounding)
        return qdata, cls.Params(scale=scale, orig_dtype=tensor.dtype, orig_shape=tuple(tensor.shape))

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3 and params.scale.ndim < 3 and params.scale.numel() != 1:
            return dequantize_experts(TensorCoreFP8Layout.dequantize, qdata, params)
        scale = aligned(params.scale, qdata.shape)
        if qdata.ndim == 2 and qdata.stride(1) != 1 and qdata.stride(0) == 1:
            # The `t()` of a weight. Dequantizing it in stored order spares a transposing copy.
            scale = scale.t() if scale.ndim == 2 else scale
            return dequantize_per_tensor_fp8(qdata.t(), scale, params.orig_dtype).t()
        return dequantize_per_tensor_fp8(qdata, scale, params.orig_dtype)

    @classmethod
    def _weight_only_scales(cls, params: Params) -> tuple[Tensor, None] | None:
        return (params.scale, None) if params.scale.numel() == 1 else None

    @classmethod
    def linear_quantized_input(
        cls, x: QuantizedTensor, qdata: Tensor, params: Params, bias: Tensor | None
    ) -> Tensor | None:
        x_scale, scale = x._params.scale, params.scale
        if x_scale.numel() != 1:
            return None
        is_matrix = x.ndim == 2
        rows = x._qdata if is_matrix else x._qdata.reshape(x.shape[:-1].numel(), x.shape[-1])
        if scale.numel() == 1:
            result = scaled_mm_fp8(rows, qdata, x_scale, scale, bias, x.dtype)
        elif aligned(scale, qdata.shape).shape == (qdata.shape[0], 1):
            # Without the weight's scales, the accumulator would overflow float16.
            wide = torch.float32 if x.dtype == torch.float16 else x.dtype
            result = scaled_mm_fp8(rows, qdata, x_scale, torch.ones_like(x_scale), None, wide)
            factors = scale.reshape(-1).to(result.device)
            result = result.mul_(factors) if bias is None else torch.addcmul(bias, result, factors, out=result)
            result = result.to(x.dtype)
        else:
            return None
        return result if is_matrix else result.view(*x.shape[:-1], qdata.shape[0])

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        if qtensor.storage_dtype == torch.float8_e4m3fn:
            return {}
        # ComfyUI's subclasses fix the dtype themselves, and their `quantize` takes no such option.
        options = inspect.signature(cls.quantize).parameters.values()
        takes_dtype = any(option.name == "dtype" or option.kind is option.VAR_KEYWORD for option in options)
        return {"dtype": qtensor.storage_dtype} if takes_dtype else {}

    @classmethod
    def _requantize(cls, qtensor: QuantizedTensor, values: Tensor, options: dict[str, Any]) -> tuple[Tensor, Any]:
        """Finds row scales itself, since ComfyUI's subclasses have no option that asks for them."""
        old, asked = qtensor._params.scale, options.get("scale")
        is_automatic = asked is None or (isinstance(asked, str) and asked == "recalculate")
        if old.numel() == 1 or not is_automatic or values.ndim != qtensor.ndim or not values.numel():
            return super()._requantize(qtensor, values, options)
        # The scales of stacked experts follow their leading axes.
        extents = (*old.shape, 1, 1)[:3] if values.ndim == 3 else aligned(old, qtensor.shape).shape
        shared = [axis for axis, extent in enumerate(extents) if extent == 1]
        scale = scales_to_fit(values, shared, torch.finfo(options.get("dtype", qtensor.storage_dtype)).max)
        qdata, params = super()._requantize(qtensor, values, {**options, "scale": scale})
        if values.shape == qtensor.shape and params.scale.shape == scale.shape:
            params = dataclasses.replace(params, scale=params.scale.reshape(old.shape))
        return qdata, params


def _scale_of_each_run(scale: Tensor, shape: Sequence[int]) -> tuple[Tensor, int]:
    """A column of scales, and the number of consecutive elements that each serves."""
    if scale.numel() == 1:
        return scale.reshape(1, 1).expand(math.prod(shape), 1), 1
    leading = 1 + max(axis for axis, extent in enumerate(scale.shape) if extent != 1)
    return scale.expand(*shape[:leading], *scale.shape[leading:]).reshape(-1, 1), math.prod(shape[leading:])


def _view(tensor: QuantizedTensor, shape: Sequence[int]) -> Tensor | None:
    if tensor._params.scale.numel() != 1:
        return None
    codes = tensor._qdata.reshape(shape)
    if not shares_storage(codes, tensor._qdata):
        return None
    new_shape = tuple(codes.shape)

    def reshaped(params: Any) -> dict[str, Any]:
        if params.scale.numel() != 1:
            raise RuntimeError("src: has a scale for each row, which a live `view` of the target cannot follow")
        return {"orig_shape": new_shape}

    return tensor._rearranged_view(codes, reshaped)


def _embedding(table: QuantizedTensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    scale = aligned(table._params.scale, table.shape)
    if table.ndim != 2 or (scale.numel() != 1 and scale.shape != (table.shape[0], 1)):
        return None
    codes = torch.embedding(table._qdata.view(torch.uint8), indices).view(table.storage_dtype)
    scale = scale if scale.numel() == 1 else torch.embedding(scale.to(codes.device), indices)
    params = dataclasses.replace(table._params, scale=scale, orig_shape=tuple(codes.shape))
    return table._copy_with(codes, params).dequantize()


register_layout_class("TensorCoreFP8Layout", TensorCoreFP8Layout)
register_shortcut(aten.view.default, TensorCoreFP8Layout, _view)
register_shortcut(aten.embedding.default, TensorCoreFP8Layout, _embedding)
