"""Everything about a call but q, k, v and their packing, in Blocksieve's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blocksieve as bs
from block_sparse_attn._checks import check_beside, check_shape, count, real

BLOCK = (128, 128)
BLOCK_UNIT = 64
NO_WINDOW = (-1, -1)


class Rules(NamedTuple):
    causal: bool
    window: tuple[int | None, int | None] | None
    scale: float | None
    deterministic: bool = False
    dropout: bs.Dropout | None = None
    blocks: Tensor | None = None  # bool [batch, heads, q_blocks, kv_blocks]
    block: tuple[int, int] = BLOCK
    streaming: bs.Streaming | None = None  # with a tensor [heads] for each range
    alibi_slopes: Tensor | None = None  # [batch or 1, heads]
    cache_lengths: Tensor | None = None


def causality_and_window(causal: bool, window_size: Sequence[int]) -> tuple[bool, tuple[int | None, int | None] | None]:
    """A negative side is unbounded. A window that is only causality counts as such, which moves streaming blocks."""
    if not hasattr(window_size, "__len__") or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}, expected a pair (left, right)")
    left = count(window_size[0], "window_size_left")
    right = 0 if causal else count(window_size[1], "window_size_right")
    if left < 0 and right <= 0:
        return bool(right == 0), None
    return bool(causal), (None if left < 0 else left, None if right < 0 else right)


def checked_scale(softmax_scale: float | None) -> float | None:
    return None if softmax_scale is None else real(softmax_scale, "scale")


def checked_block(m_block_dim: int, n_block_dim: int) -> tuple[int, int]:
    return _block_side(m_block_dim, "m_block_dim"), _block_side(n_block_dim, "n_block_dim")


def _block_side(value: int, name: str) -> int:
    side = count(value, name)
    if side <= 0 or side % BLOCK_UNIT:
        raise AssertionError(f"{name} is {side}, expected a positive multiple of {BLOCK_UNIT}")
    return side


def new_dropout(p_dropout: float, q: Tensor, randomness: torch.Generator | Tensor | None = None) -> bs.Dropout | None:
    """The interface keeps weights at a rate in steps of 1/256, yet scales them by the rate that was asked for.

    `randomness` is a seed, or the generator to draw one from.
    """
    p = real(p_dropout, "p_dropout")
    if not p < 1:
        raise ValueError(f"p_dropout is {p}, expected less than 1")
    if p <= 0:
        return None
    if isinstance(randomness, Tensor):
        seed = randomness
    else:  # Drawn here, because S_dmask and rng_state need it too.
        # The keyword, even as None, chooses another operator, which torch.compile may not know.
        drawing: dict[str, Any] = {} if randomness is None else {"generator": randomness}
        seed = torch.randint(1 << 62, (1,), device=q.device, **drawing)
    # The probability is 0 only where 1 - p rounds to 1, and there is then no factor to apply.
    return bs.Dropout(1 - (math.floor(255 * (1 - p)) + 1) / 256, seed, factor=1 / (1 - p))


def checked_slopes(alibi_slopes: Tensor | None, batch: int, q: Tensor) -> Tensor | None:
    if alibi_slopes is None:
        return None
    is_shared = isinstance(alibi_slopes, Tensor) and alibi_slopes.ndim == 1
    axes, shape = (("heads",), (q.shape[-2],)) if is_shared else (("batch", "heads"), (batch, q.shape[-2]))
    check_beside(alibi_slopes, "alibi_slopes", axes, q)
    check_shape(alibi_slopes, "alibi_slopes", shape, axes)
    if alibi_slopes.dtype != torch.float32:
        raise TypeError(f"alibi_slopes is {alibi_slopes.dtype}, expected torch.float32")
    return (alibi_slopes[None] if is_shared else alibi_slopes).detach()
