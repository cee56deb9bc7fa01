"""Single stages of sparse attention, for the package `spade`. include/blocksieve.h gives their meaning.

None is differentiable, follows autocast or can be traced. Plain PyTorch takes the torch tensors that native code
declines. `backend` forces one or the other, and only attention tells the native back ends apart.
"""

from __future__ import annotations

from collections.abc import Collection

from blocksieve import _dispatch
from blocksieve._abi import header
from blocksieve._api.mask import BlockMask, public_mask
from blocksieve._arguments import scalars
from blocksieve._arguments.options import checked_backend, checked_options
from blocksieve._types.options import Options
from blocksieve._types.shapes import bits_shape
from blocksieve.arrays import Array, wants_gradient

RESULTS = header.GATHER_RESULTS


def gather(
    tokens: Array, order: Array, block: int, wanted: Collection[str], backend: str | None = None
) -> dict[str, Array]:
    """Copies tokens into slots and summarises each block of slots. Gives the RESULTS that are `wanted`, by name."""
    block = scalars.integer(block, "block", 1, header.MAX_TOKENS)
    if not set(wanted) <= set(RESULTS):
        raise ValueError(f"wanted is {wanted!r}, expected some of {', '.join(RESULTS)}")
    _refuse_gradients(tokens=tokens)
    return _dispatch.gather(tokens, order, block, wanted, _on(backend))


def scatter(slots: Array, order: Array, tokens: Array, backend: str | None = None) -> None:
    """Copies each slot that is not empty back to its token, and writes no other."""
    _refuse_gradients(slots=slots, tokens=tokens)
    _dispatch.scatter(slots, order, tokens, _on(backend))


def rank(scores: Array, share: float | Array, by_top_p: bool = False, backend: str | None = None) -> BlockMask:
    """The best blocks of each row of float32 scores, as a mask of 64 x 64. `share` may be float32 [heads]."""
    share = share if scalars.is_array(share) else scalars.real(share, "share")
    return public_mask(_dispatch.rank(scores, share, scalars.flag(by_top_p, "by_top_p"), _on(backend)))


def attention(
    q: Array, k: Array, v: Array, mask: BlockMask | None, chunk_lengths: Array, backend: str | None = None
) -> Array:
    """blocksieve.attention, where only the first `chunk_lengths` of each 64 keys are seen."""
    _refuse_gradients(q=q, k=k, v=v)
    options = checked_options(mask, False, None, None, backend=backend)._replace(chunk_lengths=chunk_lengths)
    return _dispatch.attention(q, k, v, options, with_lse=False)[0]


def kept_blocks(mask: BlockMask) -> Array:
    """int64 [batch or 1, heads or 1]: how many blocks are on."""
    unit, (_, _, q_blocks, kv_blocks) = header.BLOCK_UNIT, mask.shape
    whole = BlockMask(mask._bits, kv_blocks, (unit, unit))
    return _dispatch.count_pairs(whole, unit * q_blocks, unit * kv_blocks, _on(None))[..., 0] // unit**2


def words_of(mask: BlockMask) -> Array:
    """Its own int32 words, not a copy. Bit b of a row's word w stands for key block 32 * w + b."""
    return mask._bits


def mask_of(words: Array, kv_blocks: int, block: tuple[int, int]) -> BlockMask:
    """The reverse. `words` is contiguous, has `words_shape`, and has no bit past a row's end."""
    return BlockMask(words, kv_blocks, block)


words_shape = bits_shape


def _on(backend: str | None) -> Options:
    return Options(backend=None if backend is None else checked_backend(backend))


def _refuse_gradients(**arrays: Array) -> None:
    for name, array in arrays.items():
        if wants_gradient(array):
            raise ValueError(f"{name} requires a gradient, which this stage does not give: call it under no_grad")
