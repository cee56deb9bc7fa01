"""The operators of attention and its backward pass. Packed sequences reach them as a batch of one, with cu_seqlens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from blocksieve import _dispatch
from blocksieve._torch_ops.common import (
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
from blocksieve._types.options import Options
from blocksieve._types.shapes import KV_AXES, Q_AXES
from blocksieve.arrays import Array, WrapperError, is_traced


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES))
    if not torch.compiler.is_dynamo_compiling():  # Its tensors have no tangents. The kernel asks again.
        refuse_tangents(q=q, k=k, v=v, alibi_slopes=_slopes(options))
    return torch.ops.blocksieve.attention.default(q, k, v, *flatten(options, q, k, needs_gradient(q, k, v)))


def eager_attention(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> Any:
    """What the operator does, autocast and autograd included, for calls that nothing traces."""
    q, k, v = checked_autocast(q, "q"), checked_autocast(k, "k"), checked_autocast(v, "v")
    refuse_tangents(q=q, k=k, v=v, alibi_slopes=_slopes(options))
    if not needs_gradient(q, k, v):
        return _dispatch.attention(q, k, v, options, with_lse)
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES))
    return Attention.apply(q, k, v, *flatten(options, q, k, is_differentiated=True))


class Attention(torch.autograd.Function):
    """The operator's autograd formula, without the dispatcher, which would take most of a call's host time."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _run_forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        return _differentiate(ctx, *d_results)


def _slopes(options: Options) -> Array | None:
    return None if options.modifiers is None else options.modifiers.alibi_slopes


def _options(flat: tuple[Any, ...]) -> Options:
    """torch's setting is read as a kernel runs, so it holds for a graph that was traced without it."""
    options = unflatten(Flat(*flat))
    return options._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else options


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Any:
    options = _options(flat)
    refuse_tangents(q=q, k=k, v=v, alibi_slopes=_slopes(options))
    results = _dispatch.attention(q, k, v, options, with_lse=True)
    warn_if_differentiated(*flat[-2:])
    return results


def _run_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *flat: Any
) -> Any:
    refuse_tangents(d_out=d_out, d_lse=d_lse)
    options = _options(flat)
    if options.eight_bit:
        raise NotImplementedError("attention was traced in 8 bits, which have no gradient: trace it with one required")
    return _dispatch.attention_backward(q, k, v, out, lse, d_out, d_lse, options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + TENSORS])
    ctx.constants = inputs[3 + TENSORS :]
    ctx.set_materialize_grads(False)  # lse is seldom used, and the kernels need no zeros in its place


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *tensors = ctx.saved_tensors
    flat = (*tensors, *ctx.constants)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    operator, inputs = torch.ops.blocksieve.attention_backward.default, (q, k, v, out, lse, d_out, d_lse)
    if is_traced(type(q), type(d_out)) or torch.is_grad_enabled():
        gradients = operator(*inputs, *flat)
    else:
        try:
            gradients = _run_backward(q, k, v, out, lse, d_out, d_lse, *flat)
        except WrapperError as refusal:
            gradients = on_wrappers(refusal, operator, inputs, *flat)
    return (*gradients, *[None] * len(flat))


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
    _run_backward,
    lambda q, k, v, *others: (torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)),
)
follow_autocast("attention")
torch.library.register_autograd("blocksieve::attention", _differentiate, setup_context=_save)
torch.library.register_autograd("blocksieve::attention_backward", refuse_second_derivative)
