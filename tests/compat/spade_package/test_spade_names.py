"""The config, the table, the executor, and the entry points that the engine does not use."""

import itertools
import math
import os

import pytest
import spade_model
import torch
from spade_problems import BLOCKS, PADDED_GRID, assert_attends, make_config, make_configs, make_inputs

import spade
import spade.core.lower
import spade.engine
import spade_hy
import spade_utils
from spade.core.lower.utils import common, reorder
from spade.core.lower.utils.utils import getNumBlocks
from spade.utils import _set_cuda_arch
from support.checkout import run_python

VIDEO_TOKENS = math.prod(PADDED_GRID)


def test_each_module_can_be_the_first_to_be_imported():
    program = """
import importlib, pkgutil, sys
import spade

names = [found.name for found in pkgutil.walk_packages(spade.__path__, "spade.")]
for name in [*names, "spade_utils", "spade_hy"]:
    for loaded in [loaded for loaded in sys.modules if loaded.startswith("spade")]:
        del sys.modules[loaded]
    importlib.import_module(name)
print(*names)
"""
    assert "spade.core.lower.utils.common" in run_python("-c", program).split()


def test_a_config():
    config = make_config(block_size_kv=(2, 8, 8), text=256, intra_select_mode="topk")
    derived = {
        "seqlen": 455,
        "block_size_q_int": 64,
        "block_size_kv_int": 128,
        "num_blocks_q": [5, 2, 1],
        "num_blocks_kv": [3, 1, 2],
        "num_blocks_q_int": 10,
        "num_blocks_kv_int": 6,
        "context_q_num_block": 4,
        "context_kv_num_block": 2,
        **dict.fromkeys(["dync_enable", "inter_summarize_enable", "intra_summarize_enable"], True),
        **dict.fromkeys(["inter_is_topk_mode", "intra_is_topk_mode"], True),
    }
    assert {name: getattr(config, name) for name in derived} == derived
    assert config.copy() is not config
    assert vars(config.copy()) == vars(config)
    assert "  block_size_kv=(2, 8, 8)," in str(config).splitlines()
    static = spade.core.lower.SparseHeadConfig(PADDED_GRID, 128, BLOCKS[0], BLOCKS[0], 4, 2)
    assert (static.fixed_sink_width, static.dync_enable, hasattr(static, "context_q_num_block")) == (2, False, False)
    assert spade.__all__ == []


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"text": 100}, AssertionError, "context_length is 100, expected a multiple of 64"),
        ({"inter_select_mode": None}, AssertionError, "inter_select_mode is None, expected a mode"),
        ({"q_intra_summarizer_mode": None}, AssertionError, "intra_select_mode is 'topp', expected None"),
        ({"grid": (4, 8)}, ValueError, r"seqlen3d is \(4, 8\)"),
        ({"block": (0, 8, 8)}, ValueError, r"the block shape is \(0, 8, 8\)"),
    ],
)
def test_bad_configs(changes, error, message):
    with pytest.raises(error, match=message):
        make_config(**changes)


def test_a_table(capsys):
    table, configs = spade.engine.SparseExecutorTable(), make_configs()
    assert [table.register_config(config) for config in configs] == [1, 2, 3]
    assert [table.get_config(index) for index in range(-1, 5)] == [None, None, *configs, None]
    assert (len(table), str(table), table.attn_dtype) == (4, "SparseExecutorTable(4 sparse configs)", torch.bfloat16)
    with pytest.raises(TypeError, match="Only SparseHeadConfig objects"):
        table.register_config(vars(configs[0]))
    with pytest.raises(TypeError, match=r"attn_dtype is torch\.float16"):
        table.register_config(make_config(attn_dtype=torch.float16))
    table.compile("cuda", "bnsh")
    assert [table[index].sparse_config for index in (1, 2, 3)] == configs
    inputs = make_inputs(configs, "cpu")
    assert_attends(table[0](*inputs), *inputs, torch.bfloat16)
    with pytest.raises(IndexError, match="index is 4"):
        table[4]
    table._log()
    assert capsys.readouterr().out.count("SparseHeadConfig(") == 3


