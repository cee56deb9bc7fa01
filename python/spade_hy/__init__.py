"""The interface of SPADE's extension spade_hy, on any device."""

from __future__ import annotations

from torch import Tensor

from spade._groups import check_real_tokens
from spade._reordering import check_tokens, checked_heads, reorder
from spade._similarity import mean_cosines
from spade._tiling import Tiling

__all__ = ["summarize_forward"]


def summarize_forward(
    head_indices: Tensor,
    x: Tensor,
    reorder_x: Tensor,
    block_max: Tensor,
    block_min: Tensor,
    block_cos_sim: Tensor,
    real_seqlen: int,
    frame_dim: int,
    height_dim: int,
    width_dim: int,
    context_len: int,
    frame_block_size: int,
    height_block_size: int,
    width_block_size: int,
    num_context_block: int,
) -> None:
    """Copies some heads of x [batch, tokens, heads, dim] into blocks, and summarises each block's real tokens.

    The four results are contiguous and are filled in this order of axes, whatever their shapes: `reorder_x` as
    [batch, heads, blocks, slots, dim], the extremes as [batch, heads, blocks, dim], the mean cosine without dim.
    """
    block = frame_block_size, height_block_size, width_block_size
    tiling = Tiling.of((frame_dim, height_dim, width_dim), block, context_len)
    check_tokens(x, "x", tiling)
    check_real_tokens(real_seqlen, "real_seqlen", tiling)
    if num_context_block != (text_blocks := tiling.blocks - tiling.video_blocks):
        raise ValueError(f"num_context_block is {num_context_block}, expected {text_blocks}")
    heads = checked_heads(head_indices, "head_indices", x)
    found, counts, _ = reorder(x, heads, tiling, real_seqlen, ["slots", "maximum", "minimum", "cosines"])
    results = {
        "reorder_x": (reorder_x, found["slots"]),
        "block_max": (block_max, found["maximum"]),
        "block_min": (block_min, found["minimum"]),
        "block_cos_sim": (block_cos_sim, mean_cosines(found["cosines"], counts)),
    }
    for name, (result, values) in results.items():
        if result.numel() != values.numel() or not result.is_contiguous():
            seen = f"shape {list(result.shape)} and strides {list(result.stride())}"
            raise ValueError(f"{name} has {seen}, expected {values.numel()} contiguous elements")
    for result, values in results.values():
        result.view(values.shape).copy_(values)
