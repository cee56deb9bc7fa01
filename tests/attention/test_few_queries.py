"""The kernels for a few queries, which cut the keys into parts and join their results."""

import math

import pytest
import torch

import blocksieve as bs
from support.backend_table import BACKENDS
from support.problems import (
    assert_same,
    attend,
    check_attention,
    each_of,
    hide_past,
    random_blocks,
    random_packed,
    random_qkv,
    random_slopes,
    threads,
)

CPU = next(backend for backend in BACKENDS if backend.name == "cpu")
HOPPER = next(backend for backend in BACKENDS if backend.name == "sm90")
PORTABLE = next(backend for backend in BACKENDS if backend.label == "sm80-99k")
each_kernel = each_of([CPU, PORTABLE])


@pytest.mark.pairwise
@each_kernel
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("queries", [1, 5, 12, 13, 16])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (14, 2), (40, 1)])
@pytest.mark.parametrize("dim", [1, 40, 64, 128, 256])
def test_each_head_has_its_own_mask_and_each_sequence_its_own_length(backend, turn, queries, heads, kv_heads, dim):
    sizes = {"batch": 3, "heads": heads, "kv_heads": kv_heads, "queries": queries, "keys": 2100, "dim": dim}
    q, k, v = random_qkv(backend.device, backend.dtype(turn), **sizes)
    lengths = hide_past([2100, 1024, 0], k, v)
    check_attention(backend, q, k, v, random_blocks(q, k, (64, 128), 0.4), (64, 128), causal=True, key_lengths=lengths)


@each_kernel
@pytest.mark.parametrize("scale", [0.0, -0.3, 3.0])
@pytest.mark.parametrize("rule", [{"window": (1500, 2)}, {"causal": True, "streaming": bs.Streaming([0, 3, 70], 90)}])
def test_keys_that_no_query_sees_may_hold_nan(backend, scale, rule):
    q, k, v = random_qkv(backend.device, backend.dtypes[-1], heads=3, kv_heads=1, queries=4, keys=3300)
    # A GPU reads whole chunks.
    unseen = slice(70, 1790) if backend is CPU else slice(128, 1728)
    k[:, :, unseen] = v[:, :, unseen] = math.nan
    check_attention(backend, q, k, v, scale=scale, **rule)


@each_kernel
def test_a_block_of_nan_spoils_only_the_heads_that_keep_it(backend):
    q, k, v = random_qkv(backend.device, heads=4, kv_heads=1, queries=2, keys=1500)
    k[:, :, 640:704] = v[:, :, 640:704] = math.nan
    blocks = random_blocks(q, k, (64, 64), 1.0)
    blocks[:, 1:, :, 10] = False
    assert attend(backend, q, k, v, blocks, (64, 64))[0].isfinite().all(3)[0, :, 0].tolist() == [False] + [True] * 3


@each_kernel
@pytest.mark.parametrize("climb", [-300, 0, 300])
@pytest.mark.parametrize("magnitude", [1e-30, 1, 5e37])
def test_parts_of_very_different_weights(backend, climb, magnitude):
    dtype = torch.float32 if backend is CPU else torch.bfloat16
    q, k, v = random_qkv(backend.device, dtype, queries=2, keys=9000, dim=32)
    q[..., 0] = 1
    k[..., 0] = torch.linspace(0, climb * math.sqrt(32), 9000)
    check_attention(backend, q, k, v * magnitude)


@each_kernel
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("tensor", [1, 2], ids=["k", "v"])
def test_a_value_that_is_not_finite_shows_in_the_rows_that_see_it(backend, tensor, value):
    inputs = random_qkv(backend.device, backend.dtypes[-1], heads=4, kv_heads=2, queries=3, keys=2498)
    inputs[0] = inputs[0].abs()
    inputs[tensor][0, 1, 2496, 7] = value
    is_sound = backend.attention(*inputs, causal=True).isfinite().all(3)[0]
    assert is_sound.tolist() == [[True] * 3] * 2 + [[True, False, False]] * 2


@each_of([PORTABLE])
def test_alibi_in_a_cache_that_is_part_full(backend):
    q, k, v = random_qkv("cuda", batch=2, heads=6, kv_heads=2, queries=3, keys=1700)
    options = {"key_lengths": hide_past([1700, 600], k, v), "align_to_lengths": True, "causal": True}
    check_attention(backend, q, k, v, alibi_slopes=random_slopes(q, 2, 6), **options)


@each_of([PORTABLE, HOPPER])
def test_packed_sequences_are_repeatable(backend):
    lengths = [1, 4, 0, 2, 3], [5000, 0, 10, 513, 2049]
    q, k, v, packing = random_packed("cuda", torch.float16, *lengths, margins=(3, 5), heads=6, kv_heads=2)
    options = {"packing": packing, "causal": True}
    assert_same(check_attention(backend, q, k, v, **options), attend(backend, q, k, v, **options))


@each_of([PORTABLE])
@pytest.mark.parametrize(("heads", "keys"), [(600, 2500), (150, 9000), (1, 70_000)], ids=str)
def test_long_parts_and_many_parts(backend, heads, keys):
    q, k, v = random_qkv("cuda", heads=heads, queries=1, keys=keys, dim=8)
    check_attention(backend, q, k, v, random_blocks(q, k, (64, 64), 0.7), (64, 64))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    q, k, v = random_qkv("cuda", batch=2, heads=8, kv_heads=2, queries=1, keys=3000)
    lengths, graph = torch.tensor([1, 1], dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = bs.attention(q, k, v, key_lengths=lengths)
    for values in [3000, 513], [0, 512]:
        lengths.copy_(torch.tensor(values))
        graph.replay()
        assert_same(out, check_attention(PORTABLE, q, k, v, key_lengths=lengths)[0])


def test_neither_threads_nor_other_sequences_change_a_bit():
    q, k, v, packing = random_packed("cpu", torch.float32, [1, 200, 0, 7], [5000, 300, 10, 2049], heads=6, kv_heads=2)
    packed = [tensor[0].transpose(0, 1) for tensor in (q, k, v)]
    with threads(1):
        alone = bs.attention(q[:, :, 201:], k[:, :, 5310:], v[:, :, 5310:], causal=True)[0].transpose(0, 1)
        together = bs.varlen_attention(*packed, *packing, causal=True)
    assert_same(together[201:], alone)
    for count in 2, 16:
        with threads(count):
            assert_same(bs.varlen_attention(*packed, *packing, causal=True), together)
