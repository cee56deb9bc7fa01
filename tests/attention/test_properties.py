"""Seeded random problems, which combine the options in ways that nobody listed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blocksieve as bs
from support.problems import (
    assert_same,
    check_attention,
    check_gradients,
    hide_packed_past,
    hide_past,
    random_blocks,
    random_d_results,
    random_packed,
    random_packed_blocks,
    random_qkv,
    random_slopes,
)

near_edges = st.builds(lambda chunks, offset: max(64 * chunks + offset, 0), st.integers(0, 9), st.integers(-1, 1))
token_counts = st.integers(1, 600) | near_edges
block_sides = st.sampled_from([64, 128, 192, 256])
reaches = st.integers(0, 300) | near_edges


def draw_problem(draw, backend):
    """(q, k, v), (blocks, block), and the options of a call."""
    torch.manual_seed(draw(st.integers(0, 2**31), label="seed"))
    batch, kv_heads, group = (draw(st.integers(1, 3), label=name) for name in ("batch", "kv_heads", "group"))
    q, k, v = random_qkv(
        backend.device,
        draw(st.sampled_from(backend.dtypes), label="dtype"),
        batch=batch,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        queries=draw(token_counts, label="queries"),
        keys=draw(token_counts, label="keys"),
        dim=draw(st.sampled_from([64, 128]) | st.integers(1, 256), label="dim"),
    )
    if draw(st.booleans(), label="tokens before heads"):
        q, k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (q, k, v))
    block = draw(st.tuples(block_sides, block_sides), label="block")
    blocks = random_blocks(q, k, block, draw(st.sampled_from([0.5, 0.2, 0.8, 1.0]), label="density"))
    lengths = draw(
        st.none() | st.lists(st.integers(0, k.shape[2]), min_size=batch, max_size=batch), label="key_lengths"
    )
    options = {
        "causal": draw(st.booleans(), label="causal"),
        "scale": draw(st.sampled_from([None, None, 0.02, -0.1, 0.5]), label="scale"),
        "key_lengths": None if lengths is None else hide_past(lengths, k, v),
    }
    return (q, k, v), (blocks, block), options


def draw_packed_problem(draw, backend):
    torch.manual_seed(draw(st.integers(0, 2**31), label="seed"))
    lengths = st.integers(0, 200) | near_edges.map(lambda tokens: tokens % 384)
    q_lengths, k_lengths = zip(*draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=5), label="lengths"))
    kv_heads, group = (draw(st.integers(1, 2), label=name) for name in ("kv_heads", "group"))
    q, k, v, packing = random_packed(
        backend.device,
        draw(st.sampled_from(backend.dtypes), label="dtype"),
        q_lengths,
        k_lengths,
        margins=draw(st.tuples(st.integers(0, 70), st.integers(0, 70)), label="margins"),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        dim=draw(st.sampled_from([64, 128]) | st.integers(1, 256), label="dim"),
    )
    packing = packing._replace(max_seqlen_k=packing.max_seqlen_k + draw(reaches, label="slack"))
    block = draw(st.tuples(block_sides, block_sides), label="block")
    key_lengths = draw(st.none() | st.tuples(*(st.integers(0, keys) for keys in k_lengths)), label="key_lengths")
    options = {
        "packing": packing,
        "causal": draw(st.booleans(), label="causal"),
        "key_lengths": None if key_lengths is None else hide_packed_past(key_lengths, packing, k, v),
    }
    return (q, k, v), (random_packed_blocks(q, packing, block, 0.8), block), options


def draw_rules(draw, heads):
    def streaming(reach, block):
        by_head = reach | st.lists(reach, min_size=heads, max_size=heads)
        return st.builds(bs.Streaming, by_head, by_head, block)

    in_tokens, in_blocks = streaming(reaches, st.none()), streaming(st.integers(0, 3), st.tuples(*[block_sides] * 2))
    return {
        "window": draw(st.none() | st.tuples(st.none() | reaches, st.none() | reaches), label="window"),
        "streaming": draw(st.none() | in_tokens | in_blocks, label="streaming"),
        "deterministic": draw(st.booleans(), label="deterministic"),
        "align_to_lengths": draw(st.booleans(), label="align_to_lengths"),
    }


def draw_modifiers(draw, q, packing):
    """Mostly none, since a call with either may leave the tuned kernels."""
    if draw(st.sampled_from([True, True, False]), label="plain weights"):
        return {}
    sequences, heads = len(q) if packing is None else len(packing.cu_seqlens_q) - 1, q.shape[1]
    dropouts = st.builds(bs.Dropout, st.sampled_from([0.1, 0.5, 0.9]), st.integers(-(2**63), 2**64 - 1))
    shape = draw(st.sampled_from([(heads,), (sequences, heads), None]), label="shape of alibi_slopes")
    return {
        "dropout": draw(dropouts | st.just(bs.Dropout(0.0, 0)), label="dropout"),
        "alibi_slopes": None if shape is None else random_slopes(q, *shape),
    }


@pytest.mark.parametrize("draw_inputs", [draw_problem, draw_packed_problem], ids=["batched", "packed"])
@given(data=st.data())
def test_both_passes_are_accurate_under_any_rules(backend, draw_inputs, data):
    (q, k, v), mask, options = draw_inputs(data.draw, backend)
    mask = mask if data.draw(st.booleans(), label="masked") else ()
    d_results = random_d_results(q) if data.draw(st.booleans(), label="through lse") else None
    options.update(draw_rules(data.draw, q.shape[1]), **draw_modifiers(data.draw, q, options.get("packing")))
    check_gradients(backend, q, k, v, *mask, d_results=d_results, **options)


@given(data=st.data())
def test_any_problem_is_accurate(backend, data):
    inputs, mask, options = draw_problem(data.draw, backend)
    check_attention(backend, *inputs, *mask, **options)


@given(data=st.data())
def test_narrower_key_blocks_of_the_same_pairs_change_no_bit(backend, data):
    (q, k, v), (blocks, block), options = draw_problem(data.draw, backend)
    narrow = blocks.repeat_interleave(block[1] // 64, 3)[..., : -(-k.shape[2] // 64)]
    masks = bs.BlockMask.from_dense(blocks, block), bs.BlockMask.from_dense(narrow, (block[0], 64))
    assert_same(*(backend.attention(q, k, v, mask, return_lse=True, **options) for mask in masks))


@given(data=st.data())
def test_a_selected_mask_leaves_no_query_blind(backend, data):
    (q, k, v), (_, block), options = draw_problem(data.draw, backend)
    mask = bs.select(q, k, density=0.01, block=block, **options)
    sparse, dense = (backend.attention(q, k, v, choice, return_lse=True, **options)[1] for choice in (mask, None))
    assert_same(sparse.isfinite(), dense.isfinite())
