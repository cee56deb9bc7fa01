"""Every configuration that SPADE's model patches build, on a smaller grid and with one head for each scheme."""

import math
from functools import partial
from typing import NamedTuple

import pytest
import torch
from spade_problems import (
    assert_attends,
    by_extremes,
    check_sparse_call,
    cu_seqlens,
    make_configs,
    make_engine,
    make_inputs,
)

GRID = (8, 9, 20)
PROMPT = 77
WAN = [(1, 4, 16), (1, 8, 8), (16, 1, 4), (8, 1, 8), (4, 2, 8), (2, 4, 8)]
HUNYUAN = [(1, 4, 16), (1, 8, 8), (1, 16, 4), (8, 1, 8), (16, 1, 4), (32, 1, 2), (4, 2, 8), (2, 4, 8)]


class Patch(NamedTuple):
    """A float for `kept` or `width` is a share of the video's blocks. No `kept` is the adaptive budget."""

    blocks: list
    steps: int
    start: int
    kept: object
    width: object
    sink: int
    threshold: float
    records: bool


PATCHES = {
    "wan2.1-t2v": Patch(WAN, 50, 15, 0.17, 2, 10, 0.99, True),
    "wan2.1-i2v": Patch(WAN, 40, 1, 0.17, 2, 10, 0.99, True),
    "wan2.1-head": Patch(WAN[:4], 40, 0, None, 0.05, 5, 0.9, True),
    "wan2.1-dev": Patch(WAN, 50, 1, None, 0.05, 5, 0.9, False),
    "wan2.2-t2v": Patch(WAN, 50, 1, 0.17, 2, 5, 0.99, True),
    "wan2.2-i2v": Patch(WAN, 40, 10, 0.17, 2, 5, 0.99, False),
    "wan2.2": Patch(WAN[:4], 40, 10, 0.17, 2, 5, 0.99, True),
    "hunyuan": Patch(HUNYUAN, 50, 0, 0.14, 0.015, 10, 0.9999, True),
    "hunyuan-s0.14": Patch(HUNYUAN, 50, 15, 0.14, 0.015, 10, 0.9999, True),
    "hunyuan-s0.1": Patch(HUNYUAN, 50, 15, 0.1, 2, 10, 0.99, True),
}


def policy(patch, blocks, sim_val, timestep, pipeline, layer):
    width = int(patch.width * blocks) if isinstance(patch.width, float) else patch.width
    if patch.kept is not None:
        return int(patch.kept * blocks), patch.threshold, width
    remaining = 1 - (timestep - patch.start) / (patch.steps - patch.start)
    return ((1 - sim_val) * remaining * (0.4 if pipeline else 0.5) * blocks).int(), patch.threshold, width


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch(device, name):
    patch, is_wan = PATCHES[name], name.startswith("wan")
    text, passes, layers, heads = (None, 2, 40, len(patch.blocks)) if is_wan else (256, 1, 60, len(patch.blocks))
    modes = {"fixed_sink_width": patch.sink, "k_intra_summarizer_mode": None if is_wan else "MeanSim"}
    configs = make_configs(GRID, patch.blocks, text, **modes)
    engine = make_engine(
        configs,
        partial(policy, patch=patch, blocks=math.prod(GRID) // 64),
        heads,
        timesteps=patch.steps,
        num_pipelines=passes,
        num_layers=layers,
        sparse_start_timestep=patch.start,
        sparse_start_layer=1,
        is_record_sparse_rate=patch.records,
    )
    q, k, v = make_inputs(configs, device, heads, dim=128)
    if is_wan:  # Its rotary embedding gives float32.
        q, k = q.float(), k.float()
    for _ in range(((patch.start + 3) * passes - 1) * layers):
        engine._advance_step()
    starts = None if is_wan else cu_seqlens(q, PROMPT, text)
    assert_attends(engine(q, k, v, starts), q, k, v, torch.bfloat16, real_tokens=None if is_wan else int(starts[1]))
    assert (engine.now_timestep, engine.now_pipeline, engine.now_layer) == (patch.start + 2, passes - 1, 1)
    choices = check_sparse_call(engine, q, k, v, None if is_wan else PROMPT)
    assert len({choice.slot for choice in choices}) >= heads - 1


def test_an_estimator_that_the_patch_has_compiled():
    inputs = make_inputs(make_configs(), "cpu")
    compiled = make_configs(symbol_inter_estimator=torch.compile(by_extremes, backend="eager"))
    assert torch.equal(make_engine(compiled)(*inputs), make_engine(make_configs())(*inputs))
