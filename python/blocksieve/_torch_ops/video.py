"""The operators of video_attention and its backward pass. The first returns its choice, which the second is given."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from blocksieve import _dispatch
from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._arguments.defaults import TUNING
from blocksieve._arguments.options import checked_backend
from blocksieve._arguments.video import checked_grid
from blocksieve._torch_ops.common import (
    check_tensor,
    check_tensors,
    checked_autocast,
    define,
    either,
    follow_autocast,
    needs_gradient,
    refuse_second_derivative,
    refuse_tangents,
    split_lengths,
    warn_if_differentiated,
)
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import Options
from blocksieve._types.shapes import KV_AXES, Q_AXES, bits_shape, mask_shape
from blocksieve._types.video import ChoiceArrays, VideoOptions, choice_forms
from blocksieve.arrays import Array
from blocksieve.arrays.torch_memory import check_plain

SCHEMA = (
    "Tensor? key_lengths, Tensor? head_shares, SymInt[]? length_list, float[]? share_list, float? share, bool by_top_p,"
    " SymInt[]? grid, SymInt grid_start, SymInt[] exact, float? scale, bool tail, bool deterministic, str? backend,"
    " bool eight_bit, bool is_differentiated"
)
TENSORS = SCHEMA.count("Tensor")  # They come first, because autograd saves them apart from the rest.
CHOICE = ChoiceArrays._fields  # The mask passes as its bits.


def video_attention(q: Tensor, k: Tensor, v: Tensor, options: VideoOptions) -> tuple[Tensor, ChoiceArrays | None]:
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES))
    if not torch.compiler.is_dynamo_compiling():  # Its tensors have no tangents. The kernel asks again.
        refuse_tangents(q=q, k=k, v=v)
    out, *choice = torch.ops.blocksieve.video_attention.default(q, k, v, *_flatten(options, q, k, v))
    return out, _join_choice(q, k, *choice)


def eager_video_attention(
    q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool
) -> tuple[Tensor, ChoiceArrays | None]:
    """The operator is called only for its derivative, since it always returns a choice and takes only tensors."""
    q, k, v = checked_autocast(q, "q"), checked_autocast(k, "k"), checked_autocast(v, "v")
    if needs_gradient(q, k, v):
        for tensor, name in (q, "q"), (k, "k"), (v, "v"):  # A wrapper would meet the operator before any check.
            check_plain(check_tensor(tensor, name), name)
        return video_attention(q, k, v, options)
    refuse_tangents(q=q, k=k, v=v)
    return _dispatch.video_attention(q, k, v, options, with_choice)


def _flatten(options: VideoOptions, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    """The arguments of SCHEMA."""
    attention, share = options.attention, options.share
    key_lengths, length_list = split_lengths(attention.key_lengths, q, k)
    return (
        key_lengths,
        None if share is None or isinstance(share, (list, float)) else check_tensor(share, options.share_name, q),
        length_list,
        share if isinstance(share, list) else None,
        share if isinstance(share, float) else None,
        options.by_top_p,
        options.grid,
        options.grid_start,
        options.exact,
        attention.scale,
        options.tail,
        attention.deterministic,
        attention.backend,
        attention.eight_bit,
        needs_gradient(q, k, v),
    )


def _unflatten(flat: tuple[Any, ...]) -> VideoOptions:
    """torch's setting is read as a kernel runs, so it holds for a graph that was traced without it."""
    lengths, shares, length_list, share_list, share, by_top_p, grid, start, exact, scale, tail, *rest = flat
    deterministic, backend, eight_bit, is_differentiated = rest
    attention = Options(
        scale=scale,
        key_lengths=either(lengths, length_list),
        backend=None if backend is None else checked_backend(backend),  # Another build may have traced it.
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
        eight_bit=eight_bit and not is_differentiated,
    )
    return VideoOptions(
        *checked_grid(grid, start), either(shares, share_list, share), by_top_p, tail, attention, tuple(exact)
    )


def _join_choice(q: Tensor, k: Tensor, *choice: Tensor) -> ChoiceArrays:
    *arrays, bits = choice
    return ChoiceArrays._make([*arrays, MaskBits(bits.contiguous(), mask_shape(q, k, VIDEO_BLOCK)[3], VIDEO_BLOCK)])


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Any:
    refuse_tangents(q=q, k=k, v=v)
    options = _unflatten(flat)
    out, chosen = _dispatch.video_attention(q, k, v, options, with_choice=True)
    warn_if_differentiated(*flat[-2:])
    assert chosen is not None
    # What the library has not written.
    if options.eight_bit:
        chosen.lse.zero_()
    if options.eight_bit or not options.tail or (options.share is None and k.shape[2] < TUNING.least_sparse_keys):
        chosen.tail_shares.zero_()
    return out, *chosen[:-1], chosen.mask._bits


def _fake_forward(q: Tensor, k: Tensor, *others: Any) -> Any:
    arrays = [q.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None) for shape, dtype in choice_forms(q, k)]
    bits = q.new_empty(bits_shape(mask_shape(q, k, VIDEO_BLOCK)), dtype=torch.int32)
    return torch.empty_like(q), *arrays, bits


def _run_backward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, d_out: Tensor, *rest: Any) -> Any:
    refuse_tangents(d_out=d_out)
    options, chosen = _unflatten(rest[len(CHOICE) :]), _join_choice(q, k, *rest[: len(CHOICE)])
    if options.eight_bit:  # It was traced with no gradient, and its out is too rough for one.
        options = options.in_full_precision()
        out, again = _dispatch.video_attention(q, k, v, options, with_choice=True)
        chosen = again or chosen
    return _dispatch.video_backward(q, k, v, out, d_out, chosen, options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + TENSORS])
    ctx.mark_non_differentiable(*output[1:])
    ctx.constants = inputs[3 + TENSORS :]


def _differentiate(ctx: Any, d_out: Tensor, *d_choice: Any) -> tuple[Tensor | None, ...]:
    q, k, v, out, *tensors = ctx.saved_tensors
    gradients = torch.ops.blocksieve.video_attention_backward.default(q, k, v, out, d_out, *tensors, *ctx.constants)
    return (*gradients, *[None] * (TENSORS + len(ctx.constants)))


define(
    "video_attention",
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor{', Tensor' * len(CHOICE)})",
    _run_forward,
    _fake_forward,
)
define(
    "video_attention_backward",
    f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor d_out, {', '.join(f'Tensor {name}' for name in CHOICE)},"
    f" {SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    lambda q, k, v, *others: (torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)),
)
follow_autocast("video_attention")
torch.library.register_autograd("blocksieve::video_attention", _differentiate, setup_context=_save)
torch.library.register_autograd("blocksieve::video_attention_backward", refuse_second_derivative)
