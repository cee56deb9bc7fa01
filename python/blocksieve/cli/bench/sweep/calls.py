"""Each of our calls, with the call of torch that it replaces. torch's masks are made outside the clock."""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.dlpack import from_dlpack

import blocksieve
from blocksieve._abi.header import ABSENT
from blocksieve._abi.library import check, lib
from blocksieve._backends.native.attention import attention_args
from blocksieve._backends.native.calling import describe_inputs
from blocksieve._types.options import Options
from blocksieve.arrays import kind_of
from blocksieve.cli.bench.sweep import hosts, shapes
from blocksieve.cli.bench.sweep.pairs import BFLOAT16, FLOAT32, VIDEO_DENSITY, Call, Make, Pair

_BLOCK = 128
_MASK_DENSITY, _DROPOUT = 0.5, 0.1
_SINK = 64
_BARE = "C's blocksieve_attention, by ctypes"
_BOTH = *FLOAT32, *BFLOAT16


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


def _bare(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """What a C program pays, and ctypes' own call. The arguments, the result and the workspace are ready."""
    kind, out, size = kind_of(q, "q"), torch.full_like(q, torch.nan), ctypes.c_size_t()
    args = attention_args(describe_inputs(q, k, v), kind.describe_new(out), ABSENT, Options())
    check(lib.blocksieve_attention_query(args, None, size))
    context, workspace = kind.context(q, size.value)

    def ours(_held: object = workspace) -> Tensor:
        check(lib.blocksieve_attention(args, context))
        return out

    return Pair(ours, _torch(q, k, v))


def _eight_bit(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    return Pair(partial(blocksieve.attention, q, k, v, precision="8bit"), _torch(q, k, v))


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


def sink_and_local(q: Tensor) -> tuple[int, int, Tensor]:
    """In tokens, and what they let each query see, for causal self-attention."""
    local, places = q.shape[2] // 4, torch.arange(q.shape[2], device=q.device)
    behind = places[:, None] - places
    return _SINK, local, (behind >= 0) & ((places < _SINK) | (behind < local))


def _streaming(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    sink, local, seen = sink_and_local(q)
    ours = partial(blocksieve.attention, q, k, v, causal=True, streaming=blocksieve.Streaming(sink, local))
    return Pair(ours, _torch(q, k, v, attn_mask=seen))


def _alibi(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    slopes, places = torch.logspace(-1, -8, q.shape[1], 2, device=q.device), torch.arange(q.shape[2], device=q.device)
    biases = (-slopes[None, :, None, None] * (places[:, None] - places).abs()).to(q.dtype)
    return Pair(partial(blocksieve.attention, q, k, v, alibi_slopes=slopes), _torch(q, k, v, attn_mask=biases))


def _flex(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    from torch.nn.attention.flex_attention import create_block_mask

    mask = create_block_mask(lambda batch, head, i, j: j <= i, None, None, q.shape[2], k.shape[2], str(q.device))
    return Pair(partial(blocksieve.attention, q, k, v, mask), _torch(q, k, v, is_causal=True))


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


def _listed(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    blocks, seen = random_blocks(q)
    lists = blocks.int().argsort(descending=True).int(), blocks.sum(3).int(), blocks.shape[3]
    return Pair(
        lambda: blocksieve.attention(q, k, v, blocksieve.BlockMask.from_indices(*lists)),
        _torch(q, k, v, attn_mask=seen),
    )


def _read_mask(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Beside the same of a mask that is kept as a bool tensor."""
    blocks, _ = random_blocks(q)
    mask = blocksieve.BlockMask.from_dense(blocks)
    return Pair(lambda: (mask.to_dense(), mask.density()), lambda: (blocks.clone(), blocks.float().mean().item()))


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


def _selected(q: Tensor, k: Tensor, v: Tensor, density: float = VIDEO_DENSITY) -> Pair:
    return Pair(lambda: blocksieve.attention(q, k, v, blocksieve.select(q, k, density)), _torch(q, k, v))


def _video(q: Tensor, k: Tensor, v: Tensor, density: float = VIDEO_DENSITY) -> Pair:
    return Pair(partial(blocksieve.video_attention, q, k, v, None, density), _torch(q, k, v))


def _trained(make: Make, q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Both passes."""
    leaves, d_out = [tensor.detach().requires_grad_() for tensor in (q, k, v)], q.flip(2)
    ours, theirs, _ = make(*leaves)
    return Pair(
        lambda: torch.autograd.grad(ours(), leaves, d_out), lambda: torch.autograd.grad(theirs(), leaves, d_out)
    )


_ALL_SELECTED, _WHOLE_VIDEO = partial(_selected, density=1), partial(_video, density=1)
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
    Call("attention, mask from indices", _listed, (shapes.TEXT,)),
    Call("attention, FlexAttention's mask", _flex, (shapes.TEXT,)),
    Call("BlockMask.to_dense and density", _read_mask, (shapes.PROMPT,)),
    Call("attention, streaming", _streaming, (shapes.PROMPT,)),
    Call("attention, ALiBi", _alibi, (shapes.TEXT,)),
    Call("attention, dropout", _dropout, (shapes.PATCHES,), equals_torch=False),
    Call("attention, training", partial(_trained, _dense), _TRAINED),
    Call("attention, causal, training", partial(_trained, _causal), (shapes.TEXT, shapes.PROMPT), _BOTH),
    Call("varlen_attention", _packed, (shapes.WINDOWS, shapes.PATCHES)),
    Call("select and attention", _selected, (shapes.PROMPT, shapes.CLIP), FLOAT32, False, _ALL_SELECTED),
    Call("video_attention", _video, (shapes.PROMPT, shapes.CLIP), FLOAT32, False, _WHOLE_VIDEO),
    Call("video_attention, training", partial(_trained, _video), (shapes.PROMPT, shapes.CLIP), equals_torch=False),
    Call("scaled_dot_product_attention", _swapped, (shapes.TINY, shapes.PATCHES)),
    Call("scaled_dot_product_attention", _swapped, (shapes.CLIP,), equals_torch=False),
    Call(_BARE, _bare, (shapes.TINY, shapes.EARLY_TOKEN, shapes.PATCHES)),
    *hosts.CPU_CALLS,
)

_GPU_TRAINED = shapes.TEXT, shapes.IMAGES, shapes.CAPTION, shapes.DOCUMENT, shapes.WIDE_DOCUMENT, shapes.MANY_WINDOWS
_VIDEOS = shapes.SHORT_VIDEO, shapes.VIDEO

GPU_CALLS = (
    Call("attention", _dense, shapes.GPU_DENSE, BFLOAT16),
    Call("attention", _dense, (shapes.IMAGES, shapes.LONG_CACHE), ("float16",)),
    Call("attention, CuPy", _cupy, (shapes.TINY, shapes.IMAGES, shapes.LATE_TOKEN), ("float16",)),
    Call("attention, causal", _causal, (shapes.TEXT, shapes.DOCUMENT, shapes.WIDE_DOCUMENT), BFLOAT16),
    Call("attention, lengths", _padded, (shapes.IMAGES, shapes.MANY_CACHES), BFLOAT16),
    Call("attention, window", _window, (shapes.DOCUMENT,), BFLOAT16),
    Call("attention, mask", _masked, (shapes.TEXT, shapes.DOCUMENT), BFLOAT16),
    Call("attention, mask from indices", _listed, (shapes.TEXT,), BFLOAT16),
    Call("attention, FlexAttention's mask", _flex, (shapes.DOCUMENT,), BFLOAT16),
    Call("BlockMask.to_dense and density", _read_mask, (shapes.PROMPT,), BFLOAT16),
    Call("attention, streaming", _streaming, (shapes.DOCUMENT,), BFLOAT16),
    Call("attention, ALiBi", _alibi, (shapes.IMAGES,), BFLOAT16),
    Call("attention, 8 bits", _eight_bit, (shapes.SHORT_VIDEO,), BFLOAT16),
    Call("attention, dropout", _dropout, (shapes.IMAGES, shapes.DOCUMENT), BFLOAT16, equals_torch=False),
    Call("attention, training", partial(_trained, _dense), _GPU_TRAINED, BFLOAT16),
    Call("attention, causal, training", partial(_trained, _causal), (shapes.DOCUMENT,), BFLOAT16),
    Call("attention, dropout, training", partial(_trained, _dropout), (shapes.IMAGES,), BFLOAT16, equals_torch=False),
    Call("varlen_attention", _packed, (shapes.MANY_WINDOWS, shapes.IMAGES), BFLOAT16),
    Call("select and attention", _selected, _VIDEOS, BFLOAT16, False, _ALL_SELECTED),
    Call("video_attention", _video, _VIDEOS, BFLOAT16, False, _WHOLE_VIDEO),
    Call("video_attention, training", partial(_trained, _video), _VIDEOS, BFLOAT16, equals_torch=False),
    Call("scaled_dot_product_attention", _swapped, (shapes.TINY, shapes.IMAGES), BFLOAT16),
    Call("scaled_dot_product_attention", _swapped, _VIDEOS, BFLOAT16, equals_torch=False),
    Call(_BARE, _bare, (shapes.TINY, shapes.LATE_TOKEN, shapes.IMAGES), BFLOAT16),
    *hosts.GPU_CALLS,
)