@pytest.mark.parametrize("text", [None, 128])
def test_an_executor_writes_its_heads_alone(device, text):
    config, heads, real = make_config(text=text), [3, 0], VIDEO_TOKENS + (70 if text else 0)
    executor = spade.core.compile(config, "cuda", "bnsh")
    assert isinstance(executor, spade.core.E2EExecutor)
    q, k, v = make_inputs([config], device)
    policy = torch.tensor([[4, 1]], device=device), 0.7, torch.tensor([[0, 1]], device=device)
    arguments = q, k, v, torch.full_like(q, 7), heads, *policy, real if text else None
    sparsity = executor(*arguments)
    out, q, k, v = (x[:, :, heads].contiguous() for x in (arguments[3], q, k, v))
    choices = spade_model.choose([config], lambda _: policy, q, k, real)
    assert_attends(out, q, k, v, torch.bfloat16, torch.stack([choice.visible for choice in choices]), real)
    assert (arguments[3][:, :, 1:3] == 7).all()
    assert (sparsity.shape, sparsity.item()) == ((), pytest.approx(choices[0].sparsity, abs=1e-6))
    times = executor.time_item(*arguments, warmup=0, repeat=1)
    assert list(times) == ["summarizer_ms", "estimator_ms", "bsa_ms", "reorder_ms"]
    with pytest.raises(AssertionError, match="realSeqlen"):
        executor(*arguments[:-1], None if text else real)
    with pytest.raises(ValueError, match=r"head_ids is \[4\], expected one or more heads from 0 to 3"):
        executor(*arguments[:4], [4], *arguments[5:])


@pytest.mark.parametrize(("before", "has_gpu", "after"), [("", True, "8.9"), ("9.0a", True, "9.0a"), ("", False, "")])
def test_set_cuda_arch(monkeypatch, before, has_gpu, after):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", before)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    _set_cuda_arch()
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == after


@pytest.mark.parametrize("block", [(1, 4, 16), (2, 3, 5), (1, 1, 1)], ids=str)
def test_cossim(device, block):
    x = (torch.randn(2, VIDEO_TOKENS + 9, 3, 128) + 0.5).half()
    sims = spade_utils.cossim(x.to(device), PADDED_GRID, block, getNumBlocks(PADDED_GRID, block), 9)
    wanted = torch.stack([spade_model.sim(entry.double().transpose(0, 1), PADDED_GRID, block) for entry in x])
    torch.testing.assert_close(sims.cpu(), wanted.float())


def test_scatter_mask(device):
    mask, index = torch.rand(2, 2, 3, 9) < 0.2, torch.randint(-2, 11, (2, 2, 3, 5), dtype=torch.int32)
    sizes, wanted = torch.tensor([[0, 2], [5, 99]], dtype=torch.int32), mask.clone()
    for row in itertools.product(range(2), range(2), range(3)):
        wanted[row][[column for column in index[row][: sizes[row[:2]]].tolist() if 0 <= column < 9]] = True
    mask = mask.to(device)
    assert spade_utils.scatter_mask(mask, index.to(device), sizes.to(device)) is mask
    assert torch.equal(mask.cpu(), wanted)


@pytest.mark.parametrize("shape", [(12, 12), (8, 20), (20, 6)], ids=str)
def test_the_sink_and_the_band(device, shape):
    widths, columns = [0, 1, 3], torch.arange(shape[1])
    bands = torch.stack([spade_model.band(*shape, width, is_per_head=True) for width in widths])
    before = torch.rand(1, 3, *shape) < 0.1
    on_device = torch.tensor([widths], dtype=torch.int32, device=device)
    for arguments, sink in ((on_device, 2), 2), ((2, on_device), 2), ((on_device, on_device), widths):
        sinks = columns < torch.tensor(sink).view(-1, 1, 1)
        mask = before.to(device, copy=True)
        assert spade_utils.static_sink_diag_set(mask, *arguments) is mask
        assert torch.equal(mask.cpu(), before | bands | sinks)
    scores = torch.zeros(1, 3, *shape, device=device)
    common.StaticMaskSet(scores, 5, 2, 1)
    assert (scores.cpu() == 5 * (spade_model.band(*shape, 1, is_per_head=False) | (columns < 2))).all()


def test_masks_as_lists(device):
    mask = (torch.rand(2, 2, 5, 9) < torch.linspace(0, 1, 5)[:, None]).to(device)
    rows = [[column for column, is_on in enumerate(row) if is_on] for row in mask.view(-1, 9).tolist()]
    lists, counts = torch.full_like(mask, 77, dtype=torch.int32), mask.new_zeros(2, 2, 5, dtype=torch.int32)
    assert spade_utils.mask_to_bsr(mask, lists, counts) is None
    for (found, its_counts), tail in ((lists, counts), 77), (common.Mask2BSRTriton(mask), -1):
        assert found.view(-1, 9).tolist() == [row + [tail] * (9 - len(row)) for row in rows]
        assert its_counts.flatten().tolist() == [len(row) for row in rows]


