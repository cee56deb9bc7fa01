"""The engine's schedule, policy, records and casts, its waits, and what it refuses."""

import io
import itertools
import warnings
from collections import Counter

import pytest
import torch
from spade_problems import assert_attends, cu_seqlens, make_config, make_configs, make_engine, make_inputs
from torch.utils._python_dispatch import TorchDispatchMode

from blocksieve._api import stages
from spade._reordering import checked_heads
from spade.engine import SparseAttnEngine, SparseExecutorTable
from support.uploads import OnlyCudaCopiesWithoutWaiting

SMALL_GRID = (2, 8, 16)


@pytest.mark.parametrize(("start", "sparse_steps"), [(0, [0, 1, 2]), (2, [2]), ([0, 2], [0, 2]), ((1, 3), [1, 3])])
def test_the_schedule_and_the_records(start, sparse_steps):
    configs, asked = [make_config(SMALL_GRID)], []

    def policy(*, sim_val, timestep, pipeline, layer):
        asked.append((timestep, pipeline, layer))
        return 0, 0.99, 0

    sizes = {"timesteps": 3, "num_pipelines": 2, "num_layers": 3}
    engine = make_engine(configs, policy, 2, sparse_start_timestep=start, sparse_start_layer=1, **sizes)
    inputs = make_inputs(configs, "cpu", heads=2, dim=16)
    warned = []
    for step in itertools.product(range(5), range(2), range(3)):
        assert (engine.now_timestep, engine.now_pipeline, engine.now_layer) == step
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine(*inputs)
        warned += [step for warning in caught if "reset()" in str(warning.message)]
    assert warned == [(4 if 3 in sparse_steps else 3, 0, 0)]
    assert asked == list(itertools.product(sparse_steps, range(2), (1, 2)))
    is_sparse = torch.zeros(3, 2, 3, 2, dtype=torch.bool)
    is_sparse[[step for step in sparse_steps if step < 3], :, 1:] = True
    torch.testing.assert_close(engine.sparse_pattern, is_sparse.to(torch.int8))
    torch.testing.assert_close(engine.sparse_rate, is_sparse.half() * (9 / 16))
    assert engine.record_sim.dtype == torch.float16
    assert torch.equal(engine.record_sim != 0, is_sparse)


def test_no_copy_outlives_its_source(device):
    configs = make_configs(SMALL_GRID, text=128)
    engine = make_engine(configs, lambda sim_val, **_: (torch.tensor([2] * len(sim_val)), 0.99, 0))
    inputs = make_inputs(configs, device)
    with OnlyCudaCopiesWithoutWaiting():
        engine(*inputs, torch.tensor([0, 300, 384]))
        checked_heads([1], "head_ids", inputs[0])


def test_reset_and_saving(device):
    configs = make_configs()
    engine, inputs = make_engine(configs), make_inputs(configs, device)
    first = engine(*inputs)
    torch.save(engine.sparse_rate, saved := io.BytesIO())
    rates = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    assert rates.is_cpu
    assert rates[0].all()
    engine(*inputs)
    engine.reset()
    assert (engine.now_timestep, engine.now_pipeline, engine.now_layer) == (0, 0, 0)
    assert not any(record.any() for record in (engine.sparse_rate, engine.sparse_pattern, engine.record_sim))
    assert torch.equal(engine(*inputs), first)
    assert torch.equal(engine.sparse_rate, rates)


def test_an_engine_without_records_and_with_a_new_attribute():
    engine = make_engine(make_configs(), is_record_sparse_rate=False)
    engine.attention_cost_time = 0.0
    engine.reset()
    assert (engine.record_sparse_rate, engine.seqlen3d, engine.layout) == (False, (5, 7, 13), "bnsh")
    assert not hasattr(engine, "sparse_rate")


def test_the_policy_is_asked_once_for_each_group_in_the_order_of_their_lowest_heads(device):
    configs, sims = make_configs(), []
    engine = make_engine(configs, lambda sim_val, **_: sims.append(sim_val) or (2, 0.99, 0), heads=5)
    q, k, v = make_inputs(configs, device, heads=5)
    engine(q, k, v)
    assert {(sim.dtype, sim.device) for sim in sims} == {(torch.float32, q.device)}
    recorded = engine.record_sim[0, 0, 0]
    assert [sim.half().tolist() for sim in sims] == [recorded[heads].tolist() for heads in ([0, 3], [1, 4], [2])]


