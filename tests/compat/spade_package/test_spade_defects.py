"""Inputs on which the original is wrong, and the fields that stay without effect."""

import math

import pytest
import torch
from spade_problems import (
    BLOCKS,
    NO_INTER,
    NO_INTRA,
    assert_attends,
    by_extremes,
    check_sparse_call,
    cu_seqlens,
    make_config,
    make_configs,
    make_engine,
    make_inputs,
)


def test_a_full_mask_is_dense_attention_despite_padding(device):
    configs = make_configs(text=128)
    q, k, v = make_inputs(configs, device)
    starts = cu_seqlens(q, 70, 128)
    out = make_engine(configs, (1000, 0.99, 0))(q / 8, k, v + 3, starts)
    assert_attends(out, q / 8, k, v + 3, torch.bfloat16, real_tokens=int(starts[1]))


@pytest.mark.parametrize("first_sparse_step", [0, 1], ids=["sparse", "dense"])
def test_the_padding_of_a_prompt_influences_nothing(device, first_sparse_step):
    configs = make_configs(text=192)
    q, k, v = make_inputs(configs, device)
    starts = cu_seqlens(q, 70, 192)
    real = int(starts[1])
    clean = make_engine(configs, sparse_start_timestep=first_sparse_step)(q, k, v, starts)
    q[:, real:], k[:, real:], v[:, real:] = 1, math.nan, math.nan
    out = make_engine(configs, sparse_start_timestep=first_sparse_step)(q, k, v, starts)
    assert torch.equal(out[:, :real], clean[:, :real])
    assert out.isfinite().all()


def test_dense_calls_take_a_length_for_each_entry_of_a_batch(device):
    configs = make_configs(text=64)
    q, k, v = (x.repeat(2, 1, 1, 1) for x in make_inputs(configs, device))
    tokens = q.shape[1]
    starts = torch.tensor([0, tokens - 50, tokens, 2 * tokens - 9, 2 * tokens], device=device)
    out = make_engine(configs, sparse_start_layer=1)(q, k, v, starts)
    for entry, real in (slice(0, 1), tokens - 50), (slice(1, 2), tokens - 9):
        assert_attends(out[entry], q[entry], k[entry], v[entry], torch.bfloat16, real_tokens=real)


def test_text_blocks_are_summarised(device):
    seen = []

    def estimator(block_q, block_k):
        seen.append(block_k["Max"][0, :, -3:])
        return by_extremes(block_q, block_k)

    configs = [make_config(text=192, symbol_inter_estimator=estimator)]
    q, k, v = make_inputs(configs, device)
    make_engine(configs)(q, k, v, cu_seqlens(q, 66, 192))
    text = k[0, -192:]
    wanted = [text[:64].amax(0), text[64:66].amax(0).clamp(min=0), torch.zeros_like(text[0])]
    assert torch.equal(seen[0], torch.stack(wanted, 1))


def test_text_blocks_without_a_real_token_take_no_place_among_the_best(device):
    def latest_first(block_q, block_k):
        return torch.arange(block_k["Max"].shape[2], device=device).expand(*block_q["Max"].shape[:3], -1)

    configs = [make_config(text=192, fixed_sink_width=0, symbol_inter_estimator=latest_first)]
    choices = check_sparse_call(make_engine(configs, (3, 0.99, -1)), *make_inputs(configs, device), prompt=5)
    assert choices[0].mask[0].nonzero().flatten().tolist() == [8, 9, 10]


@pytest.mark.parametrize(("text", "prompt"), [(None, None), (128, 20)])
@pytest.mark.parametrize("modes", [{**NO_INTER, **NO_INTRA}, NO_INTER], ids=["static-only", "intra-only"])
def test_configs_without_scores_keep_the_sink_the_band_and_the_text(device, modes, text, prompt):
    configs = make_configs(text=text, **modes)
    choices = check_sparse_call(make_engine(configs, (None, 0.5, 1)), *make_inputs(configs, device), prompt)
    assert choices[0].mask[5, :8].tolist() == [True, False, False, False, True, True, True, False]


def test_an_empty_row_gives_zeros(device):
    configs = make_configs(fixed_sink_width=0)
    assert not make_engine(configs, (0, 0.99, -1))(*make_inputs(configs, device)).any()


def test_summaries_of_the_keys_alone(device):
    def by_keys(block_q, block_k):
        assert block_q == {}
        return block_k["Max"][:, :, None, :, 0].expand(-1, -1, 10, -1)

    configs = [make_config(q_inter_summarizer_mode=None, symbol_inter_estimator=by_keys)]
    check_sparse_call(make_engine(configs), *make_inputs(configs, device))


def test_the_inert_fields_have_no_effect(device):
    others = {"fixed_diag_width": 0, "softmax_scale": 7.0, "quant_dtype": torch.int8, "hidden_dim": 3}
    inputs = make_inputs(make_configs(), device)
    assert torch.equal(make_engine(make_configs(**others))(*inputs), make_engine(make_configs())(*inputs))


@pytest.mark.parametrize(("executor", "layout"), [("torch", "bnsh"), ("torch", "bsnh"), ("cuda", "bsnh")])
def test_every_back_end_and_layout(device, executor, layout):
    configs = make_configs()
    inputs = make_inputs(configs, device)
    assert torch.equal(make_engine(configs, backend=executor, layout=layout)(*inputs), make_engine(configs)(*inputs))


@pytest.mark.parametrize("sink", [0, 10, 1000])
def test_a_sink_of_nothing_or_wider_than_the_row(device, sink):
    configs = make_configs((2, 5, 9), fixed_sink_width=sink)
    choices = check_sparse_call(make_engine(configs, (0, 0.99, 0)), *make_inputs(configs, device))
    assert choices[0].mask.sum() == (9 if sink else 3)


def test_schemes_that_tie_go_to_the_first_and_calls_repeat(device):
    configs = make_configs(blocks=[BLOCKS[0], BLOCKS[1], BLOCKS[0], BLOCKS[1]])
    sims = []
    engine = make_engine(configs, lambda sim_val, **_: sims.append(sim_val.tolist()) or (2, 0.99, 0))
    inputs = make_inputs(configs, device)
    outs = [engine(*inputs) for _ in range(4)]
    assert engine.sparse_pattern.flatten().tolist() == [2, 1, 2, 1] * 4
    assert sims == sims[:2] * 4
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize(("text", "wanted"), [(None, "455: the grid"), (64, r"519: the grid \(5, 7, 13\) and 64 of")])
def test_a_sequence_of_another_length_is_refused(text, wanted):
    q = torch.ones(1, 500, 4, 64)
    with pytest.raises(ValueError, match=f"q has 500 tokens, expected {wanted}"):
        make_engine(make_configs(text=text))(q, q, q, torch.tensor([0, 460]))
