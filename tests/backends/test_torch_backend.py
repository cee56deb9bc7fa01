"""What the shared suite does not reach in the back end `torch`: its steps, its work and memory, and its masks."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import blocksieve as bs
from blocksieve._arguments.defaults import TUNING
from blocksieve._backends.torch.attention import formula, fused, problem, walk
from blocksieve._backends.torch.attention.backward_pass import backward
from blocksieve._backends.torch.attention.batch import Batch
from blocksieve._backends.torch.attention.forward_pass import forward
from blocksieve._backends.torch.attention.rules import Rules
from blocksieve._backends.torch.common import tiling
from blocksieve._backends.torch.common.bits import pack_blocks, pack_indices, unpack_blocks
from blocksieve._backends.torch.select.selection import select
from blocksieve._types.options import SelectOptions
from support.backend_table import BACKENDS
from support.problems import (
    assert_same,
    blocks_with_counts,
    check_gradients,
    differentiate,
    full_and_causal,
    hide_past,
    random_blocks,
    random_d_results,
    random_packed,
    random_packed_blocks,
    random_qkv,
)

MIB = 1 << 20

fused_and_formula = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["fused", "formula"])


@pytest.fixture
def plain(device):
    return next(backend for backend in BACKENDS if (backend.name, backend.device) == ("torch", device))


@pytest.fixture
def _small_steps(monkeypatch):
    """Makes a small problem fall into several parts, slices, steps and pieces."""
    for limits in "CPU_STEP_BYTES", "GPU_STEP_BYTES":
        monkeypatch.setattr(problem, limits, (MIB // 4, MIB // 4))
    monkeypatch.setattr(tiling, "SLICE_BLOCKS", 100)
    monkeypatch.setattr(formula, "PIECE_KEYS", 256)
    monkeypatch.setattr(fused, "MOST_KEYS", dict.fromkeys(fused.MOST_KEYS, 384))


class Results(TorchDispatchMode):
    """Notes the dtypes, and the largest storage, of what operators return."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.most_bytes = set(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(results)):
            self.dtypes.add(tensor.dtype)
            self.most_bytes = max(self.most_bytes, tensor.untyped_storage().nbytes())
        return results


def mask_rules(blocks, block=(128, 128), **others):
    return Rules(bits=pack_blocks(blocks), kv_blocks=blocks.shape[3], block=block, **others)


def both_passes(q, k, v, rules):
    out, lse = forward(q, k, v, rules)
    return out, lse, *backward(q, k, v, out, lse, out, None, rules)


def batches(q, k, rules):
    return list(walk.batches(problem.Problem(q, k, rules), slice(0, q.shape[1])))


@pytest.mark.usefixtures("_small_steps")
@fused_and_formula
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"causal": True, "streaming": bs.Streaming([0, 70, 5, 200], [100, 1, 300, 0])},
        {"window": (200, 90), "streaming": bs.Streaming(1, [2, 9, 0, 4], (64, 128))},
    ],
    ids=["mask", "tokens", "blocks"],
)
def test_a_problem_in_many_steps(plain, dtype, rules, deterministic):
    q, k, v = random_qkv(plain.device, dtype, batch=2, heads=4, kv_heads=2, queries=400, keys=700, dim=32)
    blocks, lengths = blocks_with_counts(q, k, (128, 64), [0, 2, 5, 6, 11]), hide_past([700, 333], k, v)
    check_gradients(plain, q, k, v, blocks, (128, 64), random_d_results(q), deterministic, key_lengths=lengths, **rules)


@pytest.mark.usefixtures("_small_steps")
@fused_and_formula
def test_packed_sequences_in_many_steps(plain, dtype):
    q, k, v, packing = random_packed(plain.device, dtype, [300, 0, 70, 129], [500, 9, 0, 200], margins=(3, 5))
    blocks = random_packed_blocks(q, packing, (64, 64), 0.8)
    check_gradients(plain, q, k, v, blocks, (64, 64), random_d_results(q), packing=packing, causal=True)


