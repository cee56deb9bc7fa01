"""Calls on torch tensors that differ from an earlier one only in their addresses, as a model's layers do.

Describing the tensors and asking for the workspace's size take up to half of a call's host time. So a call's packed
arguments are kept, and the next one like it only fills in its addresses.
The core still checks each call: a tensor that lacks its memory gets a null address, which it refuses.

A repeat gives None if the call is new or fails, as it does if a changed setting needs a larger workspace. The usual way
then runs the call, or names the cause.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Hashable
from typing import Any

from blocksieve._abi.library import lib
from blocksieve._abi.templates import ATTENTION_POINTERS, BACKWARD_POINTERS, FIRST_POINTER, VIDEO_POINTERS, Template
from blocksieve._types.mask import MaskBits
from blocksieve._types.option_arrays import split
from blocksieve._types.options import Options
from blocksieve.arrays import Array, kind_of
from blocksieve.arrays.torch_memory import held_address, held_bytes

_MOST_KEPT = 256

# All that a call's arguments and its checks in Python depend on, but for addresses; then q, k, v and its other tensors.
Call = tuple[Hashable, Array, Array, Array, tuple[Array, ...]]

_kept: dict[Hashable, tuple[Any, ...]] = {}


def call_of(
    variant: Hashable, q: Array, k: Array, v: Array, others: tuple[Array, ...], options: Options
) -> Call | None:
    """None if such a call is not kept. `variant` tells apart the calls that take the same arguments.

    Here and in `repeat_forward`, q, k and v are spelled out, since loops would add a tenth to the shortest calls.
    """
    torch = sys.modules.get("torch")
    if torch is None or not (type(q) is type(k) is type(v) is torch.Tensor):
        return None
    form, arrays = split(options)
    try:
        signature: tuple[Any, ...] = (
            (q.shape, q.stride(), q.dtype, q.device, q.is_neg()),
            (k.shape, k.stride(), k.dtype, k.device, k.is_neg()),
            (v.shape, v.stride(), v.dtype, v.device, v.is_neg()),
            form,
            variant,
        )
        if others or arrays:
            others = *others, *arrays.values()
            for other in others:
                if type(other) is not torch.Tensor:
                    return None
                signature += other.shape, other.stride(), other.dtype, other.device, other.is_neg()
    except RuntimeError:  # A nested or compressed tensor, which the usual way refuses by its name.
        return None
    return signature, q, k, v, others


def keep_forward(call: Call, args: bytes, lse: Array | None, workspace_bytes: int) -> None:
    lse_shape = None if lse is None else tuple(lse.shape)
    _keep(call, lib.blocksieve_attention, Template(args, ATTENTION_POINTERS), lse_shape, None, workspace_bytes)


def keep_video(call: Call, args: bytes, exact: object, workspace_bytes: int) -> None:
    """For `repeat_forward`. `args` point into `exact`, which is kept for that."""
    _keep(call, lib.blocksieve_video, Template(args, VIDEO_POINTERS), None, exact, workspace_bytes)


def repeat_forward(call: Call) -> tuple[Array, Array] | None:
    """(out, lse)"""
    signature, q, k, v, others = call
    if (kept := _kept.get(signature)) is None:
        return None
    kind, q_bytes, k_bytes, v_bytes, sizes, function, template, lse_shape, _held, workspace_bytes = kept
    out, lse = kind.empty_like(q), None
    addresses = [held_address(q, q_bytes), held_address(k, k_bytes), held_address(v, v_bytes), out.data_ptr()]
    if lse_shape is not None:
        lse = kind.empty(q, lse_shape, "float32")
        addresses.append(lse.data_ptr())
    if others:
        addresses += map(held_address, others, sizes)
    context, _held_workspace = kind.context(q, workspace_bytes)
    return None if function(template.filled(addresses), context) else (out, lse)


def keep_backward(call: Call, forward_args: bytes, args: bytes, workspace_bytes: int) -> None:
    """The call's other tensors start with d_out, any d_lse, out and lse."""
    _keep(call, Template(forward_args, ATTENTION_POINTERS), Template(args, BACKWARD_POINTERS), workspace_bytes)


def repeat_backward(call: Call) -> tuple[Array, Array, Array] | None:
    """(dq, dk, dv)"""
    signature, q, k, v, others = call
    if (kept := _kept.get(signature)) is None:
        return None
    kind, q_bytes, k_bytes, v_bytes, sizes, of_forward, template, workspace_bytes = kept
    inputs = held_address(q, q_bytes), held_address(k, k_bytes), held_address(v, v_bytes)
    rest = list(map(held_address, others, sizes))
    given = len(inputs) + len(rest) - of_forward.pointers  # d_out and any d_lse
    forward_args = ctypes.create_string_buffer(of_forward.filled([*inputs, *rest[given:]]))
    dq, dk, dv = kind.empty_like(q), kind.empty_like(k), kind.empty_like(v)
    addresses = [ctypes.addressof(forward_args), *rest[:given], dq.data_ptr(), dk.data_ptr(), dv.data_ptr()]
    context, _held_workspace = kind.context(q, workspace_bytes)
    return None if lib.blocksieve_backward(template.filled(addresses), context) else (dq, dk, dv)


def mask_signature(blocks: Array, block: tuple[int, int]) -> Hashable:
    """The signature of a call that makes a mask from these flags. None if it is not kept."""
    torch = sys.modules.get("torch")
    if torch is None or type(blocks) is not torch.Tensor:
        return None
    try:
        return blocks.shape, blocks.stride(), blocks.dtype, blocks.device, blocks.is_neg(), block
    except RuntimeError:  # as in `call_of`
        return None


def keep_mask(signature: Hashable, blocks: Array, of_blocks: bytes, mask: MaskBits, of_mask: bytes) -> None:
    if size := held_bytes(blocks):
        templates = Template(of_blocks, FIRST_POINTER), Template(of_mask, FIRST_POINTER)
        _put(signature, kind_of(blocks, "blocks"), size, *templates, tuple(mask._bits.shape), mask._shape[3])


def repeat_mask(signature: Hashable, blocks: Array, block: tuple[int, int]) -> MaskBits | None:
    """The flags are read anew, since they may have changed."""
    if (kept := _kept.get(signature)) is None:
        return None
    kind, size, of_blocks, of_mask, bits_shape, kv_blocks = kept
    bits, (context, _) = kind.empty(blocks, bits_shape, "int32"), kind.context(blocks)
    args = of_blocks.filled([held_address(blocks, size)]), of_mask.filled([bits.data_ptr()])
    return None if lib.blocksieve_mask_from_dense(*args, context) else MaskBits(bits, kv_blocks, block)


def _keep(call: Call, *details: Any) -> None:
    """For a call that uploaded nothing, so that each pointer is that of a tensor or a result."""
    signature, q, k, v, others = call
    sizes = list(map(held_bytes, (q, k, v, *others)))
    if all(sizes):  # An empty tensor's pointer may be null, which a template takes for an absent one.
        _put(signature, kind_of(q, "q"), *sizes[:3], sizes[3:], *details)


def _put(signature: Hashable, *details: Any) -> None:
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    _kept[signature] = details
