"""The node in a real ComfyUI: its loader, its sampler and its model classes, with synthetic weights and prompts."""

import asyncio
import itertools
import logging
from pathlib import Path

import pytest
import torch

from blocksieve.integrations.controller import Controller
from integrations.comfyui_host.host import LATENTS, LAYERS, build, sample, start, workflow_as_prompt
from support.hosts import error, noise, sparse_places

ROUNDING = 1e-5
FRAME = 16 * 20
PADDED_PROMPT = {"attention_mask": (torch.arange(24) < 7).long()[None]}
A_FRAME = noise(1, 16, 1, 32, 40)
# Each kind of model, its options and its conditions; and the tokens before the grid, unless the prompt is last.
MODELS = {
    "wan": ("WAN21_T2V", {}, {}, 0),
    "wan-i2v": ("WAN21_I2V", {"in_dim": 36}, {}, 0),
    "wan-5b": ("WAN22_T2V", {"in_dim": 48, "out_dim": 48}, {}, 0),
    "wan-reference-before": ("WAN21_T2V", {"in_dim_ref_conv": 16}, {"reference_latents": [A_FRAME]}, FRAME),
    "wan-reference-after": ("WAN21_T2V", {}, {"time_dim_concat": A_FRAME}, 0),
    "wan-vace": ("WAN21_Vace", {"vace_layers": 1, "vace_in_dim": 96}, {}, 0),
    "wan-s2v": ("WAN22_S2V", {}, {"reference_latents": [A_FRAME]}, 0),
    "wan-humo": ("WAN21_HuMo", {}, {"reference_latents": [A_FRAME]}, 0),
    "wan-scail": ("WAN21_SCAIL", {"in_dim": 20}, {"reference_latents": [A_FRAME]}, FRAME),
    "hunyuan": ("HunyuanVideo", {}, {}, 24),
    "hunyuan-reference": ("HunyuanVideo", {}, {"ref_latent": A_FRAME}, 24 + FRAME),
    "hunyuan-padded": ("HunyuanVideo", {}, PADDED_PROMPT, 7),
}


@pytest.fixture(scope="module", autouse=True)
def nodes(tmp_path_factory):
    return start(tmp_path_factory.mktemp("comfyui"))


@pytest.fixture
def patch(nodes):
    def run_node(model, density=0.3, start_percent=0.0, end_percent=1.0, dense_layers=1):
        node = nodes.NODE_CLASS_MAPPINGS["BlocksieveAttention"]()
        inputs = {"start_percent": start_percent, "end_percent": end_percent, "dense_layers": dense_layers}
        return getattr(node, node.FUNCTION)(model=model, density=density, **inputs)[0]

    return run_node


def calls_of(model):
    (wrapper,) = model.get_wrappers("apply_model", "blocksieve")
    return wrapper.__self__.controller.report().calls


def inputs_for(name):
    """Not every variant pads its latents."""
    return {"conditions": MODELS[name][2], "size": LATENTS if name == "wan" else (3, 32, 40)}


@pytest.mark.parametrize("name", MODELS)
def test_density_one_is_the_stock_result_and_the_input_model_is_untouched(patch, name):
    model = build(MODELS[name][0], **MODELS[name][1])
    stock = sample(model, **inputs_for(name))
    patched = patch(model, 1, dense_layers=0)
    assert error(sample(patched, **inputs_for(name)), stock) < ROUNDING
    assert {call.dense_reason for call in calls_of(patched)} == {None}
    assert torch.equal(sample(model, **inputs_for(name)), stock)


@pytest.mark.parametrize("name", MODELS)
def test_the_expected_calls_are_sparse_and_know_where_the_video_is(patch, monkeypatch, name):
    kind, options, conditions, grid_start = MODELS[name]
    model, places, sparse = build(kind, **options), set(), Controller.sparse
    if getattr(getattr(model.model.diffusion_model, "double_blocks", [None])[0], "flipped_img_txt", False):
        grid_start = FRAME * ("ref_latent" in conditions)

    def spy(*args, grid, grid_start, **kwargs):
        places.add((grid, grid_start))
        return sparse(*args, grid=grid, grid_start=grid_start, **kwargs)

    monkeypatch.setattr(Controller, "sparse", spy)
    patched = patch(model, start_percent=0.2, end_percent=0.8, dense_layers=2)
    out = sample(patched, 5, **inputs_for(name))
    layers = {layer for _, layer in sparse_places(calls_of(patched))}
    assert layers == {2} or (name == "wan-vace" and layers == {2, 3})  # Older versions let VACE's blocks count.
    assert sparse_places(calls_of(patched)) == set(itertools.product((1, 2, 3), layers))
    assert places == {((3, 16, 20), grid_start)}
    assert 10 * ROUNDING < error(out, sample(model, 5, **inputs_for(name))) < 0.2