@pytest.mark.parametrize("start", [0, 1], ids=["sparse", "dense"])
@pytest.mark.parametrize("dtypes", ["float32 float32 bfloat16", "bfloat16 float32 float32", "float16 " * 3])
def test_inputs_are_cast_and_the_result_has_the_dtype_of_q(device, start, dtypes):
    configs = make_configs(SMALL_GRID)
    inputs = [x.to(getattr(torch, name)) for x, name in zip(make_inputs(configs, device), dtypes.split())]
    out = make_engine(configs, sparse_start_timestep=start)(*inputs)
    wanted = make_engine(configs, sparse_start_timestep=start)(*(x.bfloat16() for x in inputs))
    torch.testing.assert_close(out, wanted.to(inputs[0].dtype), rtol=0, atol=0)


@pytest.mark.parametrize("start", [0, 1], ids=["sparse", "dense"])
def test_without_an_attn_dtype_q_decides(device, start):
    configs = make_configs(attn_dtype=None)
    inputs = make_inputs(configs, device, dtype=torch.float16)
    out = make_engine(configs, (1000, 0.99, 0), sparse_start_timestep=start)(*inputs)
    assert_attends(out, *inputs, torch.float16)


@pytest.mark.parametrize("start", [0, 1], ids=["sparse", "dense"])
def test_autocast_and_inference_mode_change_nothing(device, start):
    def by_one_channel(block_q, block_k):
        return block_q["Max"][..., :1] * block_k["Max"][..., :1].mT

    configs = make_configs(text=64, attn_dtype=torch.float16, symbol_inter_estimator=by_one_channel)
    inputs = make_inputs(configs, device, dtype=torch.float16)
    engines = [make_engine(configs, (3, 0.7, 0), sparse_start_timestep=start) for _ in range(2)]
    starts = cu_seqlens(inputs[0], 9, 64)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        out = engines[0](*inputs, starts)
    assert torch.equal(out, engines[1](*inputs, starts))
    assert torch.equal(engines[0].sparse_rate, engines[1].sparse_rate)


def test_a_compiled_model_may_call_the_engine():
    configs = make_configs(SMALL_GRID)
    inputs = make_inputs(configs, "cpu")
    engine, plain = (make_engine(configs, sparse_start_timestep=1) for _ in range(2))
    compiled = torch.compile(lambda q, k, v: engine(q * 2, k, v) + 1, backend="eager")
    for _ in range(3):
        assert torch.equal(compiled(*inputs), plain(inputs[0] * 2, *inputs[1:]) + 1)
    assert engine.now_timestep == 3


def test_gradients_flow_through_a_dense_call_and_a_sparse_one_refuses_them():
    configs = make_configs(SMALL_GRID)
    engine = make_engine(configs, sparse_start_timestep=1)
    q, k, v = make_inputs(configs, "cpu")
    engine(q, k, v.requires_grad_()).sum().backward()
    assert v.grad.float().mean().item() == pytest.approx(1, rel=2**-7)  # Each query's weights add up to 1.
    with pytest.raises(ValueError, match="v requires a gradient"):
        engine(q, k, v)
    with torch.no_grad():
        engine(q, k, v)
    assert engine.now_timestep == 2


