"""One rank of test_collectives.py: runs every check on what torch.distributed returns, and writes down the failures."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import blocksieve as bs
import blocksieve.distributed
from support.problems import assert_same, random_qkv
from support.process_groups import fork_ranks
from support.wrappers import freed

GRID = 2, 8, 12
FUNCTIONS = (
    lambda *qkv: bs.attention(*qkv, causal=True, deterministic=True),
    lambda *qkv: bs.attention(*qkv, bs.select(*qkv[:2], 0.5), deterministic=True),
    lambda *qkv: bs.video_attention(*qkv, GRID, 0.5, deterministic=True),
)


def inputs(mesh):
    return random_qkv(mesh.device_type, batch=mesh.size(), heads=2 * mesh.size(), kv_heads=mesh.size(), queries=192)


def exchanged(tensor, exchange=collectives.all_to_all_single):
    """Each rank sends every other what that has already."""
    result = exchange(torch.cat([tensor] * dist.get_world_size()), None, None, dist.group.WORLD)
    assert isinstance(result, collectives.AsyncCollectiveTensor)
    return result


def whole_results_of_an_exchange(mesh):
    qkv = inputs(mesh)
    for function in FUNCTIONS:
        assert_same(function(*map(exchanged, qkv)), function(*(torch.cat([x] * mesh.size()) for x in qkv)))


def slices_of_an_exchange(mesh):
    qkv = torch.stack(random_qkv(mesh.device_type, queries=192))
    for function in *FUNCTIONS, lambda *x: blocksieve.distributed.video_attention(*x, GRID, 0.5):
        received = exchanged(qkv)
        assert_same(function(received[-3], received[-2], received[-1]), function(*qkv))


def gradients_through_an_exchange(mesh):
    qkv = torch.stack(random_qkv(mesh.device_type, queries=192)).requires_grad_()
    for function in FUNCTIONS:
        received = exchanged(qkv, collectives.all_to_all_single_autograd)
        own = 3 * dist.get_rank()  # the part whose gradient comes back to this rank
        out = function(received[own], received[own + 1], received[own + 2])
        assert_same(*(torch.autograd.grad(result.sum(), qkv)[0] + 0 for result in (out, function(*qkv))))


def dtensors_of_whole_heads(mesh):
    qkv = [tensor.requires_grad_() for tensor in inputs(mesh)]
    for placement in Replicate(), Shard(0), Shard(1):
        for function in FUNCTIONS:
            leaves = [distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_() for tensor in qkv]
            out = function(*leaves)
            assert out.placements == (placement,)
            with torch.no_grad():
                assert_same(function(*leaves).to_local(), out.to_local())
            # What the same call gives on this rank's shards, since a GPU's rounding may depend on the other heads.
            shards = [leaf.to_local().detach().requires_grad_() for leaf in leaves]
            expected = function(*shards)
            gradients = torch.autograd.grad(out.to_local().sum(), leaves)
            results = [result.to_local() + 0 for result in (out, *gradients)]
            assert_same(results, [expected, *torch.autograd.grad(expected.sum(), shards)])
        out, lse = bs.attention(*leaves, return_lse=True)
        whole = bs.attention(*qkv, return_lse=True)
        torch.testing.assert_close((out.full_tensor() + 0, lse.full_tensor() + 0), whole, rtol=0.02, atol=0.01)


def other_dtensors(mesh):
    qkv = inputs(mesh)

    def placed(placement, tensors=qkv):
        return [DTensor.from_local(tensor, mesh, [placement]) for tensor in tensors]

    q, k, v = placed(Shard(1))
    lengths = placed(Replicate(), [torch.full((mesh.size(),), 9, device=mesh.device_type)])[0]
    refusals = {
        r"q is a DTensor of shape .* placed as \(Shard\(dim=2\),\), expected replicas": (placed(Shard(2)), {}),
        r"q is a DTensor of shape .* placed as \(Partial.*, expected replicas": (placed(Partial()), {}),
        r"v is a DTensor placed as \(Replicate.*, expected \(Shard.* like q": ((q, k, placed(Replicate())[2]), {}),
        "q is a DTensor, expected a plain tensor with dropout": ((q, k, v), {"dropout": 0.5}),
        "k is of type DTensor, expected a tensor that holds": ((qkv[0], *placed(Replicate())[1:]), {}),
        "key_lengths is of type DTensor, expected a tensor that holds": (qkv, {"key_lengths": lengths}),
    }
    if mesh.size() > 1:
        one_key_head = distribute_tensor(qkv[1][:, :1].contiguous(), mesh, [Shard(1)])
        refusals["k is a DTensor of shape .* or equal shards"] = (q, one_key_head, one_key_head), {}
    for message, (tensors, options) in refusals.items():
        with pytest.raises(TypeError, match=f"^{message}"):
            bs.attention(*tensors, **options)


def refusals_before_an_exchange(mesh):
    q, k, v = inputs(mesh)
    with pytest.raises(ValueError, match=r"^v has shape .* in 0 bytes of memory"):
        blocksieve.distributed.video_attention(q, k, freed(v), GRID)
    with pytest.raises(TypeError, match=r"^q is of type DTensor"):
        blocksieve.distributed.video_attention(DTensor.from_local(q, mesh, [Shard(2)]), k, v, GRID)


CHECKS = (
    whole_results_of_an_exchange,
    slices_of_an_exchange,
    gradients_through_an_exchange,
    dtensors_of_whole_heads,
    other_dtensors,
    refusals_before_an_exchange,
)


def failure_of(check, mesh):
    torch.manual_seed(0)
    try:
        check(mesh)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return ""


def main(device, folder, **meeting):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=timedelta(seconds=60), **meeting)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    failures = {check.__name__: failure_of(check, mesh) for check in CHECKS}
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.barrier()
    # The mesh keeps its group alive, and a thread of gloo aborts if it wants the GIL while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        main(*sys.argv[1:])
    else:
        fork_ranks(main, int(sys.argv[1]), sys.argv[2])
