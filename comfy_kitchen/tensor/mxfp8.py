"""MXFP8: e4m3 codes, and a power of two for each 32."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from comfy_kitchen.ops import dequantize_mxfp8, quantize_mxfp8, scaled_mm_mxfp8
from comfy_kitchen.ops.quant.mxfp8 import E8M0, quantize_mxfp8_stochastic
from comfy_kitchen.tensor.block_scaled import BlockScaledLayout
from comfy_kitchen.tensor.declaration import Format, StoredField
from comfy_kitchen.tensor.experts import dequantize_experts
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.registration import register_layout_class
from comfy_kitchen.tensor.stochastic import is_seed


class TensorCoreMXFP8Layout(BlockScaledLayout):
    """e4m3 codes, and a power of two for each 32 columns."""

    FORMATS = (
        Format(
            "mxfp8",
            multiples=(32, 32),
            unavailable_reason=None if E8M0 else f"needs torch 2.7, and this is {torch.__version__}",
        ),
    )
    STORED_FIELDS = (StoredField("scale", dtype=E8M0),)
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 0}
    _BLOCK = 32
    _CODES_PER_BYTE = 1

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is e8m0, one for each 32 columns, swizzled.

        Args:
            transposed: Whether the tensor is the `t()` of what is stored.
        """

        transposed: bool = False

    @classmethod
    def quantize(cls, tensor: Tensor, stochastic_rounding: int | None = 0, **kwargs: Any) -> tuple[Tensor, Params]:
        """Quantizes to MXFP8, padding N and K to multiples of 32.

        Args:
            tensor: Float values (N, K).
            stochastic_rounding: If positive, the seed of an unbiased rounding.
            **kwargs: Ignored.

        Returns:
            The codes, float8_e4m3fn, and the `Params`.
        """
        shape = tuple(tensor.shape)
        needs_padding = cls.get_padded_shape(shape) != shape
        if is_seed(stochastic_rounding):
            qdata, scale = quantize_mxfp8_stochastic(tensor, needs_padding, stochastic_rounding)
        else:
            qdata, scale = quantize_mxfp8(tensor, pad_32x=needs_padding)
        return qdata, cls.Params(scale=scale, orig_dtype=tensor.dtype, orig_shape=shape)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3:
            return dequantize_experts(TensorCoreMXFP8Layout.dequantize, qdata, params)
        return dequantize_mxfp8(qdata, params.scale, params.orig_dtype)

    @classmethod
    def _weight_only_scales(cls, params: Params) -> tuple[None, Tensor]:
        return None, params.scale.view(torch.uint8)

    @classmethod
    def linear_quantized_input(
        cls, x: QuantizedTensor, qdata: Tensor, params: Params, bias: Tensor | None
    ) -> Tensor | None:
        return cls._unpadded(_padded_matmul, x, qdata, params, bias)


def _padded_matmul(x: QuantizedTensor, codes: Tensor, params: Any, bias: Tensor | None) -> Tensor:
    return scaled_mm_mxfp8(x._qdata, codes, x._params.scale, params.scale, bias, x.dtype)


register_layout_class("TensorCoreMXFP8Layout", TensorCoreMXFP8Layout)
