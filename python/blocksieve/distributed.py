"""video_attention on several GPUs, by Ulysses sequence parallelism: ranks trade their tokens for whole heads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import blocksieve as bs
from blocksieve import _torch_ops
from blocksieve._arguments import scalars
from blocksieve._arguments.video import checked_exact, checked_grid, checked_share
from blocksieve._types.shapes import KV_AXES, Q_AXES
from blocksieve.arrays import check_axes, type_text
from blocksieve.arrays.torch_memory import check_plain

__all__ = ["video_attention"]


class _Tokens(NamedTuple):
    """How many a rank sends."""

    queries: int
    keys: int


@torch.compiler.disable  # type: ignore[untyped-decorator]  # The sizes come from other processes.
def video_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    grid: Sequence[int] | None = None,
    density: float | Sequence[float] | torch.Tensor | None = None,
    grid_start: int = 0,
    key_lengths: torch.Tensor | Sequence[int] | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    shared_tokens: int = 0,
    own_cache: bool = False,
    exact: Sequence[Sequence[int]] | None = None,
    top_p: float | Sequence[float] | torch.Tensor | None = None,
    scale: float | None = None,
    tail: bool = True,
    precision: str = "full",
    backend: str | None = None,
    deterministic: bool = False,
) -> torch.Tensor:
    """`blocksieve.video_attention` over the tokens of all ranks, joined in the order of the ranks. Every rank calls it.

    Args:
        q, k, v: this rank's tokens, any number of them, with all heads. If the ranks have more keys than queries in
            all, the joined queries are the last of the joined keys.
        group: the ranks that share the sequence; by default all.
        shared_tokens: this many of the last tokens of q, k and v, such as a prompt, are the same on every rank. They
            count once, at the end of the whole sequence, and every rank gets their result.
        own_cache: each rank's queries are its own last keys, and the keys before them are its cache. The whole sequence
            is then every rank's cache, followed by every rank's new tokens.
        The others: as in `blocksieve.video_attention`, of the whole sequence and all heads, and alike on every rank.

    Returns:
        The result for this rank's queries, of q's shape. It is differentiable, if every rank runs the backward pass.
    """
    rank, ranks = _place_in(group)
    with _together(group) as calls:
        q, k, v = _checked_tensors(q, k, v)
        shared_tokens = scalars.integer(shared_tokens, "shared_tokens", 0, min(q.shape[2], k.shape[2]))
        own_cache = scalars.flag(own_cache, "own_cache")
        if own_cache and k.shape[2] < q.shape[2]:
            raise ValueError(f"k has {k.shape[2]} tokens, expected at least the {q.shape[2]} of q, with own_cache")
        grid, grid_start = checked_grid(grid, grid_start)
        budgets = {"density": _checked_budget(density, "density", q), "top_p": _checked_budget(top_p, "top_p", q)}
        options: dict[str, Any] = {"grid": grid, "grid_start": grid_start, "key_lengths": key_lengths, "scale": scale}
        options.update(tail=tail, precision=precision, backend=backend, deterministic=deterministic)
        unsent = 0 if rank == ranks - 1 else shared_tokens
        sent = _Tokens(q.shape[2] - unsent, k.shape[2] - unsent)
        outgoing = _by_head(q, k, v, sent)
        terms = {**_layout(q, k, outgoing), "shared_tokens": shared_tokens, "own_cache": own_cache}
        terms.update(exact=_sorted_ranges(exact), **budgets, **options)
        calls.append((sent, {name: _summary(value, name) for name, value in terms.items()}))
    _check_alike([terms for _, terms in calls])
    tokens: list[_Tokens] = [count for count, _ in calls]
    _check_enough_keys(tokens)
    # A key head is ordered and pooled with the help of all its query heads, so they stay together.
    kv_heads = [k.shape[1] // ranks + (other < k.shape[1] % ranks) for other in range(ranks)]
    heads_per_key = q.shape[1] // k.shape[1]
    heads = [count * heads_per_key for count in kv_heads]
    own_heads = slice(sum(heads[:rank]), sum(heads[: rank + 1]))
    batch, dim = q.shape[0], q.shape[3]

    shapes = [(kv_heads[rank], batch, heads_per_key * queries + 2 * keys, dim) for queries, keys in tokens]
    parts = _exchange(outgoing.flatten(), [part.numel() for part in torch.split(outgoing, kv_heads)], shapes, group)
    del outgoing
    with _together(group):
        out, whole_k, whole_v = _joined(parts, tokens, heads_per_key, own_cache)
        del parts
        if heads[rank]:  # Otherwise the empty queries do as the result.
            options.update({name: _of_heads(budget, own_heads) for name, budget in budgets.items()})
            out = bs.video_attention(out, whole_k, whole_v, exact=exact, **options)
        del whole_k, whole_v
        returning, sizes = _by_rank(out, [count.queries for count in tokens], shared_tokens)
    parts = _exchange(returning, sizes, [(q.shape[2], batch, count, dim) for count in heads], group)
    return torch.cat([part.transpose(0, 1) for part in parts], 2).transpose(1, 2)


def _place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("there is no process group: start with torchrun, and call init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group does not hold rank {dist.get_rank()}, expected a call from its members only")
    return dist.get_rank(group), dist.get_world_size(group)


@contextmanager
def _together(group: dist.ProcessGroup | None) -> Iterator[list[Any]]:
    """If the block raises on one rank, it raises on all, so that none waits in the next exchange.

    What each rank has put in the list is in everyone's afterwards. This goes by the group's CPU back end, if any.
    """
    notes: list[Any] = []
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    try:
        yield notes
    except Exception as error:
        dist.all_gather_object(outcomes, f"{type(error).__name__}: {error}", group)
        raise
    dist.all_gather_object(outcomes, notes, group)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise RuntimeError(f"video_attention failed on rank {rank} of the group, with {outcome}")
    notes[:] = [note for outcome in outcomes for note in outcome]


def _checked_tensors(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What must hold before they can travel in one buffer. The core checks the rest."""
    for tensor, name in zip(tensors, "qkv"):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is {type_text(type(tensor))}, expected a torch tensor")
        check_plain(tensor, name)
        check_axes(tensor, name, Q_AXES if name == "q" else KV_AXES)
    q, k, v = map(_torch_ops.checked_autocast, tensors, "qkv")
    wanted = [q.shape[0], *k.shape[1:3], q.shape[3]]
    for tensor, name in (k, "k"), (v, "v"):
        if list(tensor.shape) != wanted:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {wanted} (batch, kv_heads, tokens, dim)")
        if (tensor.dtype, tensor.device) != (q.dtype, q.device):
            raise TypeError(f"{name} is {tensor.dtype} on {tensor.device}, expected {q.dtype} on {q.device}, as q")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"k has {k.shape[1]} heads, expected a divisor of q's {q.shape[1]}")
    return q, k, v


