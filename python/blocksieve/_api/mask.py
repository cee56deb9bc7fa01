"""BlockMask: which blocks of the attention matrix are computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from blocksieve._abi import library as _native
from blocksieve._arguments import scalars
from blocksieve.arrays import Array, describe, is_traced, kind_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROW_AXES = ("batch or 1", "heads or 1", "q_blocks")
BLOCK_AXES = (*ROW_AXES, "kv_blocks")
LIST_AXES = (*ROW_AXES, "entries")


def bits_shape(mask_shape: Sequence[int]) -> tuple[int, ...]:
    return mask_shape[0], mask_shape[1], mask_shape[2], (mask_shape[3] + _native.WORD_BITS - 1) // _native.WORD_BITS


def mask_shape(q: Array, k: Array, block: Sequence[int]) -> tuple[int, int, int, int]:
    return q.shape[0], q.shape[1], (q.shape[2] + block[0] - 1) // block[0], (k.shape[2] + block[1] - 1) // block[1]


class BlockMask:
    """One bit per block, on the device of the array that it was made from. Immutable.

    Make one with `from_dense`, `from_indices` or `blocksieve.select`; none of them waits for the GPU.
    """

    # No __slots__: torch 2.4 cannot trace the properties of a class that has them.

    def __init__(self, bits: Array, kv_blocks: int, block: tuple[int, int]) -> None:
        """Private: `bits` is contiguous int32 [batch or 1, heads or 1, q_blocks, ceil(kv_blocks / 32)]."""
        self._bits = bits
        shape = bits.shape
        self._shape = (shape[0], shape[1], shape[2], kv_blocks)
        self._block = block

    @classmethod
    def from_dense(cls, blocks: Array, block: Sequence[int] = (128, 128)) -> BlockMask:
        """From bool [batch or 1, heads or 1, q_blocks, kv_blocks]. `block` is (queries, keys), multiples of 64."""
        block = scalars.block_size(block)
        if is_traced(type(blocks)):
            from blocksieve import _torch_ops

            return _torch_ops.mask_from_dense(blocks, block)
        kind = kind_of(blocks, "blocks")
        if kind.needs_torch(blocks):
            from blocksieve._backends.torch import backend as _fallback

            return _fallback.mask_from_dense(blocks, block)
        tensor = describe(blocks, "blocks", BLOCK_AXES)
        mask = cls._empty(blocks, blocks.shape, block)
        context, _ = kind.context(blocks)
        _native.check(_native.library.blocksieve_mask_from_dense(tensor, mask._describe(), context))
        return mask

    @classmethod
    def from_indices(
        cls, indices: Array, counts: Array, kv_blocks: int, block: Sequence[int] = (128, 128)
    ) -> BlockMask:
        """From integer lists: row (b, h, i) keeps the key blocks `indices[b, h, i, :counts[b, h, i]]`.

        They may come in any order and may repeat. What follows them in a list is not read.
        """
        block = scalars.block_size(block)
        if is_traced(type(indices), type(counts)):
            from blocksieve import _torch_ops

            return _torch_ops.mask_from_indices(indices, counts, kv_blocks, block)
        kv_blocks = scalars.block_count(kv_blocks)
        kind = kind_of(indices, "indices")
        if kind.needs_torch(indices):
            from blocksieve._backends.torch import backend as _fallback

            return _fallback.mask_from_indices(indices, counts, kv_blocks, block)
        lists = describe(indices, "indices", LIST_AXES), describe(counts, "counts", ROW_AXES)
        mask = cls._empty(indices, (*indices.shape[:3], kv_blocks), block)
        context, _ = kind.context(indices)
        _native.check(_native.library.blocksieve_mask_from_indices(*lists, mask._describe(), context))
        return mask

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch or 1, heads or 1, q_blocks, kv_blocks)"""
        return self._shape

    @property
    def block(self) -> tuple[int, int]:
        """(queries, keys) in a block."""
        return self._block

    def to_dense(self) -> Array:
        """A bool array of `shape`, of the kind and on the device that the mask was made from."""
        if is_traced(type(self._bits)):
            from blocksieve import _torch_ops

            return _torch_ops.mask_to_dense(self)
        kind = kind_of(self._bits, "mask")
        if kind.needs_torch(self._bits):
            from blocksieve._backends import torch as torch_backend

            return torch_backend.unpack_blocks(self._bits, self._shape[3])
        described = self._describe()
        blocks = kind.empty(self._bits, self._shape, "bool")
        tensor, (context, _) = kind.describe_new(blocks), kind.context(blocks)
        _native.check(_native.library.blocksieve_mask_to_dense(described, tensor, context))
        return blocks

    def density(self) -> float:
        """The share of blocks that are on. Waits for the GPU."""
        words = kind_of(self._bits, "mask").to_numpy(self._bits)
        planes = (words[at].view(np.uint8) for at in np.ndindex(*self._shape[:2]))
        return sum(int(np.count_nonzero(np.unpackbits(plane))) for plane in planes) / max(math.prod(self._shape), 1)

    def plot(self, batch: int = 0, head: int = 0, ax: Axes | None = None) -> Axes:
        """Draws one head's blocks, on a new figure unless `ax` is given. Needs the extra `blocksieve[plot]`."""
        from blocksieve._api.plot import draw_blocks

        batch = scalars.integer(batch, "batch", 0, self._shape[0] - 1)
        head = scalars.integer(head, "head", 0, self._shape[1] - 1)
        words = kind_of(self._bits, "mask").to_numpy(self._bits)[batch : batch + 1, head : head + 1]
        return draw_blocks(BlockMask(words, self._shape[3], self._block).to_dense()[0, 0], self._block, ax)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self._shape}, block={self._block})"

    @classmethod
    def _empty(cls, like: Array, shape: Sequence[int], block: tuple[int, int]) -> BlockMask:
        return cls(kind_of(like, "mask").empty(like, bits_shape(shape), "int32"), shape[3], block)

    def _describe(self) -> bytes:
        address, device = kind_of(self._bits, "mask").locate(self._bits)
        (batch, heads, q_blocks, kv_blocks), (queries, keys) = self._shape, self._block  # quicker than splicing them
        return _native.MASK.pack(address, device, 0, batch, heads, q_blocks, kv_blocks, queries, keys)
