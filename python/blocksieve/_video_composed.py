"""video_attention as attention under a mask, with the rest in plain PyTorch.

This is the forward pass of the back end `torch`, and the backward pass of every back end.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from blocksieve import _dispatch, _stand_ins
from blocksieve._mask import BlockMask, mask_shape
from blocksieve._options import TORCH, Options
from blocksieve._video_calls import Chosen
from blocksieve._video_options import BLOCK, VideoOptions, upload_video_lists
from blocksieve.torch_backend.problem import plain_arithmetic
from blocksieve.torch_backend.video_blocks import choose_blocks
from blocksieve.torch_backend.video_order import choose_orders, to_places, to_tokens
from blocksieve.torch_backend.video_tail import Tail

if TYPE_CHECKING:
    from torch import Tensor


def forward(q: Tensor, k: Tensor, v: Tensor, options: VideoOptions) -> tuple[Tensor, Chosen]:
    _stand_ins.check_video(q, k, v, options)
    options = upload_video_lists(options, k)
    with plain_arithmetic(q.device):
        chosen = _choose(q, k, options)
        exact = options.attention._replace(mask=chosen.mask, backend=TORCH)
        ordered = _ordered(q, k, v, chosen)
        out, lse = _dispatch.forward(*ordered, exact, with_lse=options.tail)
        if options.tail:
            _tail(*ordered, chosen.mask, exact).merge_into(out, lse)
        return to_tokens(out, chosen.q_order, q), chosen


def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, chosen: Chosen, options: VideoOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward pass keeps only its choice, so the out and the lse of the kept blocks are computed again."""
    exact = upload_video_lists(options, k).attention._replace(mask=chosen.mask)
    if _dispatch.backends(q) == [TORCH]:  # The forward pass has given any warning.
        exact = exact._replace(backend=TORCH)
    with plain_arithmetic(q.device):
        ordered, d_out = _ordered(q, k, v, chosen), to_places(d_out, chosen.q_order)
        out, lse = _dispatch.forward(*ordered, exact, with_lse=True)
        if options.tail:
            tail = _tail(*ordered, chosen.mask, exact).differentiate(out, lse, d_out)
            dq, dk, dv = _dispatch.backward(*ordered, out, lse, tail.d_out, tail.d_lse, exact)
            tail.add_to(dq, dk, dv)
        else:
            dq, dk, dv = _dispatch.backward(*ordered, out, lse, d_out, None, exact)
        return to_tokens(dq, chosen.q_order, q), to_tokens(dk, chosen.k_order, k), to_tokens(dv, chosen.k_order, v)


def _choose(q: Tensor, k: Tensor, options: VideoOptions) -> Chosen:
    lengths, scale = _lengths(options.attention), _scale(q, options.attention)
    grid = range(options.grid_start, options.grid_start + math.prod(options.grid))
    q_order, k_order = choose_orders(q, k, grid, lengths)
    ordered = to_places(q, q_order), to_places(k, k_order)
    bits = choose_blocks(*ordered, grid, lengths, scale, options.share, options.by_top_p)
    return Chosen(q_order, k_order, BlockMask(bits, mask_shape(q, k, BLOCK)[3], BLOCK))


def _ordered(q: Tensor, k: Tensor, v: Tensor, chosen: Chosen) -> tuple[Tensor, Tensor, Tensor]:
    return to_places(q, chosen.q_order), to_places(k, chosen.k_order), to_places(v, chosen.k_order)


def _tail(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, options: Options) -> Tail:
    return Tail(q, k, v, mask._bits, _lengths(options), _scale(q, options))


def _lengths(options: Options) -> Tensor | None:
    return options.key_lengths  # type: ignore[return-value]  # no longer a list


def _scale(q: Tensor, options: Options) -> float:
    return q.shape[3] ** -0.5 if options.scale is None else options.scale
