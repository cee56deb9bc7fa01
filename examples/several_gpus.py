"""Shares the attention over a synthetic video among processes: torchrun --nproc-per-node 2 several_gpus.py"""

import os

import torch
import torch.distributed as dist

import blocksieve as bs
import blocksieve.distributed

if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device, dtype = torch.device("cuda", int(os.environ["LOCAL_RANK"])), torch.bfloat16
    torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl")  # With gloo beside NCCL, a call never waits for the GPU.
else:
    device, dtype = torch.device("cpu"), torch.float32
    dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Every rank draws the whole video here, to check the result. In a model, each would compute only its own tokens.
grid = 5, 15, 27
whole = torch.randn(3, 1, 5, grid[0] * grid[1] * grid[2], 64, generator=torch.manual_seed(0)).to(device, dtype)
q, k, v = whole.tensor_split(ranks, dim=3)[rank]

out = blocksieve.distributed.video_attention(q, k, v, grid, density=0.2)

alone = bs.video_attention(whole[0], whole[1], whole[2], grid, density=0.2).tensor_split(ranks, dim=2)[rank]
difference = (out - alone).abs().max().float()
dist.all_reduce(difference, dist.ReduceOp.MAX)
if rank == 0:
    print(f"processes: {ranks} on {device.type}")
    print(f"largest difference from one process: {difference.item():g}")
dist.destroy_process_group()
