"""video_attention as attention under a mask, with the rest in plain PyTorch.

This is the forward pass of the back end `torch`, and the backward pass of every back end.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from blocksieve import _dispatch
from blocksieve._api.mask import BlockMask, mask_shape
from blocksieve._api.select import DEFAULT_DENSITY
from blocksieve._backends.native import validation
from blocksieve._backends.native.video import Chosen
from blocksieve._backends.torch.attention.problem import plain_arithmetic
from blocksieve._backends.torch.video.layout import lay_out
from blocksieve._backends.torch.video.moments import Moments, find_moments
from blocksieve._backends.torch.video.ordering import choose_orders, to_places, to_tokens
from blocksieve._backends.torch.video.pooling import Pooling
from blocksieve._backends.torch.video.tail import Tail
from blocksieve._backends.torch.video.voting import Ballot, choose_blocks
from blocksieve._types.options import TORCH, Options, upload_lists
from blocksieve._types.video import BLOCK, LEAST_SPARSE_KEYS, VideoOptions, upload_video_lists
from blocksieve.arrays.torch_memory import check_plain

if TYPE_CHECKING:
    from torch import Tensor


def forward(q: Tensor, k: Tensor, v: Tensor, options: VideoOptions) -> tuple[Tensor, Chosen]:
    validation.check_video(q, k, v, options)
    options = upload_video_lists(options, k)
    lengths, scale, kv_tokens = _lengths(options.attention), _scale(q, options.attention), k.shape[2]
    grid = range(
        options.grid_start, kv_tokens if options.grid is None else options.grid_start + math.prod(options.grid)
    )
    if options.share is None:
        options = options._replace(share=DEFAULT_DENSITY)
        grid = range(0) if kv_tokens < LEAST_SPARSE_KEYS else grid
    with plain_arithmetic(q.device):
        layouts = lay_out(q, k, grid, options.exact, lengths)
        orders = choose_orders(q, k, layouts, scale)
        queries, keys, values = to_places(q, orders.q_order), to_places(k, orders.k_order), to_places(v, orders.k_order)
        pooling = Pooling(keys, orders.probe, lengths)
        moments, spreads = find_moments(keys, values, pooling, orders.probe, orders.offsets, layouts)
        mask = BlockMask._empty(q, mask_shape(q, k, BLOCK), BLOCK)
        for sequence, head in itertools.product(range(q.shape[0]), range(q.shape[1]) if q.shape[2] else ()):
            at = sequence, head // (q.shape[1] // k.shape[1])
            own_keys, mean = orders.q_order[sequence, head] + (kv_tokens - q.shape[2]), orders.key_mean[at]
            ballot = Ballot(
                scale * queries[sequence, head].float(),
                k[at][own_keys] - mean,
                orders.k_order[at].argsort()[own_keys],
                pooling.keys[at] - mean,
                pooling.bias[at] + moments.variances[at],
                spreads[at],
            )
            share = options.share if options.head_shares is None else options.head_shares[head]
            mask._bits[sequence, head] = choose_blocks(ballot, layouts[sequence], share, options.by_top_p, options.tail)
        exact = options.attention._replace(mask=mask, backend=TORCH)
        out, lse = _dispatch.forward(queries, keys, values, exact, with_lse=options.tail)
        if options.tail:
            Tail(queries, pooling, moments, values, mask._bits, scale).merge_into(out, lse)
        return to_tokens(out, orders.q_order, q), Chosen(*orders[:3], *moments, mask)


def backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, chosen: Chosen, options: VideoOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward pass keeps only its choice, so the out and the lse of the kept blocks are computed again."""
    if q.numel() == 0:  # Then nothing was chosen.
        return q.clone(), k.clone().zero_(), v.clone().zero_()
    q_order, k_order, probe, *moments, mask = chosen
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
            tail = Tail(
                queries, Pooling(keys, probe, _lengths(exact)), Moments(*moments), values, mask._bits, _scale(q, exact)
            )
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
