"""Packed sequences, forward and backward. Tokens in a failure's message count from the start of the tensor."""

import math

import pytest
import torch

import blocksieve as bs
from formulas.attention import Packing, assert_accurate, assert_accurate_gradients
from support.problems import (
    TUNED_BLOCKS,
    assert_same,
    check_gradients,
    differentiate,
    each_index_type,
    each_tile_height,
    each_tuned_block,
    each_tuned_dim,
    full_and_causal,
    hide_packed_past,
    random_d_results,
    random_packed,
    random_packed_blocks,
    random_values,
)

# No sequence after the first starts at a multiple of 8, and the longest has more keys than queries.
Q_LENGTHS = [129, 1, 300, 64, 0, 200, 37]
K_LENGTHS = [129, 70, 390, 0, 50, 65, 1]


@each_tuned_dim
def test_shorter_sequences_keep_every_block_of_a_full_mask(backend, dtype, dim):
    q, k, v, packing = random_packed(backend.device, dtype, [512, 384, 128], heads=1, dim=dim)
    out, *_ = check_gradients(backend, q, k, v, random_packed_blocks(q, packing, (128, 128), 1.0), packing=packing)
    for sequence in zip(*(tensor.split([512, 384, 128], 2) for tensor in (out, q, k, v))):
        assert_accurate(*sequence)


@pytest.mark.pairwise_on_cpu
@full_and_causal
@each_tuned_dim
@pytest.mark.parametrize("block", [None, *TUNED_BLOCKS, (192, 128)], ids=str)
def test_uneven_sequences(backend, block, dim, causal):
    dtype = backend.dtype(dim // 64 + causal)
    q, k, v, packing = random_packed(backend.device, dtype, Q_LENGTHS, K_LENGTHS, kv_heads=1 + causal, dim=dim)
    mask = () if block is None else (random_packed_blocks(q, packing, block, 0.7), block)
    check_gradients(backend, q, k, v, *mask, packing=packing, causal=causal)


@pytest.mark.parametrize("dim", [1, 20, 100, 256])
def test_head_sizes(backend, dim):
    q, k, v, packing = random_packed(backend.device, torch.float16, [70, 131], [201, 60], dim=dim)
    check_gradients(backend, q, k, v, d_results=random_d_results(q), packing=packing)


@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"),
    [
        ([0, 0, 150, 0], [0, 0, 140, 0]),
        ([0, 150, 0], [70, 140, 130]),
        ([70, 150, 130], [0, 140, 0]),
        ([70, 0], [0, 70]),
        ([0, 0], [70, 5]),
        ([70, 5], [0, 0]),
        ([0], [0]),
        ([], []),
    ],
    ids=str,
)
def test_empty_sequences(backend, q_lengths, k_lengths):
    for margins in (0, 0), (3, 2):
        q, k, v, packing = random_packed(backend.device, torch.bfloat16, q_lengths, k_lengths, margins=margins)
        for blocks in None, random_packed_blocks(q, packing, (128, 128), 1.0):
            check_gradients(backend, q, k, v, blocks, d_results=random_d_results(q), packing=packing)


@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("margins", [(0, 300), (300, 0), (5, 1)], ids=str)
def test_tokens_of_no_sequence_hold_nan_and_get_zeros(backend, margins, deterministic):
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, [70, 131], [201, 60], margins=margins, kv_heads=1)
    d_out, d_lse = random_d_results(q)
    d_results = d_out.masked_fill(q.isnan(), math.nan), d_lse.masked_fill(q[..., 0].isnan(), math.nan)
    check_gradients(backend, q, k, v, d_results=d_results, deterministic=deterministic, packing=packing)


@pytest.mark.parametrize("maxima", [(301, 391), (5000, 390), (300, 5000), (2**15, 2**15)], ids=str)
def test_maxima_may_be_loose(backend, maxima):
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, Q_LENGTHS, K_LENGTHS, heads=1)
    packing = Packing(*packing[:2], *maxima)
    blocks = random_packed_blocks(q, packing, (128, 64), 0.7)
    check_gradients(backend, q, k, v, blocks, (128, 64), packing=packing, causal=True)
    check_gradients(backend, q, k, v, packing=packing, streaming=bs.Streaming(1, 1, block=(128, 128)))


@pytest.mark.parametrize("planes", [(1, 1), (1, 2), (7, 1)], ids=str)
def test_a_mask_is_shared_along_its_axes_of_one(backend, planes):
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, Q_LENGTHS, K_LENGTHS)
    blocks = random_packed_blocks(q, packing, (64, 64), 0.6)[: planes[0], : planes[1]]
    check_gradients(backend, q, k, v, blocks, (64, 64), packing=packing)


