"""NVFP4: 4-bit floats, an e4m3 scale for each 16 and a float32 scale for the tensor."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from comfy_kitchen.float_utils import F4_E2M1_MAX, F8_E4M3_MAX
from comfy_kitchen.ops import dequantize_nvfp4, quantize_nvfp4, scaled_mm_nvfp4
from comfy_kitchen.ops.quant.nvfp4 import quantize_nvfp4_stochastic
from comfy_kitchen.tensor.block_scaled import BlockScaledLayout
from comfy_kitchen.tensor.declaration import Format, StoredField
from comfy_kitchen.tensor.experts import dequantize_experts
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.registration import register_layout_class
from comfy_kitchen.tensor.scales import Scale, tensor_scale
from comfy_kitchen.tensor.stochastic import is_seed


class TensorCoreNVFP4Layout(BlockScaledLayout):
    """4-bit floats, an e4m3 scale for each 16 columns and a float32 scale for the tensor."""

    FORMATS = (Format("nvfp4", multiples=(16, 16), is_packed=True),)
    STORED_FIELDS = StoredField("block_scale", "scale", torch.float8_e4m3fn), StoredField("scale", "scale_2")
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": None, "block_scale": 0}
    _BLOCK = 16
    _CODES_PER_BYTE = 2

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is a float32 scalar.

        Args:
            block_scale: float8_e4m3fn, one for each 16 columns, swizzled.
            transposed: Whether the tensor is the `t()` of what is stored.
        """

        block_scale: Tensor
        transposed: bool = False

        def _validate_tensor_fields(self) -> None:
            self._keep_scale_in_float32()

    @classmethod
    def quantize(
        cls, tensor: Tensor, scale: Scale = None, stochastic_rounding: int | None = 0, **kwargs: Any
    ) -> tuple[Tensor, Params]:
        """Quantizes to NVFP4, padding N and K to multiples of 16.

        Args:
            tensor: Float values (N, K).
            scale: A number, a tensor of one element, or None or "recalculate" to fit the amax.
            stochastic_rounding: If positive, the seed of an unbiased rounding.
            **kwargs: Ignored.

        Returns:
            The codes, uint8 with two to a byte, and the `Params`.
        """
        shape = tuple(tensor.shape)
        needs_padding = cls.get_padded_shape(shape) != shape
        scale = tensor_scale(tensor, scale, F8_E4M3_MAX * F4_E2M1_MAX)
        if is_seed(stochastic_rounding):
            qdata, block_scale = quantize_nvfp4_stochastic(tensor, scale, needs_padding, stochastic_rounding)
        else:
            qdata, block_scale = quantize_nvfp4(tensor, scale, pad_16x=needs_padding)
        return qdata, cls.Params(scale=scale, orig_dtype=tensor.dtype, orig_shape=shape, block_scale=block_scale)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3:
            return dequantize_experts(TensorCoreNVFP4Layout.dequantize, qdata, params)
        return dequantize_nvfp4(qdata, params.scale, params.block_scale, params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor]:
        return qtensor._qdata, qtensor._params.scale, qtensor._params.block_scale

    @classmethod
    def _weight_only_scales(cls, params: Params) -> tuple[Tensor, Tensor]:
        return params.scale, params.block_scale.view(torch.uint8)

    @classmethod
    def linear_quantized_input(
        cls, x: QuantizedTensor, qdata: Tensor, params: Params, bias: Tensor | None
    ) -> Tensor | None:
        return cls._unpadded(_padded_matmul, x, qdata, params, bias)


def _padded_matmul(x: QuantizedTensor, codes: Tensor, params: Any, bias: Tensor | None) -> Tensor:
    inputs = x._params
    return scaled_mm_nvfp4(
        x._qdata, codes, inputs.scale, params.scale, inputs.block_scale, params.block_scale, bias, x.dtype
    )


register_layout_class("TensorCoreNVFP4Layout", TensorCoreNVFP4Layout)
