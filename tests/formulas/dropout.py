"""The pattern of src/core/modifiers.hpp in NumPy's unsigned words, sharing no code with the library's."""

import numpy as np
import torch


def words(values):
    return np.array(values, np.uint32, ndmin=1)


def mix(value):
    value = (value ^ value >> 16) * words(0x7FEB352D)
    value = (value ^ value >> 15) * words(0x846CA68B)
    return value ^ value >> 16


def salt(seed, first, second):
    return mix(mix(mix(seed + words(0x9E3779B9)) + first) + second)


def kept_pairs(dropout, sequences, heads, queries, keys):
    """bool [sequences, heads, queries, keys], on the CPU. Each of those is a list of indices."""
    high, low = map(words, divmod(int(dropout.seed) % 2**64, 2**32))
    sequence, head, query, key = (
        words(indices).reshape([len(indices) if at == axis else 1 for at in range(4)])
        for axis, indices in enumerate((sequences, heads, queries, keys))
    )
    query_salt = salt(low, sequence, head)
    key_salt = salt(high ^ query_salt, head, sequence)
    draws = (mix(query_salt + query) | 1) * (mix(key_salt + key) | 1)
    return torch.from_numpy(draws >= words(int(dropout.probability * 2**32)))
