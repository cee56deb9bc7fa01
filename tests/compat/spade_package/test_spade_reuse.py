"""What a call's groups share with each other, and with earlier calls."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
from spade_problems import BLOCKS, by_extremes, check_sparse_call, make_configs, make_engine, make_inputs
from torch.utils._python_dispatch import TorchDispatchMode

import blocksieve as bs
from blocksieve._api import stages
from spade import _batches
from spade._places import Place


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.counts[operator] += 1
        return operator(*args, **(kwargs or {}))


def operators_of(engine, inputs):
    with Counting() as counting:
        engine(*inputs)
    return counting.counts


def results(engine, inputs):
    """The output, the mask, the rates, and how often scores were ranked."""
    attention, rank = mock.Mock(wraps=stages.attention), mock.Mock(wraps=stages.rank)
    with mock.patch.multiple(stages, attention=attention, rank=rank):
        out = engine(*inputs)
    return out, attention.call_args.args[3].to_dense(), engine.sparse_rate, rank.call_count


def with_extreme_scores(block_q, block_k):
    scores = by_extremes(block_q, block_k).float()
    scores[:, :, 0], scores[:, :, 1], scores[:, :, 2, 1:] = -math.inf, math.nan, -3e38
    return scores


def test_a_further_group_adds_only_its_estimator_and_one_copy():
    def unmade(block_q, block_k):
        return block_q["Max"][..., :1].expand(-1, -1, -1, block_k["Max"].shape[2])

    totals = []
    for blocks in BLOCKS[:2], BLOCKS:
        configs = make_configs(blocks=blocks, symbol_inter_estimator=unmade)
        engine, inputs = make_engine(configs, (2, 0.7, 1)), make_inputs(configs, "cpu")
        engine(*inputs)  # fills the caches
        totals.append(operators_of(engine, inputs))
    assert totals[1] - totals[0] == {torch.ops.aten.copy_.default: 1}


@pytest.mark.parametrize("estimator", [by_extremes, with_extreme_scores])
@pytest.mark.parametrize("counts", [(3, 3, 3), (11, 11, 11), (0, 2**40, 2), (2, [0], [1000])], ids=str)
def test_groups_choose_together_as_each_does_alone(device, monkeypatch, estimator, counts):
    configs = make_configs(text=128, symbol_inter_estimator=estimator)
    inputs, found = [*make_inputs(configs, device), torch.tensor([0, 470])], []
    for most in _batches._MOST_SCORES, 0:
        monkeypatch.setattr(_batches, "_MOST_SCORES", most)
        policies = (
            (torch.tensor(count) if isinstance(count, list) else count, 0.7, band)
            for count, band in zip(counts, (torch.tensor([0, 2]), -1, 1))
        )
        found.append(results(make_engine(configs, lambda policies=policies, **_: next(policies)), inputs))
    (*together, joint_rankings), (*alone, own_rankings) = found
    assert all(map(torch.equal, together, alone))
    assert (joint_rankings, own_rankings) == (1, 3 - counts.count(0))


def test_groups_with_their_own_thresholds(device):
    configs = make_configs()
    engine = make_engine(configs, lambda sim_val, **_: (3, 0.7 if len(sim_val) == 1 else 0.99, 0))
    check_sparse_call(engine, *make_inputs(configs, device))


def test_an_estimator_may_write_to_its_summaries_and_have_parameters(device):
    weight = torch.ones((), device=device, requires_grad=True)

    def writing(block_q, block_k):
        scores = by_extremes(block_q, block_k) * weight
        for summary in (*block_q.values(), *block_k.values()):
            summary.view(-1).zero_()
        return scores

    inputs = make_inputs(make_configs(), device)
    engine, wanted = make_engine(make_configs(symbol_inter_estimator=writing)), make_engine(make_configs())(*inputs)
    assert all(torch.equal(engine(*inputs), wanted) for _ in range(2))


def test_configs_and_prompts_may_change_between_calls(device):
    configs = make_configs(text=128)
    engine, inputs = make_engine(configs), make_inputs(configs, device)
    check_sparse_call(engine, *inputs, 100)
    check_sparse_call(engine, *inputs, 3)
    configs[0].fixed_sink_width = 4
    check_sparse_call(engine, *inputs, 3)
    configs[1].block_size_kv = [8, 2, 4]
    check_sparse_call(engine, *inputs, 3)


def test_another_stream_makes_its_own_tables(monkeypatch):
    configs = make_configs()
    engine, inputs, totals = make_engine(configs), make_inputs(configs, "cpu"), []
    for stream in 1, 1, 2, 1:
        monkeypatch.setattr(Place, "current", lambda device, stream=stream: Place(device, stream))
        totals.append(operators_of(engine, inputs))
    assert totals[0] == totals[2] != totals[1] == totals[3]


@pytest.mark.gpu
def test_a_call_needs_nothing_that_a_busy_stream_has_yet_to_make():
    configs = make_configs((3, 9, 11))
    inputs, streams, outs = make_inputs(configs, "cuda"), [torch.cuda.Stream() for _ in range(2)], []

    def stalling(**_):
        if not outs:
            torch.cuda._sleep(10**8)
        return 2, 0.7, 1

    engine = make_engine(configs, stalling)
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            outs.append(engine(*inputs))
    torch.cuda.synchronize()
    assert torch.equal(*outs)


def test_kept_blocks_counts_each_head(device):
    blocks = torch.rand(2, 3, 5, 70, device=device) < 0.3
    assert torch.equal(stages.kept_blocks(bs.BlockMask.from_dense(blocks, (128, 192))), blocks.sum((2, 3)))
