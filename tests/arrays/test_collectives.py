"""The results of functional collectives, and DTensors, in real processes. collective_ranks.py has the checks."""

import json
import sys

import pytest
import torch

from arrays.collective_ranks import CHECKS
from support.checkout import ROOT
from support.process_groups import run_on_loopback, torchrun


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["gloo", "nccl"])
def failures(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    ranks = 2 if request.param == "cpu" else min(torch.cuda.device_count(), 2)
    program = ROOT / "tests" / "arrays" / "collective_ranks.py"
    if request.param == "cpu" and sys.platform == "linux":
        run_on_loopback(program, str(ranks), folder)
    else:
        torchrun(ranks, program, request.param, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_every_rank_passes(failures, check):
    for of_rank in failures:
        assert not of_rank[check], of_rank[check]
