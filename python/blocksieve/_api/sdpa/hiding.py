"""Finds which tokens a mask hides, if that is all it does.

In such a mask every row of a sample shows the same keys, in every head. But models give the rows of padded queries
forms of their own, so a row may also show a single key, such as its own or the first, or none.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve.arrays.torch_private import viewed_tensor, write_count

ORDINARY = -2  # in `sources`: the query sees the visible keys
BLIND = -1  # it sees none

_HIDING_BIAS = -9984.0  # -10,000 in bfloat16
_STEP_ENTRIES = 1 << 24


class Hiding(NamedTuple):
    """Its tensors start with the batch axes of the mask."""

    visible: Tensor  # bool [..., kv_tokens]
    sources: Tensor | None = None  # int64 [..., q_tokens or 1]: the one key that a query sees; None if all are ordinary
    is_trailing: bool = False  # The hidden keys are known to come last.


# By the id of the tensor that was viewed, and only while that lives: its write count, and the result for each view.
_known: dict[int, tuple[int, dict[object, Hiding | None]]] = {}


def evident_hiding(mask: Tensor) -> Hiding | None:
    """For the mask of a Call, if its shape and dtype are proof enough. This can be traced, and waits for nothing."""
    if mask.dtype == torch.bool and mask.shape[-3] == 1 and mask.shape[-2] == 1:
        return Hiding(mask[..., 0, 0, :], None, False)
    return None


def remembered_hiding(mask: Tensor) -> Hiding | None:
    """`inspected_hiding`, once for a tensor and its version. Hosts make a new view of their mask in each layer."""
    if mask.is_inference():  # It does not count its writes.
        return inspected_hiding(mask)
    owner, version = viewed_tensor(mask), write_count(mask)
    known = _known.get(id(owner))
    if known is None:
        weakref.finalize(owner, _known.pop, id(owner), None)
    if known is None or known[0] != version:
        known = _known[id(owner)] = version, {}
    view = mask.data_ptr(), mask.shape, mask.stride(), mask.dtype
    if view not in known[1]:
        with torch.inference_mode(False):  # A later call may have to save the result for its backward pass.
            known[1][view] = inspected_hiding(mask)
    return known[1][view]


def inspected_hiding(mask: Tensor) -> Hiding | None:
    """For the mask of a Call. It reads a few rows at a time, and waits for the device once."""
    rows = mask.shape[-2]
    step = max(_STEP_ENTRIES * rows // mask.numel(), 1)
    is_sound = mask.new_ones((), dtype=torch.bool)
    visible = torch.zeros_like(mask[..., 0, 0, :], dtype=torch.bool)
    counts = torch.empty_like(mask[..., 0, :, 0], dtype=torch.int32)
    firsts = torch.empty_like(counts, dtype=torch.int64)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        seen = mask[..., part, :]
        if mask.dtype != torch.bool:
            seen, hidden = seen == 0, seen <= _HIDING_BIAS
            is_sound &= (seen | hidden).all()
        if mask.shape[-3] > 1:
            is_sound &= (seen == seen[..., :1, :, :]).all()
        seen = seen[..., 0, :, :]
        counts[..., part] = seen.sum(-1, dtype=torch.int32)
        firsts[..., part] = seen.max(-1).indices
        visible |= (seen & (counts[..., part, None] > 1)).any(-2)
    # `visible` is the union of these rows, so each equals it if it has as many keys.
    is_ordinary = counts > 1
    is_sound &= (~is_ordinary | (counts == visible.sum(-1, keepdim=True))).all()
    if mask.dtype != torch.bool:  # The same finite bias on a whole sample hides nothing.
        is_sound &= ((counts > 0).any(-1) | mask[..., 0, 0, 0].isinf()).all()
    is_trailing = (visible[..., :-1] | ~visible[..., 1:]).all()
    only_hides, all_ordinary, trails = torch.stack([is_sound, is_ordinary.all(), is_trailing]).tolist()
    if not only_hides:
        return None
    sources = None if all_ordinary else firsts.masked_fill_(is_ordinary, ORDINARY).masked_fill_(counts == 0, BLIND)
    return Hiding(visible, sources, trails)
