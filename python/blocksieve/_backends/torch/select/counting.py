"""src/select/counting.hpp in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._backends.torch.common.bits import unpack_blocks
from blocksieve._backends.torch.common.tiling import row_slices
from blocksieve._types.mask import MaskBits


def count_pairs(mask: MaskBits, q_tokens: int, kv_tokens: int, key_lengths: Tensor | None, causal: bool) -> Tensor:
    (batch, heads, q_blocks, kv_blocks), (block_queries, block_keys) = mask.shape, mask.block
    device = mask._bits.device
    starts = block_queries * torch.arange(q_blocks, device=device)
    queries = (q_tokens - starts).clamp(max=block_queries)
    keys = torch.full((batch, q_blocks), kv_tokens, device=device)
    if key_lengths is not None:
        keys = keys.minimum(key_lengths[:, None])
    if causal:
        keys = keys.minimum(starts + queries + kv_tokens - q_tokens)
    keys = keys.clamp(min=0)[:, None]
    first_keys = block_keys * torch.arange(kv_blocks, device=device)
    kept = keys.new_zeros(batch, heads)
    for rows in row_slices(q_blocks, batch * heads * kv_blocks):
        in_blocks = (keys[:, :, rows, None] - first_keys).clamp(0, block_keys)
        kept += ((unpack_blocks(mask._bits[:, :, rows], kv_blocks) * in_blocks).sum(3) * queries[rows]).sum(2)
    return torch.stack([kept, (keys * queries).sum(2).expand_as(kept)], 2)
