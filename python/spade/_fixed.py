"""The blocks that are kept, or left out, whatever their scores."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

import blocksieve as bs
from blocksieve._api import stages
from spade._groups import Group
from spade._places import CACHED_TABLES, Place
from spade._tiling import Tiling

Size = tuple[int, int]  # query blocks, key blocks

_CACHED_BANDS = 16


def kept_words(group: Group, real_tokens: int, size: Size, place: Place) -> Tensor:
    """Of the sink, the band and the text, in a mask of this size: [1, heads or 1, query blocks, words]."""
    (config, queries, keys), band = group.scheme, group.budget.band
    make = _kept_words if isinstance(band, Tensor) else _cached_kept_words
    return make(queries.tiling, keys.tiling, real_tokens, band, config.fixed_sink_width, size, place)


@lru_cache(CACHED_TABLES)
def corner_words(corner: Size, size: Size, place: Place) -> Tensor:
    """Of the first rows' first blocks, in a mask of this size: [1, 1, query blocks, words]."""
    return _words(torch.ones((1, 1, *corner), dtype=torch.bool, device=place.device), size)


def band_blocks(blocks: Tensor, width: int | Tensor) -> Tensor:
    """What broadcasts to `blocks`."""
    rows, columns = blocks.shape[2:]
    return _band(rows, columns, width, Place.current(blocks.device))


def _band(rows: int, columns: int, width: int | Tensor, place: Place) -> Tensor:
    """A tensor is a width for each head; it has another centre, and no band at 0."""
    distances = _distances(rows, columns, isinstance(width, Tensor), place)
    if isinstance(width, Tensor):
        return distances <= width.masked_fill(width == 0, -1)[..., None, None]
    return distances <= min(max(width, -1), columns)


def _kept_words(
    queries: Tiling, keys: Tiling, real_tokens: int, band: int | Tensor, sink: int, size: Size, place: Place
) -> Tensor:
    real_rows, real_columns = queries.blocks_up_to(real_tokens), keys.blocks_up_to(real_tokens)
    shape = queries.blocks, keys.blocks
    blocks = _band(*shape, band, place).view(1, -1, *shape)
    blocks[..., : max(sink, 0)] = True
    if queries.text:
        blocks[:, :, queries.video_blocks : real_rows] = True
        blocks[..., keys.video_blocks : real_columns] = True
        blocks[..., real_columns:] = False
        blocks[:, :, real_rows:] = False
        blocks[:, :, real_rows:, 0] = True
    return _words(blocks, size)


_cached_kept_words = lru_cache(CACHED_TABLES)(_kept_words)


def padded_words(words: Tensor, size: Size) -> Tensor:
    """In a mask of this size, whose further blocks are off."""
    _, _, rows, row_words = stages.words_shape((1, 1, *size))
    padding = 0, row_words - words.shape[3], 0, rows - words.shape[2]
    return torch.nn.functional.pad(words, padding) if any(padding) else words


def _words(blocks: Tensor, size: Size) -> Tensor:
    return padded_words(stages.words_of(bs.BlockMask.from_dense(blocks)), size)


@lru_cache(_CACHED_BANDS)
def _distances(rows: int, columns: int, rounds: bool, place: Place) -> Tensor:
    """int32 [rows, columns]: from the diagonal, whose column in a row is rounded to the nearest or else down."""
    centres = (2 * columns * torch.arange(rows, device="cpu") + rows * rounds) // (2 * rows)
    return (torch.arange(columns, dtype=torch.int32, device="cpu") - centres.int()[:, None]).abs_().to(place.device)
