"""A sparse call's masks, output and records against the model."""

from functools import partial

import pytest
import torch
from spade_problems import (
    BLOCKS,
    BY_MEANS,
    PADDED_GRID,
    WHOLE_GRID,
    check_sparse_call,
    make_config,
    make_configs,
    make_engine,
    make_inputs,
)

from blocksieve._api import stages


def check(device, configs, policy, prompt=None, **inputs):
    return check_sparse_call(make_engine(configs, policy), *make_inputs(configs, device, **inputs), prompt)


def per_head(*values):
    """For a policy: from a group's sims, so many of the values."""
    return lambda sims: sims.new_tensor(values[: len(sims)])


@pytest.mark.parametrize("grid", [WHOLE_GRID, PADDED_GRID], ids=str)
@pytest.mark.parametrize(("text", "prompt"), [(None, None), (192, 0), (192, 11), (192, 64), (192, 100), (192, 192)])
def test_with_and_without_padding_and_text(device, grid, text, prompt):
    choices = check(device, make_configs(grid, text=text), (2, 0.99, 1), prompt)
    assert [choice.slot for choice in choices] == [3, 2, 1, 3]
    assert all(0.1 < choice.sparsity < 0.9 for choice in choices)


@pytest.mark.parametrize("count", [0, 1, 3, 3.9, 1000])
def test_top_k(device, count):
    check(device, make_configs(), (count, 0.99, 0))


@pytest.mark.parametrize("counts", [(3.7, 1), (0, 1000), (-2, 5)], ids=str)
def test_top_k_for_each_head(device, counts):
    check(device, make_configs(), lambda sim_val, **_: (per_head(*counts)(sim_val), 0.99, 0))


def test_budgets_on_the_host(device):
    check(device, make_configs(), lambda sim_val, **_: (torch.arange(len(sim_val)) + 2, 0.99, torch.ones(len(sim_val))))


@pytest.mark.parametrize("top_p", [0.3, 0.9])
@pytest.mark.parametrize(("text", "prompt"), [(None, None), (128, 30)])
def test_top_p(device, top_p, text, prompt):
    configs = make_configs(text=text, inter_select_mode="topp", **BY_MEANS)
    choices = check(device, configs, (top_p, 0.99, -1), prompt)
    assert len(choices[0].mask.sum(1).unique()) > 1


@pytest.mark.parametrize(("mode", "budget"), [("topk", 3), ("topp", 0.15)])
def test_tied_scores_go_to_the_lower_index(device, mode, budget):
    def all_alike(block_q, block_k):
        return (block_q["Max"] @ block_k["Max"].mT).sin() * 0  # zeros of both signs

    configs = make_configs(WHOLE_GRID, fixed_sink_width=0, inter_select_mode=mode, symbol_inter_estimator=all_alike)
    for choice in check(device, configs, (budget, 0.99, -1)):
        assert (choice.mask == (torch.arange(8) < (3 if mode == "topk" else 2))).all()


@pytest.mark.parametrize(("threshold", "cleared_rows"), [(0.7, 4), (0.05, 8), (0.989, 0), (0.99, 0), (3, 0)])
def test_rows_of_like_queries_are_cleared(device, threshold, cleared_rows):
    for choice in check(device, make_configs(WHOLE_GRID), (8, threshold, 0)):
        assert (choice.mask.sum(1) <= 2).sum() == cleared_rows


def test_the_intra_step_leaves_padding_out_and_text_rows_whole(device):
    check(device, make_configs(text=128), (4, 0.7, 0), prompt=70)


def test_a_threshold_of_099_spares_even_equal_queries(device):
    configs = make_configs(WHOLE_GRID, BLOCKS[:1])
    q, k, v = make_inputs(configs, device)
    for threshold, kept in (0.99, 64), (0.98, 15):
        choices = check_sparse_call(make_engine(configs, (8, threshold, 0)), torch.ones_like(q), k, v)
        assert choices[0].mask.sum() == kept


@pytest.mark.parametrize(
    "blocks", [((1, 4, 16), (1, 4, 16)), ((1, 4, 16), (2, 4, 16)), ((2, 8, 8), (4, 2, 8))], ids=str
)
@pytest.mark.parametrize("width", [0, 2, 2**40, per_head(0, 1, 3.5, -1)], ids=["0", "2", "huge", "per-head"])
def test_both_kinds_of_band(device, blocks, width):
    configs = [make_config(block=blocks[0], block_size_kv=blocks[1], fixed_sink_width=0)]
    check(device, configs, lambda sim_val, **_: (0, 0.99, width(sim_val) if callable(width) else width))


@pytest.mark.parametrize(("text", "prompt"), [(None, None), (384, 70)])
@pytest.mark.parametrize(
    "blocks",
    [
        [((1, 4, 16), (1, 4, 16)), ((4, 4, 8), (4, 4, 8))],
        [((1, 8, 16), (1, 8, 16)), ((4, 4, 8), (4, 4, 8))],
        [((1, 8, 16), (4, 2, 8)), ((4, 4, 8), (1, 4, 16))],
        [((4, 2, 8), (2, 8, 8)), ((3, 8, 8), (1, 4, 16)), ((1, 8, 16), (3, 8, 8))],
    ],
    ids=["64-and-128", "128", "128x64", "64-128-192"],
)
def test_blocks_of_other_volumes(device, blocks, text, prompt):
    configs = [make_config(block=queries, block_size_kv=keys, text=text) for queries, keys in blocks]
    choices = check(device, configs, (2, 0.7, 0), prompt)
    assert len({choice.slot for choice in choices}) == len(configs)


def test_text_that_ends_inside_the_larger_block(device):
    check(device, [make_config(block=(2, 8, 8), block_size_kv=(1, 8, 8), text=192)], (2, 0.99, 0), prompt=150)


def test_schemes_with_their_own_summaries_and_modes(device):
    configs = [make_config(), make_config(block=BLOCKS[1], fixed_sink_width=3, **BY_MEANS)]
    check(device, configs, (3, 0.99, 0))


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 128), (torch.bfloat16, 128), (torch.bfloat16, 24)], ids=str)
def test_dtypes_and_head_sizes(device, dtype, dim):
    check(device, make_configs(attn_dtype=dtype), (3, 0.99, 0), dim=dim, dtype=dtype)


def test_float32_attention_on_the_cpu():
    check("cpu", make_configs(attn_dtype=torch.float32), (3, 0.7, 0), dtype=torch.float32)


def test_inputs_of_any_strides(device):
    configs = make_configs()
    inputs = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in make_inputs(configs, device))
    check_sparse_call(make_engine(configs), *inputs)


def test_heads_that_are_all_zero_take_the_first_scheme(device):
    configs = make_configs()
    q, k, v = make_inputs(configs, device)
    choices = check_sparse_call(make_engine(configs, (2, 0.5, 0)), torch.zeros_like(q), torch.zeros_like(k), v)
    assert [(choice.slot, choice.sim) for choice in choices] == [(1, 0)] * 4


def test_every_stage_in_plain_pytorch(device, monkeypatch):
    for stage in "gather", "scatter", "rank", "attention":
        monkeypatch.setattr(stages, stage, partial(getattr(stages, stage), backend="torch"))
    check(device, make_configs(text=128), lambda sim_val, **_: (per_head(3, 0)(sim_val), 0.7, 1), prompt=30)
