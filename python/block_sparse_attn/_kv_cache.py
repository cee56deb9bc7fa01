"""Appending to a key-value cache, with rotary embedding. Tensors are [batch, tokens, heads, dim]."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from block_sparse_attn._checks import BATCHED_AXES, check_like, check_list, check_shape, count, may_read

_MAX_DIM = 256
_TABLE_AXES = ("positions", "rotary_dim / 2")


def check_attendable(q: Tensor, cache: Tensor, scale: float | None) -> None:
    """Blocksieve would find these faults too, but only after the cache has been written."""
    heads, kv_heads = q.shape[2], cache.shape[2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads, expected a divisor of the {heads} heads of q")
    if not 1 <= q.shape[3] <= _MAX_DIM:
        raise ValueError(f"q has head size {q.shape[3]}, expected 1 to {_MAX_DIM}")
    if scale is not None and not abs(scale) < math.inf:
        raise ValueError(f"scale is {scale}, expected a finite number")


def check_new_tokens(k: Tensor | None, v: Tensor | None, q: Tensor, cache: Tensor) -> None:
    if k is None and v is None:
        return
    if k is None or v is None:
        raise ValueError("only one of k and v is given, expected both or neither")
    check_like(k, "k", BATCHED_AXES, q)
    added, (_, capacity, kv_heads, dim) = k.shape[1], cache.shape
    shape = q.shape[0], added, kv_heads, dim
    check_shape(k, "k", shape, BATCHED_AXES)
    check_like(v, "v", BATCHED_AXES, q)
    check_shape(v, "v", shape, BATCHED_AXES)
    if added > capacity:
        raise ValueError(f"k has {added} tokens, expected at most the {capacity} of k_cache")


def check_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor, cache: Tensor) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given, expected both or neither")
    check_like(cos, "rotary_cos", _TABLE_AXES, q)
    check_like(sin, "rotary_sin", _TABLE_AXES, q)
    check_shape(sin, "rotary_sin", cos.shape, _TABLE_AXES)
    positions, pairs = max(cache.shape[1], 1), q.shape[3] // 2
    if cos.shape[0] < positions or cos.shape[1] > pairs:
        raise ValueError(f"rotary_cos has shape {list(cos.shape)}, expected [at least {positions}, at most {pairs}]")


def checked_lengths(cache_seqlens: int | Tensor, most: int, q: Tensor) -> int | Tensor:
    """How many tokens each sequence has in the cache, before the new ones."""
    if isinstance(cache_seqlens, Tensor):
        check_list(cache_seqlens, "cache_seqlens", q.shape[0], "batch", q)
        return _within(cache_seqlens, "cache_seqlens", most)
    length = count(cache_seqlens, "cache_seqlens")
    if not 0 <= length <= most:
        raise ValueError(f"cache_seqlens is {length}, expected 0 to {most}")
    return length


def check_slot_list(cache_batch_idx: Tensor | None, q: Tensor, cache: Tensor) -> None:
    """All but its values. None stands for the first places, in order."""
    least = q.shape[0] if cache_batch_idx is None else 1
    if cache.shape[0] < least:
        raise ValueError(f"k_cache has a batch of {cache.shape[0]}, expected at least {least}")
    if cache_batch_idx is not None:
        check_list(cache_batch_idx, "cache_batch_idx", q.shape[0], "batch", q)


def checked_slots(cache_batch_idx: Tensor, cache: Tensor) -> Tensor:
    """Each sequence's place on the cache's first axis."""
    return _within(cache_batch_idx, "cache_batch_idx", cache.shape[0] - 1)


def _within(values: Tensor, name: str, most: int) -> Tensor:
    if may_read(values):
        for index, value in enumerate(values.tolist()):
            if not 0 <= value <= most:
                raise ValueError(f"{name}[{index}] is {value}, expected 0 to {most}")
    return values.clamp(0, most)


def _positions(starts: int | Tensor, tokens: int, device: torch.device) -> Tensor:
    """int64 [batch or 1, tokens]"""
    if tokens == 1 and isinstance(starts, Tensor):  # a step of decoding, which this spares a launch
        return starts.long()[:, None]
    return (starts[:, None] if isinstance(starts, Tensor) else starts) + torch.arange(tokens, device=device)[None]


def rotate_both(
    q: Tensor, k: Tensor, starts: int | Tensor, steps: int, tables: tuple[Tensor, Tensor], interleaved: bool
) -> tuple[Tensor, Tensor]:
    """The queries have `steps` positions: one each, or one for all."""
    of_k = _angles(starts, k.shape[1], tables)
    of_q = of_k if steps == k.shape[1] else _angles(starts, steps, tables)
    return _rotate(q, *of_q, interleaved), _rotate(k, *of_k, interleaved)


def _angles(starts: int | Tensor, tokens: int, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Their cosines and sines: float32 [batch or 1, tokens, 1, pairs]."""
    cos, sin = tables
    positions = _positions(starts, tokens, cos.device).clamp(max=cos.shape[0] - 1)[:, :, None]
    return cos[positions].float(), sin[positions].float()


def _rotate(tensor: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first pairs of channels: neighbours if `interleaved`, or else the two halves of that run."""
    pairs = cos.shape[3]
    shape, axis = ((pairs, 2), 4) if interleaved else ((2, pairs), 3)
    x, y = torch.unflatten(tensor[..., : 2 * pairs].float(), 3, shape).unbind(axis)
    turned = torch.stack([x * cos - y * sin, x * sin + y * cos], axis).flatten(3)
    turned = turned.to(tensor.dtype)
    return turned if 2 * pairs == tensor.shape[3] else torch.cat([turned, tensor[..., 2 * pairs :]], 3)


def write(caches: tuple[Tensor, Tensor], slots: Tensor | None, starts: int | Tensor, k: Tensor, v: Tensor) -> None:
    batch, added, _, _ = k.shape
    k_cache, v_cache = caches
    # Indexing by tensors takes longer than a short row's attention.
    if slots is None and not isinstance(starts, Tensor):
        k_cache[:batch, starts : starts + added] = k
        v_cache[:batch, starts : starts + added] = v
        return
    rows = (torch.arange(batch, device=k.device) if slots is None else slots.long())[:, None]
    positions = _positions(starts, added, k.device)
    k_cache[rows, positions] = k
    v_cache[rows, positions] = v


def read(cache: Tensor, slots: Tensor | None, batch: int, filled: int | None) -> Tensor:
    """As [batch, heads, tokens, dim]. `filled` is the length of every sequence, if they are known to share one."""
    if filled is not None:
        cache = cache[:, :filled]
    if slots is not None:
        cache = cache.index_select(0, slots)
    elif cache.shape[0] != batch:
        cache = cache[:batch]
    return cache.transpose(1, 2)
