"""A temporary on the host is copied without a wait only to CUDA, which stages it first. Apple's GPUs read it later."""

import ast

import pytest
import torch
from torch.overrides import TorchFunctionMode

import blocksieve as bs
from support.checkout import ROOT
from support.problems import random_qkv


class Copies(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.non_blocking = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and not args[0].requires_grad and args[0].is_cpu and args[0].ndim == 1:
            self.non_blocking.append((kwargs or {}).get("non_blocking", False))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "call",
    [
        lambda *qkv: bs.attention(*qkv, key_lengths=[100]),
        lambda *qkv: bs.attention(*qkv, streaming=bs.Streaming([1, 2], 3)),
        lambda *qkv: bs.video_attention(*qkv, (3, 10, 10), density=[0.3, 0.6]),
    ],
    ids=["lengths", "sinks", "densities"],
)
def test_a_list_is_copied_without_a_wait_only_to_cuda(device, call):
    inputs = random_qkv(device)
    with Copies() as copies:
        call(*inputs)
    assert copies.non_blocking == [device == "cuda"]


def test_every_copy_without_a_wait_asks_for_cuda():
    conditions = [
        (path.name, ast.unparse(node.value))
        for path in (ROOT / "python").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.keyword) and node.arg == "non_blocking"
    ]
    assert conditions
    assert [condition for condition in conditions if "cuda" not in condition[1]] == []
