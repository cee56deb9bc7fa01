"""Calls that launch every kernel. `python calls.py FILE` records in that file what they ask of the stand-in."""

from __future__ import annotations

import itertools
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import stand_in

import blocksieve as bs
from blocksieve import _dispatch
from blocksieve._api import stages
from blocksieve._types.options import Modifiers, Options, Packing
from blocksieve._types.video import VideoOptions
from blocksieve.arrays.gpu_array import GpuArray

GPUS = stand_in.H100, stand_in.A100, stand_in.RTX_4090
DTYPES = ml_dtypes.bfloat16, np.float16
# For each width of kernel, a head size whose rows are whole vectors, and one whose rows are not.
DIMS = 64, 20, 128, 100, 256, 250


def qkv(device=1, dtype=np.float16, dim=64, queries=300, keys=300, batch=2, heads=4, kv_heads=2):
    shapes = (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2
    return [GpuArray(shape, dtype, device) for shape in shapes]


def mask_for(q, k, block):
    shape = 1, q.shape[1], -(-q.shape[2] // block[0]), -(-k.shape[2] // block[1])
    return bs.BlockMask.from_dense(GpuArray(shape, bool, q.device), block)


def both_passes(q, k, v, options):
    out, lse = _dispatch.attention(q, k, v, options, with_lse=True)
    _dispatch.attention_backward(q, k, v, out, lse, out, None, options)


def attend(device, dtype, dim):
    q, k, v = qkv(device, dtype, dim, queries=9000, keys=2100)
    bs.attention(*qkv(device, dtype, dim, queries=2, keys=2100))
    dropout = Modifiers(bs.Dropout(0.1, GpuArray([1], np.int64, device)), None, False)
    for block, backend in itertools.product([(64, 64), (128, 128)], [None, "sm80"]):
        mask = mask_for(q, k, block)
        for deterministic in False, True:
            both_passes(q, k, v, Options(mask, causal=True, backend=backend, deterministic=deterministic))
        both_passes(q, k, v, Options(mask, backend=backend, modifiers=dropout))
        if dim <= 128:
            bs.attention(q, k, v, mask, precision="8bit", backend=backend)


def attend_to_video(device, dtype, dim):
    q, k, v = qkv(device, dtype, dim, queries=9000, keys=9100, batch=1)
    for precision in ("full", "8bit")[: 1 + (dim <= 128)]:
        bs.video_attention(q, k, v, density=0.2, exact=[(0, 100)], precision=precision)
    options = VideoOptions(None, 0, 0.2)
    out, chosen = _dispatch.video_attention(q, k, v, options, with_choice=True)
    _dispatch.video_backward(q, k, v, out, out, chosen, options)


def select_and_regroup(device, dtype, dim):
    q, k, _ = qkv(device, dtype, dim)
    bs.select(q, k, 0.3)
    order = GpuArray((2, 4, 320), np.int32, device)
    for wanted in ["mean"], ["cosines"], stages.RESULTS:
        results = stages.gather(q, order, 64, wanted)
    stages.scatter(results["slots"], order, q)


def use_options(device):
    q, k, v = qkv(device)
    slopes = GpuArray([4], np.float32, device)
    bs.attention(q, k, v, dropout=bs.Dropout(0.1, seed=7), alibi_slopes=slopes, window=(100, 5), scale=-0.5)
    bs.attention(q, k, v, causal=True, streaming=bs.Streaming(64, 128), key_lengths=GpuArray([2], np.int64, device))
    bs.attention(*qkv(device, keys=0))
    starts = GpuArray([4], np.int32, device)
    both_passes(*qkv(device, batch=1), Options(packing=Packing(starts, starts, 200, 200)))
    both_passes(*qkv(device, dim=128, queries=40000, keys=100), Options())
    bs.video_attention(*qkv(device, dim=128, queries=75600, keys=75600, batch=1, heads=40, kv_heads=40), (21, 45, 80))
    bs.video_attention(q, k, v, top_p=0.9, tail=False, return_choice=True)
    for dim in 64, 20:
        bs.select(*qkv(device, np.float32, dim)[:2], top_p=0.9)
    indices, counts = GpuArray((1, 4, 3, 2), np.int32, device), GpuArray((1, 4, 3), np.int32, device)
    mask = bs.BlockMask.from_indices(indices, counts, 3)
    mask.to_dense()
    _dispatch.count_pairs(mask, 300, 300, Options())


def make_calls():
    for device in range(1, 1 + len(GPUS)):
        for dtype, dim in itertools.product(DTYPES, DIMS):
            for calls in attend, attend_to_video, select_and_regroup:
                calls(device, dtype, dim)
        use_options(device)


if __name__ == "__main__":
    driver = stand_in.Driver(*GPUS)
    try:
        make_calls()
    finally:
        assert driver.faults == []
    compiled = sorted(name for fatbin in driver.fatbins for name in fatbin.kernels)
    Path(sys.argv[1]).write_text(json.dumps({"compiled": compiled, "work": driver.work}), encoding="utf-8")
