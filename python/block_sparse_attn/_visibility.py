"""Which keys a query sees, pair by pair, for S_dmask."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from block_sparse_attn._rules import Rules


def visible_pairs(i: Tensor, j: Tensor, q_lengths: Tensor, k_lengths: Tensor, rules: Rules) -> Tensor:
    """bool [batch, heads or 1, queries, keys], for the queries i [queries, 1] and the keys j [keys]."""
    queries, keys = q_lengths[:, None, None, None], k_lengths[:, None, None, None]
    shift = keys - queries
    visible = (i < queries) & (j < keys)
    left, right = (None, None) if rules.window is None else rules.window
    if rules.causal:
        right = 0
    if left is not None:
        visible = visible & (i + shift - j <= left)
    if right is not None:
        visible = visible & (j - i - shift <= right)
    if rules.blocks is not None:
        # With blocks of 64, the padding can reach past the mask.
        rows = (i[:, 0] // rules.block[0]).clamp(max=rules.blocks.shape[2] - 1)
        columns = (j // rules.block[1]).clamp(max=rules.blocks.shape[3] - 1)
        visible = visible & rules.blocks.index_select(2, rows).index_select(3, columns)
    if rules.streaming is not None:
        streaming: Any = rules.streaming
        m, n = (1, 1) if streaming.block is None else streaming.block  # Tokens are blocks of one.
        last = (i // m * m + m - 1 + shift) // n if rules.causal else (keys - 1) // n
        sink, local = streaming.sink[:, None, None], streaming.local[:, None, None]
        visible = visible & ((j // n < sink) | (j // n > last - local))
    return visible
