"""Starts and ends a group of processes that has gloo for the CPU."""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from support.checkout import ROOT, run_python


def run_on_loopback(*arguments):
    """Python, with the tests' modules on its path, and with gloo kept to this machine."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        return run_python(*arguments)


def torchrun(ranks, *program):
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return run_on_loopback("-m", "torch.distributed.run", *loopback, f"--nproc-per-node={ranks}", *program)


def fork_ranks(main, ranks, folder):
    """Runs `main("cpu", folder, **meeting)` in each rank. Unlike those of torchrun, they share one import of torch.

    `meeting` is for init_process_group. The caller must be a program of its own, with no threads yet.
    """

    def start(rank):
        torch.set_num_threads(1)
        main("cpu", folder, init_method=Path(folder, "store").as_uri(), rank=rank, world_size=ranks)

    importlib.import_module("torch._dynamo")
    torch.multiprocessing.start_processes(start, (), ranks, start_method="fork")


def leave_process_group():
    """torch 2.6 frees a group with the GIL held, and waits there for a thread of gloo that may need the GIL to free a
    tensor (pytorch#154976). A back end that outlives its group is freed without the GIL."""
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del gloo
