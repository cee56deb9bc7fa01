"""Everything about a call but q, k and v, in the one form that the native code, the operators and PyTorch are given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import numpy as np

from blocksieve._abi import library as _native
from blocksieve._api.dropout import SEED, Dropout, Modifiers
from blocksieve._api.mask import BlockMask
from blocksieve._arguments import scalars
from blocksieve._arguments.scalars import is_array
from blocksieve.arrays import Array, is_flex_mask, kind_of, type_text

TORCH = "torch"  # the back end that is not native
PRECISIONS = "full", "8bit"


@dataclass(frozen=True)
class Streaming:
    """Each head sees only the first `sink` keys and the latest `local`, which include the query's own position.

    Attributes:
        sink, local: an integer, or one for each query head: a list, or an integer array on q's device.
        block: None counts tokens. (queries, keys), multiples of 64, counts key blocks of that size.
    """

    sink: int | Sequence[int] | Array
    local: int | Sequence[int] | Array
    block: Sequence[int] | None = None


class Packing(NamedTuple):
    cu_seqlens_q: Array
    cu_seqlens_k: Array
    max_seqlen_q: int
    max_seqlen_k: int


class Choice(NamedTuple):
    """How `select` chooses."""

    budget: float
    by_top_p: bool
    spread: bool
    block: tuple[int, int]
    sink: int | None
    local: int
    dense_queries: int


class Options(NamedTuple):
    """Python values here have been checked. Arrays, and whatever depends on q and k, are left to the core."""

    mask: BlockMask | None = None
    causal: bool = False
    scale: float | None = None
    key_lengths: Array | Sequence[int] | None = None
    backend: str | None = None
    window: tuple[int | None, int | None] | None = None
    streaming: Streaming | None = None
    deterministic: bool = False
    packing: Packing | None = None
    modifiers: Modifiers | None = None
    chunk_lengths: Array | None = None  # given by _stages.attention alone, so no operator carries it
    eight_bit: bool = False


def checked_options(
    mask: object,
    causal: bool,
    scale: float | None,
    key_lengths: Array | Sequence[int] | None,
    precision: str = "full",
    backend: str | None = None,
    window: Sequence[int | None] | None = None,
    streaming: Streaming | None = None,
    deterministic: bool = False,
    packing: Packing | None = None,
    modifiers: Modifiers | None = None,
) -> Options:
    """The last two are checked already. They come in here because torch 2.6 cannot trace `_replace`."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}, expected 'full' or '8bit'")
    if mask is not None and not isinstance(mask, BlockMask):
        raise _not_a_mask(mask)
    return Options(
        mask,
        causal is not False and scalars.flag(causal, "causal"),
        None if scale is None else scalars.real(scale, "scale"),
        key_lengths,
        None if backend is None else checked_backend(backend),
        None if window is None else _checked_window(window),
        None if streaming is None else _checked_streaming(streaming),
        deterministic is not False and scalars.flag(deterministic, "deterministic"),
        packing,
        modifiers,
        None,
        precision == "8bit",
    )


def _not_a_mask(value: object) -> TypeError:
    if is_flex_mask(type(value)):
        return TypeError("mask is a FlexAttention BlockMask, expected blocksieve's own: only `attention` takes both")
    return TypeError(
        f"mask is {type_text(type(value))}, expected a BlockMask of blocksieve, or None."
        " It holds one flag for each whole block, and none for single tokens"
    )


_BACKENDS = (*_native.BACKENDS, TORCH)


def checked_backend(backend: object) -> str:
    if not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}, expected a name or None")
    if backend not in _BACKENDS:
        raise ValueError(f"backend is {backend!r}, expected one of this build's: {', '.join(_BACKENDS)}")
    return backend


def _checked_window(window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}, expected a pair (left, right) or None")
    left, right = (
        None if side is None else scalars.reach(side, f"the {name} side of window", ", or None for no bound")
        for side, name in zip(window, ("left", "right"))
    )
    return left, right


def _checked_streaming(streaming: object) -> Streaming:
    if not isinstance(streaming, Streaming):
        raise TypeError(f"streaming is {type_text(type(streaming))}, expected a Streaming or None")
    block = None if streaming.block is None else scalars.block_size(streaming.block, "the block of streaming")
    return Streaming(_checked_range(streaming.sink, "sink"), _checked_range(streaming.local, "local"), block)


def _checked_range(value: Any, name: str) -> Any:
    if isinstance(value, (list, tuple)):
        return [scalars.reach(entry, f"{name}[{head}]") for head, entry in enumerate(value)]
    return value if is_array(value) else scalars.reach(value, name, ", or one for each head")


def map_arrays(options: Options, convert: Callable[[Array, str], Array]) -> Options:
    """The options, with each array replaced by `convert(array, its name)`. Lists and numbers stay."""

    def mapped(value: Any, name: str) -> Any:
        return value if value is None or isinstance(value, (list, tuple)) else convert(value, name)

    def mapped_unless_number(value: Any, name: str) -> Any:
        return convert(value, name) if is_array(value) else value

    mask, streaming, packing = options.mask, options.streaming, options.packing
    if mask is not None:
        mask = BlockMask(convert(mask._bits, "mask"), mask.shape[3], mask.block)
    if streaming is not None:
        sink, local = mapped_unless_number(streaming.sink, "sink"), mapped_unless_number(streaming.local, "local")
        streaming = Streaming(sink, local, streaming.block)
    if packing is not None:
        starts = convert(packing.cu_seqlens_q, "cu_seqlens_q"), convert(packing.cu_seqlens_k, "cu_seqlens_k")
        packing = Packing(*starts, packing.max_seqlen_q, packing.max_seqlen_k)
    if options.modifiers is not None:
        dropout, slopes, aligns = options.modifiers
        if dropout is not None:
            dropout = Dropout(dropout.probability, mapped_unless_number(dropout.seed, SEED), dropout.factor)
        options = options._replace(modifiers=Modifiers(dropout, mapped(slopes, "alibi_slopes"), aligns))
    if options.chunk_lengths is not None:
        options = options._replace(chunk_lengths=convert(options.chunk_lengths, "chunk_lengths"))
    lengths = mapped(options.key_lengths, "key_lengths")
    return options._replace(mask=mask, key_lengths=lengths, streaming=streaming, packing=packing)


def upload_lists(options: Options, k: Array) -> Options:
    """The options, with each list, and a seed that is a number, as an array on k's device."""
    lengths, streaming, modifiers = options.key_lengths, options.streaming, options.modifiers
    if modifiers is not None and (dropout := modifiers.dropout) is not None and isinstance(dropout.seed, int):
        dropout = Dropout(dropout.probability, kind_of(k, "k").given_seed(k, dropout.seed), dropout.factor)
        options = options._replace(modifiers=modifiers._replace(dropout=dropout))
    if isinstance(lengths, (list, tuple)):
        options = options._replace(key_lengths=_upload(scalars.length_list(lengths, k), "key_lengths", k))
    if streaming is not None:
        ranges = _upload(streaming.sink, "sink", k), _upload(streaming.local, "local", k)
        options = options._replace(streaming=Streaming(*ranges, streaming.block))
    return options


def _upload(value: Any, name: str, like: Array) -> Any:
    if not isinstance(value, list):
        return value
    kind = kind_of(like, "k")
    if kind.is_capturing(like):  # A replay would copy from host memory that is long gone.
        raise ValueError(f"{name} is a list, expected an array on the GPU while a CUDA graph is captured")
    return kind.from_numpy(like, np.array(value, np.int64))