def _checked_budget(budget: object, name: str, q: torch.Tensor) -> Any:
    share = None if budget is None else checked_share(budget, name)
    shape = [len(share)] if isinstance(share, list) else list(getattr(share, "shape", [q.shape[1]]))
    if shape != [q.shape[1]]:
        raise ValueError(f"{name} has shape {shape}, expected [{q.shape[1]}]: one for each head, of all ranks")
    return share


def _of_heads(budget: Any, heads: slice) -> Any:
    return budget if budget is None or isinstance(budget, float) else budget[heads]


def _sorted_ranges(exact: Sequence[Sequence[int]] | None) -> list[tuple[int, int]]:
    edges = checked_exact(exact)
    return sorted(zip(edges[::2], edges[1::2]))


def _layout(q: torch.Tensor, k: torch.Tensor, by_head: torch.Tensor) -> dict[str, object]:
    return {
        "(batch, heads, kv_heads, dim)": (*q.shape[:2], k.shape[1], q.shape[3]),
        "the dtype": by_head.dtype,
        "the kind of device": by_head.device.type,
        "the need for gradients": by_head.requires_grad,
    }


def _summary(value: Any, name: str) -> str:
    """Reading a tensor on a GPU would wait for it."""
    if isinstance(value, torch.Tensor):
        check_plain(value, name)
        return str(value.tolist()) if value.is_cpu else f"a tensor of shape {list(value.shape)}"
    return str(list(value) if isinstance(value, tuple) else value)


