"""Runs an engine on a Call. The engine hides only a sequence's last keys, so hidden tokens are moved there and back.

Nothing here waits for the device, and all of it can be traced and differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch
from torch import Tensor

from blocksieve._api.sdpa.call import Call
from blocksieve._api.sdpa.hiding import BLIND, ORDINARY, Hiding

Ranges = Sequence[tuple[int, int]]
Engine = Callable[..., Tensor]  # takes q, k and v, and the keywords key_lengths, exact and scale of video_attention


def objection(call: Call, exact: Ranges) -> str | None:
    """Why `attend` cannot take this call, whatever its mask holds."""
    if exact and call.mask is not None and call.q.shape[2] != call.k.shape[2]:
        # The engine knows an exact query by the place of its key, and the keys move farther than the queries can.
        return "it has a mask, exact ranges and fewer queries than keys, all at once"
    return None


def attend(engine: Engine, call: Call, hiding: Hiding | None, exact: Ranges) -> Tensor:
    """The result as the caller expects it. `hiding` is that of the call's mask, if it has one."""
    if hiding is None:
        out = engine(call.q, call.k, call.v, key_lengths=None, exact=exact, scale=call.scale)
    else:
        visible = _for_each_sample(hiding.visible, call, call.k.shape[2])
        lengths = visible.sum(1, dtype=torch.int32)
        if hiding.is_trailing:
            out = engine(call.q, call.k, call.v, key_lengths=lengths, exact=exact, scale=call.scale)
        else:
            out = _attend_reordered(engine, call, visible, lengths, exact)
        if hiding.sources is not None:
            out = _with_padded_rows(out, call.v, _for_each_sample(hiding.sources, call, call.q.shape[2]))
    if out.shape[3] != call.out_shape[-1]:
        out = out[..., : call.out_shape[-1]].contiguous()
    return out if len(call.out_shape) == 4 else out.reshape(call.out_shape)


def _for_each_sample(of_tokens: Tensor, call: Call, tokens: int) -> Tensor:
    return of_tokens.expand(*call.batch_shape, tokens).reshape(-1, tokens)


def _attend_reordered(engine: Engine, call: Call, visible: Tensor, lengths: Tensor, exact: Ranges) -> Tensor:
    q_tokens, kv_tokens = call.q.shape[2], call.k.shape[2]
    tokens = torch.arange(kv_tokens, device=visible.device)
    ranks = 2 - visible.to(torch.uint8)  # 0 if exact, 1 if otherwise visible, and 2 if hidden
    # Exact tokens go first. Only the device knows how many are visible, so others take the places of the hidden ones.
    exact_tokens = 0
    for index, (start, stop) in enumerate(exact):
        if not start <= stop <= kv_tokens:
            raise ValueError(
                f"exact[{index}] is ({start}, {stop}), expected 0 <= start <= stop <= the {kv_tokens} tokens of k"
            )
        ranks = ranks.masked_fill(visible & (tokens >= start) & (tokens < stop), 0)
        exact_tokens += stop - start
    q_order = k_order = ranks.argsort(dim=1, stable=True)
    if q_tokens != kv_tokens:
        # The engine takes query i's own key to be key i + shift. Each hidden key of the cache moves that one down.
        shift = kv_tokens - q_tokens
        places = (tokens[:q_tokens] + (~visible[:, :shift]).sum(1, keepdim=True)) % q_tokens
        q_order = ranks[:, shift:].argsort(dim=1, stable=True).gather(1, places)
    q, k, v = _take(call.q, q_order), _take(call.k, k_order), _take(call.v, k_order)
    front = [(0, min(exact_tokens, kv_tokens))] if exact else []
    out = engine(q, k, v, key_lengths=lengths, exact=front, scale=call.scale)
    del q, k, v
    return _take(out, q_order.argsort(dim=1))


def _take(tensor: Tensor, tokens: Tensor) -> Tensor:
    """These tokens of each sample. Heads stay inside tokens where they were, since hosts view the result so."""
    _, heads, _, dim = tensor.shape
    if tensor.stride(1) < tensor.stride(2):
        return tensor.transpose(1, 2).gather(1, tokens[:, :, None, None].expand(-1, -1, heads, dim)).transpose(1, 2)
    return tensor.gather(2, tokens[:, None, :, None].expand(-1, heads, -1, dim))


def _with_padded_rows(out: Tensor, v: Tensor, sources: Tensor) -> Tensor:
    """A query that sees one key gets its value, and one that sees none gets zeros."""
    of_rows = sources[:, None, :, None]
    precise = v.float() if v.requires_grad else v  # Many rows may add their gradients to one key.
    values = _take(precise, sources.clamp(min=0)).to(v.dtype).masked_fill_(of_rows == BLIND, 0)
    if v.shape[1] != out.shape[1]:
        values = values.repeat_interleave(out.shape[1] // v.shape[1], 1)
    return torch.where(of_rows == ORDINARY, out, values)
