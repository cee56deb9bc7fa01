"""Dense, block-mask and streaming heads, as one mask and one streaming rule for all heads.

Blocksieve intersects its rules. So a head that has no plane gets a mask that is all on, and a head that does not
stream gets a sink that covers every key.
"""

from __future__ import annotations

import torch
from torch import Tensor

import blocksieve as bs
from block_sparse_attn._checks import check_beside, check_list, check_shape, may_read

_EVERY_KEY = torch.iinfo(torch.int32).max
_MASK_AXES = ("batch", "planes", "q_blocks", "kv_blocks")


def replace_ones_with_count(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A copy with the n-th 1 replaced by n, and the number of 1s."""
    is_one = tensor == 1
    return torch.where(is_one, is_one.cumsum(-1, dtype=tensor.dtype), tensor), is_one.sum()


def check_head_lists(head_mask_type: Tensor, streaming_info: Tensor | None, q: Tensor) -> None:
    check_list(head_mask_type, "head_mask_type", q.shape[1], "heads", q)
    if streaming_info is not None:
        check_list(streaming_info, "streaming_info", 2 * q.shape[1], "2 * heads", q)


def check_exact_streaming(is_causal: bool, streaming_info: Tensor | None) -> None:
    if not is_causal:
        raise AssertionError("exact_streaming is set and is_causal is not, expected both")
    if streaming_info is None:
        raise AssertionError("streaming_info is None, expected a tensor for token streaming (exact_streaming)")


def check_mask(mask: Tensor, name: str, batch: int, tokens: tuple[int, int], block: tuple[int, int], q: Tensor) -> None:
    """All but the number of planes."""
    check_beside(mask, name, _MASK_AXES, q)
    rows, columns = (tokens[0] + block[0] - 1) // block[0], (tokens[1] + block[1] - 1) // block[1]
    check_shape(mask, name, (batch, mask.shape[1], rows, columns), _MASK_AXES)


def head_rules(
    head_mask_type: Tensor, streaming_info: Tensor | None, mask: Tensor | None, streaming_block: tuple[int, int] | None
) -> tuple[Tensor | None, bs.Streaming | None]:
    """The blocks of each head, and the streaming rule, where the 1s of `head_mask_type` take the planes in turn."""
    if mask is not None:
        planes, heads = mask.shape[1], head_mask_type.shape[0]
        ones = head_mask_type.tolist().count(1) if may_read(head_mask_type) else None
        if planes > heads or (ones is not None and ones != planes):
            wanted = f"at most {heads}" if ones is None else ones
            raise AssertionError(f"base_blockmask has {planes} planes, expected {wanted}: the 1s in head_mask_type")
        if mask.dtype != torch.bool:
            mask = mask != 0
        if planes == heads:  # Then every type is 1.
            return mask, None
        head_mask_type = replace_ones_with_count(head_mask_type)[0]
    return numbered_head_rules(head_mask_type, streaming_info, mask, streaming_block)


def numbered_head_rules(
    types: Tensor, streaming_info: Tensor | None, mask: Tensor | None, streaming_block: tuple[int, int] | None
) -> tuple[Tensor | None, bs.Streaming | None]:
    """The same for a bool mask, where type t takes plane t - 1. A head whose rule is not given is dense."""
    if may_read(types):
        _check_types(types.tolist(), None if streaming_info is None else streaming_info.tolist(), mask)
    blocks = streaming = None
    if mask is not None and mask.shape[1] > 0:
        blocks = mask.index_select(1, types.clamp(1, mask.shape[1]) - 1) | (types <= 0)[:, None, None]
    if streaming_info is not None:
        ranges = streaming_info.view(types.shape[0], 2).masked_fill((types >= 0)[:, None], _EVERY_KEY)
        streaming = bs.Streaming(ranges[:, 0], ranges[:, 1], streaming_block)
    return blocks, streaming


def _check_types(types: list[int], ranges: list[int] | None, mask: Tensor | None) -> None:
    for head, kind in enumerate(types):
        if kind > 0:
            if mask is None:
                raise ValueError(f"head_mask_type[{head}] is {kind}, expected 0 or less without base_blockmask")
            if kind > mask.shape[1]:
                raise ValueError(
                    f"head_mask_type[{head}] is {kind}, expected at most {mask.shape[1]}: the planes of base_blockmask"
                )
        elif kind < 0:
            if ranges is None:
                raise ValueError(f"head_mask_type[{head}] is {kind}, expected 0 or more without streaming_info")
            for at in 2 * head, 2 * head + 1:
                if ranges[at] < 0:
                    raise ValueError(f"streaming_info[{at}] is {ranges[at]}, expected 0 or more")
