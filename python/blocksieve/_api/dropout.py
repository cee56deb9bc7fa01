"""Dropout; and the checks of the options that travel with it, ALiBi and alignment to a cache."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from blocksieve._abi import header
from blocksieve._arguments import scalars
from blocksieve._types.options import SEED, DropoutOptions, Modifiers
from blocksieve.arrays import Array, is_tensor, is_traced, kind_of, type_text, wants_gradient

_LARGEST_FACTOR = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Dropout:
    """Drops single weights after the softmax. Which ones depends only on the seed and on their indices.

    Attributes:
        probability: at least 0 and less than 1. 0 is no dropout, whatever the rest.
        seed: an integer of 64 bits, or an int64 array [1] on q's device. None draws one at each call, from the default
            generator of q's library for that device.
        factor: of the weights that are kept; 1 / (1 - probability) by default.
    """

    probability: float
    seed: int | Array | None = None
    factor: float | None = None

    def kept(self, batch: int, heads: int, q_tokens: int, kv_tokens: int) -> Any:
        """Which weights are kept: a bool torch tensor of this shape, on the seed's device, or the CPU for an integer.

        For packed sequences, the batch is the sequences, and tokens count from the start of each.
        """
        from blocksieve._backends.torch.attention import dropout

        checked = _checked_dropout(self)
        if checked.seed is None or not (is_tensor(checked.seed) or isinstance(checked.seed, int)):
            raise TypeError(f"{SEED} is {type_text(type(checked.seed))}, expected an integer or a torch tensor")
        sizes = (batch, "batch"), (heads, "heads"), (q_tokens, "q_tokens"), (kv_tokens, "kv_tokens")
        shape = [scalars.integer(size, name, 0, header.MAX_PACKED_TOKENS) for size, name in sizes]
        seed = dropout.checked_seed(checked.seed)
        if is_traced(type(seed)):
            from blocksieve import _torch_ops

            return _torch_ops.dropout_kept(seed, checked.probability, shape)
        return dropout.kept(seed, checked.probability, shape)


def checked_modifiers(dropout: object, alibi_slopes: Array | None, align_to_lengths: object, q: Array) -> Modifiers:
    """A seed is drawn here, once: so a tracer records the draw, and every back end and both passes get the same."""
    checked = _checked_dropout(dropout)
    aligns = scalars.flag(align_to_lengths, "align_to_lengths")
    if isinstance(alibi_slopes, (list, tuple)):
        raise TypeError(f"alibi_slopes is {type_text(type(alibi_slopes))}, expected a float32 array on q's device")
    if wants_gradient(alibi_slopes):
        raise ValueError("alibi_slopes requires a gradient, which attention does not give: detach it")
    if checked.probability > 0 and checked.seed is None:
        checked = DropoutOptions(checked.probability, _random_seed(q), checked.factor)
    return Modifiers(checked if checked.probability > 0 else None, alibi_slopes, aligns)


def _checked_dropout(dropout: object) -> DropoutOptions:
    if not isinstance(dropout, (float, numbers.Real, Dropout)):
        raise TypeError(f"dropout is {dropout!r}, expected a probability or a Dropout")
    given, seed, factor = (dropout, None, None)
    if isinstance(dropout, Dropout):
        given, seed, factor = dropout.probability, dropout.seed, dropout.factor
    probability = scalars.real(given, "dropout")
    if not 0 <= probability < 1:
        raise ValueError(f"dropout is {probability}, expected at least 0 and less than 1")
    if factor is not None:
        factor = scalars.real(factor, "the factor of dropout")
        if not 0 < factor <= _LARGEST_FACTOR:
            raise ValueError(f"the factor of dropout is {factor}, expected a positive finite number")
    return DropoutOptions(probability, seed if seed is None or scalars.is_array(seed) else _signed_seed(seed), factor)


def _signed_seed(seed: object) -> int:
    """As torch.manual_seed does, this takes the same 64 bits with a sign or without."""
    number = scalars.any_integer(seed, SEED, "an integer, an int64 array or None")
    if not -(1 << 63) <= number < 1 << 64:
        raise ValueError(f"{SEED} is {number}, expected an integer of 64 bits")
    return number - (1 << 64) if number >= 1 << 63 else number


def _random_seed(q: Array) -> Array:
    if not is_tensor(q):
        return kind_of(q, "q").random_seed(q)
    from blocksieve.arrays.torch_kind import TorchKind  # torch.compile cannot follow the cache of kinds.

    return TorchKind.random_seed(q)
