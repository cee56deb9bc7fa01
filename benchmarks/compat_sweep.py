"""Time the packages block_sparse_attn and spade beside torch, as the sweeps of `blocksieve bench` do our own calls.

They are built on blocksieve, whose commands therefore may not import them.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial

import torch
from spade_call import call_first, make_engine
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from block_sparse_attn import (
    block_sparse_attn_func,
    block_sparse_attn_func_bnsh,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    token_streaming_attn_func,
)
from blocksieve.cli.bench.sweep import shapes
from blocksieve.cli.bench.sweep.calls import random_blocks, sink_and_local, starts, tokens_first, torch_on_tokens_first
from blocksieve.cli.bench.sweep.pairs import BFLOAT16, VIDEO_DENSITY, Call, Pair
from blocksieve.cli.bench.sweep.report import run_sweep, show_sweep
from blocksieve.cli.common import terminal
from blocksieve.cli.common.timing import add_burst_argument


def dense(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    q, k, v = tokens_first(q, k, v)
    return Pair(partial(flash_attn_func, q, k, v), partial(torch_on_tokens_first, q, k, v))


def packed(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    tensors, packing = tokens_first(q, k, v), (starts(q), starts(k), q.shape[2], k.shape[2])
    q, k, v = (tensor.flatten(0, 1) for tensor in tensors)
    return Pair(partial(flash_attn_varlen_func, q, k, v, *packing), partial(torch_on_tokens_first, *tensors))


def cached(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """Appends the last token, and attends."""
    q, k, v = tokens_first(q, k, v)
    new_k, new_v, filled = k[:, -1:].clone(), v[:, -1:].clone(), k.shape[1] - 1
    k[:, filled:] = v[:, filled:] = torch.nan  # Ours is called first, so the check sees its append.

    def theirs() -> Tensor:
        k[:, filled:], v[:, filled:] = new_k, new_v
        return torch_on_tokens_first(q, k, v)

    return Pair(partial(flash_attn_with_kvcache, q, k, v, new_k, new_v, cache_seqlens=filled), theirs)


def masked(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    (blocks, seen), tensors = random_blocks(q), tokens_first(q, k, v)
    rules = starts(q), starts(k), q.new_ones(q.shape[1], dtype=torch.int32), None, blocks, q.shape[2], k.shape[2]
    q, k, v = (tensor.flatten(0, 1) for tensor in tensors)
    return Pair(
        partial(block_sparse_attn_func, q, k, v, *rules), partial(torch_on_tokens_first, *tensors, attn_mask=seen)
    )


def batched(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    (blocks, seen), types = random_blocks(q), q.new_ones(q.shape[1], dtype=torch.int32)
    return Pair(
        partial(block_sparse_attn_func_bnsh, q, k, v, types, blocks, m_block_dim=128, n_block_dim=128),
        partial(scaled_dot_product_attention, q, k, v, seen),
    )


def streaming(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    (sink, local, seen), tensors = sink_and_local(q), tokens_first(q, k, v)
    types = q.new_full((q.shape[1],), -1, dtype=torch.int32)
    rules = starts(q), starts(k), types, types.new_tensor([sink, local] * q.shape[1]), q.shape[2], k.shape[2]
    q, k, v = (tensor.flatten(0, 1) for tensor in tensors)
    return Pair(
        partial(token_streaming_attn_func, q, k, v, *rules), partial(torch_on_tokens_first, *tensors, attn_mask=seen)
    )


def engine(q: Tensor, k: Tensor, v: Tensor, density: float = VIDEO_DENSITY) -> Pair:
    """A sparse call, as Wan's patch sets it up."""
    made, tensors = make_engine(shapes.grid_of(q.shape[2]), q.shape[1], density), tokens_first(q, k, v)
    return Pair(partial(call_first, made, *tensors), partial(torch_on_tokens_first, *tensors))


# spade's budget does not count the blocks that padding adds, so a density of 1 would drop some.
WHOLE_ENGINE = partial(engine, density=64)
CPU_CALLS = (
    Call("flash_attn_func", dense, (shapes.TINY, shapes.PATCHES), BFLOAT16),
    Call("flash_attn_with_kvcache", cached, shapes.DECODING, BFLOAT16),
    Call("block_sparse_attn_func", masked, (shapes.TEXT,), BFLOAT16),
    Call("flash_attn_varlen_func", packed, (shapes.PATCHES,), BFLOAT16),
    Call("block_sparse_attn_func_bnsh", batched, (shapes.TEXT,), BFLOAT16),
    Call("token_streaming_attn_func", streaming, (shapes.PROMPT,), BFLOAT16),
    Call("spade's engine", engine, (shapes.SMALL_CLIP, shapes.DEEP_CLIP), BFLOAT16, False, WHOLE_ENGINE),
)
GPU_CALLS = (
    Call("flash_attn_func", dense, (shapes.TINY, shapes.IMAGES, shapes.DOCUMENT), BFLOAT16),
    Call("flash_attn_with_kvcache", cached, (shapes.LATE_TOKEN, shapes.LONG_CACHE, shapes.MANY_CACHES), BFLOAT16),
    Call("block_sparse_attn_func", masked, (shapes.TEXT, shapes.DOCUMENT), BFLOAT16),
    Call("flash_attn_varlen_func", packed, (shapes.IMAGES,), BFLOAT16),
    Call("block_sparse_attn_func_bnsh", batched, (shapes.TEXT,), BFLOAT16),
    Call("token_streaming_attn_func", streaming, (shapes.DOCUMENT,), BFLOAT16),
    Call("spade's engine", engine, (shapes.SHORT_VIDEO, shapes.WIDE_VIDEO), BFLOAT16, False, WHOLE_ENGINE),
)


def execute(options: argparse.Namespace) -> int:
    calls = GPU_CALLS if options.gpu else CPU_CALLS
    report = run_sweep(calls, options.gpu, options.burst_ms / 1000, None, terminal.progress)
    show_sweep(report)
    return int(any(row["wrong_result"] for row in report["calls"]))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(prog="compat_sweep.py", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on the GPU, and not the CPU")
    add_burst_argument(parser)
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
