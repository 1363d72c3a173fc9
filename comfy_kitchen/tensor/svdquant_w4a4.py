"""SVDQuant: 4-bit weights and activations, smoothed, plus a low-rank term in 16 bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_kitchen.ops.common.int4_groups import TILE_ROWS, tiled
from comfy_kitchen.ops.quant.svdquant.gemm import GROUP_SIZE, plain_factor
from comfy_kitchen.ops.quant.svdquant.linear import UNSIGNED_SHIFT, svdquant_w4a4_linear
from comfy_kitchen.ops.quant.svdquant.ops import (
    dequantize_svdquant_w4a4,
    quantize_svdquant_w4a4,
    scaled_mm_svdquant_w4a4,
)
from comfy_kitchen.runtime.autocast import concatenate
from comfy_kitchen.runtime.derivatives import needs_derivative
from comfy_kitchen.runtime.torch_compat import without_autocast
from comfy_kitchen.tensor.declaration import Format, StoredField
from comfy_kitchen.tensor.layout import QuantizedLayout
from comfy_kitchen.tensor.matmul import has_layout
from comfy_kitchen.tensor.params import LayoutParams
from comfy_kitchen.tensor.quantized import QuantizedTensor, dequantize_args, require_stored_shape
from comfy_kitchen.tensor.registration import register_layout_class
from comfy_kitchen.tensor.stochastic import round_groups

_INPUT_SIDE = ("smooth_factor", "proj_down")

Biases = Sequence[Tensor | None] | None


class TensorCoreSVDQuantW4A4Layout(QuantizedLayout):
    """4-bit weights and activations, smoothed, plus a low-rank term of rank R in 16 bits."""

    MIN_SM_VERSION = (8, 0)
    QUANTIZES_INPUT = False
    FORMATS = (Format("svdquant_w4a4", "svdquant", is_packed=True, needs_calibration=True),)
    STORED_FIELDS = tuple(map(StoredField, ("scale", "proj_down", "proj_up", "smooth_factor")))
    STORED_OPTIONS = ("act_unsigned",)
    ROW_AXES: ClassVar[Mapping[str, int | None]] = {"scale": 1, "proj_up": 0, "proj_down": None, "smooth_factor": None}

    @dataclasses.dataclass(frozen=True)
    class Params(LayoutParams):
        """`scale` is (K / 64, N), or tile-packed (N / 128, K / 64, 128). All tensors are 16-bit floats.

        Args:
            proj_down: (K, R).
            proj_up: (N, R), or tile-packed (N / 128, R, 128).
            smooth_factor: (K,). The input is divided by it.
            act_unsigned: Whether the input is shifted and quantized to 0..15.
            transposed: Whether the tensor is the `t()` of what is stored.
        """

        proj_down: Tensor
        proj_up: Tensor
        smooth_factor: Tensor
        act_unsigned: bool = False
        transposed: bool = False

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> NoReturn:
        """Raises NotImplementedError, since SVDQuant weights come from calibration on data.

        Args:
            tensor, **kwargs: Ignored.
        """
        raise NotImplementedError(
            "SVDQuant weights come from calibration on data. Build them from a checkpoint's tensors."
        )

    @classmethod
    def _check_requantizable(cls, qtensor: QuantizedTensor) -> None:
        if qtensor._params.act_unsigned:
            raise NotImplementedError(
                "An SVDQuant weight with act_unsigned cannot take other values, since its layer's bias is made for its "
                "codes. Leave a LoRA unmerged."
            )

    @classmethod
    def _requantize(cls, qtensor: QuantizedTensor, values: Tensor, options: dict[str, Any]) -> tuple[Tensor, Params]:
        """Keeps the smoothing and the low-rank term, and quantizes what they leave."""
        require_stored_shape(qtensor, values)
        old = qtensor._params.to_device(values.device).clone()
        with without_autocast():
            low_rank = plain_factor(old.proj_up).float() @ old.proj_down.float().t()
        groups = (values - low_rank).mul_(old.smooth_factor).unflatten(1, (-1, GROUP_SIZE))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = torch.maximum(high / 7, low / -8).to(old.scale.dtype)
        codes = round_groups(groups, scales, options.get("stochastic_rounding"))
        scales = scales.squeeze(2).t().contiguous()
        if qtensor._qdata.ndim == 4:
            codes, scales = tiled(codes, scales)
        return codes, dataclasses.replace(old, scale=scales, orig_dtype=values.dtype)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Params) -> Tensor:
        return dequantize_svdquant_w4a4(qdata, params.scale, params.smooth_factor, params.proj_down, params.proj_up).to(
            params.orig_dtype
        )

    @classmethod
    def get_out_features_from_storage(cls, qdata: Tensor) -> int:
        """Finds N from the codes.

        Args:
            qdata: int8 (N, K / 2), or tile-packed (N / 128, K / 64, 32, 128).

        Returns:
            N.
        """
        return qdata.shape[0] * TILE_ROWS if qdata.ndim == 4 else qdata.shape[0]

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, ...]:
        params = qtensor._params
        return qtensor._qdata, params.scale, params.smooth_factor, params.proj_down, params.proj_up

    @classmethod
    def linear_float_input(cls, x: Tensor, qdata: Tensor, params: Params, bias: Tensor | None) -> Tensor:
        return svdquant_w4a4_linear(
            x,
            qdata,
            params.scale,
            params.smooth_factor,
            params.proj_down,
            params.proj_up,
            bias,
            bool(params.act_unsigned),
        )


def _is_weight(tensor: Any) -> bool:
    return has_layout(tensor, TensorCoreSVDQuantW4A4Layout) and not tensor._params.transposed


def svdquant_w4a4_can_share_quant(weights: Sequence[Any], *, validate: bool = False, trust: bool = False) -> bool:
    """Asks whether one quantized input serves all the weights.

    Args:
        weights: Any tensors.
        validate: Compare the values of `smooth_factor` and `proj_down`, which waits for the GPU.
        trust: Take those to be equal. With neither option, they must be the same memory.

    Returns:
        Whether all are untransposed SVDQuant weights with the same input side.
    """

    def interchangeable(a: Tensor, b: Tensor) -> bool:
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        if trust or a is b or (a.data_ptr() == b.data_ptr() and a.stride() == b.stride()):
            return True
        return validate and torch.equal(a, b)

    if not weights or not all(map(_is_weight, weights)):
        return False
    first, *others = (weight._params for weight in weights)
    return all(
        other.act_unsigned == first.act_unsigned
        and all(interchangeable(getattr(first, name), getattr(other, name)) for name in _INPUT_SIDE)
        for other in others
    )


def _checked_biases(weights: Sequence[Any], biases: Biases, validate: bool, trust: bool) -> Sequence[Tensor | None]:
    if biases is not None and len(biases) != len(weights):
        raise ValueError(f"biases: must have an entry for each of the {len(weights)} weights, not {len(biases)}")
    if weights and not svdquant_w4a4_can_share_quant(weights, validate=validate, trust=trust):
        raise ValueError(
            "weights: must be untransposed SVDQuant tensors with the same smooth_factor, proj_down and act_unsigned"
        )
    return [None] * len(weights) if biases is None else biases


def svdquant_w4a4_grouped_linear(
    input_tensor: Tensor,
    weights: Sequence[Any],
    biases: Biases = None,
    *,
    validate_shared_quant: bool = False,
    assume_shared_quant: bool = False,
) -> tuple[Tensor, ...]:
    """Runs the linear of each weight, with the input quantized once.

    Args:
        input_tensor: Float (..., K).
        weights: SVDQuant weights (N_i, K) that can share an input.
        biases: A float (N_i,) or None for each.
        validate_shared_quant: As `validate` of `svdquant_w4a4_can_share_quant`.
        assume_shared_quant: As its `trust`.

    Returns:
        A result (..., N_i) for each weight.
    """
    biases = _checked_biases(weights, biases, validate_shared_quant, assume_shared_quant)
    if not weights:
        return ()
    x, layers = dequantize_args(input_tensor), [(weight, biases[i]) for i, weight in enumerate(weights)]
    if needs_derivative(x, *biases):
        # The same values, by the way on which autograd records them.
        return tuple(F.linear(x, weight, bias) for weight, bias in layers)
    shared, rows = weights[0]._params, x.reshape(x.shape[:-1].numel(), x.shape[-1])
    unsigned = bool(shared.act_unsigned)
    codes, scales, low_rank = quantize_svdquant_w4a4(
        rows + UNSIGNED_SHIFT if unsigned else rows, shared.smooth_factor, shared.proj_down, 1, unsigned, rows
    )
    return tuple(
        scaled_mm_svdquant_w4a4(
            codes, weight._qdata, scales, weight._params.scale, low_rank, weight._params.proj_up, bias, unsigned
        ).view(*x.shape[:-1], weight.shape[0])
        for weight, bias in layers
    )


def svdquant_w4a4_fuse_linear_weights(
    weights: Sequence[Any],
    biases: Biases = None,
    *,
    validate_shared_quant: bool = False,
    assume_shared_quant: bool = False,
) -> tuple[QuantizedTensor, Tensor | None, tuple[int, ...]]:
    """Concatenates weights along N.

    Args:
        weights: SVDQuant weights (N_i, K) that can share an input.
        biases: A float (N_i,) or None for each.
        validate_shared_quant: As `validate` of `svdquant_w4a4_can_share_quant`.
        assume_shared_quant: As its `trust`.

    Returns:
        The fused weight, the fused bias or None, and each N_i.
    """
    biases = _checked_biases(weights, biases, validate_shared_quant, assume_shared_quant)
    if not weights:
        raise ValueError("weights: must not be empty")
    first, sizes = weights[0], tuple(weight.shape[0] for weight in weights)
    if any(weight._qdata.ndim != first._qdata.ndim for weight in weights):
        raise ValueError("weights: must be all plain or all tile-packed")
    params = dataclasses.replace(
        first._params,
        scale=concatenate([weight._params.scale for weight in weights], 0 if first._qdata.ndim == 4 else 1),
        proj_up=concatenate([weight._params.proj_up for weight in weights]),
        orig_shape=(sum(sizes), first.shape[1]),
    )
    fused = first._copy_with(torch.cat([weight._qdata for weight in weights]), params)
    given = next((bias for bias in biases if bias is not None), None)
    if given is None:
        return fused, None, sizes
    parts = [given.new_zeros(size) if bias is None else bias for bias, size in zip(biases, sizes, strict=True)]
    return fused, concatenate(parts), sizes


def svdquant_w4a4_fused_grouped_linear(
    input_tensor: Tensor, fused_weight: Tensor, fused_bias: Tensor | None, output_features: Sequence[int]
) -> tuple[Tensor, ...]:
    """Runs one linear with the results of `svdquant_w4a4_fuse_linear_weights`, and splits it.

    Args:
        input_tensor: Float (..., K).
        fused_weight: The fused weight (N, K).
        fused_bias: Float (N,), or None.
        output_features: Each N_i. They add up to N.

    Returns:
        A view (..., N_i) of the result for each of the original weights.
    """
    if not _is_weight(fused_weight):
        raise TypeError("fused_weight: must be an untransposed SVDQuant tensor")
    if sum(output_features) != fused_weight.shape[0]:
        raise ValueError(f"output_features: must add up to {fused_weight.shape[0]}, which {output_features} do not")
    return tuple(F.linear(input_tensor, fused_weight, fused_bias).split(list(output_features), -1))


register_layout_class("TensorCoreSVDQuantW4A4Layout", TensorCoreSVDQuantW4A4Layout)
