"""The modules and the small functions around attention."""

import inspect
import json

import pytest
import torch

import block_sparse_attn as package
import blocksieve
from block_sparse_attn import bert_padding, flash_attn_interface
from block_sparse_attn import block_sparse_attn_interface as interface
from block_sparse_attn._extension import load_extension

benchmark = package.utils.benchmark

SEQUENCES = "cu_seqlens_q cu_seqlens_k"
MAXIMA = "max_seqlen_q_ max_seqlen_k_"
TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) alibi_slopes=None deterministic=False"
    " return_attn_probs=False"
)
SIGNATURES = {
    "block_sparse_attn_func": f"q k v {SEQUENCES} head_mask_type streaming_info base_blockmask {MAXIMA} p_dropout=0.0"
    " deterministic=False softmax_scale=None is_causal=False exact_streaming=False return_attn_probs=False"
    " m_block_dim=128 n_block_dim=128",
    "block_streaming_attn_func": f"q k v {SEQUENCES} head_mask_type streaming_info {MAXIMA} p_dropout=0.0"
    " deterministic=False softmax_scale=None is_causal=True return_attn_probs=False",
    "token_streaming_attn_func": f"q k v {SEQUENCES} head_mask_type streaming_info {MAXIMA} deterministic=False"
    " softmax_scale=None return_attn_probs=False",
    "block_sparse_attn_func_bnsh": "q k v head_mask_type base_blockmask=None streaming_info=None max_seqlen_q_=None"
    " max_seqlen_k_=None p_dropout=0.0 deterministic=False softmax_scale=None is_causal=False exact_streaming=False"
    " return_attn_probs=False m_block_dim=64 n_block_dim=64 window_size_left=-1 window_size_right=-1",
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {SEQUENCES} max_seqlen_q max_seqlen_k {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {SEQUENCES} max_seqlen_q max_seqlen_k {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None"
    " cache_batch_idx=None softmax_scale=None causal=False window_size=(-1,-1) rotary_interleaved=True"
    " alibi_slopes=None num_splits=0",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(package, name)).parameters.values()
    assert {parameter.kind for parameter in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    words = [str(parameter.replace(annotation=parameter.empty)).replace(" ", "") for parameter in parameters]
    assert words == SIGNATURES[name].split()


def test_what_programs_ask_about_the_installation():
    assert package.__version__ == "0.0.2"
    assert load_extension() is load_extension(required=True) is blocksieve
    for module in interface, flash_attn_interface:
        tiles = [module._get_block_size("cpu", dim, True, False) for dim in (32, 64, 128)]
        assert tiles == [(128, 128), (128, 64), (128, 32)]


def assert_int32(result, expected):
    assert (result.dtype, result.is_contiguous(), result.tolist()) == (torch.int32, True, expected)


def test_replace_ones_with_count(device):
    types = torch.tensor([1, 0, 1, -1, 2, 1], dtype=torch.int32, device=device)
    numbered, ones = interface.replace_ones_with_count(types)
    assert_int32(numbered, [1, 0, 2, -1, 2, 3])
    assert (ones.shape, ones.item(), types[2].item()) == ((), 3, 1)


def test_masks_as_lists(device):
    mask = torch.tensor([[0.5, 0, 256, 1], [0, 0, 0, 0], [0, 0, 1, 0]], device=device)
    rows, columns = [[3, 2, 0, -1], [-1] * 4, [2, -1, -1, -1]], [[0, -1, -1], [-1] * 3, [2, 0, -1], [0, -1, -1]]
    assert_int32(interface.convert_blockmask_row_reverse(mask[None, None]), [[rows]])
    assert_int32(interface.convert_blockmask_col_reverse(mask[None].bool(), causal=True), [columns])
    assert_int32(interface.convert_blockmask(mask, False), [[1, -1, -1], [-1] * 3, [0, 11, -1], [2, -1, -1]])
    with pytest.raises(AssertionError, match="causal is True"):
        interface.convert_blockmask(mask, True)


def test_maybe_contiguous_and_round_multiple():
    rows = torch.ones(4, 6)[::2]
    assert interface.maybe_contiguous(rows) is rows
    assert interface.maybe_contiguous(None) is None
    assert interface.maybe_contiguous(rows.T).is_contiguous()
    assert [interface.round_multiple(x, 8) for x in (0, 1, 8, 9)] == [0, 8, 8, 16]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_unpadding_and_padding(device, dtype):
    states = torch.randn(3, 4, 2, 5, device=device, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]], device=device).to(dtype)
    rows, indices, cu_seqlens, longest = bert_padding.unpad_input(states, mask)
    assert torch.equal(rows, states[mask.bool()])
    assert (indices.dtype, indices.tolist(), type(longest), longest) == (torch.int64, [0, 1, 3, 9, 10], int, 3)
    assert_int32(cu_seqlens, [0, 3, 3, 5])
    padded = bert_padding.pad_input(rows, indices, 3, 4)
    assert torch.equal(padded, states * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, states, states)[0], padded)


