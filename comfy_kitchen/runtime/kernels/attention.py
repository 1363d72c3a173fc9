"""The bindings of csrc/attention/."""

from typing import Protocol

from torch import Tensor


class AttentionKernels(Protocol):
    """INT8, exact, sparse and neighborhood attention."""

    def compact_keys(self, mask: Tensor, kept: Tensor, bias: Tensor | None, /) -> None:
        """The keys that a key-padding mask leaves and their number, and the mask in that order."""

    def scan_mask(self, mask: Tensor, block_mask: Tensor, attended: Tensor | None, /) -> None:
        """The blocks that are not wholly masked. Also sets the flags of the keys that some query attends to."""

    def block_means(
        self, means: Tensor, weights: Tensor | None, x: Tensor, order: Tensor | None, block_lengths: Tensor | None, /
    ) -> None:
        """Each block's mean or weighted sum."""

    def smooth_k(self, means: Tensor, key_means: Tensor, variances: Tensor | None, /) -> None:
        """Each head's mean of the blocks' means. With `variances`, also subtracts it from `means`."""

    def sample_keys(
        self,
        k: Tensor,
        kept: Tensor | None,
        attended: Tensor | None,
        v: Tensor,
        key_means: Tensor,
        value_bounds: Tensor,
        /,
    ) -> None:
        """Each head's mean of a sample of K. Also starts `value_bounds`."""

    def quantize_queries(
        self,
        codes: Tensor,
        scales: Tensor,
        softmax_scale: float,
        x: Tensor,
        order: Tensor | None,
        block_lengths: Tensor | None,
        /,
    ) -> None:
        """Q as INT8 blocks, with a scale per row."""

    def quantize_keys(
        self,
        codes: Tensor,
        key_meta: Tensor,
        key_means: Tensor,
        value_bounds: Tensor | None,
        value_means: Tensor | None,
        k: Tensor,
        order: Tensor | None,
        block_lengths: Tensor | None,
        kept: Tensor | None,
        attended: Tensor | None,
        v: Tensor,
        /,
    ) -> None:
        """K less its mean as INT8 blocks, with their scales and lengths. Also takes V's bounds and means."""

    def quantize_values(
        self,
        codes: Tensor,
        value_ranges: Tensor,
        value_bounds: Tensor,
        v: Tensor,
        order: Tensor | None,
        block_lengths: Tensor | None,
        kept: Tensor | None,
        attended: Tensor | None,
        /,
    ) -> None:
        """V as transposed UINT8 blocks, and the ranges of their codes."""

    def route_blocks(
        self,
        scores: Tensor,
        query_means: Tensor,
        variances: Tensor,
        key_meta: Tensor,
        scale: float,
        tau: float,
        top_count: int,
        sink_blocks_start: int,
        sink_blocks_end: int,
        sink_q_start: int,
        sink_q_end: int,
        band_start: int,
        band_end: int,
        block_mask: Tensor,
        tail_stats: Tensor | None,
        entropies: Tensor | None,
        candidates: Tensor | None,
        references: Tensor | None,
        /,
    ) -> None:
        """Sol-Attn's block mask, and the probabilities of the other blocks, which overwrite `scores`."""

    def promote_keys_simt(
        self,
        query_means: Tensor,
        scale: float,
        keys: Tensor,
        key_meta: Tensor,
        values: Tensor,
        value_ranges: Tensor,
        references: Tensor,
        candidates: Tensor,
        promoted: Tensor,
        tail_stats: Tensor | None,
        tail_acc: Tensor | None,
        /,
    ) -> None:
        """Sol-Attn's token_aug: lists the best keys of the candidate blocks, and adds the rest to the tail."""

    def promote_keys_mma(
        self,
        query_means: Tensor,
        scale: float,
        keys: Tensor,
        key_meta: Tensor,
        values: Tensor,
        value_ranges: Tensor,
        references: Tensor,
        candidates: Tensor,
        promoted: Tensor,
        tail_stats: Tensor | None,
        tail_acc: Tensor | None,
        /,
    ) -> None:
        """As `promote_keys_simt`."""

    def gather_keys(
        self,
        keys: Tensor,
        key_meta: Tensor,
        values: Tensor,
        extra_keys: Tensor,
        extra_key_meta: Tensor,
        extra_values: Tensor,
        indices: Tensor,
        /,
    ) -> None:
        """Copies single keys and their values into extra blocks."""

    def int8_attention_simt(
        self,
        queries: Tensor,
        query_scales: Tensor | None,
        softmax_scale: float,
        blocks: int,
        heads: int,
        keys: Tensor,
        key_meta: Tensor,
        values: Tensor,
        value_ranges: Tensor,
        out: Tensor,
        order: Tensor | None,
        block_lengths: Tensor | None,
        first_head: int,
        bias: Tensor | None,
        block_mask: Tensor | None,
        tail_stats: Tensor | None,
        tail_acc: Tensor | None,
        extra_keys: Tensor | None,
        extra_key_meta: Tensor | None,
        extra_values: Tensor | None,
        for_each_pair: bool,
        extra_bias: Tensor | None,
        lse: Tensor | None,
        is_causal: bool,
        /,
    ) -> None:
        """Dense or block-sparse attention to quantized K and V.

        `queries` are floats, with `query_scales` None; or codes of `heads` by `blocks` blocks, whose scales include the
        softmax's, so that `softmax_scale` is not used. Without `extra_keys`, the other `extra_` tensors must be None.
        `lse` is (heads, blocks, 64).
        """

    def int8_attention_mma(
        self,
        queries: Tensor,
        query_scales: Tensor | None,
        softmax_scale: float,
        blocks: int,
        heads: int,
        keys: Tensor,
        key_meta: Tensor,
        values: Tensor,
        value_ranges: Tensor,
        out: Tensor,
        order: Tensor | None,
        block_lengths: Tensor | None,
        first_head: int,
        bias: Tensor | None,
        block_mask: Tensor | None,
        tail_stats: Tensor | None,
        tail_acc: Tensor | None,
        extra_keys: Tensor | None,
        extra_key_meta: Tensor | None,
        extra_values: Tensor | None,
        for_each_pair: bool,
        extra_bias: Tensor | None,
        lse: Tensor | None,
        is_causal: bool,
        /,
    ) -> None:
        """As `int8_attention_simt`."""

    def int8_attention_sm90(
        self,
        num_sms: int,
        queries: Tensor,
        query_scales: Tensor | None,
        softmax_scale: float,
        blocks: int,
        heads: int,
        keys: Tensor,
        key_meta: Tensor,
        values: Tensor,
        value_ranges: Tensor,
        out: Tensor,
        order: Tensor | None,
        block_lengths: Tensor | None,
        first_head: int,
        bias: Tensor | None,
        block_mask: Tensor | None,
        tail_stats: Tensor | None,
        tail_acc: Tensor | None,
        extra_keys: Tensor | None,
        extra_key_meta: Tensor | None,
        extra_values: Tensor | None,
        for_each_pair: bool,
        extra_bias: Tensor | None,
        lse: Tensor | None,
        is_causal: bool,
        /,
    ) -> None:
        """As `int8_attention_simt`."""

    def exact_attention_sm90(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
        scale: float,
        is_causal: bool,
        consumers: int,
        num_sms: int,
        /,
    ) -> None:
        """FlashAttention in 16 bits, in tiles of 64 queries for each of `consumers`. `scale` must not be negative."""

    def neighborhood_attention_mma(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        scale: float,
        time_queries: int,
        time_border: int,
        time_keys: int,
        time_window: int,
        height_queries: int,
        height_border: int,
        height_keys: int,
        height_window: int,
        width_queries: int,
        width_border: int,
        width_keys: int,
        width_window: int,
        /,
        *plane_windows: int,
    ) -> None:
        """`plane_windows` is empty, or has a height and a width for each plane of keys."""

    def neighborhood_attention_simt(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        scale: float,
        time_queries: int,
        time_border: int,
        time_keys: int,
        time_window: int,
        height_queries: int,
        height_border: int,
        height_keys: int,
        height_window: int,
        width_queries: int,
        width_border: int,
        width_keys: int,
        width_window: int,
        /,
        *plane_windows: int,
    ) -> None:
        """The same on WMMA. Only RDNA3 and RDNA4 may launch it."""
