"""Linear layers with a float GEMM: on a plain weight, or on one that is dequantized chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from comfy_kitchen.constraints import ExactDims, MinDims
from comfy_kitchen.ops.common.strides import aligned, as_matrix, with_standard_strides, with_zeros_after_rows
from comfy_kitchen.ops.gemm import fp16_accumulation
from comfy_kitchen.ops.gemm.epilogue import Epilogue, add_residual, epilogue_for
from comfy_kitchen.ops.gemm.heuristics import SM90_TILES, Launch, fill
from comfy_kitchen.ops.gemm.launch import HALVES, is_operand, launch, weight_chunks
from comfy_kitchen.ops.gemm.layer import check_layer, float_linear, layer_result, layer_shape
from comfy_kitchen.ops.gemm.tuning import find_gemm
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import Refusal, floats, row_limits_rule

__all__ = ["fp16_linear"]

# cuBLAS heeds torch's flag too, so the kernel gains only the pass that it saves, and must keep the GPU busy.
_LEAST_FILL = 0.8
# From here on, cuBLAS's wider choice of tiles gains more on an H100 than a pass for the bias costs, unless our largest
# tile fills the GPU.
_DEEP_ROWS, _DEEP_INPUTS, _DEEP_FILL = 1024, 8192, 0.92


def fp16_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Computes `residual + residual_scale * F.linear(x, weight, bias)` in any float dtype.

    Args:
        x: Float (..., K).
        weight: (N, K) in x's dtype.
        bias: Float, with 1 or N elements.
        residual: Float, broadcasting to (..., N).
        residual_scale: Float, with 1 or N elements: the gate. A residual requires it.

    Returns:
        (..., N) in x's dtype.
    """
    return _FP16.into(out, backend, x, weight, bias, residual, residual_scale)


def _saves_a_pass(epilogue: Epilogue) -> bool:
    """cuBLAS needs a pass of its own for a residual, and for the bias of a result with gaps."""
    return epilogue.residual is not None or (epilogue.bias is not None and not epilogue.out.is_contiguous())


def float_gemm(kernels: Kernels | None, x: Tensor, weight: Tensor, epilogue: Epilogue) -> None:
    """Two matrices and a result of one dtype. The epilogue has no scales. `kernels` is None for PyTorch."""
    _, _, bias, residual, residual_scale, out = epilogue
    if out.numel() == 0:
        return
    if _saves_a_pass(epilogue) and kernels is not None and x.dtype in HALVES:
        info, (m, k), n = devices.device_info(x.device), x.shape, weight.shape[0]
        is_deep = residual is None and m >= _DEEP_ROWS and k >= _DEEP_INPUTS
        gemm = None if is_deep and fill(max(SM90_TILES), info, m, n) < _DEEP_FILL else find_gemm("float", info, m, n, k)
        if gemm and is_operand(x) and is_operand(weight):
            gemm(kernels, x, weight, epilogue)
            return
    x, right, out = map(with_standard_strides, (with_zeros_after_rows(x), weight.t(), as_matrix(out)))
    acc = out if residual is None or residual.data_ptr() != out.data_ptr() else torch.empty_like(out)
    if bias is None:
        torch.mm(x, right, out=acc)
    elif acc.is_cuda and not acc.is_contiguous() and bias.numel() > 1 and is_operand(acc):
        # Torch would spread the bias over such a result an element at a time, which takes three times as long.
        acc.view(torch.complex128).copy_(aligned(bias.reshape(-1).to(x.dtype)).view(torch.complex128))
        acc.addmm_(x, right)
    else:
        torch.addmm(bias.reshape(-1).to(x.dtype), x, right, out=acc)
    if residual is not None and residual_scale is not None:
        torch.addcmul(as_matrix(residual).to(x.dtype), residual_scale.reshape(-1).to(x.dtype), acc, out=out)


def dequantized_layer(
    kernels: Kernels | None, x: Tensor, dequantize: Callable[[slice], Tensor], epilogue: Epilogue
) -> Tensor:
    """`dequantize` gives some rows of the weight, in the dtype of x and of the result."""
    x = as_matrix(x)
    for chunk in weight_chunks(epilogue.out.shape[-1], x.shape[1] * x.element_size()) if len(x) else []:
        float_gemm(kernels, x, dequantize(chunk), epilogue.of_columns(chunk))
    return epilogue.out


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scale: Tensor | None) -> None:
    if weight.dtype != x.dtype:
        raise Refusal("weight", f"dtype must be that of x, {x.dtype}, not {weight.dtype}")
    check_layer(x, weight.shape[0], weight.shape[1], bias, residual=residual, residual_scale=scale)


def _why_not_in_fp16(x: Tensor, weight: Tensor) -> str | None:
    if not (len(x) and len(weight) and is_operand(x) and is_operand(weight)):
        return "x and weight must have rows, made of whole, aligned vectors of 16 bytes"
    return fp16_accumulation.why_not(x, len(x), len(weight), _LEAST_FILL)


def _handover(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, residual_scale: Tensor | None
) -> tuple[str, str, bool] | None:
    reason = residual is not None and fp16_accumulation.can_gain(x) and _why_not_in_fp16(as_matrix(x), weight)
    return ("fp16_gemm_mma", reason, False) if reason else None


def _linear(
    kernels: Kernels | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    out = layer_result(x, weight.shape[0], x.dtype) if out is None else out
    x, epilogue = as_matrix(x), epilogue_for(out, bias, residual, residual_scale)
    if (
        kernels is not None
        and _saves_a_pass(epilogue)
        and fp16_accumulation.can_gain(x)
        and not _why_not_in_fp16(x, weight)
    ):
        launch(
            kernels, Launch("fp16_gemm_mma", fp16_accumulation.tile_for(x, len(x), len(weight))), x, weight, epilogue
        )
    else:
        float_gemm(kernels, x, weight, epilogue)
    return out


_FP16 = Op(
    fp16_linear,
    family="float_linear",
    schema="fp16_linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None,"
    " Tensor? residual_scale=None) -> Tensor",
    params={
        "x": floats(MinDims(1)),
        "weight": floats(ExactDims(2)),
        **{name: floats() for name in ("bias", "residual", "residual_scale")},
    },
    check=_check,
    formula=lambda x, weight, bias, residual, gate: add_residual(float_linear(x, weight, bias), residual, gate),
    eager=partial(_linear, None),
    native=_linear,
    handover=_handover,
    native_rules=[row_limits_rule],
    result=lambda x, weight, *_: (layer_shape(x, weight.shape[0]), x.dtype),
)