def test_unpadding_several_sequences_a_row(device):
    states = torch.randn(2, 6, 3, device=device)
    lengths = torch.tensor([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]], device=device)
    rows, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert torch.equal(rows, torch.cat([states[0, :5], states[1, :4]]))
    assert (indices.tolist(), longest) == ([0, 1, 2, 3, 4, 6, 7, 8, 9], 4)
    assert_int32(cu_seqlens, [0, 2, 5, 9])


def test_indexing_the_first_axis():
    rows, indices = torch.randn(3, 2, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 2])
    gathered, residual = bert_padding.index_first_axis_residual(rows, indices)
    assert torch.equal(gathered, rows[indices])
    assert torch.equal(residual, rows)
    assert torch.autograd.gradcheck(bert_padding.index_first_axis, (rows, indices))
    assert torch.autograd.gradcheck(bert_padding.index_first_axis_residual, (rows, indices))
    assert torch.autograd.gradcheck(bert_padding.index_put_first_axis, (rows, torch.tensor([4, 0, 1]), 5))


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("forward", ["forward"]),
        ("backward", ["backward"]),
        ("combined", ["forward and backward"]),
        ("fwd_bwd", ["forward", "backward"]),
        ("all", ["forward", "backward", "forward and backward"]),
    ],
)
def test_timers(capsys, name, labels):
    x = torch.ones(3, requires_grad=True)
    options = {"repeats": 3, "desc": "twice", "factor": 2} | ({} if name == "forward" else {"grad": torch.ones(3)})
    result = getattr(benchmark, f"benchmark_{name}")(lambda x, factor: (x * factor, None), x, **options)
    measurements = [measurement for _, measurement in (result if len(labels) > 1 else [result])]
    assert [(each.label, each.number_per_run) for each in measurements] == [(f"twice {label}", 3) for label in labels]
    assert all(each.mean > 0 for each in measurements)
    assert f"twice {labels[-1]}" in capsys.readouterr().out
    assert x.grad is None if name == "forward" else x.grad.tolist() == [2, 2, 2]


def test_a_timer_with_autocast_and_a_random_gradient(capsys):
    x, dtypes = torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True), []

    def square(x):
        dtypes.append((x @ x).dtype)
        return x @ x

    benchmark.benchmark_backward(square, x, verbose=False, amp=True, amp_dtype=torch.bfloat16)
    assert (dtypes, capsys.readouterr().out) == ([torch.bfloat16], "")
    assert x.grad.any()
    with pytest.raises(RuntimeError, match=r"grad has shape \[3\]"):
        benchmark.benchmark_backward(square, x, grad=torch.ones(3))


def test_the_profiler(tmp_path, capsys):
    x, trace = torch.ones(3, requires_grad=True), tmp_path / "trace.json"
    benchmark.pytorch_profiler(torch.sin, x, trace_filename=trace, backward=True, cpu=True)
    assert "aten::cos" in capsys.readouterr().out
    assert "aten::sin" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


@pytest.mark.gpu
def test_peak_memory():
    held = torch.cuda.memory_allocated() / (1000 << 20)
    peak = benchmark.benchmark_memory(torch.empty, 100 << 20, verbose=False, dtype=torch.uint8, device="cuda")
    assert peak == pytest.approx(held + 0.1, abs=0.003)
