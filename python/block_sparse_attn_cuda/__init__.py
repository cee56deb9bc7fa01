"""The native module of block_sparse_attn, for programs that call it directly, translated onto Blocksieve.

Each function takes the arguments of 0.0.1 or those of 0.0.2, and gives that version's results.

MInference calls a fork of 0.0.1, in which head h takes plane h and a query that sees no key has an lse of -inf. Its
calls are known by a type of 1 and a plane for every head, of which the original would read only the first plane.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from block_sparse_attn import _listed
from block_sparse_attn_cuda import _orders

__all__ = ["bwd_block", "fwd_block"]


def fwd_block(*arguments: Any) -> list[Any]:
    """[out, softmax_lse, S_dmask, rng_state]; for 0.0.1, [out, q, k, v, out, softmax_lse, S_dmask, rng_state]."""
    named, is_older = _orders.bind("fwd_block", arguments, _orders.FORWARD)
    call, is_fork = _call(named, is_older)
    out, lse, s_dmask, rng_state = _listed.forward(call, named["return_softmax"], named["generator"])
    if not is_older:
        return [out, lse, s_dmask, rng_state]
    if is_fork is not None:
        lse.masked_fill_((lse == math.inf) & is_fork, -math.inf)
    return [out, call.q, call.k, call.v, out, lse, s_dmask if named["return_softmax"] else None, rng_state]


def bwd_block(*arguments: Any) -> list[Tensor]:
    """[dq, dk, dv, softmax_d]. A gradient is written in place where a tensor is given for it.

    out and softmax_lse may be those of more keys than k holds. dq is then these keys' part.
    """
    named, is_older = _orders.bind("bwd_block", arguments, _orders.BACKWARD)
    call, targets = _call(named, is_older)[0], [named["dq"], named["dk"], named["dv"]]
    return _listed.backward(call, named["dout"], named["out"], named["softmax_lse"], targets, named["rng_state"])


def _call(named: dict[str, Any], is_older: bool) -> tuple[_listed.ListedCall, Tensor | None]:
    """With whether it is meant for the fork: a tensor, so that nothing waits for the GPU, or None if it cannot be."""
    call = _listed.ListedCall(**{name: named[name] for name in _listed.ListedCall._fields if name in named})
    types, mask = call.head_mask_type, call.blockmask
    if not (is_older and isinstance(types, Tensor) and isinstance(mask, Tensor) and mask.shape[1:2] == types.shape):
        return call, None
    is_fork = (types == 1).all()
    return call._replace(head_mask_type=torch.where(is_fork, types.cumsum(0, dtype=types.dtype), types)), is_fork
