"""Runs an operation on the back end that can. `_choose` is the one place that decides, and that warns.

Native code comes first. A call that it declines in 8 bits is made again in full precision. The back end `torch` takes
the torch tensors that are still declined, once the core has validated them.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection
from typing import Callable, TypeVar

from blocksieve._abi.errors import UnsupportedError
from blocksieve._arguments.defaults import TUNING
from blocksieve._backends.interface import Backend
from blocksieve._backends.native import support
from blocksieve._backends.native.backend import NativeBackend
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import TORCH, Options, SelectOptions
from blocksieve._types.video import ChoiceArrays, VideoOptions
from blocksieve.arrays import Array, is_tensor, kind_of, type_text

_Options = TypeVar("_Options", Options, VideoOptions)
_Result = TypeVar("_Result")

_NATIVE: Backend = NativeBackend()
_ANY_BACKEND = Options()
_warned: set[str] = set()


def _choose(
    run: Callable[[Backend, _Options], _Result], first: Array, options: _Options, warns: bool = False
) -> _Result:
    """`first` is the call's first array.

    Only forward passes warn of the back end `torch`. Whatever else is declined serves such a pass, and would repeat its
    warning in other words.
    """
    reason = None
    if options.backend != TORCH:
        try:
            return run(_NATIVE, options)
        except UnsupportedError as refusal:
            if not (options.eight_bit or (options.backend is None and is_tensor(first))):
                raise
            reason = _reason(refusal, options.eight_bit)
    if options.eight_bit:
        result = _choose(run, first, options.in_full_precision(), warns)
        warn_of_full_precision(reason or "the back end 'torch' has no 8-bit kernel")
        return result
    if not is_tensor(first):
        objection = f"q is {type_text(type(first))}, expected a torch tensor"
        raise UnsupportedError(f"no back end can run this ({TORCH}: {objection})", {TORCH: objection})
    validator, backend = _torch_backend()
    run(validator, options)
    result = run(backend, options)
    if warns and reason is not None:
        warn_once(f"blocksieve is using its slower back end 'torch' because {reason}; backend='torch' silences this")
    return result


@functools.cache
def _torch_backend() -> tuple[Backend, Backend]:
    """Its validator, and itself. Both import torch."""
    from blocksieve._backends.native.validation import Validator
    from blocksieve._backends.torch.backend import TorchBackend

    return Validator(), TorchBackend(TUNING)


def _reason(refusal: UnsupportedError, eight_bit: bool) -> str:
    if not refusal.objections:
        return str(refusal)
    objections = "; ".join(f"{name}: {objection}" for name, objection in refusal.objections.items())
    summary = "no back end can run this in 8 bits" if eight_bit else "no native back end can run this"
    return f"{summary} ({objections})"


def warn_of_full_precision(reason: str) -> None:
    warn_once(f"blocksieve is computing in full precision because {reason}; precision='full' silences this")


def warn_once(message: str, stacklevel: int = 4) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=stacklevel)


def backends(q: Array) -> list[str]:
    """Their names, in the order in which `_choose` would try them."""
    if not support.lacks_kernels(kind_of(q, "q"), q):
        return [*support.backends(q), TORCH] if is_tensor(q) else support.backends(q)
    from blocksieve._backends.native.validation import outline

    support.backends(outline(q, "q"))  # raises for a tensor that no back end takes
    return [TORCH]


# The operations of a Backend.


def attention(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    return _choose(lambda backend, options: backend.attention(q, k, v, options, with_lse), q, options, True)


def packed_attention(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    return _choose(lambda backend, options: backend.packed_attention(q, k, v, options, with_lse), q, options, True)


def attention_backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
) -> tuple[Array, Array, Array]:
    return _choose(
        lambda backend, options: backend.attention_backward(q, k, v, out, lse, d_out, d_lse, options), q, options
    )


def video_attention(
    q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool
) -> tuple[Array, ChoiceArrays | None]:
    return _choose(lambda backend, options: backend.video_attention(q, k, v, options, with_choice), q, options, True)


def video_backward(
    q: Array, k: Array, v: Array, out: Array, d_out: Array, chosen: ChoiceArrays, options: VideoOptions
) -> tuple[Array, Array, Array]:
    return _choose(lambda backend, options: backend.video_backward(q, k, v, out, d_out, chosen, options), q, options)


def select(q: Array, k: Array, selection: SelectOptions, options: Options) -> MaskBits:
    return _choose(lambda backend, options: backend.select(q, k, selection, options), q, options)


def mask_from_dense(blocks: Array, block: tuple[int, int]) -> MaskBits:
    return _choose(lambda backend, _: backend.mask_from_dense(blocks, block), blocks, _ANY_BACKEND)


def mask_from_indices(indices: Array, counts: Array, kv_blocks: int, block: tuple[int, int]) -> MaskBits:
    return _choose(
        lambda backend, _: backend.mask_from_indices(indices, counts, kv_blocks, block), indices, _ANY_BACKEND
    )


def mask_to_dense(mask: MaskBits) -> Array:
    return _choose(lambda backend, _: backend.mask_to_dense(mask), mask._bits, _ANY_BACKEND)


def count_pairs(mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Array:
    return _choose(
        lambda backend, options: backend.count_pairs(mask, q_tokens, kv_tokens, options), mask._bits, options
    )


def gather(tokens: Array, order: Array, block: int, wanted: Collection[str], options: Options) -> dict[str, Array]:
    return _choose(lambda backend, _: backend.gather(tokens, order, block, wanted), tokens, options)


def scatter(slots: Array, order: Array, tokens: Array, options: Options) -> None:
    _choose(lambda backend, _: backend.scatter(slots, order, tokens), slots, options)


def rank(scores: Array, share: float | Array, by_top_p: bool, options: Options) -> MaskBits:
    return _choose(lambda backend, _: backend.rank(scores, share, by_top_p), scores, options)
