"""The ranks of test_distributed.py: each runs every case, on synthetic input, and writes down what it saw.

Under torchrun the arguments are a device and a folder. Otherwise they are folders, each named for a number of ranks.
"""

from __future__ import annotations

import json
import math
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import blocksieve as bs
from blocksieve.distributed import video_attention
from support.process_groups import fork_ranks, leave_process_group

GRID = 3, 11, 17  # 561 tokens, which neither 2 nor 4 divides
CASES = {
    "even": {"grid": (4, 12, 12)},
    "uneven tokens": {},
    "uneven heads": {"heads": 5, "kv_heads": 5},
    "grouped heads": {"heads": 6, "kv_heads": 3, "batch": 2},
    "one key head": {"heads": 2, "kv_heads": 1},
    "a rank with no tokens": {"starts": [0, 100, 130]},
    "a density for each head": {"heads": 6, "kv_heads": 3, "density": [0.1, 0.9, 0.3, 0.5, 1.0, 0.2]},
    "a tensor of top-p": {"density": None, "top_p": torch.tensor([0.2, 0.9, 0.5, 0.7])},
    "text on both sides": {"batch": 2, "grid_start": 70, "after": 40, "key_lengths": [671, 640]},
    "a shared prompt": {"batch": 2, "after": 40, "shared_tokens": 40, "key_lengths": torch.tensor([570, 601])},
    "options": {"tail": False, "scale": 0.5, "dtype": torch.bfloat16},
    "the torch back end": {"heads": 2, "kv_heads": 2, "backend": "torch"},
    "no grid": {"grid": None, "grid_start": 70},
    "no budget": {"grid": None, "density": None},
    "exact ranges": {"exact": [(400, 470), (30, 41)]},
    "a cache": {"heads": 6, "kv_heads": 3, "batch": 2, "queries": 187, "exact": [(0, 70), (500, 520)]},
    "a cache and a shared prompt": {"queries": 301, "after": 40, "shared_tokens": 40},
    "ranks with only keys or only queries": {"queries": 300, "starts": [0, 100, 130], "query_starts": [300] * 3},
    "one query": {"heads": 2, "kv_heads": 1, "queries": 1},
    "own caches": {"heads": 6, "kv_heads": 3, "batch": 2, "queries": 187, "own_cache": True, "exact": [(360, 390)]},
    "own caches and a shared prompt": {"queries": 301, "after": 40, "shared_tokens": 40, "own_cache": True},
    "own caches that are empty": {"own_cache": True},
}
# The last rank's change to a good call, and what every rank's error must say.
FAULTS = {
    "density": (lambda q: {"density": 7}, "density is 7.0, expected more than 0"),
    "too few densities": (lambda q: {"density": [0.5]}, "density has shape [1], expected [4]"),
    "not a tensor": (lambda q: {"k": None}, "expected a torch tensor"),
    "short values": (lambda q: {"v": q[:, :, 1:]}, "v has shape [1, 4, 63, 16], expected [1, 4, 64, 16]"),
    "short keys": (lambda q: {"k": q[:, :, 1:], "v": q[:, :, 1:]}, "tokens on all ranks together, expected at least"),
    "own cache of short keys": (
        lambda q: {"k": q[:, :, 1:], "v": q[:, :, 1:], "own_cache": True},
        "k has 63 tokens, expected at least the 64 of q, with own_cache",
    ),
    "a lone cache": (lambda q: {"own_cache": True}, "own_cache is False on rank 0 and True on rank"),
    "one range": (lambda q: {"exact": (0, 8)}, "exact is (0, 8), expected a list of pairs"),
    "other ranges": (lambda q: {"exact": [[0, 8]]}, "exact is [] on rank 0 and [(0, 8)] on rank"),
    "no grid on one": (lambda q: {"grid": None}, "grid is [1, 8, 8] on rank 0 and None on rank"),
    "prompt beyond the keys": (
        lambda q: {"k": q[:, :, :8], "v": q[:, :, :8], "shared_tokens": 9},
        "shared_tokens is 9, expected 0 to 8",
    ),
    "three key heads": (lambda q: {"k": q[:, :3], "v": q[:, :3]}, "k has 3 heads, expected a divisor of q's 4"),
    "mixed dtypes": (lambda q: {"v": q.double()}, "v is torch.float64"),
    "long prompt": (lambda q: {"shared_tokens": 65}, "shared_tokens is 65, expected 0 to 64"),
    "another grid": (lambda q: {"grid": (1, 4, 16)}, "grid is [1, 8, 8] on rank 0 and [1, 4, 16] on rank"),
    "other lengths": (lambda q: {"key_lengths": [64]}, "key_lengths is None on rank 0 and [64] on rank"),
    "other heads": (lambda q: {"q": q.repeat(1, 2, 1, 1)}, "is [1, 4, 4, 16] on rank 0 and [1, 8, 4, 16] on rank"),
    "lone gradient": (lambda q: {"q": q.clone().requires_grad_()}, "the need for gradients is False on rank 0"),
}


