"""The operators of attention and its backward pass. Packed sequences reach them as a batch of one, with cu_seqlens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve import _dispatch
from blocksieve._torch_ops.common import (
    check_tensor,
    check_tensors,
    checked_autocast,
    define,
    follow_autocast,
    needs_gradient,
    refuse_second_derivative,
    refuse_tangents,
    warn_if_differentiated,
)
from blocksieve._torch_ops.schema import SCHEMA, TENSORS, Flat, flatten, unflatten
from blocksieve._torch_ops.wrappers import on_wrappers
from blocksieve._types import option_arrays
from blocksieve._types.options import Options
from blocksieve._types.shapes import KV_AXES, Q_AXES
from blocksieve.arrays import Array, WrapperError, is_traced, may_autocast
from blocksieve.arrays.torch_private import may_have_tangents

_MAY_BE_LISTS = "key_lengths", "sink", "local"


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES))
    if not torch.compiler.is_dynamo_compiling():  # Its tensors have no tangents. The kernel asks again.
        refuse_tangents(q=q, k=k, v=v, alibi_slopes=_slopes(options))
    return torch.ops.blocksieve.attention.default(q, k, v, *flatten(options, q, k, needs_gradient(q, k, v)))


def eager_attention(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> Any:
    """What the operator does, autocast and autograd included, for calls that nothing traces."""
    if not isinstance(q, Tensor) or may_autocast(q):
        q, k, v = checked_autocast(q, "q"), checked_autocast(k, "k"), checked_autocast(v, "v")
    if may_have_tangents():
        refuse_tangents(q=q, k=k, v=v, alibi_slopes=_slopes(options))
    if not needs_gradient(q, k, v):
        return _dispatch.attention(q, k, v, options, with_lse)
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES))
    results = Attention.apply(q, k, v, options, with_lse)
    return results if with_lse else (results, None)


class Attention(torch.autograd.Function):
    """The operator's autograd formula, without the dispatcher and flat arguments: most of a call's host time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, with_lse: bool) -> Any:
        eight_bit = options.eight_bit
        if eight_bit:
            options = options.in_full_precision()
        ctx.form, arrays = option_arrays.split(options)
        tensors, ctx.lists = _tensors_and_lists(arrays, q) if arrays else ((), ())
        out, lse = _dispatch.attention(q, k, v, _as_torch_is_set(options), True)
        warn_if_differentiated(eight_bit, True)
        ctx.save_for_backward(q, k, v, out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return (out, lse) if with_lse else out  # Autograd takes its time over each result.

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        saved = ctx.saved_tensors
        arrays = [values if tensor is None else tensor for tensor, values in zip(saved[5:], ctx.lists)]
        options = option_arrays.join(ctx.form, arrays)
        gradients = _gradients(saved, d_out, d_lse, lambda: options, lambda: flatten(options, saved[0], saved[1], True))
        return (*gradients, None, None)


def _tensors_and_lists(arrays: dict[str, Array], q: Tensor) -> tuple[list[Any], list[Any]]:
    """Each value is in one of the two, and has None in the other. A list is copied, since its owner may change it."""
    tensors, lists = [], []
    for name, value in arrays.items():
        is_list = isinstance(value, (list, tuple)) and name in _MAY_BE_LISTS
        tensors.append(None if is_list else check_tensor(value, name, q))
        lists.append(list(value) if is_list else None)
    return tensors, lists


def _slopes(options: Options) -> Array | None:
    return None if options.modifiers is None else options.modifiers.alibi_slopes


def _as_torch_is_set(options: Options) -> Options:
    """torch's setting is read as a kernel runs, so it holds for a graph that was traced without it."""
    return options._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else options


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Any:
    options = _as_torch_is_set(unflatten(Flat(*flat)))
    refuse_tangents(q=q, k=k, v=v, alibi_slopes=_slopes(options))
    results = _dispatch.attention(q, k, v, options, with_lse=True)
    warn_if_differentiated(*flat[-2:])
    return results


def _run_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, options: Options
) -> Any:
    if may_have_tangents():
        refuse_tangents(d_out=d_out, d_lse=d_lse)
    if options.eight_bit:
        raise NotImplementedError("attention was traced in 8 bits, which have no gradient: trace it with one required")
    return _dispatch.attention_backward(q, k, v, out, lse, d_out, d_lse, _as_torch_is_set(options))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + TENSORS])
    ctx.constants = inputs[3 + TENSORS :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    flat = (*saved[5:], *ctx.constants)
    return (*_gradients(saved, d_out, d_lse, lambda: unflatten(Flat(*flat)), lambda: flat), *[None] * len(flat))


def _gradients(
    saved: Sequence[Tensor],
    d_out: Tensor | None,
    d_lse: Tensor | None,
    options: Callable[[], Options],
    flat: Callable[[], Sequence[Any]],
) -> Any:
    """`saved` starts with q, k, v, out and lse. Of the two forms of the options, only the one that is needed is made.

    Autograd is told to make no zeros for a result that was not used: lse seldom is, and the kernels need none.
    """
    q, k, v, out, lse = saved[:5]
    inputs = q, k, v, out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse
    if is_traced(type(q), type(inputs[5])) or torch.is_grad_enabled():
        return torch.ops.blocksieve.attention_backward.default(*inputs, *flat())
    try:
        return _run_backward(*inputs, options())
    except WrapperError as refusal:
        return on_wrappers(refusal, torch.ops.blocksieve.attention_backward.default, inputs, *flat())


def _backward_kernel(*arguments: Any) -> Any:
    q, k, v, out, lse, d_out, d_lse, *flat = arguments
    return _run_backward(q, k, v, out, lse, d_out, d_lse, unflatten(Flat(*flat)))


define(
    "attention",
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
    _run_forward,
    lambda q, *others: (torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)),
)
define(
    "attention_backward",
    f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    _backward_kernel,
    lambda q, k, v, *others: (torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)),
)
follow_autocast("attention")
torch.library.register_autograd("blocksieve::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("blocksieve::attention_backward", refuse_second_derivative)
