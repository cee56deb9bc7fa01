"""The node with a real ComfyUI's samplers, other nodes and workflows. Weights and prompts are synthetic."""

import asyncio
import contextlib
import importlib
import itertools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import TestCase

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from integrations.comfyui_host.host import WORKFLOW, calls_of, nodes, patch, run_node, workflow_as_prompt  # noqa: F401
from integrations.comfyui_host.models import H3, LAYERS, PROMPT, VIDEO, WAN, build, sample, wan
from support.hosts import error, noise, sparse_places

ROUNDING = 1e-5
LATER_LAYERS = set(itertools.product((0, 1), (1, 2)))


def steps_of(model):
    return {step for step, _ in sparse_places(calls_of(model))}


@contextlib.contextmanager
def console(level):
    """Gives a list that then holds (level, message) for each of our lines. There must be one."""
    lines = []
    with TestCase().assertLogs("blocksieve", level) as seen:
        yield lines
    lines += [(record.levelno, record.getMessage()) for record in seen.records]


def test_the_range_spans_two_samplers_and_follows_a_later_shift():
    patched = run_node("ModelSamplingSD3", model=patch(build(WAN), start_percent=0.3, dense_last_steps=2), shift=2)
    sample(patched, 10, last_step=5)
    assert steps_of(patched) == {3, 4}
    sample(patched, 10, first_step=5, size=(2, 32, 40))
    assert steps_of(patched) == {0, 1, 2}


def test_a_sampler_that_calls_the_model_twice_in_a_step():
    patched = patch(build(WAN), start_percent=0.5)
    sample(patched, 4, "dpm_2")
    assert sparse_places(calls_of(patched)) == set(itertools.product((2, 3), (1, 2)))


def test_listed_layers_come_on_top_of_the_first():
    patched = patch(build(wan(num_layers=7)), more_dense_layers="2, 4 - 5,")
    sample(patched, 1)
    assert sparse_places(calls_of(patched)) == {(0, 1), (0, 3), (0, 6)}


def test_top_p_replaces_the_density():
    model = build(WAN)
    low, same, high = (sample(patch(model, density, top_p=p), 1) for density, p in [(0.1, 0.3), (1, 0.3), (0.1, 0.9)])
    assert torch.equal(low, same)
    assert error(low, sample(model, 1)) > error(high, sample(model, 1))


def test_a_prompt_as_long_as_the_video_is_still_cross_attention():
    patched = patch(build(WAN), dense_layers=0)
    sample(patched, 1, prompt_tokens=VIDEO)
    assert [call.layer for call in calls_of(patched)] == [0, 1, 2]


@pytest.mark.parametrize("back_end", ["attention_sub_quad", "attention_split", "attention_basic"])
def test_a_back_end_that_never_calls_torchs_attention(monkeypatch, back_end):
    function = getattr(importlib.import_module("comfy.ldm.modules.attention"), back_end)
    monkeypatch.setattr("comfy.ldm.wan.model.optimized_attention", function)
    model = build(WAN)
    patched = patch(model, 1)
    assert error(sample(patched), sample(model)) < ROUNDING
    assert sparse_places(calls_of(patched)) == LATER_LAYERS


@pytest.mark.parametrize("comes_first", [True, False])
@pytest.mark.parametrize(("kind", "expected"), [(WAN, [VIDEO, *[PROMPT] * 3]), (H3, [VIDEO + 44])], ids=["wan", "h3"])
def test_another_override_gets_the_dense_calls_and_cross_attention(comes_first, kind, expected):
    keys = []

    def override(stock, q, k, *args, **kwargs):
        keys.append(k.shape[-2])
        return stock(q, k, *args, **kwargs)

    def other_node(model):
        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return model

    model = build(kind)
    sample(patch(other_node(model)) if comes_first else other_node(patch(model)), 1)
    assert keys == expected


