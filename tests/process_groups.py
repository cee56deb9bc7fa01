"""Ends a group of processes that has gloo for the CPU."""

import torch
import torch.distributed as dist


def leave_process_group():
    """torch 2.6 frees a group with the GIL held, and waits there for a thread of gloo that may need the GIL to free a
    tensor (pytorch#154976). A back end that outlives its group is freed without the GIL."""
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del gloo
