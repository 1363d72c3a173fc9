"""Rotated weights of 3 to 6 bits in small groups, which unpack to INT8 and meet INT8 activations."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from comfy_kitchen.ops import w4a8_int8_linear_prequantized
from comfy_kitchen.ops.common.validation import require_shape
from comfy_kitchen.ops.quant.w4a8.format import check_groups, stored_bits
from comfy_kitchen.ops.quant.w4a8.linear import w4a8_int8_linear as w4a8_int8_linear
from comfy_kitchen.ops.quant.w4a8.ops import dequantize_w4a8_int8_weight as dequantize_w4a8_int8_weight
from comfy_kitchen.ops.quant.w4a8.ops import quantize_w4a8_int8_weight as quantize_w4a8_int8_weight
from comfy_kitchen.runtime.dtypes import FLOATS
from comfy_kitchen.tensor.declaration import CONVROT_GROUP_SIZES, Format, StoredField
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor
from comfy_kitchen.tensor.registration import register_layout_class


def _format(name: str, bits: int, k_multiple: int) -> Format:
    return Format(
        name,
        f"w{bits}a8",
        options={"bits": bits},
        multiples=(1, k_multiple),
        is_packed=True,
        convrot_group_sizes=CONVROT_GROUP_SIZES,
    )


class AsymW4A8Int8Layout(QuantizedLayout):
    """Rotated weights of 3 to 6 bits in small groups, which unpack to INT8 and meet INT8 activations."""

    MIN_SM_VERSION = (7, 5)
    QUANTIZES_INPUT = False
    FORMATS = (
        _format("w3a8_int8", 3, 64),
        _format("asym_w4a8_int8", 4, 16),
        _format("w5a8_int8", 5, 64),
        _format("w6a8_int8", 6, 32),
    )
    STORED_FIELDS = (
        StoredField("scale", "s_rel", torch.float8_e4m3fn),
        StoredField("s_channel"),
        StoredField("correction"),
        StoredField("codebook"),
    )
    STORED_OPTIONS = "convrot_groupsize", "group_size"
    UNSTORED_FIELDS = "mma_packed", "decode_lut"
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 0, "s_channel": 0, "correction": 1, "codebook": None}

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is the ops' `s_rel`: float8_e4m3fn or float32 (N, K / group_size).

        Args:
            s_channel: float32 (N,), the value of one INT8 step. It is required.
            correction: Float (K / group_size, N), each group's offset.
            codebook: float32 (2^bits,), the levels.
            group_size: The columns that share a scale.
            convrot_groupsize: The columns that are rotated together.
            mma_packed: Marks a rearrangement of upstream's, which is refused.
            transposed: Whether the tensor is the `t()` of what is stored.
            decode_lut: Belongs to that rearrangement.
        """

        s_channel: Tensor | None = None
        correction: Tensor | None = None
        codebook: Tensor | None = None
        group_size: int = 16
        convrot_groupsize: int = 256
        mma_packed: bool = False
        transposed: bool = False
        decode_lut: Tensor | None = None

        def _validate_tensor_fields(self) -> None:
            if len(self.orig_shape) != 2:
                raise ValueError(f"orig_shape: must be 2-D, not {tuple(self.orig_shape)}")
            if self.s_channel is None:
                raise ValueError("s_channel: is required")
            rows, columns = self.orig_shape[::-1] if self.transposed else self.orig_shape
            check_groups(columns, self.group_size, self.convrot_groupsize)
            groups = columns // self.group_size
            require_shape("s_channel", self.s_channel, (rows,), ValueError)
            require_shape("correction", self.correction, (groups, rows), ValueError)
            if self.codebook is not None and self.codebook.shape not in ((8,), (16,)):
                raise ValueError(f"codebook: shape must be (8,) or (16,), not {tuple(self.codebook.shape)}")
            if not self.mma_packed:
                require_shape("scale", self.scale, (rows, groups), ValueError)

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        group_size: int = 16,
        convrot_groupsize: int = 256,
        symmetric: bool = True,
        scale_dtype: torch.dtype = torch.float8_e4m3fn,
        codebook: bool = True,
        codebook_tensor: Tensor | None = None,
        stochastic_rounding: int | None = 0,
        bits: int = 4,
        scale_search: bool = True,
        **kwargs: Any,
    ) -> tuple[Tensor, Params]:
        """Rotates and quantizes a weight with `quantize_w4a8_int8_weight`.

        Args:
            tensor: Float values (N, K).
            group_size: The columns that share a scale.
            convrot_groupsize: The columns that are rotated together: a power of 4 that divides K.
            symmetric: False gives each group an offset, at 4 bits only.
            scale_dtype: `torch.float8_e4m3fn` or `torch.float32`, for the groups' scales.
            codebook: Whether 4-bit levels come from a table.
            codebook_tensor: That table, float32 (2^bits,), in place of the default or a fitted one.
            stochastic_rounding: If positive, the seed of an unbiased rounding.
            bits: 3, 4, 5 or 6.
            scale_search: Whether to try several scales for each group.
            **kwargs: Ignored.

        Returns:
            The codes, int8 (N, K * bits / 8), and the `Params`.
        """
        qdata, s_rel, s_channel, correction, levels = quantize_w4a8_int8_weight(
            tensor,
            group_size,
            convrot_groupsize,
            symmetric,
            scale_dtype,
            codebook,
            codebook_tensor,
            stochastic_rounding,
            bits,
            scale_search,
        )
        return qdata, cls.Params(
            s_rel, tensor.dtype, tuple(tensor.shape), s_channel, correction, levels, group_size, convrot_groupsize
        )

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        _require_stored_order(params, "dequantized")
        return dequantize_w4a8_int8_weight(
            qdata,
            _s_rel(params),
            params.s_channel,
            params.codebook,
            params.correction,
            params.group_size,
            params.convrot_groupsize,
            params.orig_dtype,
        )

    @classmethod
    def bits(cls, qtensor: QuantizedTensor) -> int:
        """Finds the width of the codes, which is not stored.

        Args:
            qtensor: A weight in this layout.

        Returns:
            3, 4, 5 or 6.
        """
        _require_stored_order(qtensor._params, "inspected")
        return stored_bits(qtensor._qdata, qtensor._params.scale, qtensor._params.group_size)

    @classmethod
    def format_of(cls, qdata: Tensor, params: Params) -> Format | None:
        _require_stored_order(params, "inspected")
        bits = stored_bits(qdata, params.scale, params.group_size)
        return next((format for format in cls.FORMATS if format.options.get("bits", 4) == bits), None)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Params) -> dict[str, Tensor]:
        _require_stored_order(params, "saved")
        return super().state_dict_tensors(qdata, params)

    @classmethod
    def linear_float_input(cls, x: Tensor, qdata: Tensor, params: Params, bias: Tensor | None) -> Tensor | None:
        return _linear(x, qdata, params, bias)

    @classmethod
    def prequantized_rotation(cls, qdata: Tensor, params: Params) -> int | None:
        unpacks_to_int8 = params.correction is None and not params.mma_packed
        return params.convrot_groupsize if unpacks_to_int8 and params.orig_dtype in FLOATS else None

    @classmethod
    def linear_prequantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        qdata: Tensor,
        params: Any,
        input_dtype: torch.dtype,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
        *,
        out: Tensor | None = None,
        low_rank_input: Tensor | None = None,
        low_rank_up: Tensor | None = None,
    ) -> Tensor:
        return w4a8_int8_linear_prequantized(
            codes,
            scales,
            qdata,
            _s_rel(params),
            params.s_channel,
            params.codebook,
            params.group_size,
            bias,
            params.orig_dtype,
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
            "group_size": params.group_size,
            "convrot_groupsize": params.convrot_groupsize,
            "symmetric": params.correction is None,
            "codebook": params.codebook is not None,
            "codebook_tensor": params.codebook,
            "scale_dtype": _s_rel(params).dtype,
            "bits": cls.bits(qtensor),
            "scale_search": False,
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
        if weight._params.transposed:
            return NotImplemented
        result = _linear(
            x, weight._qdata, weight._params, bias, input_act, input_act_weight, input_act_eps, residual, residual_scale
        )
        return NotImplemented if result is None else result


def _require_stored_order(params: Any, action: str) -> None:
    if params.mma_packed:
        raise ValueError(f"an mma_packed weight is rearranged for another library's kernel, and cannot be {action}")


def _s_rel(params: Any) -> Tensor:
    """A checkpoint may hold e4m3 scales as bytes."""
    scale: Tensor = params.scale
    return scale.view(torch.float8_e4m3fn) if scale.dtype == torch.uint8 else scale


def _linear(
    x: Tensor,
    qdata: Tensor,
    params: Any,
    bias: Tensor | None,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor | None:
    if params.orig_dtype not in FLOATS:
        return None
    return w4a8_int8_linear(
        x,
        qdata,
        _s_rel(params),
        params.s_channel,
        params.codebook,
        params.correction,
        bias,
        params.group_size,
        params.convrot_groupsize,
        params.orig_dtype,
        params.mma_packed,
        input_act,
        input_act_weight,
        input_act_eps,
        residual,
        residual_scale,
    )


register_layout_class("AsymW4A8Int8Layout", AsymW4A8Int8Layout)