def test_the_work_of_a_call_does_not_grow_with_its_heads(monkeypatch):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            counts[operator] += 1
            return operator(*args, **(kwargs or {}))

    def counted(name, stage):
        return lambda *args, **kwargs: counts.update([name]) or stage(*args, **kwargs)

    for name in "gather", "rank", "attention", "scatter":
        monkeypatch.setattr(stages, name, counted(name, getattr(stages, name)))
    configs, totals = make_configs(), []
    for heads in 3, 3, 12:  # The first call fills the caches.
        engine, inputs, counts = make_engine(configs, heads=heads), make_inputs(configs, "cpu", heads), Counter()
        with Counting():
            engine(*inputs)
        totals.append(counts)
    assert totals[1] == totals[2]
    assert [totals[2][name] for name in ("gather", "rank", "attention", "scatter")] == [4, 1, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(("start", "waits"), [(0, 1), (2, 0)], ids=["sparse", "dense"])
def test_waits_for_the_gpu(start, waits):
    configs = make_configs(text=128)
    inputs = make_inputs(configs, "cuda")
    starts = cu_seqlens(inputs[0], 70, 128)
    engine = make_engine(configs, lambda sim_val, **_: (sim_val * 5, 0.7, sim_val * 3), sparse_start_timestep=start)
    engine(*inputs, starts)  # uploads the tables
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine(*inputs, starts)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [f"{found.filename}:{found.lineno}" for found in caught if "called a synchronizing" in str(found.message)]
    assert len(places) == waits, places


@pytest.mark.parametrize(
    ("changes", "policy", "error", "message"),
    [
        ({}, (0.5, 0.99, 0), TypeError, "inter_top_val is 0.5, expected an integer"),
        ({}, (1.0, 0.99, 0), TypeError, "inter_top_val is 1.0"),
        ({}, (None, 0.99, 0), TypeError, "inter_top_val is None"),
        ({}, (-1, 0.99, 0), ValueError, "inter_top_val is -1, expected 0 or more"),
        ({}, (torch.ones(3), 0.99, 0), ValueError, r"inter_top_val has shape \[3\], expected \[4\]"),
        ({}, (2, None, 0), TypeError, "intra_top_val is None, expected a number"),
        ({}, (2, 0.99, 1.5), TypeError, "diag_width is 1.5"),
        ({}, (2, 0.99, torch.ones(4, 1)), ValueError, r"diag_width has shape \[4, 1\]"),
        ({}, (2, 0.99), TypeError, r"dync_policy_func returned \(2, 0.99\)"),
        ({"inter_select_mode": "topp"}, (1.0, 0.99, 0), ValueError, "inter_top_val is 1.0, expected more than 0"),
        ({"inter_select_mode": "topp"}, (2, 0.99, 0), TypeError, "inter_top_val is 2, expected a float"),
        ({"intra_select_mode": "topk"}, (2, 0.5, 0), ValueError, "intra_top_val is 0.5"),
        ({"block_size_kv": (1, 4, 8)}, (2, 0.99, 0), AssertionError, r"block_size_kv is \(1, 4, 8\).* multiple of 64"),
        ({"q_inter_summarizer_mode": {"Max": "top"}}, (2, 0.99, 0), ValueError, "q_inter_summarizer_mode is .*top"),
        ({"q_intra_summarizer_mode": "max"}, (2, 0.99, 0), ValueError, "q_intra_summarizer_mode is 'max'"),
        ({"symbol_inter_estimator": None}, (2, 0.99, 0), TypeError, "symbol_inter_estimator is None"),
        ({"symbol_inter_estimator": lambda q, k: 3}, (2, 0.99, 0), TypeError, "estimator returned int"),
        ({"symbol_inter_estimator": lambda q, k: q["Max"]}, (2, 0.99, 0), ValueError, r"expected \[1, 4, 4, 4\]"),
    ],
)
def test_bad_policies_and_configs(changes, policy, error, message):
    engine, q = make_engine([make_config(SMALL_GRID, **changes)], policy), torch.ones(1, 256, 4, 16)
    with pytest.raises(error, match=message):
        engine(q, q, q)
    assert engine.now_timestep == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(2, 320, 4, 16), "cu_seqlens_q": [0, 300, 320, 600]}, ValueError, r"expected \[1, tokens"),
        ({"k": torch.ones(1, 320, 2, 16)}, ValueError, r"k has shape \[1, 320, 2, 16\], expected \[1, 320, 4, 16\]"),
        (dict.fromkeys("qkv", torch.ones(1, 320, 3, 16)), ValueError, "q has 3 heads, expected num_heads, which is 4"),
        ({"v": None}, TypeError, "v is NoneType"),
        ({"k": torch.ones(1, 320, 4, 16).int()}, TypeError, "k is torch.int32"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q is None"),
        ({"cu_seqlens_q": torch.tensor([0])}, ValueError, r"cu_seqlens_q has shape \[1\]"),
        ({"cu_seqlens_q": torch.tensor([0, 255])}, ValueError, r"cu_seqlens_q\[1\] is 255, expected 256 to 320"),
        ({"cu_seqlens_q": torch.tensor([0, 321])}, ValueError, r"cu_seqlens_q\[1\] is 321"),
    ],
)
def test_bad_inputs(changes, error, message):
    arguments = {**dict.fromkeys("qkv", torch.ones(1, 320, 4, 16)), "cu_seqlens_q": torch.tensor([0, 300])}
    with pytest.raises(error, match=message):
        make_engine([make_config(SMALL_GRID, text=64)])(**{**arguments, **changes})


def test_bad_engines():
    with pytest.raises(AssertionError, match="context_length is 64, expected None"):
        make_engine(make_configs(text=64), context_length=None)
    with pytest.raises(ValueError, match="backend is 'triton'"):
        make_engine(make_configs(), backend="triton")
    with pytest.raises(ValueError, match="layout is 'nbsh'"):
        make_engine(make_configs(), layout="nbsh")
    with pytest.raises(ValueError, match="exec_table has no config"):
        SparseAttnEngine(SparseExecutorTable(), print, 1, 1, 1, 1, (1, 1, 1))(*torch.ones(3, 1, 1, 1, 8))
