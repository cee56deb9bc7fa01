"""The rules of which keys a query sees, and how it weighs them. include/blocksieve.h gives their meaning."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rules:
    bits: Tensor | None = None  # the mask's words: int32 [sequences or 1, heads or 1, q_blocks, words]
    kv_blocks: int = 0
    block: tuple[int, int] = (128, 128)
    causal: bool = False
    scale: float = 1.0
    key_lengths: Tensor | None = None
    window: tuple[int | None, int | None] = (None, None)
    sink: Tensor | int | None = None
    local: Tensor | int | None = None
    streaming_block: tuple[int, int] | None = None  # None: sink and local count tokens
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    deterministic: bool = False
    dropout: float = 0.0
    seed: Tensor | None = None  # int64 [1]; None: no dropout
    kept_factor: float = 1.0
    alibi_slopes: Tensor | None = None  # [heads] or [sequences or 1, heads]
    align_to_lengths: bool = False
    chunk_lengths: Tensor | None = None  # int32 [sequences or 1, kv_heads or 1, chunks]

    @property
    def changes_weights(self) -> bool:
        return self.seed is not None or self.alibi_slopes is not None
