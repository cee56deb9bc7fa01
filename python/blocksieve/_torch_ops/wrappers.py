"""Eager calls on tensors that have no memory of their own, which native code has refused.

Most such classes pass any operator on to the tensors inside them, as they do scaled_dot_product_attention. A DTensor
passes on only those that it knows, so its shards are taken out here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve._types.options import Options
from blocksieve.arrays import Array, WrapperError
from blocksieve.arrays.torch_memory import is_dtensor


def on_wrappers(refusal: WrapperError, function: Callable[..., Any], tensors: Sequence[Array], *rest: Any) -> Any:
    """`function(*tensors, *rest)`, which calls an operator. `tensors` starts with q and k."""
    if all(map(is_dtensor, tensors)):
        return _on_shards(refusal, function, tensors, *rest)
    try:
        return function(*tensors, *rest)
    except (WrapperError, torch.cuda.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, AssertionError) as error:  # Each class has its own way of declining an operator.
        cause = str(error).partition("\n")[0]
        raise WrapperError(f"{refusal} (through torch's dispatcher: {type(error).__name__}: {cause})") from error


def _on_shards(refusal: WrapperError, function: Callable[..., Any], tensors: Sequence[Array], *rest: Any) -> Any:
    q, options = tensors[0], rest[-1]
    for tensor, name in zip(tensors, "qkv"):
        if (tensor.device_mesh, tensor.placements) != (q.device_mesh, q.placements):
            seen, wanted = (f"{one.placements} on {one.device_mesh}" for one in (tensor, q))
            raise WrapperError(f"{name} is a DTensor placed as {seen}, expected {wanted} like q") from None
        if not _has_whole_heads(tensor):
            raise WrapperError(
                f"{name} is a DTensor of shape {list(tensor.shape)} placed as {tensor.placements}, expected replicas,"
                " or equal shards of the batch or the heads: redistribute it"
            ) from None
    if isinstance(options, Options) and options.modifiers is not None and options.modifiers.dropout is not None:
        # With one seed all shards would drop alike, and with several the replicas would differ.
        raise WrapperError("q is a DTensor, expected a plain tensor with dropout") from None
    results = on_wrappers(refusal, function, [tensor.to_local() for tensor in tensors], *rest)
    if not isinstance(results, tuple):  # a mask, which stays this rank's
        return results
    return tuple(
        type(q).from_local(result, q.device_mesh, q.placements, run_check=False)
        if isinstance(result, Tensor)
        else result
        for result in results
    )


def _has_whole_heads(tensor: Array) -> bool:
    """Shards must be equal, or a query head could lie on another rank than its key head."""
    splits: tuple[list[int], list[int]] = [], []
    for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape):
        if type(placement).__name__ == "Shard" and placement.dim in (0, 1):  # Its subclasses interleave.
            splits[placement.dim].append(ranks)
        elif not placement.is_replicate():
            return False
    return all(size % math.prod(ranks) == 0 for size, ranks in zip(tensor.shape, splits))
