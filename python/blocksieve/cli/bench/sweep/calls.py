"""Each of our calls, with the call of torch that it replaces. torch's masks are made outside the clock."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.dlpack import from_dlpack

import blocksieve
from blocksieve.cli.bench.sweep import shapes
from blocksieve.cli.bench.sweep.shapes import Shape

_BLOCK = 128
_MASK_DENSITY, _VIDEO_DENSITY, _DROPOUT = 0.5, 0.17, 0.1
_FLOAT32, _BOTH, _BFLOAT16 = ("float32",), ("float32", "bfloat16"), ("bfloat16",)


class Pair(NamedTuple):
    """Both give tensors of one layout, or tuples of them."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]


class Call(NamedTuple):
    name: str
    make: Callable[[Tensor, Tensor, Tensor], Pair]
    shapes: Sequence[Shape]
    dtypes: Sequence[str] = _FLOAT32
    equals_torch: bool = True  # otherwise it is approximate, or random
    needs: str = "torch"  # it is left out where this module is missing


def _torch(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[[], Tensor]:
    return partial(scaled_dot_product_attention, q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(blocksieve.attention, q, k, v), _torch(q, k, v))


def _numpy(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    arrays = q.numpy(), k.numpy(), v.numpy()
    return Pair(partial(blocksieve.attention, *arrays), lambda: _torch(*map(torch.from_numpy, arrays))().numpy())


def _cupy(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    import cupy

    arrays = [cupy.from_dlpack(tensor) for tensor in (q, k, v)]
    return Pair(partial(blocksieve.attention, *arrays), lambda: cupy.from_dlpack(_torch(*map(from_dlpack, arrays))()))


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(blocksieve.attention, q, k, v, causal=True), _torch(q, k, v, is_causal=True))


def _dropout(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(blocksieve.attention, q, k, v, dropout=_DROPOUT), _torch(q, k, v, dropout_p=_DROPOUT))


def _lengths_of(k: Tensor) -> Tensor:
    return torch.linspace(k.shape[2], k.shape[2] // 2, k.shape[0], device=k.device).int()


def _padded(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    lengths = _lengths_of(k)
    seen = torch.arange(k.shape[2], device=k.device) < lengths[:, None, None, None]
    return Pair(partial(blocksieve.attention, q, k, v, key_lengths=lengths), _torch(q, k, v, attn_mask=seen))


def _window(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    reach = k.shape[2] // 4
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril().triu(-reach)
    return Pair(partial(blocksieve.attention, q, k, v, window=(reach, 0)), _torch(q, k, v, attn_mask=seen))


def random_blocks(q: Tensor) -> tuple[Tensor, Tensor]:
    """By block and by token, for self-attention."""
    batch, heads, tokens, _ = q.shape
    count = -(-tokens // _BLOCK)
    blocks = torch.rand(batch, heads, count, count, generator=torch.Generator().manual_seed(0)) < _MASK_DENSITY
    blocks |= torch.eye(count, dtype=torch.bool)
    blocks, block_of = blocks.to(q.device), torch.arange(tokens, device=q.device) // _BLOCK
    return blocks, blocks[:, :, block_of[:, None], block_of]


def _masked(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    blocks, seen = random_blocks(q)
    return Pair(
        lambda: blocksieve.attention(q, k, v, blocksieve.BlockMask.from_dense(blocks)), _torch(q, k, v, attn_mask=seen)
    )


def tokens_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2).contiguous() for tensor in tensors]


def torch_on_tokens_first(*tensors: Tensor, **options: Any) -> Tensor:
    return _torch(*(tensor.transpose(1, 2) for tensor in tensors), **options)().transpose(1, 2)


def starts(q: Tensor) -> Tensor:
    return torch.arange(q.shape[0] + 1, dtype=torch.int32, device=q.device) * q.shape[2]


def _packed(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    tensors = tokens_first(q, k, v)
    packing = starts(q), starts(k), q.shape[2], k.shape[2]
    q, k, v = (tensor.flatten(0, 1) for tensor in tensors)
    return Pair(partial(blocksieve.varlen_attention, q, k, v, *packing), partial(torch_on_tokens_first, *tensors))


def _swapped(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(blocksieve.scaled_dot_product_attention, q, k, v), _torch(q, k, v))


def _selected(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(lambda: blocksieve.attention(q, k, v, blocksieve.select(q, k, _VIDEO_DENSITY)), _torch(q, k, v))


def _video(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(blocksieve.video_attention, q, k, v, None, _VIDEO_DENSITY), _torch(q, k, v))


def _trained(make: Callable[[Tensor, Tensor, Tensor], Pair], q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Both passes."""
    leaves, d_out = [tensor.detach().requires_grad_() for tensor in (q, k, v)], q.flip(2)
    ours, theirs = make(*leaves)
    return Pair(
        lambda: torch.autograd.grad(ours(), leaves, d_out), lambda: torch.autograd.grad(theirs(), leaves, d_out)
    )


_TRAINED = (
    shapes.TINY,
    shapes.WINDOWS,
    shapes.FRAMES,
    shapes.PATCHES,
    shapes.TEXT,
    shapes.CROSS,
    shapes.WIDE,
    shapes.NARROW,
)

CPU_CALLS = (
    Call("attention", _dense, shapes.DENSE, _BOTH),
    Call("attention", _dense, (shapes.PATCHES, shapes.LATE_TOKEN), ("float16",)),
    Call("attention, NumPy", _numpy, (shapes.TINY, shapes.PATCHES, shapes.EARLY_TOKEN)),
    Call("attention, causal", _causal, (shapes.WINDOWS, shapes.TEXT, shapes.PROMPT)),
    Call("attention, lengths", _padded, (shapes.PATCHES, shapes.MANY_TOKENS)),
    Call("attention, window", _window, (shapes.TEXT,)),
    Call("attention, mask", _masked, (shapes.TEXT, shapes.PROMPT)),
    Call("attention, dropout", _dropout, (shapes.PATCHES,), equals_torch=False),
    Call("attention, training", partial(_trained, _dense), _TRAINED),
    Call("attention, causal, training", partial(_trained, _causal), (shapes.TEXT, shapes.PROMPT), _BOTH),
    Call("varlen_attention", _packed, (shapes.WINDOWS, shapes.PATCHES)),
    Call("select and attention", _selected, (shapes.PROMPT, shapes.CLIP), equals_torch=False),
    Call("video_attention", _video, (shapes.PROMPT, shapes.CLIP), equals_torch=False),
    Call("video_attention, training", partial(_trained, _video), (shapes.PROMPT, shapes.CLIP), equals_torch=False),
    Call("scaled_dot_product_attention", _swapped, (shapes.TINY, shapes.PATCHES)),
    Call("scaled_dot_product_attention", _swapped, (shapes.CLIP,), equals_torch=False),
)

_GPU_TRAINED = shapes.TEXT, shapes.IMAGES, shapes.CAPTION, shapes.DOCUMENT, shapes.WIDE_DOCUMENT, shapes.MANY_WINDOWS
_VIDEOS = shapes.SHORT_VIDEO, shapes.VIDEO

GPU_CALLS = (
    Call("attention", _dense, shapes.GPU_DENSE, _BFLOAT16),
    Call("attention", _dense, (shapes.IMAGES, shapes.LONG_CACHE), ("float16",)),
    Call("attention, CuPy", _cupy, (shapes.TINY, shapes.IMAGES, shapes.LATE_TOKEN), ("float16",), needs="cupy"),
    Call("attention, causal", _causal, (shapes.TEXT, shapes.DOCUMENT, shapes.WIDE_DOCUMENT), _BFLOAT16),
    Call("attention, lengths", _padded, (shapes.IMAGES, shapes.MANY_CACHES), _BFLOAT16),
    Call("attention, window", _window, (shapes.DOCUMENT,), _BFLOAT16),
    Call("attention, mask", _masked, (shapes.TEXT, shapes.DOCUMENT), _BFLOAT16),
    Call("attention, dropout", _dropout, (shapes.IMAGES, shapes.DOCUMENT), _BFLOAT16, equals_torch=False),
    Call("attention, training", partial(_trained, _dense), _GPU_TRAINED, _BFLOAT16),
    Call("attention, causal, training", partial(_trained, _causal), (shapes.DOCUMENT,), _BFLOAT16),
    Call("attention, dropout, training", partial(_trained, _dropout), (shapes.IMAGES,), _BFLOAT16, equals_torch=False),
    Call("varlen_attention", _packed, (shapes.MANY_WINDOWS, shapes.IMAGES), _BFLOAT16),
    Call("select and attention", _selected, _VIDEOS, _BFLOAT16, equals_torch=False),
    Call("video_attention", _video, _VIDEOS, _BFLOAT16, equals_torch=False),
    Call("video_attention, training", partial(_trained, _video), _VIDEOS, _BFLOAT16, equals_torch=False),
    Call("scaled_dot_product_attention", _swapped, (shapes.TINY, shapes.IMAGES), _BFLOAT16),
    Call("scaled_dot_product_attention", _swapped, _VIDEOS, _BFLOAT16, equals_torch=False),
)
