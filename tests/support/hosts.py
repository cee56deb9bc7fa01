"""Hosts that are repositories, not packages. A variable of the environment says where each is checked out."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import torch


@contextlib.contextmanager
def checkout(variable, repository):
    """Gives the host's folder, to import it from."""
    if not os.environ.get(variable):
        pytest.skip(f"needs a checkout of {repository}: tools/test-hosts runs this")
    try:
        yield Path(os.environ[variable]).resolve(strict=True)
    except ModuleNotFoundError as missing:
        message = f"{repository} needs the module {missing.name}: install it in {sys.prefix}, or put it on PYTHONPATH"
        raise pytest.fail.Exception(message, pytrace=False) from None


def noise(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def randomised(model):
    """The hosts start some layers at zero, or leave them uninitialised, and either would hide attention."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        draw = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.data = (0.1 * draw + (not name.endswith("bias"))).to(weight)
        else:
            weight.data = (draw * weight[0].numel() ** -0.5).to(weight)
    return model.eval().requires_grad_(False)


def error(result, expected):
    return float((result - expected).norm() / expected.norm())


def sparse_places(calls):
    return {(call.step, call.layer) for call in calls if call.dense_reason is None}
