"""Which blocks a group's heads attend to: the best by the user's scores, a sink, a band, and the text."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from blocksieve import _stages
from spade._blocking import Blocked, summary_of
from spade._groups import Group

_CACHED_BANDS = 16
_LARGEST_BYTE = 255


def choose_blocks(blocked: Blocked, group: Group, real_tokens: int) -> Tensor:
    """bool [1, the group's heads, query blocks, key blocks], in the blocks of its scheme."""
    (config, queries, keys), (inter, threshold, band) = group.scheme, group.budget
    shape = 1, len(group.heads), queries.tiling.blocks, keys.tiling.blocks
    real_rows, real_columns = queries.tiling.blocks_up_to(real_tokens), keys.tiling.blocks_up_to(real_tokens)
    if inter is None:
        blocks = blocked.q.new_zeros(shape, dtype=torch.bool)
    else:
        # Text blocks with no real token do not compete.
        blocks = _best_blocks(_scores(blocked, group, shape)[..., :real_columns], inter)
        if real_columns < shape[3]:
            blocks = torch.nn.functional.pad(blocks, (0, shape[3] - real_columns))
    if threshold is not None:
        is_uniform = summary_of(blocked.q_summaries, "MeanSim", queries, group.heads).float() > threshold
        blocks &= ~is_uniform[..., None]
    blocks |= band_blocks(blocks, band)
    blocks[..., : max(config.fixed_sink_width, 0)] = True
    if queries.tiling.text:
        blocks[:, :, queries.tiling.video_blocks : real_rows] = True
        blocks[..., keys.tiling.video_blocks : real_columns] = True
        blocks[..., real_columns:] = False
        blocks[:, :, real_rows:] = False
        blocks[:, :, real_rows:, 0] = True
    return blocks


def band_blocks(blocks: Tensor, width: int | Tensor) -> Tensor:
    """What broadcasts to `blocks`. A tensor is a width for each head; it has another centre, and no band at 0."""
    rows, columns = blocks.shape[2:]
    distances = _distances(rows, columns, isinstance(width, Tensor), blocks.device)
    if isinstance(width, Tensor):
        return distances <= width.masked_fill(width == 0, -1)[..., None, None]
    return distances <= min(max(width, -1), columns)


def sparsity(blocks: Tensor) -> Tensor:
    """The share of blocks that are off, as a float32 on their device."""
    # Heads are added as bytes first, since a plain sum would copy the whole mask into int64.
    parts = torch.split(blocks.view(torch.uint8), _LARGEST_BYTE, 1)
    kept = torch.stack([part.sum(1, dtype=torch.uint8).sum() for part in parts]).sum()
    return 1 - kept.float() / blocks.numel()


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


def _best_blocks(scores: Tensor, budget: int | float | Tensor) -> Tensor:
    """Blocksieve takes a count as a share of the row, and keeps at least one block."""
    columns = scores.shape[3]
    blocks: Tensor
    if isinstance(budget, Tensor):
        blocks = _stages.rank(scores.float(), (budget.float() / columns).clamp_(1 / columns, 1)).to_dense()
        blocks &= (budget > 0)[:, None, None]
    elif isinstance(budget, float):
        blocks = _stages.rank(scores.float(), budget, by_top_p=True).to_dense()
    elif budget > 0:
        blocks = _stages.rank(scores.float(), min(budget / columns, 1)).to_dense()
    else:
        blocks = scores.new_zeros(scores.shape, dtype=torch.bool)
    return blocks


@lru_cache(_CACHED_BANDS)
def _distances(rows: int, columns: int, rounds: bool, device: torch.device) -> Tensor:
    """int32 [rows, columns]: from the diagonal, whose column in a row is rounded to the nearest or else down."""
    centres = (2 * columns * torch.arange(rows, device="cpu") + rows * rounds) // (2 * rows)
    return (torch.arange(columns, dtype=torch.int32, device="cpu") - centres.int()[:, None]).abs_().to(device)
