"""Windows, and sink and local ranges, forward and backward."""

import pytest
import torch

import blocksieve as bs
from formulas.attention import assert_none, mismatch, visible_pairs
from support.problems import (
    add_to_scores,
    assert_same,
    attend,
    check_gradients,
    differentiate,
    each_index_type,
    each_tuned_block,
    full_and_causal,
    hide_past,
    random_blocks,
    random_d_results,
    random_qkv,
)

SHAPES = [(400, 400), (130, 517), (450, 200)]


def check_each_pair_counts_once(backend, q, k, *mask, **rules):
    """One pair too many or too few in a wide window hides in rounding errors. Counts show it.

    With equal scores, lse counts a query's keys. With that count as d_lse, every visible pair has a score gradient of
    one, so dq and dk add up marks in the other side's tensor. Marks of q and k lie in different channels.
    """
    visible = visible_pairs(q, k, torch.arange(q.shape[2], device=q.device), *mask, **rules).float()
    q_marks, k_marks = (
        torch.nn.functional.one_hot(torch.arange(tensor.shape[2], device=q.device) % 32 + first, q.shape[3]).float()
        for tensor, first in ((q, 0), (k, 32))
    )
    q, k = q_marks.to(q.dtype).expand_as(q).contiguous(), k_marks.to(k.dtype).expand_as(k).contiguous()
    counts = visible.sum(3)
    _, lse, dq, dk, _ = differentiate(backend, q, k, k, None, counts, *mask, scale=1.0, **rules)
    by_key = (visible.mT @ q_marks).unflatten(1, (k.shape[1], -1)).sum(2)
    assert_none(
        [
            mismatch("the count of keys, by lse,", lse.exp(), counts, 0.4),
            mismatch("the count of keys, by dq,", dq, visible @ k_marks, 0.4),
            mismatch("the count of queries, by dk,", dk, by_key, 0.4),
        ]
    )


def check_on_each_shape(backend, heads=1, **rules):
    for index, (queries, keys) in enumerate(SHAPES):
        dim = 64 << (index + rules.get("causal", False)) % 2
        q, k, v = random_qkv(backend.device, backend.dtype(index), heads=heads, queries=queries, keys=keys, dim=dim)
        check_each_pair_counts_once(backend, q, k, **rules)
        check_gradients(backend, q, k, v, **rules)


@pytest.mark.parametrize(
    "window",
    [(0, 0), (1, 0), (0, 1), (63, 0), (64, 64), (65, 127), (200, 30), (100, None), (None, 100), (0, None), (None, 0)],
    ids=str,
)
def test_windows(backend, window):
    check_on_each_shape(backend, window=window)


@pytest.mark.parametrize("window", [(128, None), (37, 50)], ids=str)
def test_causality_cuts_a_windows_right_side(backend, window):
    check_on_each_shape(backend, window=window, causal=True)


@full_and_causal
@pytest.mark.parametrize(("sink", "local"), [(0, 0), (4, 0), (0, 1), (1, 64), (64, 129), (130, 200)])
def test_sink_and_local_in_tokens(backend, sink, local, causal):
    check_on_each_shape(backend, streaming=bs.Streaming(sink, local), causal=causal)


@full_and_causal
@pytest.mark.parametrize("block", [(128, 128), (128, 64), (64, 64), (64, 128), (192, 128)], ids=str)
def test_sink_and_local_in_blocks(backend, block, causal):
    check_on_each_shape(backend, heads=4, streaming=bs.Streaming([0, 1, 1, 0], [1, 0, 2, 0], block), causal=causal)


@each_index_type
@pytest.mark.parametrize("block", [None, (128, 64)], ids=["tokens", "blocks"])
def test_heads_of_one_group_may_differ(backend, block, index_type):
    q, k, v = random_qkv(backend.device, batch=2, heads=4, kv_heads=2, queries=200, keys=450)
    sinks, locals_ = ([0, 70, 5, 2**31 - 1], [130, 0, 64, 0]) if block is None else ([0, 2, 1, 0], [3, 0, 1, 2**31 - 1])
    d_results, options = random_d_results(q), {"causal": True, "deterministic": True}
    streaming = bs.Streaming(sinks, locals_, block)
    check_each_pair_counts_once(backend, q, k, streaming=streaming, causal=True)
    expected = check_gradients(backend, q, k, v, d_results=d_results, streaming=streaming, **options)
    columns = torch.tensor([sinks, locals_], dtype=index_type, device=q.device).T.contiguous().unbind(1)
    assert_same(
        differentiate(backend, q, k, v, *d_results, streaming=bs.Streaming(*columns, block), **options), expected
    )
    check_each_pair_counts_once(backend, q, k, streaming=bs.Streaming(1, columns[1], block), causal=True)


