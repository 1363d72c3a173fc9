"""The linear layers on the Triton kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from comfy_kitchen.ops.common.int8_tiles import untile
from comfy_kitchen.ops.common.integer_rows import Quantized
from comfy_kitchen.ops.common.strides import VECTOR_BYTES, aligned, as_matrix
from comfy_kitchen.ops.gemm.epilogue import Epilogue, epilogue_for
from comfy_kitchen.ops.gemm.launch import as_operand, is_operand, weight_chunks
from comfy_kitchen.ops.gemm.layer import DEFAULT_DTYPE
from comfy_kitchen.ops.gemm.triton import tiles
from comfy_kitchen.ops.gemm.triton.int8_gemm import int8_gemm
from comfy_kitchen.ops.quant.int8.linear import Int8Call, modulated_call, rms_modulated_call
from comfy_kitchen.ops.quant.prequantized import Call, PrequantizedInt8Call, PrequantizedW4A8Call, low_rank_of
from comfy_kitchen.ops.quant.triton.int8_rows import quantize_input
from comfy_kitchen.ops.quant.triton.w4a8 import to_int8
from comfy_kitchen.ops.quant.w4a4 import Int4Weight
from comfy_kitchen.ops.quant.w4a8.linear import W4A8Call

# Gives some rows of the weight as int8, and their epilogue, which it gets already cut.
_Unpack = Callable[[slice, Epilogue], tuple[Tensor, Epilogue]]


def _layer(
    call: Int8Call | W4A8Call | PrequantizedInt8Call | PrequantizedW4A8Call,
    quantized: Quantized,
    weight: Tensor | _Unpack,
    weight_scale: Tensor,
    out: Tensor | None,
) -> Tensor:
    """A weight that the kernel can read in place is given as a tensor."""
    (codes, row_scales), n = quantized, call.weight.shape[0]
    *leading, k = codes.shape
    if out is None:
        out = torch.empty(*leading, n, dtype=call.out_dtype or DEFAULT_DTYPE, device=codes.device)
    if not out.numel():
        return out
    epilogue = epilogue_for(out, call.bias, call.residual, call.residual_scale, row_scales, weight_scale)
    if isinstance(weight, Tensor):
        int8_gemm(codes, weight, epilogue, tiles.tile_for(codes.device, codes.numel() // k, n))
        return out
    chunks = weight_chunks(n, k)
    tile = tiles.tile_for(codes.device, codes.numel() // k, chunks[0].stop)
    codes = as_operand(as_matrix(codes)) if k % VECTOR_BYTES else codes
    for chunk in chunks:
        matrix, chunk_epilogue = weight(chunk, epilogue.of_columns(chunk))
        int8_gemm(codes, as_operand(matrix), chunk_epilogue, tile)
        del matrix
    return out


def _int8_weight(weight: Tensor, is_tiled: bool = False) -> Tensor | _Unpack:
    if is_tiled:
        return lambda chunk, epilogue: (untile(weight[chunk]), epilogue)
    return weight if is_operand(weight) else lambda chunk, epilogue: (weight[chunk], epilogue)


def _int8_layer(call: Int8Call, out: Tensor | None) -> Tensor:
    group_size = call.convrot_groupsize if call.convrot else 1
    quantized = quantize_input(
        call.x, group_size, call.input_act, call.input_act_weight, call.input_act_eps, call.modulation_scale
    )
    return _layer(call, quantized, _int8_weight(call.weight, call.weight_tiled), call.weight_scale, out)


def _w4a8_layer(call: W4A8Call | PrequantizedW4A8Call, quantized: Quantized, out: Tensor | None) -> Tensor:
    def unpack(chunk: slice, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
        steps, scales = to_int8(call.weight.of_rows(chunk))
        return steps, epilogue._replace(weight_scale=scales)

    return _layer(call, quantized, unpack, call.s_channel, out)


def _prequantized(call: Call, layer: Callable[[Call, Quantized, Tensor | None], Tensor], out: Tensor | None) -> Tensor:
    rows = aligned(call.codes), call.scales.contiguous()
    if (term := low_rank_of(call)) is None:
        return layer(call, rows, out)
    return term.add_to(layer(call._replace(residual=None), rows, None), call.residual, call.residual_scale, out)


def int8_linear(*given: Any, out: Tensor | None = None) -> Tensor:
    return _int8_layer(Int8Call(*given), out)


def int8_linear_modulated(*given: Any, out: Tensor | None = None) -> Tensor:
    return _int8_layer(modulated_call(*given), out)


def int8_linear_rms_modulated(*given: Any, out: Tensor | None = None) -> Tensor:
    return _int8_layer(rms_modulated_call(*given), out)


def int8_linear_prequantized(*given: Any, out: Tensor | None = None) -> Tensor:
    call = PrequantizedInt8Call(*given)

    def unpack_nibbles(chunk: slice, epilogue: Epilogue) -> tuple[Tensor, Epilogue]:
        return Int4Weight().unpack(None, call.weight, chunk, epilogue)

    weight = unpack_nibbles if call.weight_nibbles else _int8_weight(call.weight)
    return _prequantized(call, lambda call, rows, out: _layer(call, rows, weight, call.weight_scale, out), out)


def w4a8_int8_linear(*given: Any, out: Tensor | None = None) -> Tensor:
    call = W4A8Call(*given)
    quantized = quantize_input(
        call.x, call.convrot_groupsize, call.input_act, call.input_act_weight, call.input_act_eps
    )
    return _w4a8_layer(call, quantized, out)


def w4a8_int8_linear_prequantized(*given: Any, out: Tensor | None = None) -> Tensor:
    return _prequantized(PrequantizedW4A8Call(*given), _w4a8_layer, out)
