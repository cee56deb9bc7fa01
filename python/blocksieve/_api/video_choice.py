"""VideoChoice: what a call of video_attention chose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from blocksieve._api.mask import BlockMask, count_pairs, kept_share, public_mask
from blocksieve._arguments.uploads import upload_lists
from blocksieve._types.options import Options
from blocksieve._types.video import ChoiceArrays, VideoOptions
from blocksieve.arrays import Array


@dataclass(frozen=True, eq=False)
class VideoChoice:
    """The orders in which tokens were cut into blocks, and the blocks that were attended exactly.

    Attributes:
        q_order: int32 [batch, heads, q_tokens], of q's kind and on its device: the query at each place.
        k_order: likewise, [batch, kv_heads, kv_tokens].
        probe: float32 [batch, kv_heads, dim]: the scaled mean query, whose softmax over a block's keys pools them.
        variances: float32 [batch, kv_heads, key blocks]: what each pooled key's score gains, besides its entropy.
        slope, reach: of q's dtype [batch, kv_heads, dim, dim], and float32 [batch, kv_heads]. With
            u = (scale * query - probe) @ slope, each pooled value gains reach * u / sqrt(1 + |u|^2).
        mask: [batch, heads, query blocks, key blocks] of 128 x 64 places.
        grid, grid_start, key_lengths, exact: those of the call.
    """

    q_order: Array
    k_order: Array
    probe: Array
    variances: Array
    slope: Array
    reach: Array
    mask: BlockMask
    grid: tuple[int, int, int] | None
    grid_start: int
    key_lengths: Array | Sequence[int] | None = None
    exact: Sequence[Sequence[int]] | None = None

    def density(self) -> float:
        """The share of the pairs of a query and a visible key that were computed exactly. Waits for the GPU."""
        return kept_share(chosen_pairs(self))


def public_choice(
    chosen: ChoiceArrays, options: VideoOptions, exact: Sequence[Sequence[int]] | None = None
) -> VideoChoice:
    """`exact` is as the caller wrote it."""
    arrays = chosen.q_order, chosen.k_order, chosen.probe, chosen.variances, chosen.slope, chosen.reach
    mask = public_mask(chosen.mask)
    return VideoChoice(*arrays, mask, options.grid, options.grid_start, options.attention.key_lengths, exact)


def chosen_pairs(choice: VideoChoice) -> Array:
    """What `kept_share` takes, with no wait for the GPU."""
    options = upload_lists(Options(key_lengths=choice.key_lengths), choice.k_order)
    return count_pairs(choice.mask, choice.q_order.shape[2], choice.k_order.shape[2], options)
