"""The options of attention and of select, checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from blocksieve._abi import library
from blocksieve._arguments import scalars
from blocksieve._arguments.scalars import is_array
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import HOST_PRECISIONS, PRECISIONS, TORCH, Modifiers, Options, Packing, Streaming
from blocksieve.arrays import Array, is_flex_mask, type_text

_DENSE, _CAUSAL = Options(), Options(causal=True)  # the commonest, whose making would show in a short call's time


def checked_options(
    mask: object = None,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: Array | Sequence[int] | None = None,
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
    if mask is not None and not isinstance(mask, MaskBits):
        raise _not_a_mask(mask)
    causal = causal is True or (causal is not False and scalars.flag(causal, "causal"))
    if (
        (mask is None and scale is None and key_lengths is None and backend is None and window is None)
        and (streaming is None and packing is None and modifiers is None)
        and (deterministic is False and precision == "full")
    ):
        return _CAUSAL if causal else _DENSE
    return Options(
        mask,
        causal,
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


def checked_host_precision(precision: str) -> str:
    if precision not in HOST_PRECISIONS:
        raise ValueError(f"precision is {precision!r}, expected 'full', '8bit' or 'auto'")
    return precision


def _not_a_mask(value: object) -> TypeError:
    if is_flex_mask(type(value)):
        return TypeError("mask is a FlexAttention BlockMask, expected blocksieve's own: only `attention` takes both")
    return TypeError(
        f"mask is {type_text(type(value))}, expected a BlockMask of blocksieve, or None."
        " It holds one flag for each whole block, and none for single tokens"
    )


_BACKENDS = (*library.BACKENDS, TORCH)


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
