"""INT8 codes with a scale for the tensor or for each row, optionally rotated."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from comfy_kitchen.ops import (
    int8_linear,
    int8_linear_prequantized,
    int8_linear_rms_modulated,
    quantize_int8_rowwise,
    quantize_int8_tensorwise,
)
from comfy_kitchen.ops.common.int8_tiles import untile
from comfy_kitchen.ops.quant.int8.convrot import dequantize_int8_convrot_weight_dtype, quantize_int8_convrot_weight
from comfy_kitchen.ops.quant.int8.embedding import dequantize_int8_embedding
from comfy_kitchen.ops.quant.int8.quantize import dequantize_int8_simple_dtype
from comfy_kitchen.runtime.dtypes import DTYPE_TO_CODE, FLOATS
from comfy_kitchen.tensor.declaration import CONVROT_GROUP_SIZES, Format
from comfy_kitchen.tensor.dispatch import aten
from comfy_kitchen.tensor.experts import dequantize_experts
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.matmul import has_layout
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.registration import register_layout_class, register_shortcut
from comfy_kitchen.tensor.scales import Scale


class TensorWiseINT8Layout(QuantizedLayout):
    """INT8 codes with a scale for the tensor or for each row, optionally rotated. Activations are INT8 too."""

    MIN_SM_VERSION = (7, 5)
    FORMATS = (
        Format(
            "int8_tensorwise",
            "int8",
            options={"per_channel": True, "convrot": True},
            convrot_group_sizes=CONVROT_GROUP_SIZES,
        ),
    )
    STORED_OPTIONS = "convrot", "convrot_groupsize"
    UNSTORED_FIELDS = "is_weight", "tiled"
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 0}

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is float32: a scalar, (N, 1) or (N,).

        Args:
            is_weight: False for an activation.
            convrot: Whether the codes are of the rotated values.
            convrot_groupsize: The columns that are rotated together.
            transposed: Whether the tensor is the `t()` of what is stored.
            tiled: Whether the codes are in the order of upstream's ROCm kernel.
        """

        is_weight: bool = True
        convrot: bool = False
        convrot_groupsize: int = 256
        transposed: bool = False
        tiled: bool = False

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        scale: Scale = None,
        stochastic_rounding: int | None = 0,
        inplace_ops: bool = False,
        is_weight: bool = True,
        per_channel: bool = False,
        convrot: bool = False,
        convrot_groupsize: int = 256,
        **kwargs: Any,
    ) -> tuple[Tensor, Params]:
        """Quantizes to INT8.

        Args:
            tensor: Float values, (N, K) for a weight.
            scale: For a weight without `per_channel`: a number, a tensor, or None or "recalculate" to fit the amax.
            stochastic_rounding: If positive, the seed of an unbiased rounding.
            inplace_ops: Ignored: `tensor` is never changed.
            is_weight: False gives each row a scale, as for an activation.
            per_channel: Whether each row gets a scale.
            convrot: Whether to rotate first. It needs `is_weight` and `per_channel`.
            convrot_groupsize: The columns that are rotated together: a power of 4 that divides K.
            **kwargs: Ignored.

        Returns:
            The codes, int8 in the shape of `tensor`, and the `Params`.
        """
        if convrot:
            if not (is_weight and per_channel):
                raise ValueError("convrot: needs is_weight=True and per_channel=True")
            qdata, scale = quantize_int8_convrot_weight(tensor, convrot_groupsize, stochastic_rounding)
        elif per_channel or not is_weight:
            qdata, scale = quantize_int8_rowwise(tensor, stochastic_rounding)
        else:
            qdata, scale = quantize_int8_tensorwise(tensor, scale, stochastic_rounding)
            if 0 < scale.ndim < tensor.ndim and scale.numel() != 1:
                # A stored vector has one scale per row, but this one was broadcast along them.
                scale = scale[(None,) * (tensor.ndim - scale.ndim)]
        return qdata, cls.Params(
            scale=scale,
            orig_dtype=tensor.dtype,
            orig_shape=tuple(tensor.shape),
            is_weight=is_weight,
            convrot=convrot,
            convrot_groupsize=convrot_groupsize,
        )

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        if qdata.ndim == 3 and (params.convrot or (params.scale.ndim in (1, 2) and params.scale.numel() != 1)):
            return dequantize_experts(TensorWiseINT8Layout.dequantize, qdata, params)
        codes, scale, code = _codes(qdata, params), _scale(qdata, params), _dtype_code(params)
        if params.convrot:
            return dequantize_int8_convrot_weight_dtype(codes, scale, params.convrot_groupsize, code)
        return dequantize_int8_simple_dtype(codes, scale, code)

    @classmethod
    def dequantize_embedding(cls, qdata: Tensor, params: Params, indices: Tensor) -> Tensor:
        """Looks up rows without dequantizing the others.

        Args:
            qdata: The int8 codes (N, K) of an embedding table.
            params: Its `Params`.
            indices: Integer row numbers of any shape.

        Returns:
            The rows (*indices.shape, K), in `params.orig_dtype`.
        """
        group_size = params.convrot_groupsize if params.convrot else 0
        scale = _scale(qdata, params)
        return dequantize_int8_embedding(qdata, scale, indices, group_size, _dtype_code(params), params.tiled)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, Tensor]:
        return _codes(qtensor._qdata, qtensor._params), qtensor._params.scale

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Params) -> dict[str, Tensor]:
        if params.tiled:
            raise ValueError("a tiled INT8 weight is rearranged for a kernel, and cannot be saved")
        return super().state_dict_tensors(qdata, params)

    @classmethod
    def stored_options(cls, params: Params) -> dict[str, Any]:
        options = super().stored_options(params)
        if params.convrot is False:
            options = {name: value for name, value in options.items() if name not in ("convrot", "convrot_groupsize")}
        return options

    @classmethod
    def linear_float_input(cls, x: Tensor, qdata: Tensor, params: Params, bias: Tensor | None) -> Tensor | None:
        if not _is_row_scaled_matrix(qdata, params):
            return None
        return int8_linear(
            x,
            qdata,
            params.scale,
            bias,
            x.dtype,
            bool(params.convrot),
            params.convrot_groupsize,
            weight_tiled=bool(params.tiled),
        )

    @classmethod
    def prequantized_rotation(cls, qdata: Tensor, params: Params) -> int | None:
        if params.tiled or not _is_row_scaled_matrix(qdata, params):
            return None
        return params.convrot_groupsize if params.convrot else 1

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
            low_rank_input=low_rank_input,
            low_rank_up=low_rank_up,
            out=out,
        )

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, Any]:
        params = qtensor._params
        return {
            "is_weight": params.is_weight,
            "per_channel": params.is_weight and (params.convrot or params.scale.ndim > 0),
            "convrot": params.convrot,
            "convrot_groupsize": params.convrot_groupsize,
        }

    @classmethod
    def linear_input_act(
        cls,
        weight: QuantizedTensor,
        x: Tensor,
        bias: Tensor | None = None,
        input_act: str | None = None,
        input_act_weight: Tensor | None = None,
        input_act_eps: float = 0.0,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
    ) -> Any:
        qdata, params = weight._qdata, weight._params
        if params.transposed or not _is_row_scaled_matrix(qdata, params):
            return NotImplemented
        return int8_linear(
            x,
            qdata,
            params.scale,
            bias,
            x.dtype,
            bool(params.convrot),
            params.convrot_groupsize,
            input_act,
            input_act_weight,
            input_act_eps,
            residual,
            residual_scale,
            bool(params.tiled),
        )

    @classmethod
    def fused_rms_modulated(
        cls,
        x: Tensor,
        weight: Any,
        bias: Tensor | None,
        norm_weight: Tensor,
        norm_eps: float,
        modulation_scale: Tensor,
    ) -> Any:
        """Runs `int8_linear_rms_modulated` with a quantized weight.

        Args:
            x: The float input (..., K).
            weight: An (N, K) weight.
            bias: Float (N,).
            norm_weight: The RMS norm's weight, of K elements.
            norm_eps: Its epsilon.
            modulation_scale: K elements. The normalized input is multiplied by 1 plus this.

        Returns:
            The result (..., N), or NotImplemented for a weight or shapes that the op does not take.
        """
        if not has_layout(weight, TensorWiseINT8Layout):
            return NotImplemented
        qdata, params = weight._qdata, weight._params
        if params.transposed or params.tiled or not _is_row_scaled_matrix(qdata, params):
            return NotImplemented
        if not norm_weight.numel() == modulation_scale.numel() == qdata.shape[1]:
            return NotImplemented
        return int8_linear_rms_modulated(
            x,
            norm_weight,
            norm_eps,
            modulation_scale,
            qdata,
            params.scale,
            bias,
            x.dtype,
            bool(params.convrot),
            params.convrot_groupsize,
        )


