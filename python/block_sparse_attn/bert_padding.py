"""Between padded batches and sequences that lie end to end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


class IndexFirstAxis(torch.autograd.Function):
    """input[indices]"""

    @staticmethod
    def forward(ctx: Any, input: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape = input.shape
        return input.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
        return d_rows.new_zeros(ctx.shape).index_add_(0, ctx.saved_tensors[0], d_rows), None


class IndexPutFirstAxis(torch.autograd.Function):
    """`first_axis_dim` rows of zeros, but for `values` at `indices`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
        ctx.save_for_backward(indices)
        return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None]:
        return d_rows.index_select(0, ctx.saved_tensors[0]), None, None


class IndexFirstAxisResidual(torch.autograd.Function):
    """(input[indices], input)"""

    @staticmethod
    def forward(ctx: Any, input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(indices)
        return input.index_select(0, indices), input.detach()

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_input: Tensor) -> tuple[Tensor, None]:
        return d_input.index_add(0, ctx.saved_tensors[0], d_rows), None


index_first_axis: Any = IndexFirstAxis.apply
index_put_first_axis: Any = IndexPutFirstAxis.apply
index_first_axis_residual: Any = IndexFirstAxisResidual.apply


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The rows of hidden_states [batch, tokens, ...] at which attention_mask [batch, tokens] is set. Waits for the GPU.

    Returns:
        The rows, their int64 places among all batch * tokens, int32 cu_seqlens, and the longest length.
    """
    return _unpad(hidden_states, attention_mask, attention_mask.count_nonzero(1))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` where several sequences share a row, from its start. The mask's entries that are not zero are
    their lengths."""
    tokens = torch.arange(attention_mask_in_length.shape[1], device=attention_mask_in_length.device)
    is_kept = tokens < attention_mask_in_length.sum(1, keepdim=True)
    return _unpad(hidden_states, is_kept, attention_mask_in_length[attention_mask_in_length != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: [batch, seqlen, ...], with zeros for padding."""
    rows: Tensor = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *hidden_states.shape[1:])


def _unpad(hidden_states: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero().flatten()
    lengths = pad(lengths, (1, 0))
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
