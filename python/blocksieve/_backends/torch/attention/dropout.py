"""Which weights dropout keeps: the pattern of src/core/modifiers.hpp, bit for bit.

Its unsigned words are held as int32, which every device has, and whose sums and products wrap to the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blocksieve._backends.torch.common.tiling import slices

_SIGN = -(1 << 31)
_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B - (1 << 32)
_ODD = 0x9E3779B9 - (1 << 32)

# The most pairs that `kept` draws at once. Each takes five bytes meanwhile.
CPU_SLICE_PAIRS = 1 << 18
GPU_SLICE_PAIRS = 1 << 23


def checked_seed(seed: Tensor | int) -> Tensor:
    if not isinstance(seed, Tensor):
        return torch.full((1,), seed, dtype=torch.int64, device="cpu")
    if seed.dtype != torch.int64:
        raise TypeError(f"the seed of dropout is {seed.dtype}, expected int64")
    if seed.shape != (1,):
        raise ValueError(f"the seed of dropout has shape {list(seed.shape)}, expected [1] (one number)")
    return seed


def salts(seed: Tensor, sequences: int, heads: int) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys, [sequences, heads] each."""
    sequence, head = _indices(sequences, seed)[:, None], _indices(heads, seed)
    query_salts = _salt(seed.int(), sequence, head)
    return query_salts, _salt((seed >> 32).int() ^ query_salts, head, sequence)


def codes(their_salts: Tensor, tokens: Tensor) -> Tensor:
    return _mix(their_salts + tokens).bitwise_or_(1)


def keeps(query_codes: Tensor, key_codes: Tensor, probability: float) -> Tensor:
    """From [rows, queries] and [rows, keys], bool [rows, queries, keys]."""
    # Each word here is the unsigned one less 2^31, which odd multipliers preserve, and which a signed comparison needs.
    draws = (query_codes ^ _SIGN)[:, :, None] * key_codes[:, None]
    return draws >= math.floor(probability * 2.0**32) + _SIGN


def kept(seed: Tensor, probability: float, shape: Sequence[int]) -> Tensor:
    """The whole pattern, bool [sequences, heads, queries, keys]."""
    sequences, heads, q_tokens, kv_tokens = shape
    query_salts, key_salts = (salt.reshape(sequences * heads, 1) for salt in salts(seed, sequences, heads))
    queries, keys = _indices(q_tokens, seed), _indices(kv_tokens, seed)
    result = seed.new_empty(tuple(shape), dtype=torch.bool)
    by_head = result.flatten(0, 1)
    most = CPU_SLICE_PAIRS if seed.is_cpu else GPU_SLICE_PAIRS
    # Codes take many small steps, so they are made for many slices of pairs at once.
    for group in slices(len(by_head), most // max(2 * (q_tokens + kv_tokens), 1)):
        query_codes, key_codes, part = codes(query_salts[group], queries), codes(key_salts[group], keys), by_head[group]
        for rows in slices(len(part), most // max(q_tokens * kv_tokens, 1)):
            for run in slices(q_tokens, most // max(kv_tokens, 1)):
                part[rows, run] = keeps(query_codes[rows, run], key_codes[rows], probability)
    return result


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _fold(words: Tensor, shift: int) -> Tensor:
    return (words >> shift).bitwise_and_((1 << (32 - shift)) - 1).bitwise_xor_(words)


def _mix(words: Tensor) -> Tensor:
    return _fold(_fold(_fold(words, 16).mul_(_FIRST_MULTIPLIER), 15).mul_(_SECOND_MULTIPLIER), 16)


def _salt(seed: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return _mix(_mix(_mix(seed + _ODD) + first) + second)
