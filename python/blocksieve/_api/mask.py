"""BlockMask: which blocks of the attention matrix are computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from blocksieve import _dispatch
from blocksieve._abi.header import BLOCK_UNIT
from blocksieve._arguments import scalars
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import Options
from blocksieve.arrays import Array, is_traced, kind_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BlockMask(MaskBits):
    """One bit per block, on the device of the array that it was made from. Immutable.

    Make one with `from_dense`, `from_indices` or `blocksieve.select`; none of them waits for the GPU.
    """

    @classmethod
    def from_dense(cls, blocks: Array, block: Sequence[int] = (128, 128)) -> BlockMask:
        """From bool [batch or 1, heads or 1, q_blocks, kv_blocks]. `block` is (queries, keys), multiples of 64."""
        block = scalars.block_size(block)
        if is_traced(type(blocks)):
            from blocksieve import _torch_ops

            return public_mask(_torch_ops.mask_from_dense(blocks, block))
        return public_mask(_dispatch.mask_from_dense(blocks, block))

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

            return public_mask(_torch_ops.mask_from_indices(indices, counts, kv_blocks, block))
        return public_mask(_dispatch.mask_from_indices(indices, counts, scalars.block_count(kv_blocks), block))

    def to_dense(self) -> Array:
        """A bool array of `shape`, of the kind and on the device that the mask was made from."""
        if is_traced(type(self._bits)):
            from blocksieve import _torch_ops

            return _torch_ops.mask_to_dense(self)
        return _dispatch.mask_to_dense(self)

    def density(self) -> float:
        """The share of blocks that are on. Waits for the GPU."""
        whole = MaskBits(self._bits, self._shape[3], (BLOCK_UNIT, BLOCK_UNIT))
        return kept_share(count_pairs(whole, BLOCK_UNIT * self._shape[2], BLOCK_UNIT * self._shape[3], Options()))

    def plot(self, batch: int = 0, head: int = 0, ax: Axes | None = None) -> Axes:
        """Draws one head's blocks, on a new figure unless `ax` is given. Needs matplotlib."""
        from blocksieve._api.plot import draw_blocks

        batch = scalars.integer(batch, "batch", 0, self._shape[0] - 1)
        head = scalars.integer(head, "head", 0, self._shape[1] - 1)
        words = kind_of(self._bits, "mask").to_numpy(self._bits)[batch : batch + 1, head : head + 1]
        return draw_blocks(BlockMask(words, self._shape[3], self._block).to_dense()[0, 0], self._block, ax)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self._shape}, block={self._block})"


def count_pairs(mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Array:
    """What `kept_share` takes, with no wait for the GPU. It obeys causal, and key_lengths as an array."""
    if is_traced(type(mask._bits)):
        from blocksieve import _torch_ops

        return _torch_ops.count_pairs(mask, q_tokens, kv_tokens, options)
    return _dispatch.count_pairs(mask, q_tokens, kv_tokens, options)


def kept_share(pairs: Array) -> float:
    """Of counts [..., 2] of the pairs that are kept, and of those that are visible. Waits for the GPU."""
    kept, visible = kind_of(pairs, "pairs").to_numpy(pairs).reshape(-1, 2).sum(0).tolist()
    return float(kept / max(visible, 1))


def public_mask(mask: MaskBits) -> BlockMask:
    """The same bits, not a copy."""
    return BlockMask(mask._bits, mask._shape[3], mask._block)
