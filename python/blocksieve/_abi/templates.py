"""Packed argument structs whose pointers can be replaced, which is much quicker than packing them anew."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Sequence

from blocksieve._abi.header import MASK, TENSOR, WINDOW

_POINTER = struct.calcsize("P")


def _offsets(*fields: tuple[int, str]) -> tuple[int, ...]:
    """Each field is (its size, its name). One that has a name starts with a pointer."""
    starts = itertools.accumulate((size for size, _ in fields), initial=0)
    return tuple(start for start, (_, name) in zip(starts, fields) if name)


def _tensors(*names: str) -> list[tuple[int, str]]:
    return [(TENSOR.size, name) for name in names]


def _numbers(layout: str) -> tuple[int, str]:
    return struct.calcsize(layout), ""


ATTENTION_POINTERS = _offsets(
    _numbers("N"),
    *_tensors("q", "k", "v", "out", "lse", "key_lengths"),
    (MASK.size, "mask"),
    _numbers("diiP"),  # The name of a back end never moves.
    _numbers(WINDOW.format),
    _numbers("iiqq"),
    *_tensors("head_sinks", "head_locals"),
    _numbers("2q"),
    *_tensors("cu_seqlens_q", "cu_seqlens_k"),
    _numbers("qqdd"),
    *_tensors("seed", "alibi_slopes"),
    _numbers("ii"),
    *_tensors("chunk_lengths"),
)
BACKWARD_POINTERS = _offsets(_numbers("N"), (_POINTER, "forward"), *_tensors("d_out", "d_lse", "dq", "dk", "dv"))
VIDEO_POINTERS = _offsets(_numbers("N"), *_tensors("q", "k", "v", "out", "key_lengths"))  # with no further arrays
FIRST_POINTER = (0,)  # of a blocksieve_tensor or a blocksieve_mask


class Template:
    """A struct, cut around those of its pointers that are not null. Threads may share it."""

    __slots__ = "_pack", "_pieces", "pointers"

    def __init__(self, packed: bytes, offsets: tuple[int, ...]) -> None:
        addresses = _cut(offsets, len(packed)).unpack(packed)[1::2]
        cut = _cut(tuple(itertools.compress(offsets, addresses)), len(packed))
        self._pack, self._pieces = cut.pack, list(cut.unpack(packed))
        self.pointers = len(self._pieces) // 2

    def filled(self, addresses: Sequence[int]) -> bytes:
        """The struct with these in the places of its pointers, in order."""
        pieces = self._pieces.copy()
        pieces[1::2] = addresses
        return self._pack(*pieces)


@functools.cache  # Few sets of pointers exist.
def _cut(offsets: tuple[int, ...], size: int) -> struct.Struct:
    """Bytes and pointers in turn."""
    starts = 0, *(offset + _POINTER for offset in offsets)
    return struct.Struct("P".join(f"{end - start}s" for start, end in zip(starts, (*offsets, size))))
