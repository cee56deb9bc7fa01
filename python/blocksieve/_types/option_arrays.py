"""Options, taken apart into their arrays and all the rest. Autograd saves the arrays itself, and a cache holds none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from blocksieve._types.mask import MaskBits
from blocksieve._types.options import SEED, DropoutOptions, Modifiers, Options, Packing, Streaming
from blocksieve.arrays import Array

Form = tuple[Any, ...]  # the fields of Options, with no array or list among them, so that it can be hashed

_TAKEN = "taken"  # stands where one was


def split(options: Options) -> tuple[Form, dict[str, Array]]:
    """The arrays, and the lists that are given for arrays, by their names in messages.

    They are in the order of blocksieve_attention_args.
    """
    mask: Any
    streaming: Any
    packing: Any
    modifiers: Any
    mask, causal, scale, lengths, backend, window, streaming, deterministic, packing, modifiers, chunks, in_8 = options
    if mask is lengths is streaming is packing is modifiers is chunks is None:
        return options, {}
    arrays: dict[str, Array] = {}
    if lengths is not None:
        arrays["key_lengths"], lengths = lengths, _TAKEN
    if mask is not None:
        arrays["mask"], mask = mask._bits, (mask._shape[3], mask._block)
    if streaming is not None:
        streaming = _take(streaming.sink, "sink", arrays), _take(streaming.local, "local", arrays), streaming.block
    if packing is not None:
        arrays["cu_seqlens_q"], arrays["cu_seqlens_k"], packing = packing[0], packing[1], packing[2:]
    if modifiers is not None:
        dropout, slopes, aligns = modifiers
        if dropout is not None:
            dropout = dropout.probability, _take(dropout.seed, SEED, arrays), dropout.factor
        if slopes is not None:
            arrays["alibi_slopes"], slopes = slopes, _TAKEN
        modifiers = dropout, slopes, aligns
    if chunks is not None:
        arrays["chunk_lengths"], chunks = chunks, _TAKEN
    form = mask, causal, scale, lengths, backend, window, streaming, deterministic, packing, modifiers, chunks, in_8
    return form, arrays


def join(form: Form, arrays: Iterable[Array]) -> Options:
    """The reverse of `split`."""
    if isinstance(form, Options):  # Nothing was taken.
        return form
    mask, causal, scale, lengths, backend, window, streaming, deterministic, packing, modifiers, chunks, in_8 = form
    rest = iter(arrays)
    if lengths is not None:
        lengths = next(rest)
    if mask is not None:
        mask = MaskBits(next(rest).contiguous(), *mask)  # A hook on saved tensors may give back any strides.
    if streaming is not None:
        streaming = Streaming(_put(streaming[0], rest), _put(streaming[1], rest), streaming[2])
    if packing is not None:
        packing = Packing(next(rest), next(rest), *packing)
    if modifiers is not None:
        dropout, slopes, aligns = modifiers
        if dropout is not None:
            dropout = DropoutOptions(dropout[0], _put(dropout[1], rest), dropout[2])
        modifiers = Modifiers(dropout, _put(slopes, rest), aligns)
    if chunks is not None:
        chunks = next(rest)
    return Options(
        mask, causal, scale, lengths, backend, window, streaming, deterministic, packing, modifiers, chunks, in_8
    )


def _take(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    if isinstance(value, int):
        return value
    arrays[name] = value
    return _TAKEN


def _put(value: Any, rest: Iterator[Array]) -> Any:
    return next(rest) if isinstance(value, str) else value