def test_the_range_spans_two_samplers_and_follows_a_later_shift(patch, nodes):
    (patched,) = nodes.NODE_CLASS_MAPPINGS["ModelSamplingSD3"]().patch(patch(build("WAN21_T2V"), start_percent=0.3), 2)
    sample(patched, 10, last_step=5)
    assert {step for step, _ in sparse_places(calls_of(patched))} == {3, 4}
    sample(patched, 10, start_step=5, size=(2, 20, 24))
    assert {step for step, _ in sparse_places(calls_of(patched))} == {0, 1, 2, 3, 4}


def test_a_sampler_that_calls_the_model_twice_in_a_step(patch):
    patched = patch(build("WAN21_T2V"), start_percent=0.5)
    sample(patched, 4, "dpm_2")
    assert sparse_places(calls_of(patched)) == set(itertools.product((2, 3), (1, 2)))


@pytest.mark.parametrize("comes_first", [True, False])
def test_another_override_gets_the_dense_calls_and_cross_attention(patch, comes_first):
    keys = []

    def override(stock, q, k, *args, **kwargs):
        keys.append(k.shape[1])
        return stock(q, k, *args, **kwargs)

    def other_node(model):
        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return model

    model = build("WAN21_T2V")
    sample(patch(other_node(model)) if comes_first else other_node(patch(model)), 1)
    assert keys == [960, 24, 24, 24]


def test_a_second_node_replaces_the_first(patch):
    model = build("WAN21_T2V")
    first = patch(model)
    assert error(sample(patch(first, 1)), sample(model)) < ROUNDING < error(sample(first), sample(model))


def test_with_comfyuis_torch_compile(patch, nodes):
    compile_node = nodes.NODE_CLASS_MAPPINGS["TorchCompileModel"]()
    patched = patch(build("WAN21_T2V"), start_percent=0.3)
    expected = sample(patched, 3)
    compiled = getattr(compile_node, compile_node.FUNCTION)(model=patched, backend="eager")[0]
    assert error(sample(compiled, 3), expected) < ROUNDING
    assert sparse_places(calls_of(compiled)) == set(itertools.product((1, 2), (1, 2)))


def test_the_log_says_what_was_sparse_and_warns_if_nothing_was(patch, caplog):
    model = build("WAN21_T2V")
    with caplog.at_level(logging.INFO, "blocksieve"):
        sample(patch(model, 1, start_percent=0.5))
        out = sample(patch(model), 1, prompt_tokens=960)
    assert [entry[1:] for entry in caplog.record_tuples if entry[0] == "blocksieve"] == [
        (
            logging.INFO,
            f"Blocksieve: 2 of {2 * LAYERS} self-attention calls were sparse, at a mean density of 1.00. "
            "Dense: 3 (early step), 1 (first layer). "
            "Mean error 0.0000 in 1 measured call; the largest is 0.0000, at step 1, layer 1. "
            "Worst: layer 1 (mean 0.0000) and step 1 (mean 0.0000).",
        ),
        (logging.WARNING, caplog.messages[-1]),
    ]
    assert "as many tokens as the prompt" in caplog.messages[-1]
    assert torch.equal(out, sample(model, 1, prompt_tokens=960))


def test_a_model_whose_attention_was_replaced_is_refused(patch):
    patched = patch(build("WAN21_T2V"))
    for layer in range(LAYERS):
        patched.add_object_patch(f"diffusion_model.blocks.{layer}.self_attn.forward", lambda x, *_, **__: x)
    with pytest.raises(RuntimeError, match="did not reach Blocksieve"):
        sample(patched)


def test_an_image_model_is_refused(patch):
    with pytest.raises(TypeError, match="expected a video model of Wan or HunyuanVideo"):
        patch(build("HunyuanImage21", patch_size=[1, 1], axes_dim=[16, 16]))


def test_comfyui_validates_the_example_workflow(nodes):
    import execution
    import folder_paths

    prompt = workflow_as_prompt(nodes.NODE_CLASS_MAPPINGS)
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
    inputs["BlocksieveAttention"]["density"] = 15
    assert not asyncio.run(execution.validate_prompt("example", prompt, None))[0]