def share(tokens, starts, group):
    """This rank's places among so many."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    return torch.arange(tokens).tensor_split(starts[: ranks - 1] if starts else ranks)[rank]


def compare(device, attend=video_attention, group=None, seed=0, shared_tokens=0, own_cache=False, dtype=None, **case):
    starts, queries = case.pop("starts", None), case.pop("queries", None)
    query_starts = case.pop("query_starts", starts)
    batch, heads, kv_heads, after = (
        case.pop(*size) for size in {"batch": 1, "heads": 4, "kv_heads": 4, "after": 0}.items()
    )
    options = {"grid": GRID, "density": 0.3, "deterministic": True, **case}
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    tokens = options.get("grid_start", 0) + math.prod(options["grid"] or GRID) + after
    queries = queries or tokens
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    torch.manual_seed(seed)
    *whole, weights = (
        torch.randn(batch, length, count, 16).to(device, dtype).transpose(1, 2).requires_grad_()
        for length, count in ((queries, heads), (tokens, kv_heads), (tokens, kv_heads), (queries, heads))
    )
    owned = share(queries - shared_tokens, query_starts, group)
    places = torch.cat([owned, torch.arange(queries - shared_tokens, queries)])
    if own_cache:
        keys = torch.cat([share(tokens - queries, starts, group), tokens - queries + places])
    else:
        keys = torch.cat([share(tokens - shared_tokens, starts, group), torch.arange(tokens - shared_tokens, tokens)])

    expected = bs.video_attention(*whole, **options)
    own = (x[:, :, at] for x, at in zip(whole, (places, keys, keys)))
    out = attend(*own, **options, group=group, shared_tokens=shared_tokens, own_cache=own_cache)
    same = out.dtype == expected.dtype and torch.equal(out, expected[:, :, places])

    if not torch.is_grad_enabled():
        return {"same": same}

    local_weights = weights.detach()[:, :, places]
    local_weights[:, :, len(owned) :] /= dist.get_world_size(group)  # Every rank has these results.
    errors = []
    wanted_gradients = torch.autograd.grad(expected, whole, weights.to(out.dtype))
    for gradient, wanted in zip(torch.autograd.grad(out, whole, local_weights.to(out.dtype)), wanted_gradients):
        total = gradient.float().contiguous()
        dist.all_reduce(total, group=group)
        errors.append((total - wanted).abs().max() / wanted.abs().max() / torch.finfo(dtype).eps)
    return {"same": same, "gradient error in ulps": torch.stack(errors).max().item()}


def collectives_of_a_call(device):
    """With a cache, forward and backward."""
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as notes,
    ):
        compare(device, **CASES["own caches"])
    return {"exchanges": exchanges.call_count, "notes": notes.call_count}


def error_of(q, /, **changes):
    try:
        video_attention(**{"q": q, "k": q, "v": q, "grid": (1, 8, 8), **changes})
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def main(device, folder, **meeting):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=timedelta(seconds=120), **meeting)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    seen = {name: compare(device, **case) for name, case in CASES.items()}
    groups = [dist.new_group(list(range(first, ranks, 2))) for first in range(min(ranks, 2))]
    seen["subgroups"] = compare(device, group=groups[rank % 2], seed=rank % 2)
    with torch.autocast(device, torch.bfloat16):
        seen["autocast"] = compare(device, lambda q, k, v, **more: video_attention(q, k, v.bfloat16(), **more))
    with torch.no_grad():  # A call that needs gradients computes in full precision.
        seen["8 bits"] = compare(device, precision="8bit")
    seen["compiled"] = compare(device, torch.compile(lambda *x, **more: video_attention(*x, **more), backend="eager"))
    seen["collectives"] = collectives_of_a_call(device)

    q = torch.ones(1, 4, 64, 16, device=device, dtype=torch.float16)
    for name, (change, _) in FAULTS.items():
        seen[name] = error_of(q, **(change(q) if rank == ranks - 1 else {}))
    seen["grid too large"] = error_of(q[:, :1], grid=(9, 8, 8))
    seen["range too long"] = error_of(q, exact=[(0, 999)])
    seen["ranges in another order"] = error_of(q, exact=[(0, 8), [20, 30]][:: 1 if rank else -1])
    seen["outsider"] = error_of(q, group=groups[(rank + 1) % len(groups)])
    seen["after the faults"] = compare(device)
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    leave_process_group()


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        main(*sys.argv[1:])
    else:
        for folder in map(Path, sys.argv[1:]):
            fork_ranks(main, int(folder.name), folder)
