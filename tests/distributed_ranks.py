"""One rank of test_distributed.py: runs every case, on synthetic input, and writes down what it saw."""

from __future__ import annotations

import json
import math
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import blocksieve as bs
from blocksieve.distributed import video_attention
from checkout import run_python
from process_groups import leave_process_group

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
}
# The last rank's change to a good call, and what every rank's error must say.
FAULTS = {
    "density": (lambda q: {"density": 7}, "density is 7.0, expected more than 0"),
    "too few densities": (lambda q: {"density": [0.5]}, "density has shape [1], expected [4]"),
    "not a tensor": (lambda q: {"k": None}, "expected a torch tensor"),
    "short keys": (lambda q: {"k": q[:, :, 1:]}, "k has shape [1, 4, 63, 16], expected [1, 4, 64, 16]"),
    "three key heads": (lambda q: {"k": q[:, :3], "v": q[:, :3]}, "k has 3 heads, expected a divisor of q's 4"),
    "mixed dtypes": (lambda q: {"v": q.double()}, "v is torch.float64"),
    "long prompt": (lambda q: {"shared_tokens": 65}, "shared_tokens is 65, expected 0 to 64"),
    "another grid": (lambda q: {"grid": (1, 4, 16)}, "grid is [1, 8, 8] on rank 0 and [1, 4, 16] on rank"),
    "other lengths": (lambda q: {"key_lengths": [64]}, "key_lengths is None on rank 0 and [64] on rank"),
    "other heads": (lambda q: {"q": q.repeat(1, 2, 1, 1)}, "is [1, 4, 4, 16] on rank 0 and [1, 8, 4, 16] on rank"),
    "lone gradient": (lambda q: {"q": q.clone().requires_grad_()}, "the need for gradients is False on rank 0"),
}


def torchrun(ranks, *program):
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return run_python("-m", "torch.distributed.run", *loopback, f"--nproc-per-node={ranks}", *program)


def compare(device, attend=video_attention, group=None, seed=0, starts=None, shared_tokens=0, dtype=None, **case):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    batch, heads, kv_heads, after = (
        case.pop(*size) for size in {"batch": 1, "heads": 4, "kv_heads": 4, "after": 0}.items()
    )
    options = {"grid": GRID, "density": 0.3, "deterministic": True, **case}
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    tokens = options.get("grid_start", 0) + math.prod(options["grid"]) + after
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    torch.manual_seed(seed)
    *whole, weights = (
        torch.randn(batch, tokens, count, 16).to(device, dtype).transpose(1, 2).requires_grad_()
        for count in (heads, kv_heads, kv_heads, heads)
    )
    owned = torch.arange(tokens - shared_tokens).tensor_split(starts[: ranks - 1] if starts else ranks)[rank]
    places = torch.cat([owned, torch.arange(tokens - shared_tokens, tokens)]).to(device)

    expected = bs.video_attention(*whole, **options)
    out = attend(*(x[:, :, places] for x in whole), **options, group=group, shared_tokens=shared_tokens)
    same = out.dtype == expected.dtype and torch.equal(out, expected[:, :, places])

    if not torch.is_grad_enabled():
        return {"same": same}

    local_weights = weights.detach()[:, :, places]
    local_weights[:, :, len(owned) :] /= ranks  # Every rank has these results.
    errors = []
    wanted_gradients = torch.autograd.grad(expected, whole, weights.to(out.dtype))
    for gradient, wanted in zip(torch.autograd.grad(out, whole, local_weights.to(out.dtype)), wanted_gradients):
        total = gradient.float().contiguous()
        dist.all_reduce(total, group=group)
        errors.append((total - wanted).abs().max() / wanted.abs().max() / torch.finfo(dtype).eps)
    return {"same": same, "gradient error in ulps": torch.stack(errors).max().item()}


def error_of(q, /, **changes):
    try:
        video_attention(**{"q": q, "k": q, "v": q, "grid": (1, 8, 8), **changes})
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def main(device, folder):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", timeout=timedelta(seconds=120))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    seen = {name: compare(device, **case) for name, case in CASES.items()}
    groups = [dist.new_group(list(range(first, ranks, 2))) for first in range(min(ranks, 2))]
    seen["subgroups"] = compare(device, group=groups[rank % 2], seed=rank % 2)
    with torch.autocast(device, torch.bfloat16):
        seen["autocast"] = compare(device, lambda q, k, v, **more: video_attention(q, k, v.bfloat16(), **more))
    with torch.no_grad():  # A call that needs gradients computes in full precision.
        seen["8 bits"] = compare(device, precision="8bit")
    seen["compiled"] = compare(device, torch.compile(lambda *x, **more: video_attention(*x, **more), backend="eager"))

    q = torch.ones(1, 4, 64, 16, device=device, dtype=torch.float16)
    for name, (change, _) in FAULTS.items():
        seen[name] = error_of(q, **(change(q) if rank == ranks - 1 else {}))
    seen["grid too large"] = error_of(q[:, :1], grid=(9, 8, 8))
    seen["outsider"] = error_of(q, group=groups[(rank + 1) % len(groups)])
    seen["after the faults"] = compare(device)
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    leave_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
