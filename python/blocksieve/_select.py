"""select: a mask from q and k."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from blocksieve import _arguments, _native
from blocksieve._arguments import KV_AXES, Q_AXES
from blocksieve._mask import BlockMask
from blocksieve.arrays import Array, describe, is_traced, kind_of

DEFAULT_DENSITY = 0.15


def select(
    q: Array,
    k: Array,
    density: float | None = None,
    block: Sequence[int] = (128, 64),
    causal: bool = False,
    scale: float | None = None,
    key_lengths: Array | Sequence[int] | None = None,
    top_p: float | None = None,
    spread: bool = True,
) -> BlockMask:
    """Chooses the blocks that matter, by the product of each block's mean query and mean key. Waits for no GPU.

    Args:
        q, k, causal, scale, key_lengths: as in `attention`.
        density: in (0, 1]: each row keeps this share of the blocks that it can see, rounded, and at least one.
            0.15 unless `top_p` is given.
        block: (queries, keys), multiples of 64.
        top_p: in (0, 1]: each row keeps the fewest blocks that hold this share of its estimated attention.
        spread: where a row's attention is diffuse, spread its density evenly over the blocks that do not stand out,
            since the best ones alone are then a biased sample. False keeps the best ones alone, as `top_p` does.

    Equal scores go to the lower index. With `causal`, the blocks on the diagonal are kept first.
    """
    if density is not None and top_p is not None:
        raise ValueError(f"density is {density} and top_p is {top_p}, expected only one of them")
    if top_p is None:
        budget = DEFAULT_DENSITY if density is None else _arguments.real(density, "density")
    else:
        budget = _arguments.real(top_p, "top_p")
    block = _arguments.block_size(block)
    spread = _arguments.flag(spread, "spread")
    if is_traced(type(q), type(k)):
        from blocksieve import _torch_ops

        return _torch_ops.select(q, k, budget, top_p is not None, spread, block, causal, scale, key_lengths)
    inputs = describe(q, "q", Q_AXES), describe(k, "k", KV_AXES)
    _arguments.check_tokens(q, "q")
    _arguments.check_tokens(k, "k")
    kind = kind_of(q, "q")
    lengths, _held_lengths = _arguments.key_lengths_field(key_lengths, kind, k)
    mask = BlockMask._empty(q, mask_shape(q, k, block), block)
    args = _native.SELECT_ARGS.pack(
        _native.SELECT_ARGS.size,
        *inputs,
        lengths,
        mask._describe(),
        *_arguments.scale_fields(scale),
        _arguments.flag(causal, "causal"),
        budget,
        top_p is not None,
        not spread,
    )
    workspace_bytes = ctypes.c_size_t()
    _native.check(_native.library.blocksieve_select_query(args, workspace_bytes))
    context, _held_workspace = kind.context(q, workspace_bytes.value)
    _native.check(_native.library.blocksieve_select(args, context))
    return mask


def mask_shape(q: Array, k: Array, block: Sequence[int]) -> tuple[int, int, int, int]:
    return q.shape[0], q.shape[1], (q.shape[2] + block[0] - 1) // block[0], (k.shape[2] + block[1] - 1) // block[1]
