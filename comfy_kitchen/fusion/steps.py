"""The steps of a program that are ours. A step whose decisions cost host time makes them at its first call."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from comfy_kitchen.ops import (
    fp16_linear,
    int8_attention,
    int8_linear_prequantized,
    quantize_linear_input,
    scaled_mm_fp8,
    sol_attn,
)
from comfy_kitchen.ops.attention import choice
from comfy_kitchen.ops.common.integer_rows import dequantized
from comfy_kitchen.ops.common.strides import as_matrix
from comfy_kitchen.ops.gemm.launch import HALVES
from comfy_kitchen.ops.gemm.low_rank import LowRank
from comfy_kitchen.runtime import devices
from comfy_kitchen.runtime.explain import serving_backend
from comfy_kitchen.runtime.implementation import EAGER, TRITON
from comfy_kitchen.runtime.op import AnyOp
from comfy_kitchen.runtime.torch_compat import addmm_activation
from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout, get_layout_class, prequantized_rotation
from comfy_kitchen.tensor.layout import layout_name

SDPA = functional.scaled_dot_product_attention
ATTENTIONS = ("auto", "exact", "sparse")

# Other sizes are padded to these, which costs much of what 8 bits save.
_INT8_HEAD_DIMS = (64, 128)
_SPARSE_TOKENS = 4096


def copy_with_strides(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class WeightFormat(NamedTuple):
    """What rewrites ask of a QuantizedTensor."""

    layout: type
    codes: tuple[Any, ...]
    rotation: int | None  # of the INT8 input that it takes
    takes_fp8: bool  # with one scale, in one matmul

    @staticmethod
    def of(weight: QuantizedTensor) -> WeightFormat:
        codes, params = weight._qdata, weight._params
        is_fp8 = issubclass(weight.layout_cls, TensorCoreFP8Layout) and params.scale.numel() == 1 and codes.ndim == 2
        facts = codes.shape, codes.stride(), codes.dtype, getattr(params, "transposed", False)
        return WeightFormat(weight.layout_cls, facts, prequantized_rotation(weight), is_fp8)


class Resolved:
    """An op whose backend is chosen once, since a program's shapes never change."""

    def __init__(self, op: AnyOp[Any]) -> None:
        self.op, self._run = op, None

    def __call__(self, *arguments: Any) -> Any:
        if self._run is None:
            self._run = self.op.resolve(*arguments).run  # type: ignore[assignment]
        return self._run(*arguments)  # type: ignore[misc]


@dataclass(frozen=True)
class Quantize:
    """`QuantizedTensor.from_float` on a layer's input, as ComfyUI calls it for the float formats."""

    from_float: Callable[..., QuantizedTensor]
    layout: Any

    def __call__(self, x: Tensor, **options: Any) -> QuantizedTensor:
        return self.from_float(x, self.layout, **options)

    @property
    def has_unit_scale(self) -> bool:
        """Whether a scale of None means 1, as in ComfyUI's layouts, and not one that fits the input."""
        return _has_unit_scale(get_layout_class(layout_name(self.layout)))


@cache
def _has_unit_scale(layout: Any) -> bool:
    return bool(layout.quantize(torch.full((16, 16), 3.0, device="cpu"), scale=None)[1].scale == 1)


class Attention:
    """Takes q, k and v as (batch, heads, tokens, head_dim), and a mask. `exact` does too, and is the model's own."""

    def __init__(
        self, mode: str, exact: Callable[..., Tensor], scale: float | None = None, is_plain: bool = True
    ) -> None:
        self._mode, self._exact, self._scale, self._is_plain = mode, exact, scale, is_plain
        self.kernel: str | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        self.kernel = self.kernel or self._choose(q, k, v, mask)
        if self.kernel == "INT8":
            return int8_attention(q, k, v, self._scale, tokens_first=True, precision="int8").transpose(1, 2)
        if self.kernel == "sparse":
            return sol_attn(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=self._scale).transpose(1, 2)
        if self.kernel == "cuDNN":
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return SDPA(q, k, v, scale=self._scale)
        return self._exact(q, k, v, mask)

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str:
        is_regular = (
            q.ndim == k.ndim == 4 and k.shape == v.shape and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        )
        if mask is not None or not (self._is_plain and is_regular and q.dtype == k.dtype == v.dtype and q.numel()):
            return "exact"
        info, tokens, head_dim = devices.device_info(q.device), min(q.shape[2], k.shape[2]), q.shape[3]
        if self._mode == "sparse" and q.shape == k.shape and tokens >= _SPARSE_TOKENS:
            by_token = [x.transpose(1, 2) for x in (q, k, v)]
            if serving_backend(sol_attn, *by_token) not in (None, *["eager"] * (not q.is_cpu)):
                return "sparse"
        least = choice.min_tokens(info.has_wgmma, head_dim) if head_dim in _INT8_HEAD_DIMS else math.inf
        if self._mode != "exact" and tokens >= least and q.element_size() == 2 and _gains_by_int8(info, q, k, v):
            return "INT8"
        return "cuDNN" if info.arch == 90 and _cudnn_takes(q, k, v) else "exact"


