"""Counting blocks, under both of SPADE's spellings."""

from spade._tiling import block_counts, ceil_div

__all__ = ["ceilDiv", "ceil_div", "getNumBlocks", "get_num_blocks"]

ceilDiv = ceil_div
getNumBlocks = get_num_blocks = block_counts