@pytest.mark.parametrize(
    ("queries", "keys", "rules", "query", "runs"),
    [
        # The last row of the query's block would stand in key block 8, so the local block is past the last key.
        (1, 1000, {"causal": True, "streaming": bs.Streaming(1, 1, (128, 128))}, 0, [(0, 128)]),
        (1, 1000, {"causal": True, "streaming": bs.Streaming(1, 2, (128, 128))}, 0, [(0, 128), (896, 1000)]),
        (512, 512, {"causal": True, "streaming": bs.Streaming(1, 1, (128, 128))}, 400, [(0, 128), (384, 401)]),
        (512, 512, {"causal": True, "streaming": bs.Streaming(0, 3, (128, 64))}, 260, [(192, 261)]),
        (512, 512, {"causal": True, "streaming": bs.Streaming(3, 3, (128, 128))}, 511, [(0, 512)]),
        # Without causality every query gets the last blocks, not a band.
        (300, 600, {"streaming": bs.Streaming(1, 2, (128, 128))}, 0, [(0, 128), (384, 600)]),
        (300, 600, {"streaming": bs.Streaming(0, 1, (128, 128)), "key_lengths": [300]}, 0, [(256, 300)]),
        (100, 300, {"causal": True, "streaming": bs.Streaming(4, 10)}, 50, [(0, 4), (241, 251)]),
        (100, 300, {"streaming": bs.Streaming(4, 10)}, 50, [(0, 4), (241, 300)]),
        (100, 300, {"window": (3, 2)}, 50, [(247, 253)]),
        (100, 300, {"window": (30, 0), "key_lengths": [240]}, 50, [(220, 240)]),
        (100, 300, {"window": (100, None), "causal": True, "streaming": bs.Streaming(4, 10)}, 50, [(241, 251)]),
        (300, 100, {"window": (0, 5)}, 194, []),
        (300, 100, {"window": (0, 5)}, 195, [(0, 1)]),
    ],
)
def test_worked_examples(backend, queries, keys, rules, query, runs):
    """These need no reference: the keys that one query sees are those whose values get a gradient from it."""
    q, k, v = random_qkv(backend.device, heads=1, queries=queries, keys=keys)
    d_out = torch.zeros_like(q)
    d_out[:, :, query] = 1
    _, lse, _, _, dv = differentiate(backend, torch.zeros_like(q), k, v, d_out, **rules)
    expected = [key for run in runs for key in range(*run)]
    assert lse[0, 0, query].exp().round() == len(expected)
    assert dv[0, 0, :, 0].nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("rules", "same"),
    [
        ({"window": (None, 0)}, {"causal": True}),
        ({"window": (None, None)}, {}),
        ({"window": (2**62, 2**31)}, {}),
        ({"streaming": bs.Streaming(2**40, 0)}, {}),
        ({"streaming": bs.Streaming(0, 2**62, (128, 128)), "causal": True}, {"causal": True}),
        ({"streaming": bs.Streaming(0, 100), "causal": True}, {"window": (99, 0)}),
    ],
    ids=str,
)
def test_rules_that_mean_the_same(backend, rules, same):
    q, k, v = random_qkv(backend.device, queries=200, keys=330)
    _, lse, *_ = check_gradients(backend, q, k, v, **rules)
    torch.testing.assert_close(lse, attend(backend, q, k, v, **same)[1], rtol=0, atol=1e-4)


@pytest.mark.pairwise
@each_tuned_block
@full_and_causal
@pytest.mark.parametrize(
    "streaming",
    [bs.Streaming([70, 0], [100, 250]), bs.Streaming([1, 0], [2, 3], (64, 64)), bs.Streaming(1, 1, (192, 128))],
    ids=["tokens", "small-blocks", "large-blocks"],
)
def test_all_rules_intersect(backend, streaming, causal, block):
    q, k, v = random_qkv(backend.device, batch=2, kv_heads=1, queries=330, keys=520, dim=128 if causal else 64)
    mask = random_blocks(q, k, block, 0.8), block
    rules = {"causal": causal, "window": (300, 70), "streaming": streaming, "key_lengths": hide_past([520, 385], k, v)}
    check_each_pair_counts_once(backend, q, k, *mask, **rules)
    check_gradients(backend, q, k, v, *mask, **rules)


@pytest.mark.parametrize("climb", [-300, 300])
@pytest.mark.parametrize("rules", [{"window": (40, 10)}, {"streaming": bs.Streaming(2, 40), "causal": True}], ids=str)
def test_hidden_keys_that_score_far_above_the_visible_ones(backend, dtype, rules, climb):
    """Rows of one tile begin at different keys, so no one stage holds a maximum for them all."""
    q, k, v = random_qkv(backend.device, dtype, heads=1, queries=300, keys=330)
    add_to_scores(q, k, torch.linspace(0, climb, 330))
    check_gradients(backend, q, k, v, **rules)


def test_long_sequences_skip_several_words_of_chunks(backend):
    tokens = 4500 if backend.device == "cuda" else 2300
    q, k, _ = random_qkv(backend.device, torch.float16, kv_heads=1, queries=tokens, keys=tokens + 70)
    rules = {"causal": True, "streaming": bs.Streaming([65, 0], [130, 2100])}
    check_each_pair_counts_once(backend, q, k, **rules)
    check_each_pair_counts_once(backend, q, k, random_blocks(q, k, (128, 64)), (128, 64), **rules)
