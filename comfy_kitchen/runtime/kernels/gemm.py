"""The bindings of csrc/gemm/."""

from typing import Protocol

from torch import Tensor


class GemmKernels(Protocol):
    """`a @ weight.T`, with its prologue and epilogue."""

    def quantize_input(
        self,
        x: Tensor,
        activation: int,
        norm_weight: Tensor | None,
        eps: float,
        modulation: Tensor | None,
        group_size: int,
        bits: int,
        nibbles: bool,
        codes: Tensor,
        scales: Tensor,
        /,
    ) -> None:
        """The prologue: activation, modulation, rotation and quantization in one pass."""

    def gemm_epilogue(
        self,
        acc: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """`residual + residual_scale * (acc * row_scales * weight_scale + bias)`, as every GEMM and GEMV ends."""

    def int8_gemm_simt(
        self,
        a: Tensor,
        weight: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """INT8 without mma.sync. An int32 `out` gets the accumulator itself."""

    def int4_gemm_simt(
        self,
        a: Tensor,
        weight: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """Both operands are signed nibbles, without mma.sync."""

    def int8_gemm_mma(
        self,
        a: Tensor,
        weight: Tensor,
        tile_m: int,
        tile_n: int,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """INT8. An int32 `out` gets the accumulator itself."""

    def int8_low_rank_gemm_mma(
        self,
        a: Tensor,
        weight: Tensor,
        tile_m: int,
        tile_n: int,
        low_rank_input: Tensor,
        low_rank_up: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """Adds `low_rank_input @ low_rank_up.T` with the bias. Both have the 16-bit dtype of `out` and `residual`."""

    def int8_low_rank_gemm_sm90(
        self,
        a: Tensor,
        weight: Tensor,
        num_sms: int,
        tile_m: int,
        tile_n: int,
        low_rank_input: Tensor,
        low_rank_up: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """The same, for a weight with a multiple of 32 rows."""

    def int4_gemm_mma(
        self,
        a: Tensor,
        weight: Tensor,
        tile_m: int,
        tile_n: int,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """Both operands are signed nibbles."""

    def int8_split_k_mma(
        self,
        a: Tensor,
        weight: Tensor,
        tile_m: int,
        tile_n: int,
        splits: int,
        partials: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """The bits of `int8_gemm_mma`. `partials` is int32 scratch of (splits * M, N rounded up to 4)."""

    def int4_split_k_mma(
        self,
        a: Tensor,
        weight: Tensor,
        tile_m: int,
        tile_n: int,
        splits: int,
        partials: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """The same for `int4_gemm_mma`."""

    def fp16_gemm_mma(
        self,
        a: Tensor,
        weight: Tensor,
        tile_m: int,
        tile_n: int,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """Float16, with float16 accumulation."""

    def gemm_sm90(
        self,
        a: Tensor,
        weight: Tensor,
        num_sms: int,
        tile_m: int,
        tile_n: int,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """INT8, float16 or bfloat16, in a persistent kernel of at most `num_sms` blocks."""

    def svdquant_gemm_mma(
        self,
        a: Tensor,
        weight: Tensor,
        a_scales: Tensor,
        weight_scales: Tensor,
        low_rank: Tensor,
        up: Tensor,
        unsigned: bool,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """W4A4 with group scales, plus `low_rank @ up.T`."""

    def svdquant_gemm_simt(
        self,
        a: Tensor,
        weight: Tensor,
        a_scales: Tensor,
        weight_scales: Tensor,
        low_rank: Tensor,
        up: Tensor,
        unsigned: bool,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """The same without mma.sync."""

    def int8_gemv_mma(
        self,
        a: Tensor,
        weight: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """INT8, for M up to 32."""

    def int4_gemv_mma(
        self,
        a: Tensor,
        weight: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """INT8 by signed nibbles, for M up to 32."""

    def w4a8_gemv_mma(
        self,
        a: Tensor,
        n: int,
        qdata: Tensor,
        s_rel: Tensor,
        s_channel: Tensor,
        codebook: Tensor | None,
        correction: Tensor | None,
        group_size: int,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """INT8 by a W4A8 weight of `n` rows, for M up to 32. `correction` must be None."""

    def awq_gemv_mma(
        self,
        a: Tensor,
        weight: Tensor,
        group_size: int,
        scales: Tensor,
        zeros: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """16-bit floats by an AWQ weight, for M up to 32."""

    def awq_gemv_simt(
        self,
        a: Tensor,
        weight: Tensor,
        group_size: int,
        scales: Tensor,
        zeros: Tensor,
        row_scales: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        residual_scale: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """Any floats by an AWQ weight, for M up to 8."""

    def merge_low_rank_mma(
        self,
        weight: Tensor,
        up: Tensor,
        down: Tensor,
        second_up: Tensor | None,
        second_down: Tensor | None,
        scale: float,
        out: Tensor,
        /,
    ) -> None:
        """`weight + scale * (up @ down) * (second_up @ second_down)`. An `up` has zeros to fill its last vector."""

    def weight_only_gemm_sm90(
        self,
        x: Tensor,
        codes: Tensor,
        scale: Tensor | None,
        block_scales: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
        /,
    ) -> None:
        """16-bit floats by a weight in FP8 (`scale`), MXFP8 (`block_scales`) or NVFP4 (both)."""
