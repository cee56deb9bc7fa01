"""The arguments of each function. They have no keywords, and 0.0.2 moved the block sizes towards the end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_PACKING = "cu_seqlens_q", "cu_seqlens_k"
_BLOCK = "m_block_dim", "n_block_dim"
_WINDOW = "window_size_left", "window_size_right"
_FLAGS = "exact_streaming", "return_softmax"
_RULES = "head_mask_type", "streaming_info", "blockmask", "max_seqlen_q_", "max_seqlen_k_", "p_dropout", "softmax_scale"
_TENSORS = "dout", "q", "k", "v", "out", "softmax_lse", "dq", "dk", "dv"
_LAST = "deterministic", "generator", "rng_state"

# Those of 0.0.1, and those of 0.0.2.
FORWARD = (
    ("q", "k", "v", *_PACKING, *_BLOCK, *_RULES, "is_causal", *_FLAGS, *_WINDOW, "generator"),
    ("q", "k", "v", *_PACKING, *_RULES, "is_causal", *_WINDOW, *_BLOCK, *_FLAGS, "generator"),
)
BACKWARD = (
    (*_TENSORS, *_PACKING, *_BLOCK, *_RULES, "zero_tensors", "is_causal", *_WINDOW, *_LAST),
    (*_TENSORS, *_PACKING, *_RULES, "zero_tensors", "is_causal", *_WINDOW, *_BLOCK, *_LAST),
)


def bind(
    function: str, arguments: Sequence[Any], orders: tuple[tuple[str, ...], tuple[str, ...]]
) -> tuple[dict[str, Any], bool]:
    """The arguments by name, and whether they came in the order of 0.0.1."""
    older, newer = orders
    if len(arguments) != len(older):
        raise TypeError(f"{function} got {len(arguments)} arguments, expected {len(older)}: {', '.join(newer)}")
    first_to_differ = arguments[newer.index("head_mask_type")]
    is_older = not (isinstance(first_to_differ, Tensor) and first_to_differ.ndim > 0)
    return dict(zip(older if is_older else newer, arguments)), is_older
