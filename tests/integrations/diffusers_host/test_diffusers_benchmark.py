"""benchmarks/wan_step.py, at its tiny size."""

import re
import runpy

import torch

from support.checkout import ROOT


def test_the_rehearsal_runs_sparse_layers_and_the_full_model_has_wans_size(capsys):
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "wan_step.py"))
    assert benchmark["main"](["--rehearse"]) == 0
    printed = capsys.readouterr().out
    assert "2 sparse calls at a density of 16.7%" in printed
    assert re.search(r"^ratio: \d+\.\d\d$", printed, re.MULTILINE)
    with torch.device("meta"):
        assert benchmark["make_model"](benchmark["WAN"][0]).num_parameters() == 1_418_996_800
