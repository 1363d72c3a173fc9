"""AWQ: 4-bit weights with a scale and an offset for each group, multiplied by float activations."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from comfy_kitchen.ops.quant.awq import dequantize_awq_w4a16, gemv_awq_w4a16
from comfy_kitchen.tensor.declaration import Format, StoredField
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor, require_stored_shape
from comfy_kitchen.tensor.registration import register_layout_class
from comfy_kitchen.tensor.stochastic import round_groups


class TensorCoreAWQW4A16Layout(QuantizedLayout):
    """4-bit weights with a scale and an offset for each group, multiplied by float activations."""

    QUANTIZES_INPUT = False
    FORMATS = (Format("awq_w4a16", "awq", is_packed=True, needs_calibration=True),)
    STORED_FIELDS = StoredField("scale"), StoredField("zeros")
    STORED_OPTIONS = ("group_size",)
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 1, "zeros": 1}
    KEEPS_FLOAT_INPUT = True

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is float (K / group_size, N).

        Args:
            zeros: Each group's offset, like `scale`.
            group_size: The columns that share a scale.
            transposed: Whether the tensor is the `t()` of what is stored.
        """

        zeros: Tensor
        group_size: int = 64
        transposed: bool = False

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> NoReturn:
        """Raises NotImplementedError, since AWQ weights come from calibration on data.

        Args:
            tensor, **kwargs: Ignored.
        """
        raise NotImplementedError("AWQ weights come from calibration on data. Build them from a checkpoint's tensors.")

    @classmethod
    def _requantize(cls, qtensor: QuantizedTensor, values: Tensor, options: dict[str, Any]) -> tuple[Tensor, Params]:
        """Each group's levels span its values."""
        old = qtensor._params
        require_stored_shape(qtensor, values)
        groups = values.float().unflatten(1, (-1, old.group_size))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low) / 15).to(old.scale.dtype)
        zeros = (low + 8 * scales.float()).to(old.zeros.dtype)
        codes = round_groups(groups - zeros, scales, options.get("stochastic_rounding"), offset=8)
        scales, zeros = (part.squeeze(2).t().contiguous() for part in (scales, zeros))
        return codes, cls.Params(scales, values.dtype, old.orig_shape, zeros, old.group_size)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        return dequantize_awq_w4a16(qdata, params.scale, params.zeros, params.group_size).to(params.orig_dtype)

    @classmethod
    def linear_float_input(cls, x: Tensor, qdata: Tensor, params: Params, bias: Tensor | None) -> Tensor:
        return gemv_awq_w4a16(x, qdata, params.scale, params.zeros, bias, params.group_size)


register_layout_class("TensorCoreAWQW4A16Layout", TensorCoreAWQW4A16Layout)
