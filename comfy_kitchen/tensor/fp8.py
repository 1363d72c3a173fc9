"""FP8 codes of any rank, with one scale."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.ops import dequantize_per_tensor_fp8, quantize_per_tensor_fp8, scaled_mm_fp8
from comfy_kitchen.runtime.dtypes import FP8
from comfy_kitchen.tensor.layout import CodesAndScaleLayout, register_layout_class
from comfy_kitchen.tensor.params import BuiltinParams
from comfy_kitchen.tensor.parts import decode_bank, register_row_access, register_shortcut
from comfy_kitchen.tensor.products import register_two_sided
from comfy_kitchen.tensor.quantized import QuantizedTensor, aten
from comfy_kitchen.tensor.scales import Scale, tensor_scale
from comfy_kitchen.tensor.stochastic import fp8_encoder, is_seed, round_again


class TensorCoreFP8Layout(CodesAndScaleLayout):
    MIN_SM_VERSION = (8, 9)

    @dataclasses.dataclass(frozen=True)
    class Params(BuiltinParams):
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
        if dtype not in FP8:
            raise ValueError(f"dtype: must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype}")
        scale = tensor_scale(tensor, scale, torch.finfo(dtype).max)
        qdata = quantize_per_tensor_fp8(tensor, scale, dtype)
        if is_seed(stochastic_rounding):
            scales = scale.reshape(1, 1).expand(tensor.numel(), 1)
            round_again(qdata.view(-1, 1), tensor.reshape(-1, 1), scales, 1, fp8_encoder(dtype), stochastic_rounding)
        return qdata, cls.Params(scale=scale, orig_dtype=tensor.dtype, orig_shape=tuple(tensor.shape))

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3 and params.scale.numel() != 1:
            return decode_bank(TensorCoreFP8Layout.dequantize, qdata, params)
        if qdata.ndim == 2 and qdata.stride(1) != 1 and qdata.stride(0) == 1:
            # The `t()` of a weight. Decoding it in stored order spares a transposing copy.
            return dequantize_per_tensor_fp8(qdata.t(), params.scale, params.orig_dtype).t()
        return dequantize_per_tensor_fp8(qdata, params.scale, params.orig_dtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        if qtensor.storage_dtype == torch.float8_e4m3fn:
            return {}
        # ComfyUI's subclasses fix the dtype themselves, and their `quantize` takes no such option.
        options = inspect.signature(cls.quantize).parameters.values()
        takes_dtype = any(option.name == "dtype" or option.kind is option.VAR_KEYWORD for option in options)
        return {"dtype": qtensor.storage_dtype} if takes_dtype else {}


def _product(x: QuantizedTensor, codes: Tensor, params: Any, bias: Tensor | None) -> Tensor | None:
    if x._params.scale.numel() != 1:
        return None
    rows = x._qdata if x.ndim == 2 else x._qdata.reshape(x.shape[:-1].numel(), x.shape[-1])
    product = scaled_mm_fp8(rows, codes, x._params.scale, params.scale, bias, x.dtype)
    return product if x.ndim == 2 else product.view(*x.shape[:-1], codes.shape[0])


def _view(tensor: QuantizedTensor, shape: Sequence[int]) -> Tensor | None:
    if tensor._params.scale.numel() != 1:
        return None
    codes = tensor._qdata.reshape(shape)
    view = tensor._view(codes, orig_shape=tuple(codes.shape))
    # Where the codes had to be copied, a write to the result must not reach the old scale either.
    return view if torch._C._is_alias_of(codes, tensor._qdata) else view._copy_with()  # type: ignore[attr-defined]


def _embedding(table: QuantizedTensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    if table.ndim != 2:
        return None
    codes = torch.embedding(table._qdata.view(torch.uint8), indices).view(table.storage_dtype)
    return table._view(codes, orig_shape=tuple(codes.shape)).dequantize()


register_layout_class("TensorCoreFP8Layout", TensorCoreFP8Layout)
register_two_sided(TensorCoreFP8Layout, _product)
register_row_access(TensorCoreFP8Layout, {"scale": None})
register_shortcut(aten.view.default, TensorCoreFP8Layout, _view)
register_shortcut(aten.embedding.default, TensorCoreFP8Layout, _embedding)
