"""Single stages of sparse attention, for the package `spade`. include/blocksieve.h gives their meaning.

None is differentiable, follows autocast or can be traced. Plain PyTorch takes the torch tensors that native code
declines. `backend` forces one or the other, and only attention tells the native back ends apart.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Callable, TypeVar

from blocksieve import _dispatch
from blocksieve._abi import library as _native
from blocksieve._abi.library import ABSENT, UnsupportedError, check, library
from blocksieve._api.mask import BLOCK_AXES, BlockMask, bits_shape
from blocksieve._arguments import scalars
from blocksieve._types.options import TORCH, checked_backend, checked_options
from blocksieve.arrays import Array, check_axes, describe, is_tensor, kind_of, wants_gradient

TOKEN_AXES = ("batch", "heads", "tokens", "dim")
SLOT_AXES = ("batch", "heads", "slots", "dim")
ORDER_AXES = ("batch or 1", "heads or 1", "slots")
RESULTS = ("slots", "mean", "maximum", "minimum", "cosines")  # of gather, in the order of its struct

_DTYPE_NAMES = {code: name for name, code in _native.DTYPES.items()}
_Result = TypeVar("_Result")


def gather(
    tokens: Array, order: Array, block: int, wanted: Collection[str], backend: str | None = None
) -> dict[str, Array]:
    """Copies tokens into slots and summarises each block of slots. Gives the RESULTS that are `wanted`, by name."""
    block = scalars.integer(block, "block", 1, _native.MAX_TOKENS)
    if not set(wanted) <= set(RESULTS):
        raise ValueError(f"wanted is {wanted!r}, expected some of {', '.join(RESULTS)}")
    _refuse_gradients(tokens=tokens)
    return _run(_native_gather, _torch_gather, backend, tokens, order, block, wanted)


def scatter(slots: Array, order: Array, tokens: Array, backend: str | None = None) -> None:
    """Copies each slot that is not empty back to its token, and writes no other."""
    _refuse_gradients(slots=slots, tokens=tokens)
    _run(_native_scatter, _torch_scatter, backend, slots, order, tokens)


def rank(scores: Array, share: float | Array, by_top_p: bool = False, backend: str | None = None) -> BlockMask:
    """The best blocks of each row of float32 scores, as a mask of 64 x 64. `share` may be float32 [heads]."""
    share = share if scalars.is_array(share) else scalars.real(share, "share")
    return _run(_native_rank, _torch_rank, backend, scores, share, scalars.flag(by_top_p, "by_top_p"))


def attention(
    q: Array, k: Array, v: Array, mask: BlockMask | None, chunk_lengths: Array, backend: str | None = None
) -> Array:
    """blocksieve.attention, where only the first `chunk_lengths` of each 64 keys are seen."""
    _refuse_gradients(q=q, k=k, v=v)
    options = checked_options(mask, False, None, None, backend=backend)._replace(chunk_lengths=chunk_lengths)
    return _dispatch.forward(q, k, v, options, with_lse=False)[0]


def words_of(mask: BlockMask) -> Array:
    """Its own int32 words, not a copy. Bit b of a row's word w stands for key block 32 * w + b."""
    return mask._bits


def mask_of(words: Array, kv_blocks: int, block: tuple[int, int]) -> BlockMask:
    """The reverse. `words` is contiguous, has `words_shape`, and has no bit past a row's end."""
    return BlockMask(words, kv_blocks, block)


words_shape = bits_shape


def _refuse_gradients(**arrays: Array) -> None:
    for name, array in arrays.items():
        if wants_gradient(array):
            raise ValueError(f"{name} requires a gradient, which this stage does not give: call it under no_grad")


def _run(native: Callable[..., _Result], plain: Callable[..., _Result], backend: str | None, *values: Any) -> _Result:
    first = values[0]
    if backend is not None:
        return (plain if checked_backend(backend) == TORCH else native)(*values)
    if not is_tensor(first):
        return native(*values)
    if not kind_of(first, "a tensor").needs_torch(first):
        with suppress(UnsupportedError):
            return native(*values)
    return plain(*values)