def test_deterministic_gradients_repeat_where_many_tiles_share_their_keys(plain):
    q, k, v = random_qkv(plain.device, torch.float32, heads=8, kv_heads=1, queries=1024, keys=128, dim=16)
    d_results = random_d_results(q)
    assert_same(*(differentiate(plain, q, k, v, *d_results, deterministic=True) for _ in range(2)))


@fused_and_formula
def test_out_is_the_same_without_lse(device, dtype):
    q, k, v = random_qkv(device, dtype)
    rules = mask_rules(random_blocks(q, k, (128, 128)), causal=True, scale=0.125)
    out, lse = forward(q, k, v, rules, wants_lse=False)
    assert lse is None
    assert_same(out, forward(q, k, v, rules)[0])


def test_ordinary_16_bit_input_needs_no_scores_and_no_token_mask(device, monkeypatch):
    q, k, v = random_qkv(device, torch.float16, queries=300, keys=512)
    rules = mask_rules(blocks_with_counts(q, k, (128, 128), [2]), scale=0.125)
    assert [batch.visibility for batch in batches(q, k, rules)] == [None]
    monkeypatch.delattr(formula, "attend")
    assert forward(q, k, v, rules, wants_lse=False)[0].any(3).all()


def test_the_callers_autocast_and_choice_of_kernel_change_nothing(device):
    q, k, v = random_qkv(device, torch.float16)
    rules = Rules(causal=True, scale=0.125, deterministic=True)
    expected = both_passes(q, k, v, rules)
    with torch.autocast(device, torch.bfloat16), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same(both_passes(q, k, v, rules), expected)
        assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    ("most_tiles", "sizes"), [(0, [1] * 50), (7, [7] * 7 + [1]), (23, [16, 16, 16, 2]), (48, [32, 18]), (99, [50])]
)
def test_steps_are_whole_waves_where_one_fits(most_tiles, sizes):
    tiles = torch.arange(50)
    steps = list(Batch(tiles, tiles[:, None], tiles[:, None], None, None, None).split(most_tiles, wave=8))
    assert [len(step.tiles) for step in steps] == sizes
    assert torch.equal(torch.cat([step.tiles for step in steps]), tiles)


def test_work_follows_the_kept_blocks_of_uneven_rows():
    q = k = torch.empty(1, 4, 1, 8).expand(-1, -1, 2**15, -1)
    blocks = blocks_with_counts(q, k, (128, 64), [0, 1, 2, 3] * 50 + list(range(0, 513, 32)))
    found = batches(q, k, mask_rules(blocks, (128, 64)))
    assert blocks.sum() <= sum(batch.chunks.numel() for batch in found) <= 1.25 * blocks.sum()
    assert len(found) < 20


@pytest.mark.parametrize(
    ("rules", "chunks"),
    [
        (Rules(causal=True), sum(range(2, 130, 2))),
        (Rules(window=(64, 0)), 64 * 3 - 1),
        (Rules(causal=True, sink=1, local=1, streaming_block=(128, 128)), 64 * 4 - 2),
        (Rules(causal=True, sink=4, local=65), 2 + 63 * 4),
        (Rules(key_lengths=torch.tensor([65])), 64 * 2),
    ],
)
def test_only_chunks_with_a_visible_key_are_visited(rules, chunks):
    q = k = torch.empty(1, 1, 8192, 8)
    assert sum(int((batch.first_keys < 8192).sum()) for batch in batches(q, k, rules)) == chunks


@pytest.mark.parametrize("shape", ["one row", "window", "mask"])
def test_no_tensor_outgrows_the_input_at_a_million_tokens(shape):
    k = torch.randn(1, 1, 2**20, 8)
    # In the last two, few tiles see a key, which keeps the test short.
    bits = torch.zeros(1, 1, 4096, 256, dtype=torch.int32)
    bits[0, 0, ::100, -1] = 1
    q, rules = {
        "one row": (k[:, :, :16], Rules()),
        "window": (k, Rules(window=(0, 0), key_lengths=torch.tensor([4096]))),
        "mask": (k[:, :, : 2**19], Rules(bits=bits, kv_blocks=8192)),
    }[shape]
    with Results() as results:
        both_passes(q, k, k, rules)
    assert results.most_bytes <= k.nbytes


