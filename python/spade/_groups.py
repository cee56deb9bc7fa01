"""The heads that share a scheme, and the checks of a sparse call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from blocksieve.arrays import wants_gradient
from spade._budget import Budget
from spade._config import SparseHeadConfig
from spade._tiling import Tiling

CHUNK = 64  # the keys that one of attention's chunk_lengths covers
SUMMARIES = {"max": "maximum", "min": "minimum", "mean": "mean"}  # Blocksieve's name for each mode


class Side(NamedTuple):
    """A scheme's queries, or its keys."""

    tiling: Tiling
    summaries: dict[str, str]  # Blocksieve's name for each of the user's labels


class Scheme(NamedTuple):
    config: SparseHeadConfig
    queries: Side
    keys: Side


class Group(NamedTuple):
    scheme: Scheme
    heads: Sequence[int]
    budget: Budget


def checked_scheme(config: SparseHeadConfig, tokens: int) -> Scheme:
    """Made afresh for each call, because a config's attributes may be written."""
    if config.inter_select_mode is not None and not callable(config.symbol_inter_estimator):
        raise TypeError(f"symbol_inter_estimator is {config.symbol_inter_estimator!r}, expected a function")
    for name in "q_intra_summarizer_mode", "k_intra_summarizer_mode":
        if getattr(config, name) not in (None, "MeanSim"):
            raise ValueError(f"{name} is {getattr(config, name)!r}, expected 'MeanSim' or None")
    queries = _side(config, "block_size_q", "q_inter_summarizer_mode")
    if tokens != queries.tiling.tokens:
        text = f" and {queries.tiling.text} of text" if queries.tiling.text else ""
        raise ValueError(f"q has {tokens} tokens, expected {queries.tiling.tokens}: the grid {config.seqlen3d}{text}")
    return Scheme(config, queries, _side(config, "block_size_kv", "k_inter_summarizer_mode"))


def _side(config: SparseHeadConfig, block_name: str, modes_name: str) -> Side:
    tiling = Tiling.of(config.seqlen3d, getattr(config, block_name), config.context_length)
    if tiling.volume % CHUNK:
        raise AssertionError(f"{block_name} is {tiling.block}, expected a volume that is a multiple of {CHUNK}")
    modes = getattr(config, modes_name) or {}
    if not (isinstance(modes, dict) and all(mode in SUMMARIES for mode in modes.values())):
        raise ValueError(f"{modes_name} is {modes!r}, expected a dict from labels to 'max', 'min' or 'mean'")
    return Side(tiling, {label: SUMMARIES[mode] for label, mode in modes.items()})


def check_inputs(**tensors: Tensor) -> None:
    """Of a sparse call. One of them is q."""
    q = tensors["q"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {type(tensor).__name__}, expected a torch tensor")
        if tensor.dim() != 4 or len(tensor) != 1:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [1, tokens, heads, dim]")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} is {tensor.dtype}, expected a floating-point dtype")
        if tensor.shape != q.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(q.shape)} like q")
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, expected {q.device} like q")
        if wants_gradient(tensor):
            raise ValueError(f"{name} requires a gradient, which a sparse call does not give: use torch.no_grad()")


def check_real_tokens(real_tokens: int, name: str, tiling: Tiling) -> None:
    if not tiling.video_tokens <= real_tokens <= tiling.tokens:
        wanted = f"{tiling.video_tokens} to {tiling.tokens}: the video and the real prompt"
        raise ValueError(f"{name} is {real_tokens}, expected {wanted}")
