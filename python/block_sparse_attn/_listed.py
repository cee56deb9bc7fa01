"""Both passes in the form of the native module: heads are numbered, masks are lists, and there is no autograd."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from block_sparse_attn import _checks, _heads, _rules
from block_sparse_attn._calls import attend_with_extras
from block_sparse_attn._errors import Rejecting
from block_sparse_attn._index_lists import blocks_from_lists
from block_sparse_attn._packing import NAMES, Packing, checked_packing, pack, spread
from block_sparse_attn._s_dmask import round_multiple

_ROW_NAMES = {**NAMES, "base_blockmask": "row_blockmask", "indices": "row_blockmask"}
_COLUMN_NAMES = {
    **NAMES,
    "base_blockmask": "col_blockmask",
    "indices": "col_blockmask",
    "q_blocks": "kv_blocks",
    "kv_blocks": "q_blocks",
}
_LSE_AXES = ("batch", "heads", "max_seqlen_q")


class ListedCall(NamedTuple):
    """The arguments that the passes share."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    m_block_dim: int
    n_block_dim: int
    head_mask_type: Tensor
    streaming_info: Tensor | None
    blockmask: Tensor | None  # a list for each row in the forward pass, and for each column in the backward pass
    max_seqlen_q_: int
    max_seqlen_k_: int
    p_dropout: float
    softmax_scale: float | None
    is_causal: bool
    window_size_left: int
    window_size_right: int
    exact_streaming: bool = False
    deterministic: bool = False


def forward(
    call: ListedCall, return_softmax: bool, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(out, softmax_lse, S_dmask, rng_state)"""
    with Rejecting(RuntimeError, _ROW_NAMES), torch.no_grad():
        packing, rules = _translate(call, generator, by_columns=False)
        seed: Any = call.q.new_zeros(1, dtype=torch.int64) if rules.dropout is None else rules.dropout.seed
        return *attend_with_extras(call.q, call.k, call.v, packing, rules, return_softmax), pad(seed, (0, 1))


def backward(
    call: ListedCall, dout: Tensor, out: Tensor, lse: Tensor, targets: list[Tensor | None], rng_state: Tensor | None
) -> list[Tensor]:
    """[dq, dk, dv, softmax_d]. A gradient is written into its entry of `targets`, if that is a tensor."""
    from block_sparse_attn._gradients import gradients  # It registers Blocksieve's operators, which takes time.

    inputs = call.q, call.k, call.v
    with Rejecting(RuntimeError, _COLUMN_NAMES), torch.no_grad():
        packing, rules = _translate(call, _recorded_seed(call, rng_state), by_columns=True)
        _check_forward_results(dout, out, lse, call.q, packing)
        for target, name, like in zip(targets, ("dq", "dk", "dv"), inputs):
            if target is not None:
                _check_same_form(target, name, like)
        packed_lse = pack(lse.mT, packing.cu_seqlens_q, len(call.q)).T
        results = gradients(*inputs, out, packed_lse, dout, packing, rules)
        softmax_d = _softmax_d(dout, out, packing, rules)
        return [*(new if target is None else target.copy_(new) for target, new in zip(targets, results)), softmax_d]


def _translate(
    call: ListedCall, randomness: torch.Generator | Tensor | None, by_columns: bool
) -> tuple[Packing, _rules.Rules]:
    q, types, ranges, mask = call.q, call.head_mask_type, call.streaming_info, call.blockmask
    if call.exact_streaming:
        _heads.check_exact_streaming(call.is_causal, ranges)
    block = _rules.checked_block(call.m_block_dim, call.n_block_dim)
    packing = checked_packing(
        q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k, call.max_seqlen_q_, call.max_seqlen_k_
    )
    _heads.check_head_lists(types, ranges, q)
    if mask is not None:
        batch, tokens = call.cu_seqlens_q.shape[0] - 1, packing.longest()
        if by_columns:
            _heads.check_mask(mask, "col_blockmask", batch, (tokens[1], tokens[0]), (block[1], block[0]), q)
            mask = blocks_from_lists(mask, block).mT
        else:
            _heads.check_mask(mask, "row_blockmask", batch, tokens, block, q)
            mask = blocks_from_lists(mask, block)
    blocks, streaming = _heads.numbered_head_rules(types, ranges, mask, None if call.exact_streaming else block)
    causal, window = _rules.causality_and_window(call.is_causal, (call.window_size_left, call.window_size_right))
    scale, dropout = _rules.checked_scale(call.softmax_scale), _rules.new_dropout(call.p_dropout, q, randomness)
    return packing, _rules.Rules(causal, window, scale, bool(call.deterministic), dropout, blocks, block, streaming)


def _recorded_seed(call: ListedCall, rng_state: Tensor | None) -> Tensor | None:
    if _checks.real(call.p_dropout, "p_dropout") <= 0:
        return None
    if not isinstance(rng_state, Tensor) or rng_state.shape != (2,) or rng_state.dtype != torch.int64:
        raise ValueError(f"rng_state is {rng_state!r}, expected the forward pass's, since p_dropout is above 0")
    return rng_state[:1]


def _check_forward_results(dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, packing: Packing) -> None:
    _check_same_form(dout, "dout", q)
    _check_same_form(out, "out", q)
    _checks.check_beside(lse, "softmax_lse", _LSE_AXES, q)
    shape = len(packing.cu_seqlens_q) - 1, q.shape[1], packing.max_seqlen_q
    _checks.check_shape(lse, "softmax_lse", shape, _LSE_AXES)
    if lse.dtype != torch.float32:
        raise TypeError(f"softmax_lse is {lse.dtype}, expected torch.float32")


def _check_same_form(tensor: Tensor, name: str, like: Tensor) -> None:
    _checks.check_like(tensor, name, _checks.PACKED_AXES, like)
    _checks.check_shape(tensor, name, like.shape, _checks.PACKED_AXES)


def _softmax_d(dout: Tensor, out: Tensor, packing: Packing, rules: _rules.Rules) -> Tensor:
    """dout . out without the factor of dropout, as float32 [batch, heads, whole blocks of max_seqlen_q]."""
    sums = dout.float().mul_(out).sum(2)
    if rules.dropout is not None and rules.dropout.factor is not None:
        sums /= rules.dropout.factor
    longest = round_multiple(packing.max_seqlen_q, _rules.BLOCK[0])
    return spread(sums, packing.cu_seqlens_q, longest, 0)[0].mT.contiguous()
