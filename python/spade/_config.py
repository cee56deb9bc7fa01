"""SparseHeadConfig: one way to cut a video into blocks and to choose among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from spade._tiling import Tiling, block_counts


@dataclass(eq=False)
class SparseHeadConfig:
    """A candidate scheme. `hidden_dim`, `fixed_diag_width`, `softmax_scale` and `quant_dtype` have no effect.

    Attributes:
        seqlen3d, block_size_q, block_size_kv: (frames, height, width) of the token grid and of a block.
        fixed_sink_width: every row keeps this many first blocks.
        context_length: the text slots that follow the video.
        inter_select_mode: "topk", or any other name for a top-p, over the estimator's scores.
        intra_select_mode: "topp" clears the rows whose queries are more alike than the policy's threshold.
        q_inter_summarizer_mode, k_inter_summarizer_mode: from a label to "max", "min" or "mean".
        q_intra_summarizer_mode, k_intra_summarizer_mode: "MeanSim" or None.
        symbol_inter_estimator: from two dicts of labelled summaries, scores [1, heads, query blocks, key blocks].
        attn_dtype: what q, k and v are cast to; by default q's.
    """

    seqlen3d: Sequence[int]
    hidden_dim: int
    block_size_q: Sequence[int]
    block_size_kv: Sequence[int]
    fixed_diag_width: int
    fixed_sink_width: int
    context_length: int | None = None
    inter_select_mode: str | None = None
    intra_select_mode: str | None = None
    q_inter_summarizer_mode: dict[str, str] | None = None
    k_inter_summarizer_mode: dict[str, str] | None = None
    q_intra_summarizer_mode: str | None = None
    k_intra_summarizer_mode: str | None = None
    symbol_inter_estimator: Any = None
    softmax_scale: float | None = None
    attn_dtype: torch.dtype | None = None
    quant_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        queries = Tiling.of(self.seqlen3d, self.block_size_q, self.context_length)
        keys = Tiling.of(self.seqlen3d, self.block_size_kv, self.context_length)
        self.seqlen = queries.video_tokens
        self.block_size_q_int, self.block_size_kv_int = queries.volume, keys.volume
        self.num_blocks_q = block_counts(self.seqlen3d, self.block_size_q)
        self.num_blocks_kv = block_counts(self.seqlen3d, self.block_size_kv)
        self.num_blocks_q_int, self.num_blocks_kv_int = queries.video_blocks, keys.video_blocks
        if self.context_length:
            if self.context_length % (volume := min(queries.volume, keys.volume)):
                raise AssertionError(f"context_length is {self.context_length}, expected a multiple of {volume}")
            self.context_q_num_block = queries.blocks - queries.video_blocks
            self.context_kv_num_block = keys.blocks - keys.video_blocks
        self.inter_summarize_enable = self._summarizes("inter")
        self.intra_summarize_enable = self._summarizes("intra")
        self.dync_enable = self.inter_summarize_enable or self.intra_summarize_enable
        self.inter_is_topk_mode = self.inter_select_mode == "topk"
        self.intra_is_topk_mode = self.intra_select_mode == "topk"

    def copy(self) -> SparseHeadConfig:
        return replace(self)

    def __str__(self) -> str:
        lines = "".join(f"  {field.name}={getattr(self, field.name)!r},\n" for field in fields(self))
        return f"SparseHeadConfig(\n{lines})"

    def _summarizes(self, step: str) -> bool:
        mode = getattr(self, f"{step}_select_mode")
        has_summaries = any(getattr(self, f"{side}_{step}_summarizer_mode") is not None for side in "qk")
        if has_summaries != (mode is not None):
            wanted = "a mode, as there is an" if has_summaries else "None, as there is no"
            raise AssertionError(f"{step}_select_mode is {mode!r}, expected {wanted} {step}_summarizer_mode")
        return has_summaries
