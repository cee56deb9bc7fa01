"""The rules of which keys a query sees, and how it weighs them. include/blocksieve.h gives their meaning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from blocksieve._types.options import Options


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


def rules_of(options: Options, q: Tensor) -> Rules:
    """From options whose lists have been uploaded."""
    mask, streaming, packing = options.mask, options.streaming, options.packing
    fields: dict[str, Any] = {} if packing is None else packing._asdict()
    if mask is not None:
        fields.update(bits=mask._bits, kv_blocks=mask.shape[3], block=mask.block)
    if streaming is not None:
        fields.update(sink=streaming.sink, local=streaming.local, streaming_block=streaming.block)
    if options.modifiers is not None:
        dropout, slopes, aligns = options.modifiers
        fields.update(alibi_slopes=slopes, align_to_lengths=aligns)
        if dropout is not None:
            factor = dropout.factor or 1 / (1 - dropout.probability)
            fields.update(dropout=dropout.probability, seed=dropout.seed, kept_factor=factor)
    return Rules(
        causal=options.causal,
        scale=options.scale_for(q),
        key_lengths=options.key_lengths,  # type: ignore[arg-type]  # lists have been uploaded
        window=options.window or (None, None),
        deterministic=options.deterministic,
        chunk_lengths=options.chunk_lengths,
        **fields,
    )
