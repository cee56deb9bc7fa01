"""The backward pass for a given out and lse, which may be those of more keys than these, as in ring attention.

Autograd cannot be given them, so this calls Blocksieve's operator. Tensors are packed, and lse is [heads, total_q].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

import blocksieve as bs
from block_sparse_attn._calls import options_of, without_autocast
from block_sparse_attn._packing import Packing
from block_sparse_attn._rules import Rules
from blocksieve._abi.errors import UnsupportedError
from blocksieve._api.dropout import checked_modifiers
from blocksieve._arguments.options import checked_options
from blocksieve._torch_ops.schema import flatten
from blocksieve._types.options import Packing as NativePacking

# These take each weight from the given lse. The others normalise over the keys that they see, which is more accurate.
_READING_LSE = "sm90", "sm80"


def gradients(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, packing: Packing, rules: Rules
) -> list[Tensor]:
    """These keys' part of dq, and their dk and dv. An lse of either infinity marks a query that sees no key at all."""
    lse = lse.masked_fill(lse == math.inf, -math.inf).contiguous()

    def on(backend: str) -> list[Tensor]:
        run = _differentiate if backend in _READING_LSE else _differentiate_part
        return run((q, k, v), out, lse, d_out, packing, rules, backend)

    *better, last = bs.backends(_as_batch(q))
    with without_autocast(q):
        for backend in better:
            with suppress(UnsupportedError):
                return on(backend)
        return on(last)


def _differentiate_part(
    inputs: Sequence[Tensor], out: Tensor, lse: Tensor, d_out: Tensor, packing: Packing, rules: Rules, backend: str
) -> list[Tensor]:
    """By the chain rule, through attention over these keys alone, whose share of the whole is exp(own_lse - lse)."""
    q, k, v = (tensor.float() for tensor in inputs)  # In 16 bits, the scaled gradient would be rounded a second time.
    own, own_lse = bs.varlen_attention(q, k, v, *packing, **options_of(rules), return_lse=True, backend=backend)
    share = (own_lse - lse).exp_().masked_fill_(lse == -math.inf, 0)
    d_own = d_out * share.T[:, :, None]
    d_own_lse = (d_own * (own - out)).sum(2).T
    results = _differentiate((q, k, v), own, own_lse, d_own, packing, rules, backend, d_own_lse[None])
    return [result.to(out.dtype) for result in results]


def _differentiate(
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    packing: Packing,
    rules: Rules,
    backend: str,
    d_lse: Tensor | None = None,
) -> list[Tensor]:
    q, k, v, out, d_out = map(_as_batch, (*inputs, out, d_out))
    named = options_of(rules)
    modifiers = checked_modifiers(named.pop("dropout"), None, False, q) if "dropout" in named else None
    options = checked_options(**named, backend=backend, packing=NativePacking(*packing), modifiers=modifiers)
    flat = flatten(options, q, k, is_differentiated=True)
    results = torch.ops.blocksieve.attention_backward.default(q, k, v, out, lse[None], d_out, d_lse, *flat)
    return [result[0].transpose(0, 1) for result in results]


def _as_batch(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1)[None]
