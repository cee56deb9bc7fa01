"""Sparse attention inside diffusers' own Ulysses exchange, which gives each process every token of some heads."""

from __future__ import annotations

from typing import Any, Callable, NoReturn

from diffusers.models import attention_dispatch
from torch import Tensor


def check_parallelism(config: Any, text_follows_video: bool) -> None:
    """`config` is a processor's, which has one only under context parallelism."""
    if config is None:
        return
    if (ring_degree := config.context_parallel_config.ring_degree) > 1:
        raise ValueError(
            f"ring_degree is {ring_degree}, expected 1: blocksieve chooses among all the keys, which ring attention "
            "never brings together. Use ContextParallelConfig(ulysses_degree=...)"
        )
    if text_follows_video:
        raise ValueError("context parallelism is enabled for HunyuanVideo, but blocksieve supports it only for Wan")


def exchanged(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor, config: Any
) -> Tensor:
    out: Tensor = attention_dispatch._templated_context_parallel_attention(
        query,
        key,
        value,
        forward_op=lambda context, query, key, value, *defaults, **others: attend(query, key, value),
        backward_op=_refuse_gradient,
        _parallel_config=config,
    )
    return out


def _refuse_gradient(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("blocksieve's sparse calls have no gradient under diffusers' context parallelism")