def test_a_second_node_replaces_the_first():
    model = build(WAN)
    first = patch(model)
    with console(logging.INFO) as lines:
        assert error(sample(patch(first, 1)), sample(model)) < ROUNDING < error(sample(first), sample(model))
    assert len(lines) == 2


def test_a_step_cache_that_drops_the_options_and_skips_a_step(monkeypatch):
    """A stand-in for TeaCache, which swaps the model's loop for its own during each call."""
    model = build(WAN)
    module, results = model.model.diffusion_model, []

    def loop(*args, transformer_options, **kwargs):
        results.append(results[0] if len(results) == 1 else type(module).forward_orig(module, *args, **kwargs))
        return results[-1]

    def around_model(apply_model, call):
        with monkeypatch.context() as during_the_call:
            during_the_call.setattr(module, "forward_orig", loop)
            return apply_model(call["input"], call["timestep"], **call["c"])

    patched = patch(model)
    patched.set_model_unet_function_wrapper(around_model)
    sample(patched, 3)
    assert sparse_places(calls_of(patched)) == set(itertools.product((0, 2), (1, 2)))


def test_comfyuis_own_step_cache():
    inputs = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    patched = run_node("EasyCache", model=patch(build(WAN)), **inputs)
    sample(patched, 8)
    assert 0 in steps_of(patched)
    assert 1 < len(steps_of(patched)) < 8


def test_a_node_that_replaces_the_layers_forward_is_obeyed_and_undone():
    model, seen = build(WAN), []
    stock, patched = sample(model), patch(model)
    expected = sample(patched)
    for layer, block in enumerate(model.model.diffusion_model.blocks):

        def forward(*args, layer=layer, module=block.self_attn, **kwargs):
            seen.append(layer)
            return type(module).forward(module, *args, **kwargs)

        patched.add_object_patch(f"diffusion_model.blocks.{layer}.self_attn.forward", forward)
    assert torch.equal(sample(patched), expected)
    assert torch.equal(sample(model), stock)
    assert seen == [0, 1, 2] * 2


def test_an_interruption_leaves_the_shared_module_stock_and_the_next_run_whole():
    import comfy.model_management

    model = build(WAN)
    patched, module = patch(model), model.model.diffusion_model
    stock, expected = sample(model), sample(patched)
    function = importlib.import_module("comfy.ldm.wan.model").optimized_attention

    def interrupt(*_):
        raise comfy.model_management.InterruptProcessingException

    hook = module.blocks[1].ffn.register_forward_hook(interrupt)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(patched)
    hook.remove()
    assert len(calls_of(patched)) == 2
    assert importlib.import_module("comfy.ldm.wan.model").optimized_attention is function
    assert not any("forward" in vars(part) or part._forward_pre_hooks for part in module.modules())
    assert torch.equal(sample(model), stock)
    assert torch.equal(sample(patched), expected)
    assert sparse_places(calls_of(patched)) == LATER_LAYERS


def test_a_clone_without_the_node_is_stock_between_the_steps_of_one_with_it():
    model = build(WAN)

    def a_pass(*_):
        passes.append(model.model.apply_model(noise(1, 16, 3, 32, 40), torch.ones(1), c_crossattn=noise(1, PROMPT, 8)))

    passes = []
    sample(model, 1, callback=a_pass)
    sample(patch(model), callback=a_pass)
    assert [torch.equal(it, passes[0]) for it in passes] == [True] * 3


def test_copies_of_the_model_on_two_threads():
    model, copy = build(WAN), build(WAN)
    patched, results = patch(model), []

    def on_both(apply_model, call):
        """A stand-in for ComfyUI's pool, which needs CUDA devices."""

        @torch.inference_mode()
        def run(base):
            return base.apply_model(call["input"], call["timestep"], **call["c"])

        with ThreadPoolExecutor(2) as pool:
            results.append(list(pool.map(run, [model.model, copy.model])))
        return results[-1][0]

    expected = sample(patched)
    copy.model.current_patcher = copy
    patched.set_model_unet_function_wrapper(on_both)
    assert torch.equal(sample(patched), expected)
    assert all(torch.equal(*pair) for pair in results)
    assert len(calls_of(patched)) == 2 * 2 * LAYERS