def _check_alike(calls: Sequence[dict[str, str]]) -> None:
    for rank, call in enumerate(calls):
        for name, first in calls[0].items():
            if call[name] != first:
                raise ValueError(f"{name} is {first} on rank 0 and {call[name]} on rank {rank}, expected the same")


def _check_enough_keys(tokens: Sequence[_Tokens]) -> None:
    queries, keys = map(sum, zip(*tokens))
    if keys < queries:
        raise ValueError(f"k has {keys} tokens on all ranks together, expected at least the {queries} of q")


def _by_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tokens: _Tokens) -> torch.Tensor:
    """[kv_heads, batch, the tokens of each query head, of k and of v, dim]: what goes to one rank lies together."""
    queries = torch.unflatten(q[:, :, : tokens.queries], 1, (k.shape[1], q.shape[1] // k.shape[1])).unbind(2)
    return torch.cat([x.transpose(0, 1) for x in (*queries, k[:, :, : tokens.keys], v[:, :, : tokens.keys])], 2)


def _joined(
    parts: Sequence[torch.Tensor], tokens: Sequence[_Tokens], heads_per_key: int, own_cache: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The whole q, k and v of some heads, from each rank's `_by_head`."""
    pieces = []
    for part, (queries, keys) in zip(parts, tokens):
        cached = keys - queries if own_cache else 0
        q, *others = torch.split(part.transpose(0, 1), [heads_per_key * queries, *[cached, keys - cached] * 2], 2)
        pieces.append((torch.unflatten(q, 2, (heads_per_key, queries)), *others))
    new_q, cached_k, new_k, cached_v, new_v = zip(*pieces)
    return torch.cat(new_q, 3).flatten(1, 2), torch.cat(cached_k + new_k, 2), torch.cat(cached_v + new_v, 2)


def _by_rank(out: torch.Tensor, tokens: Sequence[int], shared_tokens: int) -> tuple[torch.Tensor, list[int]]:
    """Each rank's tokens and then the shared ones, as flat [tokens, batch, heads, dim]; and the size of each share."""
    by_token = out.movedim(2, 0)
    *owned, shared = by_token.tensor_split([*accumulate(tokens[:-1]), len(by_token) - shared_tokens])
    flat = torch.cat([piece for part in owned for piece in (part, shared)]).flatten()
    return flat, [part.numel() + shared.numel() for part in owned]


def _exchange(
    flat: torch.Tensor, sizes: list[int], shapes: Sequence[Sequence[int]], group: dist.ProcessGroup | None
) -> list[torch.Tensor]:
    """Sends `sizes[r]` elements to each rank r, and receives a tensor of `shapes[r]` from it."""
    incoming = [torch.Size(shape).numel() for shape in shapes]
    received = _AllToAll.apply(flat, sizes, incoming, group)
    return [part.view(shape) for part, shape in zip(received.split(incoming), shapes)]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, flat: torch.Tensor, outgoing: list[int], incoming: list[int], group: dist.ProcessGroup | None
    ) -> torch.Tensor:
        context.way_back = incoming, outgoing, group
        received = flat.new_empty(sum(incoming))
        dist.all_to_all_single(received, flat.contiguous(), incoming, outgoing, group)
        return received

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *context.way_back), None, None, None
