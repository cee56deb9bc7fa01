from spade.core.lower.utils.utils import ceil_div, ceilDiv, get_num_blocks, getNumBlocks

__all__ = ["ceilDiv", "ceil_div", "getNumBlocks", "get_num_blocks"]
