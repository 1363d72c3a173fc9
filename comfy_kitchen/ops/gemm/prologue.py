"""The prologue of an integer GEMM: its input is activated, modulated, rotated and quantized row by row."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from comfy_kitchen.constraints import MinDims
from comfy_kitchen.ops.common.chunking import matrix_chunks
from comfy_kitchen.ops.common.hadamard import require_rotation_group
from comfy_kitchen.ops.common.integer_rows import (
    MAX_NATIVE_GROUP,
    Quantized,
    plan_quantizer,
    quantized_rows_like,
)
from comfy_kitchen.ops.common.planning import Planned, Run, by_name
from comfy_kitchen.ops.common.strides import VECTOR_BYTES, aligned, as_matrix, as_row, with_aligned_rows
from comfy_kitchen.ops.common.validation import require_count
from comfy_kitchen.ops.gemm.activations import INPUT_WIDTHS, activate, with_headroom
from comfy_kitchen.ops.gemm.layer import check_layer
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, row_limits_rule

__all__ = ["quantize_linear_input"]

# As the kernel numbers them.
ACTIVATIONS = {None: 0, "none": 0, "gelu_tanh": 1, "rms_norm": 2, "swiglu": 3, "situ": 4}
_KERNEL_VECTOR = 8


# Takes x, the weight of the norm and the modulation.
Prologue = Callable[[Tensor, Tensor | None, Tensor | None], Quantized]


def unfused_input(
    x: Tensor,
    act: str | None,
    act_weight: Tensor | None,
    act_eps: float,
    modulation: Tensor | None = None,
    kernels: Kernels | None = None,
) -> Tensor:
    """The rows before the rotation. Differentiable unless `kernels` is given."""
    x = activate(x, act, act_weight, act_eps, kernels)
    if modulation is None:
        return x
    return with_headroom(x) * (1 + with_headroom(as_row(modulation, x)))


def _results_for(x: Tensor, act: str | None) -> Quantized:
    return quantized_rows_like(x, columns=x.shape[-1] // INPUT_WIDTHS[act])


def plan_prologue(
    kernels: Kernels | None,
    like: Tensor,
    act: str | None,
    act_eps: float,
    group_size: int,
    *,
    act_weight: Tensor | None = None,
    modulation: Tensor | None = None,
) -> Prologue:
    """For tensors with the shapes and devices of these. A group size of 1 means no rotation. Checks nothing."""
    if modulation is None and not ACTIVATIONS[act]:
        quantize = plan_quantizer(kernels, like, group_size, any_order=True)
        return lambda x, act_weight, modulation: quantize(x)
    *leading, columns = like.shape
    is_whole_vectors = columns % (_KERNEL_VECTOR * INPUT_WIDTHS[act]) == 0
    if kernels is None or not (like.numel() and is_whole_vectors and group_size <= MAX_NATIVE_GROUP):
        return partial(_quantize_unfused, kernels, act, act_eps, group_size)
    codes_shape, scales_shape = (*leading, columns // INPUT_WIDTHS[act]), (*leading, 1)
    device, activation, is_norm = like.device, ACTIVATIONS[act], act == "rms_norm"
    eps, group_size = float(act_eps) if is_norm else 0.0, int(group_size)
    is_in_place = all(row is None or row.device == device for row in (act_weight, modulation))
    as_vector: Callable[[Tensor], Tensor] = aligned if is_in_place else lambda row: aligned(row.to(device))

    def fused(x: Tensor, act_weight: Tensor | None, modulation: Tensor | None) -> Quantized:
        codes = torch.empty(*codes_shape, dtype=torch.int8, device=device)
        scales = torch.empty(*scales_shape, dtype=torch.float32, device=device)
        if not x.is_contiguous() or x.data_ptr() % VECTOR_BYTES:
            x = with_aligned_rows(as_matrix(x))
        act_weight = as_vector(act_weight) if is_norm and act_weight is not None else None
        modulation = None if modulation is None else as_vector(modulation)
        kernels.quantize_input(x, activation, act_weight, eps, modulation, group_size, 8, False, codes, scales)
        return codes, scales

    return fused


def _quantize_unfused(
    kernels: Kernels | None,
    act: str | None,
    act_eps: float,
    group_size: int,
    x: Tensor,
    act_weight: Tensor | None,
    modulation: Tensor | None,
) -> Quantized:
    (codes, scales), x = _results_for(x, act), as_matrix(x)
    for rows in matrix_chunks(x) or [slice(None)]:
        values = unfused_input(x[rows], act, act_weight, act_eps, modulation, kernels)
        quantize = plan_quantizer(kernels, values, group_size, any_order=True)
        as_matrix(codes)[rows], as_matrix(scales)[rows] = quantize(values)
        del values
    return codes, scales


def quantize_linear_input(
    x: Tensor,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    modulation_scale: Tensor | None = None,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes an input as `int8_linear` does, once for several weights. There is no gradient.

    Args:
        x: Float (..., K), or (..., 2K) for "swiglu" and "situ".
        convrot: Whether to rotate each row, as the weight was rotated.
        convrot_groupsize: Columns in each group of the Hadamard rotation: a power of 4 that divides K.
        input_act: Applied to x first: "gelu_tanh", "rms_norm", or "swiglu" or "situ", which gate one half of each row
            by the other. None and "none" apply nothing.
        input_act_weight: Float, with K elements: the weight of "rms_norm", which requires it.
        input_act_eps: The epsilon of "rms_norm".
        modulation_scale: Float, with K elements. After `input_act`, each row is multiplied by `1 + modulation_scale`.

    Returns:
        Int8 codes (..., K) and float32 scales (..., 1).
    """
    return _QUANTIZE(
        backend, x, convrot, convrot_groupsize, input_act, input_act_weight, input_act_eps, modulation_scale
    )


class _Input(NamedTuple):
    x: Tensor
    convrot: bool
    convrot_groupsize: int
    input_act: str | None
    input_act_weight: Tensor | None
    input_act_eps: float
    modulation_scale: Tensor | None


def _check(call: _Input) -> None:
    k = call.x.shape[-1] // INPUT_WIDTHS.get(call.input_act, 1)
    check_layer(call.x, 0, k, None, call.input_act, call.input_act_weight, call.input_act_eps)
    require_count("modulation_scale", call.modulation_scale, k)
    if call.convrot:
        require_rotation_group("convrot_groupsize", call.convrot_groupsize, k)


def _plan(kernels: Kernels | None, example: _Input) -> Run[_Input, Quantized]:
    prologue = plan_prologue(
        kernels,
        example.x,
        example.input_act,
        example.input_act_eps,
        example.convrot_groupsize if example.convrot else 1,
        act_weight=example.input_act_weight,
        modulation=example.modulation_scale,
    )
    return lambda call, out: prologue(call.x, call.input_act_weight, call.modulation_scale)


_PLAN = Planned(_Input, _plan)


_QUANTIZE = Op(
    quantize_linear_input,
    family="prologue",
    schema="quantize_linear_input(Tensor x, bool convrot=False, SymInt convrot_groupsize=256, str? input_act=None,"
    " Tensor? input_act_weight=None, float input_act_eps=0., Tensor? modulation_scale=None) -> (Tensor, Tensor)",
    params={"x": floats(MinDims(1)), "input_act_weight": floats(), "modulation_scale": floats()},
    check=by_name(_Input, _check),
    eager=_PLAN.eager,
    specialize=_PLAN.specialize,
    native_rules=[row_limits_rule],
    fake=by_name(_Input, lambda call: _results_for(call.x, call.input_act)),
    refuses_backward=True,
)
