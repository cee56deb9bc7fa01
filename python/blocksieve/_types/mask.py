"""A mask as it is stored. The public BlockMask derives from this, and adds the methods that compute."""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve._types.shapes import bits_shape
from blocksieve.arrays import Array, kind_of


class MaskBits:
    """One bit per block. `_bits` is for the package's own use, and has an underscore because BlockMask inherits it."""

    # No __slots__: torch 2.4 cannot trace the properties of a class that has them.

    def __init__(self, bits: Array, kv_blocks: int, block: tuple[int, int]) -> None:
        """Private: `bits` is contiguous int32 [batch or 1, heads or 1, q_blocks, ceil(kv_blocks / 32)]."""
        self._bits = bits
        shape = bits.shape
        self._shape = (shape[0], shape[1], shape[2], kv_blocks)
        self._block = block

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch or 1, heads or 1, q_blocks, kv_blocks)"""
        return self._shape

    @property
    def block(self) -> tuple[int, int]:
        """(queries, keys) in a block."""
        return self._block


def empty_mask(like: Array, shape: Sequence[int], block: tuple[int, int]) -> MaskBits:
    return MaskBits(kind_of(like, "mask").empty(like, bits_shape(shape), "int32"), shape[3], block)
