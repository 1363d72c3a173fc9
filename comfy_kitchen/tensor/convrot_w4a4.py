"""Rotated 4-bit weights with a scale for each row, multiplied by 4-bit or 8-bit activations."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from comfy_kitchen.ops import int8_linear_prequantized
from comfy_kitchen.ops.quant.w4a4 import convrot_w4a4_linear as convrot_w4a4_linear
from comfy_kitchen.ops.quant.w4a4 import dequantize_convrot_w4a4_weight as dequantize_convrot_w4a4_weight
from comfy_kitchen.ops.quant.w4a4 import input_bits, require_linear_dtype
from comfy_kitchen.ops.quant.w4a4 import quantize_convrot_w4a4_weight as quantize_convrot_w4a4_weight
from comfy_kitchen.tensor.declaration import CONVROT_GROUP_SIZES, Format
from comfy_kitchen.tensor.experts import dequantize_experts
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.registration import register_layout_class


class TensorCoreConvRotW4A4Layout(QuantizedLayout):
    """Rotated 4-bit weights with a scale for each row, multiplied by 4-bit or 8-bit activations."""

    MIN_SM_VERSION = (7, 5)
    QUANTIZES_INPUT = False
    FORMATS = (
        Format("convrot_w4a4", "w4a4", multiples=(1, 64), is_packed=True, convrot_group_sizes=CONVROT_GROUP_SIZES),
    )
    STORED_OPTIONS = "convrot_groupsize", "linear_dtype"
    UNSTORED_FIELDS = ("quant_group_size",)
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 0}

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is float32 (N,).

        Args:
            convrot_groupsize: The columns that are rotated together.
            quant_group_size: What K is a multiple of.
            linear_dtype: The width of the activations, "int4" or "int8".
            transposed: Whether the tensor is the `t()` of what is stored.
        """

        convrot_groupsize: int = 256
        quant_group_size: int = 64
        linear_dtype: str = "int4"
        transposed: bool = False

        def _validate_tensor_fields(self) -> None:
            require_linear_dtype(self.linear_dtype)

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        convrot_groupsize: int = 256,
        quant_group_size: int = 64,
        stochastic_rounding: int | None = 0,
        linear_dtype: str = "int4",
        **kwargs: Any,
    ) -> tuple[Tensor, Params]:
        """Rotates and quantizes a weight.

        Args:
            tensor: Float values (N, K).
            convrot_groupsize: The columns that are rotated together: a power of 4 that divides K.
            quant_group_size: What K is a multiple of.
            stochastic_rounding: If positive, the seed of an unbiased rounding.
            linear_dtype: The width of the activations, "int4" or "int8".
            **kwargs: Ignored.

        Returns:
            The codes, int8 (N, K / 2), and the `Params`.
        """
        require_linear_dtype(linear_dtype)
        qdata, scale = quantize_convrot_w4a4_weight(tensor, convrot_groupsize, quant_group_size, stochastic_rounding)
        return qdata, cls.Params(
            scale, tensor.dtype, tuple(tensor.shape), convrot_groupsize, quant_group_size, linear_dtype
        )

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3:
            return dequantize_experts(TensorCoreConvRotW4A4Layout.dequantize, qdata, params)
        return dequantize_convrot_w4a4_weight(
            qdata, params.scale, params.convrot_groupsize, params.quant_group_size, params.orig_dtype
        )

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        names = "convrot_groupsize", "quant_group_size", "linear_dtype"
        return {name: getattr(qtensor._params, name) for name in names}

    @classmethod
    def linear_float_input(cls, x: Tensor, qdata: Tensor, params: Params, bias: Tensor | None) -> Tensor:
        return convrot_w4a4_linear(
            x, qdata, params.scale, bias, params.convrot_groupsize, params.quant_group_size, params.linear_dtype
        )

    @classmethod
    def prequantized_rotation(cls, qdata: Tensor, params: Params) -> int | None:
        return params.convrot_groupsize if input_bits(qdata.device, params.linear_dtype, qdata.is_cuda) == 8 else None

    @classmethod
    def linear_prequantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        qdata: Tensor,
        params: Params,
        input_dtype: torch.dtype,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
        *,
        out: Tensor | None = None,
        low_rank_input: Tensor | None = None,
        low_rank_up: Tensor | None = None,
    ) -> Tensor:
        return int8_linear_prequantized(
            codes,
            scales,
            qdata,
            params.scale,
            bias,
            input_dtype,
            residual,
            residual_scale,
            weight_nibbles=True,
            low_rank_input=low_rank_input,
            low_rank_up=low_rank_up,
            out=out,
        )


register_layout_class("TensorCoreConvRotW4A4Layout", TensorCoreConvRotW4A4Layout)
