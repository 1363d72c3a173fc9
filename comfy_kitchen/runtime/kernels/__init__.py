"""The type of the native module.

A binding takes its arguments by position, and names them as here when it refuses one. It writes into tensors that the
caller has allocated, on their device's current stream. A build lacks the `_mma` or `_sm90` bindings if none of its
architectures has that tier.
"""

from typing import Protocol

from comfy_kitchen.runtime.kernels.attention import AttentionKernels
from comfy_kitchen.runtime.kernels.decoding import DecodingKernels
from comfy_kitchen.runtime.kernels.gemm import GemmKernels
from comfy_kitchen.runtime.kernels.geometry import GeometryKernels
from comfy_kitchen.runtime.kernels.quant import QuantKernels
from comfy_kitchen.runtime.kernels.rowwise import RowwiseKernels
from comfy_kitchen.runtime.kernels.vae import VaeKernels

# The tier and the kernel, then a faster kernel and why it cannot serve. A helper of another launch has an empty tier.
Plan = tuple[str, str, str | None, str | None]


class Kernels(
    RowwiseKernels, QuantKernels, GemmKernels, AttentionKernels, DecodingKernels, VaeKernels, GeometryKernels, Protocol
):
    """The extension module `_C`, or what stands in for it."""

    def plan(self, name: str, /, *arguments: object) -> Plan:
        """Checks a call of the binding `name` and chooses its kernel, without touching the GPU."""

    def probe(self, device: int, /) -> int:
        """The architecture whose code runs on that GPU, such as 86. Raises RuntimeError if none does."""

    def imitate(self, arch: int, /) -> None:
        """Limits the blocks of the tier `mma` on a multiprocessor to those of that architecture. 0 lifts the limit."""
