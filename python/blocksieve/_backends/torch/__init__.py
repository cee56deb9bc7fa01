"""The back end `torch`: block-sparse attention in plain PyTorch, for devices that the native code does not serve.

Queries are cut into tiles and keys into chunks (tiling). Each tile's chunks are listed (walk), tiles with lists of
like length form a batch (batch), and a batch's gathered chunks are a small dense problem (fused, formula).
"""

from blocksieve._backends.torch.attention.backward_pass import backward
from blocksieve._backends.torch.attention.forward_pass import forward
from blocksieve._backends.torch.attention.rules import Rules
from blocksieve._backends.torch.common.bits import pack_blocks, pack_indices, unpack_blocks
from blocksieve._backends.torch.select.selection import select

__all__ = ["Rules", "backward", "forward", "pack_blocks", "pack_indices", "select", "unpack_blocks"]
