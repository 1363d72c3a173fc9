"""A VAE's convolution, by torch in the format where that is fastest, or with float16 accumulation where that is."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from comfy_kitchen.constraints import ExactDims, ParamConstraint
from comfy_kitchen.ops.common.arguments import for_each_axis
from comfy_kitchen.ops.common.strides import columns_missing_for_amx
from comfy_kitchen.ops.common.validation import require_broadcast, require_shape
from comfy_kitchen.ops.gemm import fp16_accumulation
from comfy_kitchen.ops.vae import implicit_gemm
from comfy_kitchen.ops.vae.channels_last import as_channels_last, flat, is_channels_last, pixels_rule
from comfy_kitchen.runtime import devices, torch_compat
from comfy_kitchen.runtime.derivatives import needs_derivative
from comfy_kitchen.runtime.kernels import Kernels
from comfy_kitchen.runtime.op import Op
from comfy_kitchen.runtime.rules import floats, require_out

_FORMAT = torch.channels_last_3d


def fp16_conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    out: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`conv3d(x, weight, bias, stride) + residual`, without padding.

    Args:
        x: (B, C, T, H, W), float32, float16 or bfloat16. All other tensors have its dtype.
        weight: (C_out, C, kT, kH, kW).
        bias: (C_out,), or None.
        residual: Broadcasts to the result, or is None.
        stride: One int, or one each for T, H and W.

    Returns:
        (B, C_out, T_out, H_out, W_out) as `channels_last_3d`; or `out`, which may have any strides.
    """
    steps = for_each_axis(stride, 3)
    if out is None:
        return _CONV(backend, x, weight, bias, residual, steps)
    if needs_derivative(x, weight, bias, residual, out):
        result = _CONV(backend, x, weight, bias, residual, steps)
        require_out(out, result.shape, result.dtype, result.device)
        return out.copy_(result)
    return _INTO(backend, x, weight, bias, residual, steps, out)


def fp16_conv3d_out(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int], target: Tensor
) -> Tensor:
    return _INTO(None, x, weight, bias, residual, for_each_axis(stride, 3), target)


def _result_shape(x: Tensor, weight: Tensor, stride: Sequence[int]) -> tuple[int, ...]:
    axes = zip(x.shape[2:], weight.shape[2:], stride, strict=True)
    return x.shape[0], weight.shape[0], *((extent - kernel) // step + 1 for extent, kernel, step in axes)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> None:
    if len(stride) != 3 or not all(isinstance(step, numbers.Integral) and int(step) >= 1 for step in stride):
        raise RuntimeError(f"stride: must be one or three ints of at least 1, not {stride!r}")
    if weight.shape[1] != x.shape[1] or not all(0 < a <= b for a, b in zip(weight.shape[2:], x.shape[2:], strict=True)):
        raise RuntimeError(
            f"weight: {tuple(weight.shape)} must have the channels of x, {tuple(x.shape)}, and fit into it"
        )
    for name, tensor in (("weight", weight), ("bias", bias), ("residual", residual)):
        if tensor is not None and tensor.dtype != x.dtype:
            raise RuntimeError(f"{name}: dtype must be that of x, {x.dtype}, not {tensor.dtype}")
    require_shape("bias", bias, weight.shape[:1])
    if residual is not None:
        require_broadcast("residual", residual.shape, _result_shape(x, weight, stride))


def _check_into(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int], out: Tensor
) -> None:
    _check(x, weight, bias, residual, stride)
    if (out.shape, out.dtype, out.device) != (wanted := (_result_shape(x, weight, stride), x.dtype, x.device)):
        raise ValueError(
            f"out: shape, dtype and device must be {wanted}, not {tuple(out.shape), out.dtype, out.device}"
        )


def _shaped(residual: Tensor, result: Tensor) -> Tensor:
    return residual.view(residual.shape[-5:]).expand_as(result)


