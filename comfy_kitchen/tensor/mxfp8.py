"""MXFP8: e4m3 codes, and a power of two for each 32."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from comfy_kitchen.float_utils import TILE_ROWS, e8m0_to_f32, from_blocked
from comfy_kitchen.ops import dequantize_mxfp8, quantize_mxfp8, scaled_mm_mxfp8
from comfy_kitchen.tensor.blocks import BlockScaledLayout, register_block_product
from comfy_kitchen.tensor.layout import CodesAndScaleLayout, register_layout_class
from comfy_kitchen.tensor.params import BuiltinParams
from comfy_kitchen.tensor.parts import decode_bank, register_row_access
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.stochastic import fp8_encoder, is_seed, round_again


class TensorCoreMXFP8Layout(BlockScaledLayout, CodesAndScaleLayout):
    _BLOCK = 32
    _CODES_PER_BYTE = 1

    @dataclasses.dataclass(frozen=True)
    class Params(BuiltinParams):
        transposed: bool = False

    @classmethod
    def quantize(cls, tensor: Tensor, stochastic_rounding: int | None = 0, **kwargs: Any) -> tuple[Tensor, Params]:
        shape = tuple(tensor.shape)
        qdata, scale = quantize_mxfp8(tensor, pad_32x=cls.get_padded_shape(shape) != shape)
        if is_seed(stochastic_rounding):
            scales = e8m0_to_f32(from_blocked(scale, len(qdata), qdata.shape[1] // cls._BLOCK))
            round_again(qdata, tensor, scales, cls._BLOCK, fp8_encoder(qdata.dtype), stochastic_rounding)
        return qdata, cls.Params(scale=scale, orig_dtype=tensor.dtype, orig_shape=shape)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3:
            return decode_bank(TensorCoreMXFP8Layout.dequantize, qdata, params)
        return dequantize_mxfp8(qdata, params.scale, params.orig_dtype)


def _product(x: QuantizedTensor, codes: Tensor, params: Any, bias: Tensor | None) -> Tensor:
    return scaled_mm_mxfp8(x._qdata, codes, x._params.scale, params.scale, bias, x.dtype)


register_layout_class("TensorCoreMXFP8Layout", TensorCoreMXFP8Layout)
register_block_product(TensorCoreMXFP8Layout, _product)
register_row_access(TensorCoreMXFP8Layout, {"scale": 0}, TILE_ROWS)