@fused_and_formula
def test_attention_needs_no_float64(dtype):
    q, k, v, packing = random_packed("cpu", dtype, [200, 70])
    rules = mask_rules(random_packed_blocks(q, packing, (128, 128)), sink=3, local=50, **packing._asdict())
    with Results() as results:
        both_passes(q, k, v, rules)
    assert torch.float32 in results.dtypes
    assert torch.float64 not in results.dtypes


def test_wrong_lengths_are_clamped(device):
    q, k, v = random_qkv(device, torch.float32, queries=300)

    def run(starts, lengths, sink):
        starts, lengths, sink = (torch.tensor(values, device=device) for values in (starts, lengths, sink))
        packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 150, "max_seqlen_k": 150}
        return both_passes(q, k, v, Rules(key_lengths=lengths, sink=sink, local=9, deterministic=True, **packing))

    wrong = run([-7, 50, 100, 2**40, -(2**40)], [2**40, -1, 999, 5], [-3, 2**62])
    assert_same(wrong, run([0, 50, 100, 250, 250], [50, 0, 150, 0], [0, 150]))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_capture_is_refused():
    q, k, v = random_qkv("cuda")
    with (
        pytest.raises(ValueError, match="cannot be captured in a CUDA graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        forward(q, k, v, Rules())


@pytest.mark.parametrize("kv_blocks", [0, 1, 31, 32, 33, 100])
def test_words_are_those_of_the_native_code(device, kv_blocks):
    blocks = (torch.rand(kv_blocks, 5, 3, 2) < 0.5).permute(3, 2, 1, 0)
    bits = pack_blocks(blocks.to(device))
    assert_same(bits.cpu(), bs.BlockMask.from_dense(blocks)._bits)
    assert_same(unpack_blocks(bits, kv_blocks).cpu(), blocks)


@pytest.mark.usefixtures("_small_steps")
def test_wrong_indices_are_ignored_and_wrong_counts_clamped(device):
    indices = torch.tensor([[39, 3, 3, 7], [-1, 40, 2**31 - 1, 5], [1, 2, 3, 4], [1, 2, 3, 4]], dtype=torch.int32)
    counts = torch.tensor([3, 99, 0, -2])
    bits = pack_indices(indices[None, None].to(device), counts[None, None].to(device), 40)
    assert unpack_blocks(bits, 40)[0, 0].nonzero().tolist() == [[0, 3], [0, 39], [1, 5]]


def test_selection_ignores_the_default_dtype():
    q, k, _ = random_qkv("cpu", queries=1500, dim=16)
    arguments = q, k, SelectOptions(0.3, False, True, (128, 64), None, 0, 0), Rules(scale=0.25), TUNING
    expected = select(*arguments)
    torch.set_default_dtype(torch.float16)
    try:
        assert_same(select(*arguments), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("_small_steps")
@full_and_causal
@pytest.mark.parametrize(("queries", "keys"), [(1500, 1500), (300, 2000), (700, 130), (5, 9)])
@pytest.mark.parametrize(
    "choice",
    [{"density": 0.3}, {"density": 0.25, "spread": False}, {"density": 1.0}, {"top_p": 0.6}, {"top_p": 1.0}],
    ids=str,
)
def test_selection_is_that_of_the_native_code(device, choice, queries, keys, causal):
    q, k, _ = random_qkv("cpu", torch.float32, batch=3, heads=4, kv_heads=2, queries=queries, keys=keys, dim=16)
    # From flat attention in the first head to sharp in the last.
    q *= torch.tensor([1, 30, 100, 400])[:, None, None]
    lengths = hide_past([keys, math.ceil(keys * 0.6), 0], k)
    expected = bs.select(q, k, block=(128, 64), causal=causal, key_lengths=lengths, **choice)
    budget = choice.get("density") or choice["top_p"]
    selection = SelectOptions(budget, "top_p" in choice, choice.get("spread", True), (128, 64), None, 0, 0)
    rules = Rules(causal=causal, scale=0.25, key_lengths=lengths.to(device))
    assert_same(select(q.to(device), k.to(device), selection, rules, TUNING).cpu(), expected._bits)
