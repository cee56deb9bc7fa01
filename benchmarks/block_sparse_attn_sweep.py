"""Time the functions of block_sparse_attn beside torch's, as the sweeps of `blocksieve bench` do our own."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from block_sparse_attn import block_sparse_attn_func
from block_sparse_attn.flash_attn_interface import flash_attn_func, flash_attn_with_kvcache
from blocksieve.cli.bench.sweep import shapes
from blocksieve.cli.bench.sweep.calls import Call, Pair, random_blocks, starts, tokens_first, torch_on_tokens_first
from blocksieve.cli.bench.sweep.report import run_sweep, show_sweep
from blocksieve.cli.common import terminal
from blocksieve.cli.common.timing import add_burst_argument


def dense(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    q, k, v = tokens_first(q, k, v)
    return Pair(partial(flash_attn_func, q, k, v), partial(torch_on_tokens_first, q, k, v))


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


CPU_CALLS = (
    Call("flash_attn_func", dense, (shapes.TINY, shapes.PATCHES), ["bfloat16"]),
    Call("flash_attn_with_kvcache", cached, shapes.DECODING, ["bfloat16"]),
    Call("block_sparse_attn_func", masked, (shapes.TEXT,), ["bfloat16"]),
)
GPU_CALLS = (
    Call("flash_attn_func", dense, (shapes.TINY, shapes.IMAGES, shapes.DOCUMENT), ["bfloat16"]),
    Call("flash_attn_with_kvcache", cached, (shapes.LATE_TOKEN, shapes.LONG_CACHE, shapes.MANY_CACHES), ["bfloat16"]),
    Call("block_sparse_attn_func", masked, (shapes.TEXT, shapes.DOCUMENT), ["bfloat16"]),
)


def execute(options: argparse.Namespace) -> int:
    calls = GPU_CALLS if options.gpu else CPU_CALLS
    report = run_sweep(calls, options.gpu, options.burst_ms / 1000, None, terminal.progress)
    show_sweep(report)
    return int(any(row["wrong_result"] for row in report["calls"]))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(prog="block_sparse_attn_sweep.py", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on the GPU, and not the CPU")
    add_burst_argument(parser)
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