@each_tuned_block
@each_tuned_dim
def test_nan_in_other_sequences_changes_no_bit(backend, block, dim):
    q_lengths, k_lengths = [70, 129, 5, 200, 64, 3], [33, 190, 130, 65, 1, 100]
    q, k, v, packing = random_packed(backend.device, backend.dtype(dim // 64), q_lengths, k_lengths, dim=dim)
    tensors, mask = (q, k, v, *random_d_results(q)), (random_packed_blocks(q, packing, block, 0.8), block)
    sides = q_lengths, k_lengths, k_lengths, q_lengths, q_lengths

    def sequences(tensors, first):
        results = differentiate(backend, *tensors, *mask, packing=packing, deterministic=True)
        return [result.split(side, 2)[first::2] for result, side in zip(results, [q_lengths] * 3 + [k_lengths] * 2)]

    for first in 0, 1:
        spoilt = [tensor.clone() for tensor in tensors]
        for tensor, side in zip(spoilt, sides):
            for sequence in tensor.split(side, 2)[1 - first :: 2]:
                sequence.fill_(math.nan)
        assert_same(sequences(spoilt, first), sequences(tensors, first))


@each_tuned_dim
def test_slices_of_one_fused_buffer(backend, dim):
    buffer = random_values((1, 330, 4 + 2 + 2, dim), torch.float16, backend.device)
    q, k, v = buffer.transpose(1, 2).split([4, 2, 2], 1)
    starts = torch.tensor([0, 77, 270, 330], dtype=torch.int32, device=backend.device)
    check_gradients(backend, q, k, v, packing=Packing(starts, starts, 193, 193), causal=True)


@pytest.mark.parametrize("heads_first", [False, True], ids=["tokens-first", "heads-first"])
def test_out_is_laid_out_like_q(backend, heads_first):
    *inputs, packing = random_packed(backend.device, torch.bfloat16, [70, 131], heads=3)
    q, k, v = ((tensor.contiguous() if heads_first else tensor)[0].transpose(0, 1) for tensor in inputs)
    out = backend.varlen_attention(q, k, v, *packing)
    assert out.stride() == q.stride()
    assert_accurate(out.transpose(0, 1)[None], *inputs, packing=packing)


@each_tile_height
def test_one_long_sequence_among_very_many_short_ones(backend, block):
    short, long = (600, 2500) if backend.device == "cuda" else (150, 700)
    q_lengths, k_lengths = torch.randint(5, (2, short)).tolist()
    q_lengths[short // 3], k_lengths[short // 3] = long, long + 30
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, q_lengths, k_lengths, kv_heads=1)
    blocks = random_packed_blocks(q, packing, block, 0.9)
    check_gradients(backend, q, k, v, blocks, block, packing=packing, causal=block[0] == 64)


def test_more_sequences_than_a_grid_axis_holds(backend):
    if backend.device != "cuda":
        pytest.skip("only a GPU has a grid, and the CPU would take seconds")
    count = 70_000
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, [2] * count, [3] * count, heads=1, dim=8)
    d_out, _ = random_d_results(q)
    results = differentiate(backend, q, k, v, d_out, packing=packing)
    q, k, v, d_out, out, lse, *gradients = (x[0, 0].unflatten(0, (count, 1, -1)) for x in (q, k, v, d_out, *results))
    assert_accurate(out, q, k, v, lse=lse)
    assert_accurate_gradients(gradients, q, k, v, d_out)


@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
def test_one_key_head_under_many_queries(backend, deterministic):
    """A GPU's kernels split each key's sum into parts here, and the short sequences leave some parts empty."""
    sizes = {"heads": 7, "kv_heads": 1, "margins": (3, 3)}
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, [3, 1500, 0, 130], [40, 70, 9, 100], **sizes)
    check_gradients(backend, q, k, v, packing=packing, deterministic=deterministic)


RULES = {
    "window": {"window": (70, 9)},
    "causal-window": {"window": (100, None), "causal": True},
    "tokens": {"streaming": bs.Streaming([3, 70], [100, 1]), "causal": True},
    "blocks": {"streaming": bs.Streaming([1, 0], [1, 2], block=(128, 64)), "causal": True},
    "last-blocks": {"streaming": bs.Streaming([1, 0], [1, 2], block=(64, 64))},
    "causal": {"causal": True},
}


@pytest.mark.parametrize("rules", RULES)
def test_rules_count_from_each_sequences_own_start_and_end(backend, rules):
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, Q_LENGTHS, K_LENGTHS, kv_heads=1, dim=128)
    check_gradients(backend, q, k, v, packing=packing, **RULES[rules])
    key_lengths = hide_packed_past([128, 70, 257, 0, 20, 33, 0], packing, k, v)
    blocks = random_packed_blocks(q, packing, (128, 64), 0.8)
    check_gradients(backend, q, k, v, blocks, (128, 64), packing=packing, key_lengths=key_lengths, **RULES[rules])


@each_index_type
def test_starts_may_be_any_integer_tensor(backend, index_type):
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, [70, 0, 131], [201, 9, 60], index_type=index_type)
    d_results = random_d_results(q)
    expected = check_gradients(backend, q, k, v, d_results=d_results, deterministic=True, packing=packing)
    mixed = Packing(packing.cu_seqlens_q.repeat_interleave(3)[::3], packing.cu_seqlens_k.long(), *packing[2:])
    assert_same(differentiate(backend, q, k, v, *d_results, deterministic=True, packing=mixed), expected)