def _in_fastest_format(tensor: Tensor) -> Tensor:
    """cuDNN is fastest with the channels last. On a Radeon, MIOpen then takes four times as long."""
    if torch.version.hip and (info := devices.device_info(tensor.device)).gfx and not info.is_cdna:
        # Unlike `contiguous`, this also resets the strides of unit axes, from which torch guesses the format.
        return tensor.to(memory_format=torch.contiguous_format)
    return tensor.contiguous(memory_format=_FORMAT)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> Tensor:
    # A pointwise convolution is a matmul, with a row for each pixel.
    if weight.shape[2:] == (1, 1, 1) and (missing := columns_missing_for_amx(x, x.shape[1])):
        x, weight = (functional.pad(tensor, (0, 0, 0, 0, 0, 0, 0, missing)) for tensor in (x, weight))
    with torch_compat.without_autocast():
        y = functional.conv3d(_in_fastest_format(x), _in_fastest_format(weight), bias, stride)
    y = y.contiguous(memory_format=_FORMAT)
    return y if residual is None else y.add_(_shaped(residual, y))


def _into(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int], out: Tensor
) -> None:
    if residual is None or torch_compat.shares_storage(residual, out):
        out.copy_(_convolve(x, weight, bias, residual, stride))
    else:
        torch.add(_convolve(x, weight, bias, None, stride), _shaped(residual, out), out=out)


def _epilogue(kernels: Kernels, y: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> Tensor:
    """Torch would pass over the result once each for the bias, the residual and `out`."""
    if residual is not None:
        residual = as_channels_last(_shaped(residual, y))
    if bias is not None or residual is not None or out is not y:
        kernels.conv_epilogue(as_channels_last(y), flat(bias), residual, as_channels_last(out))
    return out


def _accumulates_in_fp16(x: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    return fp16_accumulation.can_gain(x) and not implicit_gemm.why_not(x, weight, _result_shape(x, weight, stride))


def _handover(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int], *_: Tensor
) -> tuple[str, str, bool] | None:
    reason = fp16_accumulation.can_gain(x) and implicit_gemm.why_not(x, weight, _result_shape(x, weight, stride))
    return (implicit_gemm.KERNEL, reason, False) if reason else None


def _native(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]
) -> Tensor:
    if _accumulates_in_fp16(x, weight, stride):
        y = _new_result(x, weight, bias, residual, stride)
        return implicit_gemm.convolve(kernels, x, weight, bias, residual, stride, y)
    y = _convolve(x, weight, None, None, stride)
    return _epilogue(kernels, y, bias, residual, y)


def _native_into(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    out: Tensor,
) -> None:
    def is_apart(*terms: Tensor | None) -> bool:
        return not any(term is not None and torch_compat.shares_storage(term, out) for term in terms)

    in_fp16 = _accumulates_in_fp16(x, weight, stride)
    if in_fp16 and out.is_contiguous(memory_format=_FORMAT) and is_apart(x, weight, bias, residual):
        implicit_gemm.convolve(kernels, x, weight, bias, residual, stride, out)
    elif not in_fp16 and is_channels_last(out) and is_apart(bias, residual):
        _epilogue(kernels, _convolve(x, weight, None, None, stride), bias, residual, out)
    else:
        out.copy_(_native(kernels, x, weight, bias, residual, stride))


def _new_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]
) -> Tensor:
    return torch.empty(_result_shape(x, weight, stride), dtype=x.dtype, device=x.device, memory_format=_FORMAT)


_SCHEMA = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride"
_PARAMS = {"x": floats(ExactDims(5)), "weight": floats(ExactDims(5)), "bias": floats(), "residual": floats()}

_CONV = Op(
    fp16_conv3d,
    family="vae",
    schema=f"fp16_conv3d({_SCHEMA}) -> Tensor",
    params=_PARAMS,
    check=_check,
    eager=_convolve,
    formula=_convolve,
    native=_native,
    names=["x", "weight", "bias", "residual", "stride"],
    native_rules=[pixels_rule],
    handover=_handover,
    fake=_new_result,
    prepare=lambda x, weight, bias, residual, stride: (x, weight, bias, residual, for_each_axis(stride, 3)),
)

_INTO = Op(
    fp16_conv3d_out,
    family="vae",
    schema=f"fp16_conv3d_out({_SCHEMA}, Tensor(a!) target) -> ()",
    params={**_PARAMS, "target": ParamConstraint()},
    check=_check_into,
    eager=_into,
    native=_native_into,
    native_rules=[pixels_rule],
    handover=_handover,
    fake=lambda *_: None,
    any_device=["target"],
    overlapping_target="out",
)
