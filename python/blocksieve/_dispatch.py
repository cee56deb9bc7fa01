"""Chooses between native code and the back end `torch`, which takes the torch tensors that native code declines.

A call that is declined in 8 bits is made again in full precision.
"""

from __future__ import annotations

import warnings

from blocksieve._abi import library as _native
from blocksieve._abi.library import UnsupportedError
from blocksieve._api.mask import BlockMask
from blocksieve._arguments.scalars import Q_AXES
from blocksieve._backends.native import attention as _calls
from blocksieve._backends.native import video as _video_calls
from blocksieve._backends.native.video import Chosen
from blocksieve._types.options import TORCH, Choice, Options
from blocksieve._types.video import VideoOptions
from blocksieve.arrays import Array, describe, is_tensor, kind_of, type_text

_NOT_IN_TORCH = "the back end 'torch' has no 8-bit kernel"
_warned: set[str] = set()


def forward(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    reason = None
    if options.backend != TORCH:
        try:
            return _calls.forward(q, k, v, options, with_lse)
        except UnsupportedError as error:
            if not _may_fall_back(q, options):
                raise
            reason = str(error)
    if options.eight_bit:
        results = forward(q, k, v, options._replace(eight_bit=False), with_lse)
        warn_of_full_precision(reason or _NOT_IN_TORCH)
        return results
    _need_tensor(q)
    from blocksieve._backends.torch import backend as _fallback

    results = _fallback.forward(q, k, v, options, with_lse)
    _warn_of_torch(reason)
    return results


def backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
) -> tuple[Array, Array, Array]:
    """On torch tensors. It chooses as the forward pass did, which has given any warning."""
    if options.backend != TORCH:
        try:
            return _calls.backward(q, k, v, out, lse, d_out, d_lse, options)
        except UnsupportedError:
            if options.backend is not None:
                raise
    from blocksieve._backends.torch import backend as _fallback

    return _fallback.backward(q, k, v, out, lse, d_out, d_lse, options)


def select(q: Array, k: Array, choice: Choice, options: Options) -> BlockMask:
    if not kind_of(q, "q").needs_torch(q):
        try:
            return _calls.select(q, k, choice, options)
        except UnsupportedError:
            if not is_tensor(q):
                raise
    from blocksieve._backends.torch import backend as _fallback

    return _fallback.select(q, k, choice, options)


def video(q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool) -> tuple[Array, Chosen | None]:
    reason = None
    if options.attention.backend != TORCH:
        try:
            return _video_calls.forward(q, k, v, options, with_choice)
        except UnsupportedError as error:
            if not _may_fall_back(q, options.attention):
                raise
            reason = str(error)
    if options.attention.eight_bit:
        results = video(q, k, v, options.in_full_precision(), with_choice)
        warn_of_full_precision(reason or _NOT_IN_TORCH)
        return results
    _need_tensor(q)
    from blocksieve._backends.torch.video import forward as _video_composed

    results = _video_composed.forward(q, k, v, options)
    _warn_of_torch(reason)
    return results


def backends(q: Array) -> list[str]:
    if kind_of(q, "q").needs_torch(q):
        from blocksieve._backends.native import validation

        backends(validation.stand_in(q, "q"))  # raises for a tensor that no back end takes
        return [TORCH]
    _, dtype, device, *sizes = _native.TENSOR.unpack(describe(q, "q", Q_AXES))
    native = [name for name in _native.BACKENDS if not _native.objection(dtype, device, sizes[3], name)]
    return [*native, TORCH] if is_tensor(q) else native


def _may_fall_back(q: Array, options: Options) -> bool:
    return options.eight_bit or (options.backend is None and is_tensor(q))


def _need_tensor(q: Array) -> None:
    if not is_tensor(q):
        raise UnsupportedError(f"no back end can run this (torch: q is {type_text(type(q))}, expected a torch tensor)")


def warn_of_full_precision(reason: str) -> None:
    reason = reason.replace("can run this", "can run this in 8 bits")
    _warn_once(f"blocksieve is computing in full precision because {reason}; precision='full' silences this")


def _warn_of_torch(reason: str | None) -> None:
    if reason is not None:
        reason = reason.replace("no back end", "no native back end")
        _warn_once(f"blocksieve is using its slower back end 'torch' because {reason}; backend='torch' silences this")


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=4)
