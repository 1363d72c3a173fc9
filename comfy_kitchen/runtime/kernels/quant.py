"""The bindings of csrc/quant/."""

from typing import Protocol

from torch import Tensor


class QuantKernels(Protocol):
    """Quantizers and dequantizers."""

    def amax_scale(self, x: Tensor, largest_code: float, scale: Tensor, /) -> None:
        """Writes the scale that maps the amax of `x` to `largest_code`."""

    def quantize_fp8(self, x: Tensor, scale: Tensor, out: Tensor, scale_copy: Tensor | None, /) -> None:
        """FP8 under one scale, which it can also copy."""

    def dequantize_fp8(self, x: Tensor, scale: Tensor, out: Tensor, /) -> None:
        """The inverse of `quantize_fp8`."""

    def stochastic_rounding_fp8(self, x: Tensor, rng: Tensor, out: Tensor, /) -> None:
        """Rounds to FP8 with one random byte per element."""

    def quantize_nvfp4(
        self,
        x: Tensor,
        codes: Tensor,
        block_scales: Tensor,
        per_tensor_scale: Tensor,
        hi_first: bool,
        stochastic: bool,
        noise_key: int,
        /,
    ) -> None:
        """Writes E2M1 codes and swizzled block scales."""

    def dequantize_nvfp4(
        self, qx: Tensor, block_scales: Tensor, out: Tensor, per_tensor_scale: Tensor, hi_first: bool, /
    ) -> None:
        """The inverse of `quantize_nvfp4`."""

    def quantize_mxfp8(
        self, x: Tensor, codes: Tensor, block_scales: Tensor, stochastic: bool, noise_key: int, /
    ) -> None:
        """Writes e4m3 codes and swizzled E8M0 block scales."""

    def dequantize_mxfp8(self, qx: Tensor, block_scales: Tensor, out: Tensor, /) -> None:
        """The inverse of `quantize_mxfp8`."""

    def quantize_int8_rowwise(
        self, x: Tensor, codes: Tensor, scales: Tensor, stochastic: bool, noise_key: int, /
    ) -> None:
        """INT8 with a scale per row."""

    def int8_amax_scale(self, x: Tensor, scale: Tensor, /) -> None:
        """Raises `scale` to `amax(x) / 127`, if it is less."""

    def quantize_int8_scaled(
        self, x: Tensor, scales: Tensor, codes: Tensor, stochastic: bool, noise_key: int, /
    ) -> None:
        """INT8 under given scales: one, or one per row."""

    def quantize_rotated_rows(
        self,
        x: Tensor,
        group_size: int,
        bits: int,
        nibbles: bool,
        codes: Tensor,
        scales: Tensor,
        stochastic: bool,
        noise_key: int,
        /,
    ) -> None:
        """The Hadamard rotation in groups, then 4 or 8 bits with a scale per row."""

    def dequantize_rows(
        self,
        codes: Tensor,
        nibbles: bool,
        tiled: bool,
        scales: Tensor,
        indices: Tensor | None,
        group_size: int,
        out: Tensor,
        /,
    ) -> None:
        """Dequantizes all rows or those of `indices`, and undoes the rotation."""

    def unpack_int4(self, codes: Tensor, out: Tensor, /) -> None:
        """Signed nibbles to int8."""

    def quantize_svdquant(self, x: Tensor, smooth: Tensor, codes: Tensor, scales: Tensor, unsigned: bool, /) -> None:
        """`x / smooth` as nibbles, with a scale per group of 64."""

    def dequantize_int4_groups(
        self,
        out: Tensor,
        group_size: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        smooth: Tensor | None,
        signed: bool,
        /,
    ) -> None:
        """Dequantizes AWQ or SVDQuant nibbles."""

    def quantize_w4a8(
        self,
        weight: Tensor,
        qdata: Tensor,
        s_rel: Tensor,
        s_channel: Tensor,
        codebook: Tensor | None,
        correction: Tensor | None,
        group_size: int,
        convrot_groupsize: int,
        scale_search: bool,
        stochastic: bool,
        noise_key: int,
        /,
    ) -> None:
        """The mode follows from the width of `qdata`, and from which of `codebook` and `correction` is given."""

    def dequantize_w4a8(
        self,
        out: Tensor,
        qdata: Tensor,
        s_rel: Tensor,
        s_channel: Tensor,
        codebook: Tensor | None,
        correction: Tensor | None,
        group_size: int,
        convrot_groupsize: int,
        /,
    ) -> None:
        """The inverse of `quantize_w4a8`."""

    def unpack_w4a8(
        self,
        out: Tensor,
        scales: Tensor,
        qdata: Tensor,
        s_rel: Tensor,
        s_channel: Tensor,
        codebook: Tensor | None,
        correction: Tensor | None,
        group_size: int,
        /,
    ) -> None:
        """To int8. `scales` gets `s_channel`, but NaN for each row that has one in `s_rel`."""
