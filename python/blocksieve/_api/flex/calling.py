"""Turns a call with a mask of FlexAttention into one with a BlockMask and rules."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blocksieve._api.flex.refusals import refusal
from blocksieve._api.flex.state import State
from blocksieve._api.flex.translation import Translation, translate
from blocksieve._types.options import Options
from blocksieve._types.shapes import KV_AXES, Q_AXES
from blocksieve.arrays import Array, check_axes, is_traced, kind_of, type_text


class _Kept(NamedTuple):
    problem: Hashable
    state: State
    translation: Translation


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]  # What it gives depends on the mask's values.
def with_flex_mask(flex_mask: Any, q: Array, k: Array, v: Array, options: Options) -> tuple[Array, Array, Options]:
    """The k, v and options that give FlexAttention's result, under any other rules that `options` has."""
    _check_call(flex_mask, q, k, v)
    mask, diagonal = _translation(flex_mask, q, k)
    options = options._replace(mask=mask)
    if diagonal is None:
        return k, v, options
    q_tokens, kv_tokens, modifiers = q.shape[2], k.shape[2], options.modifiers
    if modifiers is not None and modifiers.align_to_lengths:
        raise refusal("that is causal", "none with align_to_lengths, which would move its diagonal")
    reach = diagonal - (kv_tokens - q_tokens)  # past the key at which a query stands
    if reach == 0 and options.streaming is None:  # `causal` would also change which blocks are local.
        return k, v, options._replace(causal=True)
    if reach >= 0:
        left, right = options.window or (None, None)
        return k, v, options._replace(window=(left, reach if right is None else min(right, reach)))
    # No query sees the last keys. Without them the two alignments agree, but the queries stand elsewhere.
    slopes = None if modifiers is None else modifiers.alibi_slopes
    placed = {"key_lengths": options.key_lengths, "window": options.window, "streaming": options.streaming}
    for name, rule in {**placed, "alibi_slopes": slopes}.items():
        if rule is not None:
            raise refusal(f"that is causal from the top left of {q_tokens} x {kv_tokens} tokens", f"none with {name}")
    return k[:, :, :q_tokens], v[:, :, :q_tokens], options._replace(causal=True)


def _check_call(flex_mask: Any, q: Array, k: Array, v: Array) -> None:
    for array, name, axes in (q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES):
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} is {type_text(type(array))}, expected a torch tensor with a FlexAttention mask")
        check_axes(array, name, axes)
    if v.shape[2] != k.shape[2]:  # Cutting both would hide it from the core.
        raise ValueError(f"v has shape {list(v.shape)}, expected {list(k.shape)} ({', '.join(KV_AXES)})")
    if flex_mask.kv_indices.device != q.device:
        raise refusal(f"on {flex_mask.kv_indices.device}", f"{q.device} like q")
    if is_traced(type(q)) or kind_of(q, "q").is_capturing(q):
        raise refusal("in a trace or a CUDA graph", "blocksieve's own there, since a replay could not check it again")


def _translation(flex_mask: Any, q: Tensor, k: Tensor) -> Translation:
    problem = q.shape[:3], k.shape[2], flex_mask.shape, flex_mask.BLOCK_SIZE
    kept = _kept.get(flex_mask)
    if kept is None or kept.problem != problem or not kept.state.is_that_of(flex_mask):
        with torch.inference_mode(False), torch.no_grad():  # A later call may have to save the bits for its gradient.
            translation = translate(flex_mask, q.shape[0], q.shape[1], q.shape[2], k.shape[2])
        kept = _kept[flex_mask] = _Kept(problem, State(flex_mask), translation)
    return kept.translation