def with_lora(model):
    import comfy.sd

    names = [f"diffusion_model.blocks.{layer}.self_attn.{part}" for layer in range(LAYERS) for part in "qkv"]
    lora = {f"{name}.lora_up.weight": noise(64, 4) / 4 for name in names}
    lora |= {f"{name}.lora_down.weight": noise(4, 64) / 4 for name in names}
    return comfy.sd.load_lora_for_models(model, None, lora, 1, 0)[0]


@torch.inference_mode()  # as ComfyUI loads a model
def with_quantised_projections(model, quantised):
    for block in model.model.diffusion_model.blocks:
        for name in "qkv":
            setattr(block.self_attn, name, quantised(getattr(block.self_attn, name)))
    return model


def scaled_fp8(layer):
    """ComfyUI's own quantised layer, whose weight is a subclass of tensor."""
    import comfy.ops

    if not hasattr(comfy.ops, "mixed_precision_ops"):
        pytest.skip("this ComfyUI has no quantised tensors")
    quantised = comfy.ops.mixed_precision_ops({}, torch.float32, full_precision_mm=True).Linear(64, 64, device="cpu")
    state = {"weight": (layer.weight * 8).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(1 / 8)}
    state["comfy_quant"] = torch.tensor(list(json.dumps({"format": "float8_e4m3fn"}).encode()), dtype=torch.uint8)
    quantised.load_state_dict({**state, "bias": layer.bias}, strict=False)
    assert type(quantised.weight).__name__ == "QuantizedTensor"
    return quantised


class Packed(torch.nn.Module):
    """A stand-in for a layer of GGUF, which keeps its bytes in a subclass of tensor and unpacks them at each call."""

    class Bytes(torch.Tensor):
        pass

    def __init__(self, layer):
        super().__init__()
        self.packed, self.bias = (layer.weight * 64).round().to(torch.int8).as_subclass(self.Bytes), layer.bias

    def forward(self, x):
        return torch.nn.functional.linear(x, (self.packed / 64).as_subclass(torch.Tensor), self.bias)


@pytest.mark.parametrize("weights", ["lora before", "lora after", "fp8", "scaled fp8", "packed", "low memory"])
def test_loras_and_other_weights(monkeypatch, weights):
    plain = sample(build(WAN))
    base = build(WAN, torch.float8_e4m3fn if weights == "fp8" else torch.float32)
    quantised = {"scaled fp8": scaled_fp8, "packed": Packed}.get(weights)
    model = with_lora(base) if quantised is None else with_quantised_projections(base, quantised)
    if weights == "low memory":  # On a CPU, ComfyUI would load all of it.
        load = type(model).partially_load
        monkeypatch.setattr(type(model), "partially_load", lambda it, device, *_, **kwargs: load(it, device, 1000))
    stock = sample(model)
    assert error(stock, plain) > 100 * ROUNDING
    whole, sparse = (with_lora(patch(base, it)) if weights == "lora after" else patch(model, it) for it in (1, 0.3))
    assert error(sample(whole), stock) < ROUNDING < error(sample(sparse), stock) < 0.2
    assert sparse_places(calls_of(sparse)) == LATER_LAYERS
    assert model.model.model_lowvram == (weights == "low memory")


