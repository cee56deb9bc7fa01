"""Wrong lengths, starts, sinks, locals and indices. The CPU refuses them; a GPU, which cannot, stays in bounds.

These are few and small, to be run under compute-sanitizer too, with PYTORCH_NO_CUDA_MEMORY_CACHING=1.
"""

import pytest
import torch

import blocksieve as bs
from formulas.attention import Packing, assert_accurate_gradients
from support.guards import Guards
from support.problems import (
    assert_same,
    check_gradients,
    differentiate,
    each_index_type,
    random_blocks,
    random_d_results,
    random_packed,
    random_packed_blocks,
    random_qkv,
)


def check_wrong(backend, name, inputs, mask, wrong, clamped=None):
    """Runs both passes with the options `wrong`. On a GPU they must equal `clamped`, if that is given."""
    tensors = *inputs, *random_d_results(inputs[0])
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=name):
            differentiate(backend, *tensors, *mask, **wrong)
        return
    # Unguarded first: to compute-sanitizer a guard region is memory that may be read.
    differentiate(backend, *tensors, *mask, **wrong)
    with pytest.MonkeyPatch.context() as monkeypatch:
        guards = Guards(monkeypatch)
        guarded = [guards.around(tensor) for tensor in tensors]
        for deterministic in False, True:
            results = differentiate(backend, *guarded, *mask, **wrong, deterministic=deterministic)
    assert guards.touched() == []
    assert not results[0].isnan().any(), "out has taken in a guard region"
    if clamped is not None:
        assert_same(results, differentiate(backend, *tensors, *mask, **clamped, deterministic=True))


def check_still_usable(backend):
    check_gradients(backend, *random_qkv(backend.device, heads=1, queries=70), causal=True)


def extremes(index_type):
    """The least and the most, and a value that is small in its low 32 bits alone."""
    limits = torch.iinfo(index_type)
    return limits.min, limits.max, limits.max // 2 + 6


@each_index_type
def test_lengths(backend, index_type):
    q, k, v = random_qkv(backend.device, batch=5, kv_heads=1, queries=130, keys=200, dim=128)
    wrong = {"key_lengths": torch.tensor([-1, 201, *extremes(index_type)], dtype=index_type, device=q.device)}
    for mask in (), (random_blocks(q, k, (64, 64), 0.8), (64, 64)):
        check_wrong(backend, "key_lengths", (q, k, v), mask, wrong, {"key_lengths": [0, 200, 0, 200, 200]})
    check_still_usable(backend)


def test_lengths_that_the_queries_are_aligned_to(backend):
    q, k, v = random_qkv(backend.device, batch=5, kv_heads=1, queries=130, keys=200)
    rules = {"window": (70, 0), "align_to_lengths": True}
    lengths = torch.tensor([-1, 201, *extremes(torch.int64)], device=q.device), [0, 200, 0, 200, 200]
    check_wrong(backend, "key_lengths", (q, k, v), (), *({"key_lengths": values, **rules} for values in lengths))


@each_index_type
def test_lengths_of_packed_sequences(backend, index_type):
    *inputs, packing = random_packed(backend.device, torch.float16, [70, 5, 30, 9, 64], [9, 70, 5, 30, 131])
    lengths = torch.tensor([-1, 71, *extremes(index_type)], dtype=index_type, device=backend.device)
    wrong, clamped = ({"packing": packing, "key_lengths": values} for values in (lengths, [0, 70, 0, 30, 131]))
    check_wrong(backend, "key_lengths", inputs, (), wrong, clamped)
    check_still_usable(backend)


@each_index_type
@pytest.mark.parametrize(("block", "causal"), [(None, True), ((128, 64), True), ((64, 128), False)], ids=str)
def test_sinks_and_locals(backend, index_type, block, causal):
    q, k, v = random_qkv(backend.device, heads=6, kv_heads=2, queries=130, keys=200)
    least, most, large = extremes(index_type)
    values = torch.tensor([[-1, least, most, 1, least, 0], [2, large, least, -5, least, most]], dtype=index_type)
    wrong, clamped = (
        {"streaming": bs.Streaming(*reaches.to(q.device), block), "causal": causal}
        for reaches in (values, values.clamp(0, 1000))
    )
    check_wrong(backend, "sink|local", (q, k, v), (), wrong, clamped)
    check_still_usable(backend)


