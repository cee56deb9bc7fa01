"""Real processes give the result of one. distributed_ranks.py is what each of them runs."""

import json
import sys

import pytest
import torch

import blocksieve.distributed
from support.checkout import ROOT
from support.process_groups import run_on_loopback, torchrun
from video.distributed_ranks import CASES, FAULTS

PROGRAM = ROOT / "tests" / "video" / "distributed_ranks.py"


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    """By the number of ranks, the folder that they wrote to."""
    folders = {ranks: tmp_path_factory.mktemp("ranks") / str(ranks) for ranks in (2, 4)}
    for folder in folders.values():
        folder.mkdir()
    run_on_loopback(PROGRAM, *folders.values())
    return folders


@pytest.fixture(
    scope="module",
    params=[("cpu", 2), ("cpu", 4), pytest.param(("cuda", 0), marks=pytest.mark.gpu)],
    ids=["2-gloo", "4-gloo", "nccl"],
)
def outcomes(request, tmp_path_factory):
    """What each rank saw. One launch serves every test, since starting torch takes longer than all the cases."""
    device, ranks = request.param
    ranks = ranks or min(torch.cuda.device_count(), 4)
    if device == "cpu" and sys.platform == "linux":
        folder = request.getfixturevalue("forked")[ranks]
    else:
        folder = tmp_path_factory.mktemp("ranks")
        torchrun(ranks, PROGRAM, device, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("case", [*CASES, "subgroups", "autocast", "8 bits", "compiled", "after the faults"])
def test_each_rank_gets_the_bits_of_one_process(outcomes, case):
    assert [outcome[case]["same"] for outcome in outcomes] == [True] * len(outcomes)


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_of_one_process(outcomes, case):
    for outcome in outcomes:
        assert outcome[case]["gradient error in ulps"] <= 16


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_the_last_rank_raises_on_all(outcomes, fault):
    if len(outcomes) == 1:
        pytest.skip("needs two GPUs")
    for outcome in outcomes:
        assert FAULTS[fault][1] in outcome[fault]


def test_a_rank_with_no_heads_hears_of_a_fault_in_the_core(outcomes):
    assert all("grid" in outcome["grid too large"] for outcome in outcomes)
    assert all("failed on rank 0" in outcome["grid too large"] for outcome in outcomes[1:])


def test_exact_ranges_count_the_keys_of_all_ranks_and_come_in_any_order(outcomes):
    for outcome in outcomes:
        assert f"expected 0 <= start <= stop <= the {64 * len(outcomes)} tokens of k" in outcome["range too long"]
        assert outcome["ranges in another order"] == "no error"


def test_a_cache_takes_no_further_collective(outcomes):
    assert all(outcome["collectives"] == {"exchanges": 4, "notes": 2} for outcome in outcomes)


def test_a_rank_outside_the_group_is_refused(outcomes):
    if len(outcomes) == 1:
        pytest.skip("needs two GPUs")
    assert all("does not hold rank" in outcome["outsider"] for outcome in outcomes)


def test_no_process_group():
    q = torch.zeros(1, 1, 8, 8)
    with pytest.raises(ValueError, match="start with torchrun"):
        blocksieve.distributed.video_attention(q, q, q)
