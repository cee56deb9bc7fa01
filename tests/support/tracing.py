"""Compiles a function, and compares both its passes with the eager ones."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


def compiled(function, **options):
    """aot_eager runs the fake implementations and functionalisation, and spares the time of generating code."""
    if options.get("backend") == "inductor" and shutil.which("g++") is None:
        pytest.skip("inductor needs a C++ compiler")
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)


def with_gradient(function, leaf, *others):
    """The results, and the gradient of a loss that depends on them all."""
    results = function(leaf, *others)
    generator = torch.Generator().manual_seed(0)
    d_results = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    return *results, *torch.autograd.grad(results, leaf, d_results)


def check_both_passes(function, eager, *arguments):
    assert_same(with_gradient(function, *arguments), with_gradient(eager, *arguments))


class OperatorCalls(TorchDispatchMode):
    """Records the calls of Blocksieve's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "blocksieve":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))