@pytest.mark.parametrize("sides", ["q", "k", "qk"])
@pytest.mark.parametrize(
    ("index_type", "block", "dim"), [(torch.int32, None, 128), (torch.int64, (64, 64), 20)], ids=["dense", "masked"]
)
def test_starts(backend, index_type, block, dim, sides):
    sizes = {"index_type": index_type, "kv_heads": 1, "dim": dim}
    *inputs, right = random_packed(backend.device, torch.bfloat16, [130, 70, 60, 40], **sizes)
    mask = () if block is None else (random_packed_blocks(inputs[0], right, block, 0.8), block)
    least, most, large = extremes(index_type)
    for starts in (
        [-70, -1, 100, 200, 300],
        [0, 130, 250, 301, 430],  # past the end
        [least, most, least, large, most],
        [300, 260, 200, 130, 0],
        [0, 130, 0, 130, 0],  # two sequences own the same tokens
        [0, 300, 0, 300, 300],  # the lengths add up to more than there is, each over the maximum
        [0, 1, 2, 3, 300],
    ):
        wrong = torch.tensor(starts, dtype=index_type, device=backend.device)
        packing = Packing(*(wrong if side in sides else right.cu_seqlens_q for side in "qk"), *right[2:])
        check_wrong(backend, "cu_seqlens", inputs, mask, {"packing": packing, "causal": block is None})
    check_still_usable(backend)


@pytest.mark.parametrize("maxima", [(0, 130), (130, 0), (1, 1)], ids=str)
def test_maxima_below_every_length(backend, maxima):
    *inputs, right = random_packed(backend.device, torch.bfloat16, [130, 70, 100])
    check_wrong(backend, "max_seqlen", inputs, (), {"packing": Packing(*right[:2], *maxima)})
    check_still_usable(backend)


@pytest.mark.parametrize("dim", [64, 20], ids=["in place", "staged"])
def test_a_sequence_is_cut_at_its_maximum(backend, dim):
    *inputs, right = random_packed(backend.device, torch.bfloat16, [300], dim=dim)
    cut = right.cu_seqlens_q.clamp(max=100)
    wrong, clamped = ({"packing": Packing(starts, starts, 100, 100)} for starts in (right.cu_seqlens_q, cut))
    check_wrong(backend, "max_seqlen", inputs, (), wrong, clamped)


@each_index_type
def test_indices(backend, index_type):
    least, most, large = extremes(index_type)
    indices, counts = [[1, -1, 3], [most, least, 2], [large, 32, 0], [0, 1, 2]], [3, most, 4, least]
    lists = [torch.tensor([[values]], dtype=index_type, device=backend.device) for values in (indices, counts)]
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=r"indices|counts"):
            bs.BlockMask.from_indices(*lists, kv_blocks=3, block=(64, 64))
    else:
        q, k, v = random_qkv(backend.device, queries=200, keys=130)
        d_out, _ = random_d_results(q)
        with pytest.MonkeyPatch.context() as monkeypatch:
            guards = Guards(monkeypatch)
            mask = bs.BlockMask.from_indices(*map(guards.around, lists), kv_blocks=3, block=(64, 64))
            leaves = [guards.around(tensor).requires_grad_() for tensor in (q, k, v)]
            gradients = torch.autograd.grad(backend.attention(*leaves, mask), leaves, d_out)
        assert guards.touched() == []
        kept = torch.tensor([[[[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]]]], dtype=torch.bool, device=q.device)
        assert_accurate_gradients(gradients, q, k, v, d_out, blocks=kept, block=(64, 64))
    check_still_usable(backend)
