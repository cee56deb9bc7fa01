"""video_attention as attention under a mask, with the rest in plain PyTorch.

This is the forward pass of the back end `torch`, and the backward pass of every back end.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from blocksieve import _dispatch, _stand_ins
from blocksieve._mask import BlockMask, mask_shape
from blocksieve._options import TORCH, Options, upload_lists
from blocksieve._video_calls import Chosen
from blocksieve._video_options import BLOCK, VideoOptions, upload_video_lists
from blocksieve.arrays.torch_memory import check_plain
from blocksieve.torch_backend.problem import plain_arithmetic
from blocksieve.torch_backend.video_blocks import choose_blocks, own_blocks
from blocksieve.torch_backend.video_order import choose_orders, to_places, to_tokens
from blocksieve.torch_backend.video_pooling import Pooling
from blocksieve.torch_backend.video_tail import Tail

if TYPE_CHECKING:
    from torch import Tensor


def forward(q: Tensor, k: Tensor, v: Tensor, options: VideoOptions) -> tuple[Tensor, Chosen]:
    _stand_ins.check_video(q, k, v, options)
    options = upload_video_lists(options, k)
    lengths, scale = _lengths(options.attention), _scale(q, options.attention)
    grid = range(options.grid_start, options.grid_start + math.prod(options.grid))
    with plain_arithmetic(q.device):
        q_order, k_order, probe = choose_orders(q, k, grid, lengths, scale)
        queries, keys, values = to_places(q, q_order), to_places(k, k_order), to_places(v, k_order)
        pooling, own = Pooling(keys, probe, lengths), own_blocks(q_order, k_order)
        bits = choose_blocks(queries, pooling, values, own, grid, scale, options.share, options.by_top_p)
        mask = BlockMask(bits, mask_shape(q, k, BLOCK)[3], BLOCK)
        exact = options.attention._replace(mask=mask, backend=TORCH)
        out, lse = _dispatch.forward(queries, keys, values, exact, with_lse=options.tail)
        if options.tail:
            Tail(queries, pooling, values, bits, scale).merge_into(out, lse)
        return to_tokens(out, q_order, q), Chosen(q_order, k_order, probe, mask)


def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, chosen: Chosen, options: VideoOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward pass keeps only its choice, so the out and the lse of the kept blocks are computed again."""
    q_order, k_order, probe, mask = chosen
    # torch reads these before any kernel is given them.
    read = {"q": q, "k": k, "v": v, "d_out": d_out, "q_order": q_order, "k_order": k_order, "probe": probe}
    for name, tensor in read.items():
        check_plain(tensor, name)
    exact = upload_lists(options.attention, k)._replace(mask=mask)
    if _dispatch.backends(q) == [TORCH]:  # The forward pass has given any warning.
        exact = exact._replace(backend=TORCH)
    with plain_arithmetic(q.device):
        queries, keys, values = to_places(q, q_order), to_places(k, k_order), to_places(v, k_order)
        d_out = to_places(d_out, q_order)
        out, lse = _dispatch.forward(queries, keys, values, exact, with_lse=True)
        if options.tail:
            tail = Tail(queries, Pooling(keys, probe, _lengths(exact)), values, mask._bits, _scale(q, exact))
            d_out, d_lse, *of_tail = tail.differentiate(out, lse, d_out)
            of_kept = _dispatch.backward(queries, keys, values, out, lse, d_out, d_lse, exact)
            dq, dk, dv = (gradient.add_(part) for gradient, part in zip(of_kept, of_tail))
        else:
            dq, dk, dv = _dispatch.backward(queries, keys, values, out, lse, d_out, None, exact)
        return to_tokens(dq, q_order, q), to_tokens(dk, k_order, k), to_tokens(dv, k_order, v)


def _lengths(options: Options) -> Tensor | None:
    return options.key_lengths  # type: ignore[return-value]  # no longer a list


def _scale(q: Tensor, options: Options) -> float:
    return q.shape[3] ** -0.5 if options.scale is None else options.scale
