"""align_to_lengths: the queries are the latest keys of a cache, of which key_lengths says how much is filled."""

import pytest
import torch

import blocksieve as bs
from formulas.attention import assert_accurate
from support.problems import (
    assert_same,
    attend,
    check_gradients,
    hide_packed_past,
    hide_past,
    random_blocks,
    random_packed,
    random_qkv,
    random_slopes,
)

LENGTHS = [330, 201, 70, 0]  # the whole cache, a part, fewer keys than queries, and none
RULES = {
    "causal": {"causal": True},
    "window": {"window": (70, 9)},
    "token streaming": {"causal": True, "streaming": bs.Streaming(4, [50, 130])},
    "block streaming": {"causal": True, "streaming": bs.Streaming(1, 1, (64, 64))},
}


def cache(backend, queries=130, dim=64):
    q, k, v = random_qkv(backend.device, batch=len(LENGTHS), kv_heads=1, queries=queries, keys=330, dim=dim)
    return (q, k, v), {"key_lengths": hide_past(LENGTHS, k, v), "align_to_lengths": True}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_follows_the_lengths(backend, name):
    inputs, aligned = cache(backend, dim=64 if "streaming" in name else 128)
    mask = (random_blocks(*inputs[:2], (128, 64), 0.8), (128, 64)) if name == "window" else ()
    check_gradients(backend, *inputs, *mask, **RULES[name], **aligned)


def test_alibi_follows_the_lengths(backend):
    inputs, aligned = cache(backend)
    check_gradients(backend, *inputs, alibi_slopes=random_slopes(inputs[0], 2), **aligned)


def test_a_step_of_decoding_is_attention_to_the_filled_part(backend):
    (q, k, v), aligned = cache(backend, queries=1)
    out, lse = attend(backend, q, k, v, window=(100, 0), **aligned)
    for batch, length in enumerate(LENGTHS):
        filled = k[None, batch, :, :length], v[None, batch, :, :length]
        assert_accurate(out[None, batch], q[None, batch], *filled, lse=lse[None, batch], window=(100, 0))


def test_packed_sequences(backend):
    q, k, v, packing = random_packed(backend.device, torch.float16, [70, 1, 130, 9], [200, 70, 140, 50])
    lengths = hide_packed_past([131, 70, 64, 0], packing, k, v)
    check_gradients(backend, q, k, v, packing=packing, causal=True, key_lengths=lengths, align_to_lengths=True)


def test_without_lengths_nothing_moves(backend):
    inputs = random_qkv(backend.device, queries=70, keys=200)
    assert_same(*(attend(backend, *inputs, causal=True, align_to_lengths=aligns) for aligns in (True, False)))
