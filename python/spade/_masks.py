"""Which blocks a group's heads attend to: the best by the user's scores, a sink, a band, and the text.

These are joined as words, with a bit for each block, which is an eighth of the work that bools would be.
"""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

import blocksieve as bs
from blocksieve._api import stages
from spade._blocking import Blocked, summary_of
from spade._groups import Group
from spade._tiling import CACHED_TABLES, Tiling

_CACHED_BANDS = 16


def choose_blocks(blocked: Blocked, group: Group, real_tokens: int) -> bs.BlockMask:
    """[1, the group's heads, query blocks, key blocks], in the blocks of its scheme."""
    (config, queries, keys), (inter, threshold, band) = group.scheme, group.budget
    shape = 1, len(group.heads), queries.tiling.blocks, keys.tiling.blocks
    real_rows, real_columns = queries.tiling.blocks_up_to(real_tokens), keys.tiling.blocks_up_to(real_tokens)
    fix = _fixed_words if isinstance(band, Tensor) else _cached_fixed_words
    fixed = fix(queries.tiling, keys.tiling, real_tokens, band, config.fixed_sink_width, blocked.q.device)
    words = None
    if inter is not None:
        # Text blocks with no real token do not compete.
        words = _best_words(_scores(blocked, group, shape)[..., :real_rows, :real_columns], inter)
    if words is None:
        words = fixed.new_zeros((*shape[:3], fixed.shape[3]))
    elif words.shape[2:] != fixed.shape[2:]:
        words = torch.nn.functional.pad(words, (0, fixed.shape[3] - words.shape[3], 0, shape[2] - real_rows))
    if threshold is not None:
        is_uniform = summary_of(blocked.q_summaries, "MeanSim", queries, group.heads).float() > threshold
        words.masked_fill_(is_uniform[..., None], 0)
    return stages.mask_of(words.bitwise_or_(fixed), shape[3], (queries.tiling.volume, keys.tiling.volume))


def band_blocks(blocks: Tensor, width: int | Tensor) -> Tensor:
    """What broadcasts to `blocks`."""
    rows, columns = blocks.shape[2:]
    return _band(rows, columns, width, blocks.device)


def sparsity(mask: bs.BlockMask) -> Tensor:
    """The share of blocks that are off, as a float32 on their device."""
    words = stages.words_of(mask)
    kept = _bit_counts(words.device).index_select(0, words.view(torch.uint8).flatten().int()).sum(dtype=torch.float32)
    return 1 - kept / math.prod(mask.shape)


def _band(rows: int, columns: int, width: int | Tensor, device: torch.device) -> Tensor:
    """A tensor is a width for each head; it has another centre, and no band at 0."""
    distances = _distances(rows, columns, isinstance(width, Tensor), device)
    if isinstance(width, Tensor):
        return distances <= width.masked_fill(width == 0, -1)[..., None, None]
    return distances <= min(max(width, -1), columns)


def _fixed_words(
    queries: Tiling, keys: Tiling, real_tokens: int, band: int | Tensor, sink: int, device: torch.device
) -> Tensor:
    """Of the blocks that are kept whatever their scores: [1, heads or 1, query blocks, words]."""
    real_rows, real_columns = queries.blocks_up_to(real_tokens), keys.blocks_up_to(real_tokens)
    shape = queries.blocks, keys.blocks
    blocks = _band(*shape, band, device).view(1, -1, *shape)
    blocks[..., : max(sink, 0)] = True
    if queries.text:
        blocks[:, :, queries.video_blocks : real_rows] = True
        blocks[..., keys.video_blocks : real_columns] = True
        blocks[..., real_columns:] = False
        blocks[:, :, real_rows:] = False
        blocks[:, :, real_rows:, 0] = True
    words: Tensor = stages.words_of(bs.BlockMask.from_dense(blocks))
    return words


_cached_fixed_words = lru_cache(CACHED_TABLES)(_fixed_words)


def _scores(blocked: Blocked, group: Group, shape: tuple[int, ...]) -> Tensor:
    config, queries, keys = group.scheme
    block_q, block_k = (
        {label: summary_of(summaries, name, side, group.heads) for label, name in side.summaries.items()}
        for summaries, side in ((blocked.q_summaries, queries), (blocked.k_summaries, keys))
    )
    scores = config.symbol_inter_estimator(block_q, block_k)
    if not isinstance(scores, Tensor):
        raise TypeError(f"symbol_inter_estimator returned {type(scores).__name__}, expected a torch tensor")
    if scores.shape != shape or scores.device != blocked.q.device:
        seen, wanted = f"{list(scores.shape)} on {scores.device}", f"{list(shape)} on {blocked.q.device}"
        raise ValueError(f"symbol_inter_estimator returned {seen}, expected {wanted}")
    return scores


def _best_words(scores: Tensor, budget: int | float | Tensor) -> Tensor | None:
    """Blocksieve takes a count as a share of the row, and keeps at least one block."""
    columns = scores.shape[3]
    words: Tensor | None = None
    if isinstance(budget, Tensor):
        ranked = stages.rank(scores.float(), (budget.float() / columns).clamp_(1 / columns, 1))
        words = stages.words_of(ranked).masked_fill_((budget <= 0)[:, None, None], 0)
    elif isinstance(budget, float):
        words = stages.words_of(stages.rank(scores.float(), budget, by_top_p=True))
    elif budget > 0:
        words = stages.words_of(stages.rank(scores.float(), min(budget / columns, 1)))
    return words


@lru_cache(_CACHED_BANDS)
def _distances(rows: int, columns: int, rounds: bool, device: torch.device) -> Tensor:
    """int32 [rows, columns]: from the diagonal, whose column in a row is rounded to the nearest or else down."""
    centres = (2 * columns * torch.arange(rows, device="cpu") + rows * rounds) // (2 * rows)
    return (torch.arange(columns, dtype=torch.int32, device="cpu") - centres.int()[:, None]).abs_().to(device)


@lru_cache(CACHED_TABLES)
def _bit_counts(device: torch.device) -> Tensor:
    """float32 [256]: of each byte."""
    return (torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1).sum(1, dtype=torch.float32)
