"""What all calls of the library share: the fields that several structs have, and the call with its workspace."""

from __future__ import annotations

import ctypes
from typing import Any

from blocksieve._abi import header
from blocksieve._abi.library import check
from blocksieve._types.mask import MaskBits
from blocksieve._types.shapes import KV_AXES, Q_AXES
from blocksieve.arrays import Array, Kind, describe, kind_of
from blocksieve.arrays.outline import Outline


def call(function: Any, query: Any, args: bytes, kind: Kind, like: Array, names_backend: bool = True) -> int:
    """Runs `function` on the device of `like`, with as much workspace as `query` asks for. Gives that size."""
    size = ctypes.c_size_t()
    # A call on outlines is only validated, and the query would choose a back end for it.
    if type(like) is not Outline and (status := query(args, None, size) if names_backend else query(args, size)):
        check(status)
    context, _held_workspace = kind.context(like, size.value)
    if status := function(args, context):
        check(status)
    return size.value


def describe_inputs(q: Array, k: Array, v: Array) -> tuple[bytes, bytes, bytes]:
    return describe(q, "q", Q_AXES), describe(k, "k", KV_AXES), describe(v, "v", KV_AXES)


def describe_mask(mask: MaskBits) -> bytes:
    """A blocksieve_mask."""
    address, device = kind_of(mask._bits, "mask").locate(mask._bits)
    (batch, heads, q_blocks, kv_blocks), (queries, keys) = mask._shape, mask._block  # quicker than splicing them
    return header.MASK.pack(address, device, 0, batch, heads, q_blocks, kv_blocks, queries, keys)
