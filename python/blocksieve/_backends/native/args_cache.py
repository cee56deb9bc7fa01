"""Forward calls on torch tensors that differ from an earlier one only in their addresses, as a model's layers do.

Describing the tensors and asking for the workspace's size take a fifth of a call's host time. So a call's packed
arguments are kept, and the next one like it only fills in its addresses, once it has seen that they hold enough memory.
The core still checks each call.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Hashable
from typing import Any

from blocksieve._abi.header import ATTENTION_ARGS, TENSOR
from blocksieve._abi.library import lib
from blocksieve._types.options import Options
from blocksieve.arrays import Array, kind_of
from blocksieve.arrays.torch_memory import held_address, span

_MOST_KEPT = 256
_ADDRESS = struct.calcsize("P")
# blocksieve_attention_args, cut around the addresses of q, k, v, out, lse and the mask's bits.
_UP_TO_MASK = "N" + f"P{TENSOR.size - _ADDRESS}s" * 4 + f"P{2 * TENSOR.size - _ADDRESS}sP"
_CUT_ARGS = struct.Struct(f"{_UP_TO_MASK}{ATTENTION_ARGS.size - struct.calcsize(_UP_TO_MASK)}s")

_kept: dict[Hashable, tuple[Any, ...]] = {}


def signature_of(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> Hashable:
    """All that a call's arguments and its checks in Python depend on, but for addresses. None if it is not kept."""
    mask, causal, scale, key_lengths, backend, window, streaming, _, packing, modifiers, chunks, eight_bit = options
    torch = sys.modules.get("torch")
    if torch is None or not (type(q) is type(k) is type(v) is torch.Tensor):
        return None
    if not (key_lengths is None and streaming is None and packing is None and modifiers is None and chunks is None):
        return None
    if mask is not None and type(mask._bits) is not torch.Tensor:
        return None
    try:
        return (
            (q.shape, q.stride(), q.dtype, q.device, q.is_neg()),
            (k.shape, k.stride(), k.dtype, k.device, k.is_neg()),
            (v.shape, v.stride(), v.dtype, v.device, v.is_neg()),
            None if mask is None else (mask._shape, mask._block, mask._bits.device),
            (causal, scale, backend, window, eight_bit, with_lse),
        )
    except RuntimeError:  # A nested or compressed tensor, which the usual way refuses by its name.
        return None


def keep(
    signature: Hashable, q: Array, k: Array, v: Array, options: Options, args: bytes, workspace_bytes: int
) -> None:
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    sizes = [span(tensor.shape, tensor.stride()) * tensor.element_size() for tensor in (q, k, v)]
    mask_bytes = 0 if options.mask is None else 4 * options.mask._bits.numel()
    _kept[signature] = kind_of(q, "q"), *sizes, mask_bytes, *_CUT_ARGS.unpack(args)[::2], workspace_bytes


def repeat(
    signature: Hashable, q: Array, k: Array, v: Array, options: Options, with_lse: bool
) -> tuple[Array, Array] | None:
    """(out, lse); or None if the call is new or fails, as it does if a changed setting needs a larger workspace.

    A tensor that lacks its memory gets a null address, which the core refuses. The usual way then names the cause.
    """
    kept = _kept.get(signature)
    if kept is None:
        return None
    kind, q_bytes, k_bytes, v_bytes, mask_bytes, size, of_q, of_k, of_v, of_out, of_lse, rest, workspace_bytes = kept
    mask = options.mask
    out = kind.empty_like(q)
    lse: Array = kind.empty(q, q.shape[:3], "float32") if with_lse else None
    args = _CUT_ARGS.pack(
        size,
        held_address(q, q_bytes),
        of_q,
        held_address(k, k_bytes),
        of_k,
        held_address(v, v_bytes),
        of_v,
        out.data_ptr(),
        of_out,
        lse.data_ptr() if with_lse else 0,
        of_lse,
        0 if mask is None else held_address(mask._bits, mask_bytes),
        rest,
    )
    context, _held_workspace = kind.context(q, workspace_bytes)
    return None if lib.blocksieve_attention(args, context) else (out, lse)