@pytest.mark.filterwarnings("ignore:blocksieve makes no call")
def test_training_stays_dense_and_says_so(monkeypatch):
    model = build(WAN)
    patched, module = patch(model), model.model.diffusion_model
    for block in module.blocks:
        block.forward = lambda *args, f=block.forward, **kwargs: checkpoint(f, *args, use_reentrant=False, **kwargs)

    def gradient(options):
        x = noise(1, 16, 3, 32, 40).requires_grad_()
        out = model.model.apply_model(x, torch.ones(1), None, noise(1, PROMPT, 8), None, options)
        return torch.autograd.grad(out.square().sum(), x)[0]

    monkeypatch.setattr("comfy.model_management.in_training", True, raising=False)
    assert torch.equal(gradient({"wrappers": patched.wrappers}), gradient({}))
    patched.cleanup()
    assert [call.dense_reason for call in calls_of(patched)] == ["training"] * LAYERS


def test_the_console_says_what_was_sparse_and_its_error():
    with console(logging.INFO) as lines:
        sample(patch(build(WAN), 1, start_percent=0.5))
    assert lines == [
        (
            logging.INFO,
            f"Blocksieve: 2 of {2 * LAYERS} self-attention calls were sparse, at a mean density of 1.00. "
            "Dense: 3 (early step), 1 (first layer). "
            "Mean error 0.0000 in 1 measured call; the largest is 0.0000, at step 1, layer 1. "
            "Worst: layer 1 (mean 0.0000) and step 1 (mean 0.0000).",
        )
    ]


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"start_percent": 0.2}, "Dense: 3 (early step). Every step came before start_percent"),
        ({"dense_layers": 3}, "Dense: 3 (first layer)."),
        ({"min_tokens": 8192}, "its longest self-attention has 960 tokens, and min_tokens is 8,192"),
    ],
    ids=["one step", "no layer", "short"],
)
def test_a_run_with_no_sparse_call_says_why(inputs, reason):
    model = build(WAN)
    with console(logging.WARNING) as lines:
        assert torch.equal(sample(patch(model, **inputs), 1), sample(model, 1))
    ((level, message),) = lines
    assert (level, reason in message) == (logging.WARNING, True)


def test_a_model_whose_attention_was_replaced_says_so():
    patched = patch(build(WAN))
    for layer in range(LAYERS):
        patched.add_object_patch(f"diffusion_model.blocks.{layer}.self_attn.forward", lambda x, *_, **__: x)
    # The warning comes after the first step.
    with console(logging.WARNING) as lines, pytest.warns(UserWarning, match="no self-attention"):
        sample(patched)
    assert "no call was sparse: no self-attention of min_tokens (600) or more was seen" in lines[0][1]


@pytest.mark.parametrize("saved_values", [None, [0.3, 0.4, 1, 2, "full"]], ids=["example", "saved with five inputs"])
def test_comfyui_validates_and_runs_a_workflow(nodes, saved_values):  # noqa: F811
    import execution
    import folder_paths

    workflow = json.loads(WORKFLOW.read_text())
    (node,) = (node for node in workflow["nodes"] if node["type"] == "BlocksieveAttention")
    node["widgets_values"] = saved_values or node["widgets_values"]
    prompt = workflow_as_prompt(workflow, nodes.NODE_CLASS_MAPPINGS)
    inputs = {node["class_type"]: node["inputs"] for node in prompt.values()}
    for folder, name in [
        ("diffusion_models", inputs["UNETLoader"]["unet_name"]),
        ("text_encoders", inputs["CLIPLoader"]["clip_name"]),
        ("vae", inputs["VAELoader"]["vae_name"]),
    ]:
        path = Path(folder_paths.models_dir, folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    folder_paths.filename_list_cache.clear()
    assert asyncio.run(execution.validate_prompt("example", prompt, None)) == (True, None, ["12"], {})

    patched = run_node("BlocksieveAttention", **{**inputs["BlocksieveAttention"], "model": build(WAN)})
    sample(patched, size=(4, 64, 128), cfg=1.0)
    assert sparse_places(calls_of(patched)) == ({(1, 2)} if saved_values else {(1, 1), (1, 2)})

    inputs["BlocksieveAttention"]["density"] = 15
    assert not asyncio.run(execution.validate_prompt("example", prompt, None))[0]
