"""video_attention: sparse self-attention over a grid of tokens, with no mask to make and no training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from blocksieve import _dispatch
from blocksieve._api.video_choice import public_choice
from blocksieve._arguments import scalars
from blocksieve._arguments.options import checked_options
from blocksieve._arguments.video import checked_exact, checked_grid, checked_share
from blocksieve._types.video import VideoOptions
from blocksieve.arrays import Array, WrapperError, is_cast_or_differentiated, is_traced


def video_attention(
    q: Array,
    k: Array,
    v: Array,
    grid: Sequence[int] | None = None,
    density: float | Sequence[float] | Array | None = None,
    grid_start: int = 0,
    key_lengths: Array | Sequence[int] | None = None,
    *,
    exact: Sequence[Sequence[int]] | None = None,
    top_p: float | Sequence[float] | Array | None = None,
    scale: float | None = None,
    tail: bool = True,
    return_choice: bool = False,
    precision: str = "full",
    backend: str | None = None,
    deterministic: bool = False,
) -> Any:
    """Approximates `attention(q, k, v)`: groups like tokens into blocks, and attends exactly only to the best ones.

    Args:
        q: [batch, heads, q_tokens, dim], with any strides: a torch tensor, a NumPy array or a CuPy array.
        k, v: [batch, kv_heads, kv_tokens, dim], of q's dtype and on its device. kv_heads divides heads. If there are
            more keys than queries, the queries are the last of them, as over a causal model's cache.
        grid: (frames, rows, columns) of the video's keys. Those before and after it attend, and are attended, exactly.
            None is every key from grid_start on.
        density: in (0, 1]: the share to keep of the blocks that hold no exact token. A number, or one for each head:
            a list, or a float32 array on q's device. With no budget it is 0.15, and 1 for fewer than 8,192 keys.
        grid_start: the grid's first key.
        exact: ranges (start, stop) of keys, such as text or audio, whose tokens attend, and are attended, exactly.
        top_p: in (0, 1], in the same forms: keeps the fewest blocks that hold this share of the estimated attention.
        tail: each skipped block enters the softmax as one pooled key and value. False drops it.
        return_choice: also return a VideoChoice.
        key_lengths, scale, precision, backend, deterministic: as in `attention`.

    Returns:
        out, of q's kind, dtype, layout and order of tokens; or (out, choice).
        out is differentiable with torch's autograd, to which the choice and its statistics are constants.
    """
    if density is not None and top_p is not None:
        raise ValueError(f"density is {density} and top_p is {top_p}, expected only one of them")
    if top_p is None:
        share = None if density is None else checked_share(density, "density")
    else:
        share = checked_share(top_p, "top_p")
    grid, grid_start = checked_grid(grid, grid_start)
    attention = checked_options(None, False, scale, key_lengths, precision, backend, deterministic=deterministic)
    options = VideoOptions(
        grid, grid_start, share, top_p is not None, scalars.flag(tail, "tail"), attention, checked_exact(exact)
    )
    return_choice = scalars.flag(return_choice, "return_choice")
    if is_traced(type(q), type(k), type(v)):
        from blocksieve import _torch_ops

        out, chosen = _torch_ops.video_attention(q, k, v, options)
    else:
        try:
            if is_cast_or_differentiated(q, k, v):
                from blocksieve import _torch_ops

                out, chosen = _torch_ops.eager_video_attention(q, k, v, options, return_choice)
            else:
                out, chosen = _dispatch.video_attention(q, k, v, options, return_choice)
        except WrapperError as refusal:
            from blocksieve import _torch_ops

            out, chosen = _torch_ops.on_wrappers(refusal, _torch_ops.video_attention, (q, k, v), options)
    if not return_choice:
        return out
    assert chosen is not None
    return out, public_choice(chosen, options, exact)