def _gains_by_int8(info: devices.DeviceInfo, q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not (info.has_mma or info.has_slow_float_attention):
        return False
    backend = serving_backend(int8_attention, q, k, v)
    return info.has_slow_float_attention if backend == TRITON else info.has_mma and backend not in (None, EAGER)


def _cudnn_takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    cuda = torch.backends.cuda
    return q.shape[1] == k.shape[1] and bool(
        cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False))
    )


def copy(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


def fp8_linear(codes: Tensor, scale: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows = as_matrix(codes)
    if isinstance(weight, QuantizedTensor):
        result = scaled_mm_fp8(rows, weight._qdata, scale, weight._params.scale, bias, dtype)
    else:
        result = functional.linear((rows.float() * scale).to(dtype), weight, bias)
    return result if codes.ndim == 2 else result.view(*codes.shape[:-1], -1)


def fp8_low_rank_input(codes: Tensor, scale: Tensor, down: Tensor) -> Tensor:
    """`x @ down.T` as a matrix, from the layer's own FP8 input."""
    missing = -len(down) % 16  # which the hardware's matmul needs
    down_codes, params = TensorCoreFP8Layout.quantize(functional.pad(down, (0, 0, 0, missing)) if missing else down)
    return scaled_mm_fp8(as_matrix(codes), down_codes, scale, params.scale, None, down.dtype)[:, : len(down)]


def has_gelu_epilogue(device: torch.device, dtype: torch.dtype) -> bool:
    info = devices.device_info(device)
    return addmm_activation is not None and dtype in HALVES and (info.has_mma or info.has_bf16)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    result: Tensor = addmm_activation(bias, x, weight.t(), use_gelu=True)
    return result


def low_rank_input(codes: Tensor, scales: Tensor, rotation: int, down: Tensor) -> Tensor:
    """`x @ down.T` from the layer's own INT8 input, so that x is never written in floats."""
    return int8_linear_prequantized(
        codes, scales, *quantize_linear_input(down, rotation > 1, rotation), None, down.dtype
    )


def linear(
    x: Tensor,
    x_scales: Tensor | None,
    rotation: int | None,
    weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor | None,
    up: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """`residual + gate * (linear(x) + hidden @ up.T)`, for a plain weight or for one that takes INT8 codes."""
    if x_scales is not None and rotation is not None:
        if isinstance(weight, QuantizedTensor):
            layout, codes, params = weight.layout_cls, weight._qdata, weight._params
            term = {} if up is None else {"low_rank_input": hidden, "low_rank_up": up}
            return layout.linear_prequantized(x, x_scales, codes, params, dtype, bias, residual, gate, out=out, **term)
        # A host that fetches weights may hand one out dequantized.
        x = dequantized(x, x_scales, rotation).to(dtype)
    if hidden is not None and up is not None:
        return LowRank(hidden, up).add_to(fp16_linear(x, weight, bias), residual, gate, out)
    return fp16_linear(x, weight, bias, residual, gate, out=out)


def linear_by_batch(
    x: Tensor,
    x_scales: Tensor | None,
    rotation: int | None,
    weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor | None,
    up: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    """For a gate that differs from image to image, or for rows that are not evenly spaced: a GEMM has neither."""
    for index in range(len(out)):
        scales, own_hidden, rows = (None if part is None else part[index] for part in (x_scales, hidden, residual))
        own_gate = gate if gate is None or gate.ndim == 1 else gate[index]
        linear(x[index], scales, rotation, weight, bias, own_hidden, up, rows, own_gate, dtype, out[index])