def _codes(qdata: Tensor, params: Any) -> Tensor:
    return untile(qdata) if params.tiled else qdata


def _scale(qdata: Tensor, params: Any) -> Tensor:
    """Shaped to broadcast against the codes."""
    scale: Tensor = params.scale
    return scale[:, None] if qdata.ndim == 2 and scale.shape == qdata.shape[:1] else scale


def _dtype_code(params: Any) -> int:
    if params.orig_dtype not in FLOATS:
        raise ValueError(f"orig_dtype: must be float32, float16 or bfloat16, not {params.orig_dtype}")
    return DTYPE_TO_CODE[params.orig_dtype]


def _is_row_scaled_matrix(qdata: Tensor, params: Any) -> bool:
    scale = params.scale
    return qdata.ndim == 2 and (scale.numel() == 1 or scale.shape in ((qdata.shape[0], 1), (qdata.shape[0],)))


def _embedding(table: QuantizedTensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    qdata, params = table._qdata, table._params
    if params.transposed or table.dtype not in FLOATS or not _is_row_scaled_matrix(qdata, params):
        return None
    return TensorWiseINT8Layout.dequantize_embedding(qdata, params, indices)


register_layout_class("TensorWiseINT8Layout", TensorWiseINT8Layout)
register_shortcut(aten.embedding.default, TensorWiseINT8Layout, _embedding)
