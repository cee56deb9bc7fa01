"""The core's checks, for tensors that native code will not touch, so that every back end refuses alike.

The core is shown stand-ins: CPU tensors of the same shapes and dtypes, each a view of a single zero.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from blocksieve._abi import library as _native
from blocksieve._api.mask import BLOCK_AXES, LIST_AXES, BlockMask, bits_shape, mask_shape
from blocksieve._arguments import scalars
from blocksieve._arguments.scalars import KV_AXES, Q_AXES
from blocksieve._backends.native import attention as _calls
from blocksieve._backends.native import video as _video_calls
from blocksieve._types.options import Choice, Options, map_arrays, upload_lists
from blocksieve._types.video import VideoOptions, upload_video_lists
from blocksieve.arrays import check_axes, describe, kind_of, type_text
from blocksieve.arrays.torch_kind import check_device
from blocksieve.arrays.torch_memory import check_plain


def stand_in(tensor: object, name: str, beside: Tensor | None = None, beside_name: str = "q") -> Tensor:
    """Checks what a stand-in cannot show: that this is a plain tensor, on the device of `beside`."""
    if not isinstance(tensor, Tensor):
        kind_of(tensor, name)
        raise TypeError(f"{name} is {type_text(type(tensor))}, expected a torch tensor for the back end 'torch'")
    check_plain(tensor, name)
    if beside is not None:
        check_device(tensor, name, beside, beside_name)
    return _zeros(tensor.shape, tensor.dtype)


def check_attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    tensors = stand_in(q, "q"), stand_in(k, "k", q), stand_in(v, "v", q)
    inputs = _calls.describe_inputs(*tensors)
    shown = _shown_options(options, q, tensors[1])
    args = _calls.attention_args(inputs, _output_like(inputs[0]), _native.ABSENT, shown)
    _native.check(_native.library.blocksieve_attention_query(args, None, None))
    _check_rule_values(q, k, options)


def check_select(q: Tensor, k: Tensor, choice: Choice, options: Options) -> None:
    tensors = stand_in(q, "q"), stand_in(k, "k", q)
    inputs = describe(tensors[0], "q", Q_AXES), describe(tensors[1], "k", KV_AXES)
    scalars.check_tokens(q, "q")
    scalars.check_tokens(k, "k")
    shape = mask_shape(q, k, choice.block)
    result = BlockMask(_zeros(bits_shape(shape), torch.int32), shape[3], choice.block)
    shown = _shown_options(options, q, tensors[1])
    _native.check(_native.library.blocksieve_select_query(_calls.select_args(inputs, result, choice, shown), None))
    _check_rule_values(q, k, options)


def check_video(q: Tensor, k: Tensor, v: Tensor, options: VideoOptions) -> None:
    tensors = stand_in(q, "q"), stand_in(k, "k", q), stand_in(v, "v", q)
    inputs = _calls.describe_inputs(*tensors)
    shown = options._replace(attention=_shown_options(options.attention, q, tensors[1]))
    has_share_array = not isinstance(options.share, (float, list, type(None)))
    if has_share_array:
        shown = shown._replace(share=stand_in(options.share, options.share_name, q))
    shown = upload_video_lists(shown, tensors[1])
    args = _video_calls.video_args(inputs, _output_like(inputs[0]), None, shown)
    _native.check(_native.library.blocksieve_video_query(args, None, None))
    _check_rule_values(q, k, options.attention)
    if has_share_array and checks_values(q):
        one_token = _zeros((1, q.shape[1], 1, 1), q.dtype)
        budget = VideoOptions((1, 1, 1), 0, options.head_shares.cpu(), options.by_top_p)
        _video_calls.forward(one_token, one_token, one_token, budget, with_choice=False)


def check_blocks(blocks: Tensor, block: tuple[int, int]) -> None:
    shown = stand_in(blocks, "blocks")
    check_axes(shown, "blocks", BLOCK_AXES)
    BlockMask.from_dense(shown[:0], block)


def check_lists(indices: Tensor, counts: Tensor, kv_blocks: int, block: tuple[int, int]) -> None:
    shown_indices, shown_counts = stand_in(indices, "indices"), stand_in(counts, "counts", indices, "indices")
    check_axes(shown_indices, "indices", LIST_AXES)
    if checks_values(indices):
        BlockMask.from_indices(indices.cpu(), counts.cpu(), kv_blocks, block)
    else:
        BlockMask.from_indices(shown_indices, shown_counts, 0, block)
        BlockMask.from_indices(shown_indices[:0], shown_counts[:0], kv_blocks, block)


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _output_like(tensor: bytes) -> bytes:
    return _native.TENSOR.pack(*_native.TENSOR.unpack(tensor)[:-4], 1, 1, 1, 1)  # an output has no stride of 0


def _shown_options(options: Options, q: Tensor, shown_k: Tensor) -> Options:
    shown = map_arrays(options, lambda array, name: stand_in(array, name, q))
    return upload_lists(shown._replace(backend=None), shown_k)


def checks_values(tensor: Tensor) -> bool:
    return tensor.is_cpu or os.environ.get("BLOCKSIEVE_CHECK") == "1"


def _check_rule_values(q: Tensor, k: Tensor, options: Options) -> None:
    """The core reads values only when it runs. So it is run with no heads, and for the heads' ranges with no tokens."""
    if not checks_values(q):
        return
    host = map_arrays(options._replace(mask=None, modifiers=None), lambda array, _: array.cpu())
    no_heads = [_zeros((tensor.shape[0], 0, tensor.shape[2], 1), q.dtype) for tensor in (q, k)]
    sequences = Options(key_lengths=host.key_lengths, packing=host.packing)
    _calls.forward(no_heads[0], no_heads[1], no_heads[1], sequences, with_lse=False)
    if host.streaming is not None:
        no_tokens = _zeros((1, q.shape[1], 0, 1), q.dtype)
        _calls.forward(no_tokens, no_tokens, no_tokens, Options(streaming=host.streaming), with_lse=False)