def test_bad_arguments_of_spade_utils():
    mask, sizes = torch.zeros(1, 2, 3, 4, dtype=torch.bool), torch.ones(1, 2, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"index is torch\.int64, expected a tensor of torch\.int32"):
        spade_utils.scatter_mask(mask, mask.long(), sizes)
    with pytest.raises(ValueError, match=r"diag_mask_width has shape \[2\], expected \[1, 2\]"):
        spade_utils.static_sink_diag_set(mask, sizes[0], 1)
    with pytest.raises(ValueError, match=r"k has shape \[1, 9, 2, 8\], expected \[batch, 8, heads, dim\]"):
        spade_utils.cossim(torch.ones(1, 9, 2, 8), (2, 2, 2), (1, 2, 2), (2, 1, 1), 0)
    with pytest.raises(ValueError, match=r"num_blocks_on_axis is \(1, 1, 1\), expected \[2, 1, 1\]"):
        spade_utils.cossim(torch.ones(1, 8, 2, 8), (2, 2, 2), (1, 2, 2), (1, 1, 1), 0)


def in_slots(x, block, text, real, padding):
    """From [batch, tokens, heads, dim], [batch, heads, blocks, slots, dim]."""
    blocks = spade_model.label(PADDED_GRID, block, text)
    f, h, w = torch.cartesian_prod(*map(torch.arange, PADDED_GRID)).T
    of_video = ((f % block[0]) * block[1] + h % block[1]) * block[2] + w % block[2]
    slots = torch.cat([of_video, torch.arange(text) % blocks.volume])
    blocked = x.new_full((len(x), x.shape[2], blocks.total, blocks.volume, x.shape[3]), padding)
    blocked[:, :, blocks.of_token[:real], slots[:real]] = x[:, :real].transpose(1, 2)
    return blocked


@pytest.mark.parametrize("layout", ["BNSH", "BSNH"])
@pytest.mark.parametrize("text", [0, 32])
def test_reordering_and_back(device, layout, text):
    block, heads, real = (2, 2, 4), [2, 0], VIDEO_TOKENS + text // 3
    x = torch.randn(2, VIDEO_TOKENS + text, 3, 16).bfloat16()
    wanted = in_slots(x[:, :, heads], block, text, real, -3)
    wanted = (wanted if layout == "BNSH" else wanted.permute(0, 2, 3, 1, 4)).contiguous().to(device)
    x, name = x.to(device), f"Tensor{'Text' if text else ''}{layout}"
    blocked, back, head_ids = torch.zeros_like(wanted), torch.zeros_like(x), torch.tensor(heads, device=device)
    sizes = PADDED_GRID, block, getNumBlocks(PADDED_GRID, block)
    getattr(reorder, f"Reorder{name}")(blocked, x, head_ids, -3, *sizes, *[real] * bool(text))
    assert torch.equal(blocked, wanted)
    getattr(reorder, f"ReorderBack{name}")(back, blocked, head_ids, *sizes)
    x[:, real:], x[:, :, 1] = -3, 0
    assert torch.equal(back, x)


def test_summarize_forward(device):
    block, heads, real = (2, 4, 8), [2, 0], VIDEO_TOKENS + 65
    x = (torch.randn(1, VIDEO_TOKENS + 192, 3, 128) + 2).bfloat16()
    blocks = spade_model.label(PADDED_GRID, block, 192)
    shapes = [(1, 2, blocks.total, *rest) for rest in ((64, 128), (128,), (128,), ())]
    results = [torch.full(shape, math.nan, dtype=x.dtype, device=device) for shape in shapes]
    inputs, sizes = (torch.tensor(heads, device=device), x.to(device)), (*PADDED_GRID, 192, *block)
    spade_hy.summarize_forward(*inputs, *results, real, *sizes, num_context_block=3)
    slots, maxima, minima, cosines = (result.cpu() for result in results)
    assert torch.equal(slots, in_slots(x[:, :, heads], block, 192, real, 0))
    chosen = x[0, :real, heads].transpose(0, 1).double()
    parts = [part if part.shape[1] else part.new_zeros(2, 1, 128) for part in spade_model.members(chosen, blocks)]
    assert torch.equal(maxima[0].double(), torch.stack([part.amax(1) for part in parts], 1))
    assert torch.equal(minima[0].double(), torch.stack([part.amin(1) for part in parts], 1))
    torch.testing.assert_close(cosines[0].double(), spade_model.summary(chosen, blocks, "MeanSim"), rtol=2**-8, atol=0)
    with pytest.raises(ValueError, match="num_context_block is 2, expected 3"):
        spade_hy.summarize_forward(*inputs, *results, real, *sizes, 2)
    with pytest.raises(ValueError, match=r"block_cos_sim has shape \[1, 1, 15\].* expected 30 contiguous elements"):
        spade_hy.summarize_forward(*inputs, *results[:3], results[3][:, :1], real, *sizes, 3)
