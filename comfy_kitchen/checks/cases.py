"""The cases of each family of kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from comfy_kitchen.checks import attention, decoding, gemm, geometry, rowwise, vae
from comfy_kitchen.checks.case import Case, Inputs
from comfy_kitchen.checks.quant import layers, quantizers

Maker = Callable[[Inputs], Iterator[Case]]

FAMILIES: dict[str, list[Maker]] = {
    "norm": [rowwise.norms],
    "rope": [rowwise.ropes],
    "fused": [rowwise.fused_rows, rowwise.norm_ropes],
    "memmove": [rowwise.memmove],
    "amax": [quantizers.amax],
    "fp8": [quantizers.fp8],
    "int8": [quantizers.int8],
    "convrot": [quantizers.convrot],
    "nvfp4": [quantizers.nvfp4],
    "mxfp8": [quantizers.mxfp8],
    "w4a4": [quantizers.w4a4, layers.w4a4],
    "w4a8": [quantizers.w4a8, layers.w4a8],
    "awq": [layers.awq],
    "svdquant": [layers.svdquant],
    "prologue": [gemm.prologue],
    "int8_linear": [layers.int8],
    "prequantized": [layers.prequantized],
    "mm_int8": [gemm.mm_int8],
    "float_linear": [gemm.fp16_accumulated_linear, gemm.float_linear],
    "merge": [gemm.merges],
    "fp8_gemm": [layers.fp8],
    "weight_only": [layers.weight_only],
    "attention": [attention.dense, attention.sparse],
    "neighborhood": [attention.neighborhood],
    "vae": [vae.fp16_accumulated_conv, vae.steps],
    "decoding": [decoding.attention, decoding.pages, decoding.deltanet],
    "geometry": [geometry.bvh, geometry.cuts, geometry.tetrahedra, geometry.graphs],
}


def cases_of(family: str, dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    for maker in FAMILIES[family]:
        yield from maker(Inputs(dtype, device))
