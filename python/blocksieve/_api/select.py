"""select: a mask from q and k."""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve import _dispatch
from blocksieve._api.mask import BlockMask, public_mask
from blocksieve._arguments import scalars
from blocksieve._arguments.defaults import DEFAULT_DENSITY
from blocksieve._arguments.options import checked_options
from blocksieve._types.options import SelectOptions
from blocksieve.arrays import Array, WrapperError, is_cast_or_differentiated, is_traced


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
    *,
    sink: int | None = None,
    local: int = 0,
    dense_queries: int = 0,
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
        sink: every row keeps the blocks of the first so many keys, within its budget. 1 if `causal`, and else 0.
        local: with `causal`, every row keeps the blocks of so many keys before its first query, on top of a density.
        dense_queries: the rows of the last so many queries keep all that they see. With `causal`, those that stand past
            `key_lengths` do not count.

    Equal scores go to the lower index. With `causal`, the blocks on the diagonal are kept first.
    A block with a key that is not finite is always kept, and such a query is left out of its block's mean.
    """
    if density is not None and top_p is not None:
        raise ValueError(f"density is {density} and top_p is {top_p}, expected only one of them")
    if top_p is None:
        budget = DEFAULT_DENSITY if density is None else scalars.real(density, "density")
    else:
        budget = scalars.real(top_p, "top_p")
    selection = SelectOptions(
        budget,
        top_p is not None,
        scalars.flag(spread, "spread"),
        scalars.block_size(block),
        None if sink is None else scalars.reach(sink, "sink", ", or None"),
        scalars.reach(local, "local"),
        scalars.reach(dense_queries, "dense_queries"),
    )
    options = checked_options(None, causal, scale, key_lengths)
    if is_traced(type(q), type(k)):
        from blocksieve import _torch_ops

        return public_mask(_torch_ops.select(q, k, selection, options))
    try:
        if is_cast_or_differentiated(q, k):
            from blocksieve import _torch_ops

            q, k = _torch_ops.checked_autocast(q, "q"), _torch_ops.checked_autocast(k, "k")
        return public_mask(_dispatch.select(q, k, selection, options))
    except WrapperError as refusal:
        from blocksieve import _torch_ops

        return public_mask(_torch_ops.on_wrappers(refusal, _torch_ops.select, (q, k), selection, options))
