"""BlockMask, and values that a GPU holds and the host cannot check without a wait."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import blocksieve as bs
from blocksieve import _dispatch
from blocksieve._api.mask import count_pairs
from blocksieve._types.options import Options
from support.problems import assert_same, each_index_type, random_qkv


@pytest.mark.parametrize("kv_blocks", [0, 1, 31, 32, 33, 64, 1100])
def test_blocks_come_back_as_they_went_in(device, kv_blocks):
    blocks = (torch.rand(2, 3, 50, kv_blocks) < 0.3).to(device)
    mask = bs.BlockMask.from_dense(blocks, block=[64, 192])
    assert (mask.shape, mask.block) == (blocks.shape, (64, 192))
    assert_same(mask.to_dense(), blocks)
    assert mask.density() == blocks.sum().item() / max(blocks.numel(), 1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "block"), [(300, 4500, (128, 64)), (17_000, 700, (64, 192)), (1, 1, (64, 64))]
)
def test_pairs_are_counted(backend, causal, queries, keys, block):
    blocks = torch.rand(3, 2, -(-queries // block[0]), -(-keys // block[1])) < 0.4
    lengths = torch.tensor([keys, keys // 2, 0])
    mask = bs.BlockMask.from_dense(blocks.to(backend.device), block)
    options = Options(causal=causal, key_lengths=lengths.to(backend.device), backend=backend.name)

    rows = torch.arange(queries).split(block[0])
    last_keys = torch.tensor([row[-1] + keys - queries if causal else keys for row in rows])
    visible = (torch.arange(keys) <= last_keys[:, None]) & (torch.arange(keys) < lengths[:, None, None, None])
    kept = blocks.repeat_interleave(block[1], 3)[..., :keys] & visible
    counts = [
        (seen.sum(3) * torch.tensor([len(row) for row in rows])).sum(2) for seen in (kept, visible.expand_as(kept))
    ]
    assert _dispatch.count_pairs(mask, queries, keys, options).tolist() == torch.stack(counts, 2).tolist()


def test_pairs_are_counted_under_tracers(device):
    blocks = torch.rand(2, 3, 5, 40, device=device) < 0.5
    lengths = torch.tensor([2500, 700], device=device)

    def count(blocks, lengths):
        return count_pairs(bs.BlockMask.from_dense(blocks, (64, 64)), 300, 2500, Options(key_lengths=lengths))

    assert_same(make_fx(count, tracing_mode="fake")(blocks, lengths)(blocks, lengths), count(blocks, lengths))


def test_tokens_that_do_not_fit_the_mask_are_not_counted(device):
    mask = bs.BlockMask.from_dense(torch.ones(1, 1, 2, 3, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match="kv_tokens is 385, expected what makes the mask's 3 blocks of 128"):
        _dispatch.count_pairs(mask, 256, 385, Options())


def test_blocks_may_have_any_strides(device):
    blocks = (torch.rand(2, 3, 40, 70) < 0.5).to(device)
    for view in blocks.mT, blocks[:, 1:, ::3, 1::2], blocks[:1, :, :, :1].expand(4, 3, 40, 35):
        assert_same(bs.BlockMask.from_dense(view).to_dense(), view)


def test_any_byte_but_zero_is_true(device):
    values = torch.arange(256, device=device).to(torch.uint8).view(1, 1, 4, 64)
    assert_same(bs.BlockMask.from_dense(values.view(torch.bool)).to_dense(), values != 0)


def test_a_mask_shares_no_memory_with_the_caller(device):
    blocks = torch.ones(1, 1, 2, 3, dtype=torch.bool, device=device)
    mask = bs.BlockMask.from_dense(blocks)
    blocks.zero_()
    mask.to_dense().zero_()
    assert mask.density() == 1
    assert repr(mask) == "BlockMask(shape=(1, 1, 2, 3), block=(128, 128))"


@each_index_type
@pytest.mark.parametrize(("entries", "kv_blocks"), [(0, 5), (1, 1), (7, 33), (100, 40), (70, 1100)])
def test_lists_may_be_unsorted_repeat_and_end_in_rubbish(device, index_type, entries, kv_blocks):
    indices, counts = torch.randint(kv_blocks, (2, 3, 9, entries)), torch.randint(entries + 1, (2, 3, 9))
    is_listed = torch.arange(entries) < counts[..., None]
    expected = ((indices[..., None] == torch.arange(kv_blocks)) & is_listed[..., None]).any(3)
    lists = [tensor.to(device, index_type) for tensor in (indices.masked_fill(~is_listed, -77), counts)]
    for form in lists, [tensor.mT.contiguous().mT for tensor in lists]:
        mask = bs.BlockMask.from_indices(*form, kv_blocks=kv_blocks, block=(128, 64))
        assert mask.block == (128, 64)
        assert_same(mask.to_dense().cpu(), expected)


@pytest.mark.gpu
@each_index_type
def test_wrong_lists_on_a_gpu_stay_in_bounds(index_type):
    limits = torch.iinfo(index_type)
    indices = [[1, -1, 5], [limits.max, limits.min, 2], [0, 3, 4], [0, 1, 2], [31, 32, 4]]
    counts = [3, 3, limits.max, -4, 4]
    lists = (torch.tensor([[values]], dtype=index_type, device="cuda") for values in (indices, counts))
    mask = bs.BlockMask.from_indices(*lists, kv_blocks=5)
    assert [row.nonzero()[:, 0].tolist() for row in mask.to_dense()[0, 0]] == [[1], [2], [0, 3, 4], [], [4]]
    assert mask.density() == 6 / 25


@pytest.mark.gpu
@each_index_type
def test_wrong_lengths_on_a_gpu_are_clamped(index_type):
    q, k, v = random_qkv("cuda", batch=4)
    limits = torch.iinfo(index_type)
    wrong = torch.tensor([-1, 301, limits.min, limits.max], dtype=index_type, device="cuda")

    def results(lengths):
        return bs.attention(q, k, v, key_lengths=lengths), bs.select(q, k, 0.5, key_lengths=lengths).to_dense()

    assert_same(results(wrong), results([0, 300, 0, 300]))


@pytest.fixture
def checked_device(device, monkeypatch):
    """The CPU always checks values. A GPU does when asked to."""
    if device != "cpu":
        monkeypatch.setenv("BLOCKSIEVE_CHECK", "1")
    return device


@pytest.mark.parametrize(
    ("indices", "count", "message"),
    [
        ([0, 5], 2, "indices[0, 0, 1, 1] is 5, expected 0 to 4"),
        ([-1, 0], 1, "indices[0, 0, 1, 0] is -1, expected 0 to 4"),
        ([0, 1], 3, "counts[0, 0, 1] is 3, expected 0 to 2"),
        ([0, 1], -1, "counts[0, 0, 1] is -1, expected 0 to 2"),
    ],
)
def test_checked_lists_are_refused(checked_device, indices, count, message):
    lists = [torch.tensor([[values]], device=checked_device) for values in ([[4, 9], indices], [1, count])]
    with pytest.raises(ValueError, match=re.escape(message)):
        bs.BlockMask.from_indices(*lists, kv_blocks=5)
    assert bs.BlockMask.from_indices(*(tensor[:, :, :1] for tensor in lists), kv_blocks=5).density() == 0.2


@pytest.mark.parametrize("length", [-1, 301])
def test_checked_lengths_are_refused(checked_device, length):
    q, k, v = random_qkv(checked_device, batch=2)
    lengths = torch.tensor([300, 999, length, 999], device=checked_device)[::2]
    message = rf"key_lengths\[1\] is {length}, expected 0 to 300"
    with pytest.raises(ValueError, match=message):
        bs.attention(q, k, v, key_lengths=lengths)
    with pytest.raises(ValueError, match=message):
        bs.select(q, k, key_lengths=lengths)
    assert_same(bs.attention(q, k, v, key_lengths=lengths[:1].expand(2)), bs.attention(q, k, v))


def test_plot_draws_one_head():
    figure = pytest.importorskip("matplotlib.figure", reason="needs matplotlib").Figure()
    blocks = torch.rand(2, 3, 4, 40) < 0.5
    mask = bs.BlockMask.from_dense(blocks)
    axes = mask.plot(batch=1, head=2, ax=figure.subplots())
    assert axes.images[0].get_array().tolist() == blocks[1, 2].tolist()
    with pytest.raises(ValueError, match="head is 3, expected 0 to 2"):
        mask.plot(head=3)
