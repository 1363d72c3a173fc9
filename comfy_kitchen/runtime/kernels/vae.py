"""The bindings of csrc/vae/."""

from typing import Protocol

from torch import Tensor


class VaeKernels(Protocol):
    """A video convolution, and the passes around it."""

    def group_norm_stats(self, x: Tensor, partials: Tensor, stats: Tensor, eps: float, /) -> None:
        """The mean and the reciprocal standard deviation of each group of each frame."""

    def pad_frames(
        self,
        x: Tensor,
        out: Tensor,
        stats: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        left: int,
        top: int,
        silu: bool,
        zero_pad: bool,
        /,
    ) -> None:
        """GroupNorm, SiLU and padding."""

    def conv_epilogue(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor, /) -> None:
        """`x + bias + residual`. `out` may be `x` or `residual`."""

    def fp16_conv3d_mma(
        self,
        x: Tensor,
        weight: Tensor,
        stride_t: int,
        stride_h: int,
        stride_w: int,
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
        """A convolution with float16 accumulation. It ends as a GEMM does, with a row of `out` for each pixel."""