def _native_gather(tokens: Array, order: Array, block: int, wanted: Collection[str]) -> dict[str, Array]:
    inputs = describe(tokens, "tokens", TOKEN_AXES), describe(order, "order", ORDER_AXES)
    kind, dtype = kind_of(tokens, "tokens"), _DTYPE_NAMES[_native.TENSOR.unpack(inputs[0])[1]]
    (batch, heads, _, dim), slots = tokens.shape, order.shape[2]
    blocks = batch, heads, (slots + block - 1) // block
    forms = {"slots": ((batch, heads, slots, dim), dtype), "cosines": (blocks, "float32")}
    results = {name: kind.empty(tokens, *forms.get(name, ((*blocks, dim), dtype))) for name in wanted}
    outputs = (kind.describe_new(results[name]) if name in results else ABSENT for name in RESULTS)
    args = _native.GATHER_ARGS.pack(_native.GATHER_ARGS.size, *inputs, block, *outputs)
    check(library.blocksieve_gather(args, kind.context(tokens)[0]))
    return results


def _native_scatter(slots: Array, order: Array, tokens: Array) -> None:
    inputs = describe(slots, "slots", SLOT_AXES), describe(order, "order", ORDER_AXES)
    context, _ = kind_of(slots, "slots").context(slots)
    check(library.blocksieve_scatter(*inputs, describe(tokens, "tokens", TOKEN_AXES), context))


def _native_rank(scores: Array, share: float | Array, by_top_p: bool) -> BlockMask:
    described = describe(scores, "scores", BLOCK_AXES)
    mask = BlockMask._empty(scores, scores.shape, (_native.BLOCK_UNIT, _native.BLOCK_UNIT))
    shares = (share, ABSENT) if isinstance(share, float) else (1.0, describe(share, "head_shares", ("heads",)))
    budget = _native.BUDGET.pack(*shares, by_top_p, 0)
    args = _native.RANK_ARGS.pack(_native.RANK_ARGS.size, described, mask._describe(), budget)
    workspace_bytes = ctypes.c_size_t()
    check(library.blocksieve_rank_query(args, workspace_bytes))
    context, _held_workspace = kind_of(scores, "scores").context(scores, workspace_bytes.value)
    check(library.blocksieve_rank(args, context))
    return mask


def _torch_gather(tokens: Array, order: Array, block: int, wanted: Collection[str]) -> dict[str, Array]:
    from blocksieve._backends.torch import stages

    shown = _emptied(tokens, "tokens", TOKEN_AXES), _emptied(order, "order", ORDER_AXES, tokens, "tokens")
    _native_gather(*shown, block, wanted)
    return stages.gather(tokens, order, block, wanted)


def _torch_scatter(slots: Array, order: Array, tokens: Array) -> None:
    from blocksieve._backends.torch import stages

    _native_scatter(
        _emptied(slots, "slots", SLOT_AXES),
        _emptied(order, "order", ORDER_AXES, slots, "slots"),
        _emptied(tokens, "tokens", TOKEN_AXES, slots, "slots"),
    )
    if slots.shape[2] != order.shape[2]:
        raise ValueError(f"slots has shape {list(slots.shape)}, expected the {order.shape[2]} slots of order")
    stages.scatter(slots, order, tokens)


def _torch_rank(scores: Array, share: float | Array, by_top_p: bool) -> BlockMask:
    from blocksieve._backends.native import validation
    from blocksieve._backends.torch import stages

    shown_scores, shown_share = _emptied(scores, "scores", BLOCK_AXES), share
    if not isinstance(share, float):
        unread = validation.stand_in(share, "head_shares", scores, "scores").new_ones(share.shape)
        shown_share = share.cpu() if validation.checks_values(share) else unread
    block = _native_rank(shown_scores, shown_share, by_top_p).block
    return BlockMask(stages.rank(scores, share, by_top_p), scores.shape[3], block)


def _emptied(tensor: Array, name: str, axes: tuple[str, ...], beside: Array = None, beside_name: str = "") -> Array:
    """A stand-in whose third axis is empty. Native code checks it as it would the tensor, and then has no work."""
    from blocksieve._backends.native import validation

    shown = validation.stand_in(tensor, name, beside, beside_name)
    check_axes(shown, name, axes)
    return shown.new_empty((*shown.shape[:2], 0, *shown.shape[3:]))
