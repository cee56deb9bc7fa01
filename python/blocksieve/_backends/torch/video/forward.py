"""video_attention as attention under a mask, between the stages that choose the mask and add the tail."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._backends.torch.attention.forward_pass import forward
from blocksieve._backends.torch.attention.rules import rules_of
from blocksieve._backends.torch.common.arithmetic import plain_arithmetic
from blocksieve._backends.torch.video.layout import lay_out
from blocksieve._backends.torch.video.moments import find_moments
from blocksieve._backends.torch.video.ordering import choose_orders, to_places, to_tokens
from blocksieve._backends.torch.video.pooling import Pooling
from blocksieve._backends.torch.video.tail import Tail
from blocksieve._backends.torch.video.voting import Ballot, choose_blocks
from blocksieve._types.mask import empty_mask
from blocksieve._types.shapes import mask_shape
from blocksieve._types.tuning import Tuning
from blocksieve._types.video import ChoiceArrays, VideoOptions


def video_forward(
    q: Tensor, k: Tensor, v: Tensor, options: VideoOptions, tuning: Tuning
) -> tuple[Tensor, ChoiceArrays]:
    """From options whose lists have been uploaded."""
    rules = rules_of(options.attention, q)
    lengths, scale, kv_tokens = rules.key_lengths, rules.scale, k.shape[2]
    grid = range(
        options.grid_start, kv_tokens if options.grid is None else options.grid_start + math.prod(options.grid)
    )
    if options.share is None:
        options = options._replace(share=tuning.default_density)
        grid = range(0) if kv_tokens < tuning.least_sparse_keys else grid
    with plain_arithmetic(q.device):
        layouts = lay_out(q, k, grid, options.exact, lengths)
        orders = choose_orders(q, k, layouts, scale, tuning)
        queries, keys, values = to_places(q, orders.q_order), to_places(k, orders.k_order), to_places(v, orders.k_order)
        pooling = Pooling(keys, orders.probe, lengths)
        moments, spreads = find_moments(keys, values, pooling, orders.probe, orders.offsets, layouts, tuning)
        mask = empty_mask(q, mask_shape(q, k, VIDEO_BLOCK), VIDEO_BLOCK)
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
            mask._bits[sequence, head] = choose_blocks(
                ballot, layouts[sequence], share, options.by_top_p, options.tail, tuning
            )
        exact = replace(rules, bits=mask._bits, kv_blocks=mask.shape[3], block=mask.block)
        out, lse = forward(queries, keys, values, exact, wants_lse=options.tail)
        if lse is not None:
            Tail(queries, pooling, moments, values, mask._bits, scale).merge_into(out, lse)
        # This back end's backward pass finds the lse and the tail's shares again.
        unread = (q.new_zeros(q.shape[:3], dtype=torch.float32) for _ in range(2))
        arrays = *orders[:3], *moments, *unread
        return to_tokens(out, orders.q_order, q), ChoiceArrays._make([*arrays, mask])
