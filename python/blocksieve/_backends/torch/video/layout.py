"""Which of a video's tokens may be moved and skipped, by the rules of src/video/stages/layout.hpp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._abi.header import VIDEO_BLOCK


class Places(NamedTuple):
    """One side of one sequence."""

    tokens: Tensor  # int64: the token at each place, before the ordering
    free: range  # the places of the tokens that may be skipped
    moving: range  # those of them that are no padding


class Layout(NamedTuple):
    """Of one sequence."""

    queries: Places
    keys: Places
    length: int

    @property
    def rivals(self) -> slice:
        """The blocks of keys that may be skipped."""
        first, end = -(-self.keys.free.start // VIDEO_BLOCK[1]), self.keys.free.stop // VIDEO_BLOCK[1]
        return slice(first, end) if first < end else slice(0, 0)


def lay_out(q: Tensor, k: Tensor, grid: range, exact: Sequence[int], key_lengths: Tensor | None) -> list[Layout]:
    """`exact` has the starts and stops in turn. Waits for the lengths."""
    q_tokens, kv_tokens = q.shape[2], k.shape[2]
    is_free = torch.ones(kv_tokens, dtype=torch.bool, device="cpu")
    for start, stop in zip(exact[::2], exact[1::2]):
        is_free[start:stop] = False

    def places(shift: int, end: int, present_end: int) -> Places:
        first = max(grid.start - shift, 0)
        end = max(min(grid.stop - shift, end), first)
        of_grid = is_free[first + shift : end + shift]
        tokens = torch.arange(kv_tokens - shift, device="cpu")
        tokens[first:end] = first + of_grid.byte().argsort(stable=True)
        free = range(end - int(of_grid.sum()), end)
        return Places(tokens.to(q.device), free, free[: int(of_grid[: max(present_end - first, 0)].sum())])

    lengths = [kv_tokens] * q.shape[0] if key_lengths is None else key_lengths.clamp(0, kv_tokens).tolist()
    shift = kv_tokens - q_tokens
    return [
        Layout(places(shift, q_tokens, q_tokens if shift else length), places(0, length, length), length)
        for length in lengths
    ]
