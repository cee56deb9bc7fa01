"""Configs, engines and synthetic inputs, and one sparse call held to the model."""

from __future__ import annotations

import math
from unittest import mock

import spade_model
import torch

from blocksieve._api import stages
from formulas.attention import assert_accurate
from spade.core.lower.config import SparseHeadConfig
from spade.engine.engine import SparseAttnEngine, SparseExecutorTable

WHOLE_GRID = (4, 8, 16)
PADDED_GRID = (5, 7, 13)
BLOCKS = [(1, 4, 16), (4, 2, 8), (2, 8, 4)]
EXTREMES = {"Max": "max", "Min": "min"}
_ROW_STEP = 5  # shares no factor with a block's side, so the rows that are checked fall on every slot


def by_extremes(block_q, block_k):
    ends = block_q["Max"] + block_q["Min"]
    return torch.maximum(ends @ block_k["Max"].mT, ends @ block_k["Min"].mT)


def by_means(block_q, block_k):
    return block_q["Mean"] @ block_k["Mean"].mT


BY_MEANS = {
    "q_inter_summarizer_mode": {"Mean": "mean"},
    "k_inter_summarizer_mode": {"Mean": "mean"},
    "symbol_inter_estimator": by_means,
}
NO_INTER = dict.fromkeys(["inter_select_mode", *BY_MEANS])
NO_INTRA = dict.fromkeys(["intra_select_mode", "q_intra_summarizer_mode"])


def make_config(grid=PADDED_GRID, block=BLOCKS[0], text=None, **changes):
    fields = {
        "seqlen3d": grid,
        "hidden_dim": 128,
        "block_size_q": block,
        "block_size_kv": block,
        "fixed_diag_width": 40,
        "fixed_sink_width": 1,
        "context_length": text,
        "inter_select_mode": "topk",
        "intra_select_mode": "topp",
        "q_inter_summarizer_mode": EXTREMES,
        "k_inter_summarizer_mode": EXTREMES,
        "q_intra_summarizer_mode": "MeanSim",
        "k_intra_summarizer_mode": None,
        "symbol_inter_estimator": by_extremes,
        "softmax_scale": 128**-0.5,
        "attn_dtype": torch.bfloat16,
        "quant_dtype": None,
    }
    return SparseHeadConfig(**{**fields, **changes})


def make_configs(grid=PADDED_GRID, blocks=BLOCKS, text=None, **changes):
    return [make_config(grid, block, text, **changes) for block in blocks]


def make_engine(configs, policy=(2, 0.99, 0), heads=4, **changes):
    """`policy` is a function, or what it always returns."""
    table = SparseExecutorTable()
    for config in configs:
        table.register_config(config)
    fields = {
        "exec_table": table,
        "dync_policy_func": policy if callable(policy) else lambda **_: policy,
        "timesteps": 4,
        "num_pipelines": 1,
        "num_layers": 1,
        "num_heads": heads,
        "seqlen3d": configs[0].seqlen3d,
        "context_length": configs[0].context_length,
        "backend": "cuda",
        "is_record_sparse_rate": True,
    }
    return SparseAttnEngine(**{**fields, **changes})


def make_inputs(configs, device, heads=4, dim=64, dtype=torch.bfloat16):
    """q, k and v. Head h's queries are alike within the blocks of config -1 - h, and more in some than in others.

    q and k are multiples of 1/8, so that their sums are exact in any order and every device makes the same scores.
    """
    tokens = math.prod(configs[0].seqlen3d) + (configs[0].context_length or 0)
    q, k, v = torch.randn(3, 1, tokens, heads, dim)
    for head in range(heads):
        config = configs[(-1 - head) % len(configs)]
        blocks = spade_model.label(config.seqlen3d, config.block_size_q, config.context_length)
        strengths = torch.tensor([0.4, 2.5])[torch.arange(blocks.total) % 2, None]
        q[0, :, head] = 0.5 * q[0, :, head] + (strengths * torch.randn(blocks.total, dim))[blocks.of_token]
    return [x.to(dtype).to(device) for x in ((q * 8).round() / 8, (k * 8).round() / 8, v)]


def cu_seqlens(q, prompt, text):
    """As HunyuanVideo makes them."""
    return torch.tensor([0, q.shape[1] - text + prompt, q.shape[1]], dtype=torch.int32, device=q.device)


def assert_attends(out, q, k, v, dtype, visible=None, real_tokens=None):
    """Holds `out` to the accuracy rule in `dtype`. `visible` is [heads, tokens, tokens]; by default the real keys."""
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    assert out.is_contiguous()
    assert out.isfinite().all()
    real_tokens = q.shape[1] if real_tokens is None else real_tokens
    out, q, k, v = (x.to(dtype).transpose(1, 2) for x in (out, q, k, v))
    if visible is None:
        assert_accurate(out, q, k, v, rows=range(0, real_tokens, _ROW_STEP), key_lengths=[real_tokens] * len(q))
    else:
        q = torch.cat([q[:, :, :real_tokens], torch.zeros_like(q[:, :, real_tokens:])], 2)
        assert_accurate(out, q, k, v, rows=range(0, q.shape[2], _ROW_STEP), blocks=visible[None], block=(1, 1))


def check_sparse_call(engine, q, k, v, prompt=None):
    """Makes the engine's next call, and holds its masks, its output and its records to the model. Gives the model's."""
    step = {"timestep": engine.now_timestep, "pipeline": engine.now_pipeline, "layer": engine.now_layer}
    text, table = engine.context_length or 0, engine.exec_table
    real_tokens = q.shape[1] - text + (prompt or 0)
    starts = cu_seqlens(q, prompt, text) if text else None
    with mock.patch.object(stages, "attention", wraps=stages.attention) as attention:
        out = engine(q, k, v, starts, starts, q.shape[1], q.shape[1]) if text else engine(q=q, k=k, v=v)
    (call,) = attention.call_args_list
    mask = call.args[3]

    def policy(sims):
        return engine.dync_policy_func(sim_val=sims, **step)

    choices = spade_model.choose(table.sparse_configs, policy, q, k, real_tokens)
    for head, (blocks, choice) in enumerate(zip(mask.to_dense()[0].cpu(), choices)):
        wanted = choice.mask
        for axis in 0, 1:
            wanted = wanted.repeat_interleave(choice.volumes[axis] // mask.block[axis], axis)
        wanted = torch.nn.functional.pad(wanted, (0, blocks.shape[1] - wanted.shape[1], 0, len(blocks) - len(wanted)))
        assert torch.equal(blocks, wanted), f"head {head} differs at {(blocks != wanted).nonzero().tolist()}"
    assert_attends(out, q, k, v, table.attn_dtype, torch.stack([choice.visible for choice in choices]), real_tokens)
    if engine.record_sparse_rate:
        at = tuple(step.values())
        assert engine.sparse_pattern[at].tolist() == [choice.slot for choice in choices]
        for record, field in (engine.record_sim, "sim"), (engine.sparse_rate, "sparsity"):
            wanted = torch.tensor([getattr(choice, field) for choice in choices])
            torch.testing.assert_close(record[at].float(), wanted, rtol=2**-10, atol=1e-6)
    return choices
