"""The node, its override and its workflow, as far as they can be tested with no checkout of ComfyUI."""

import json
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import blocksieve as bs
from blocksieve.integrations.comfyui.layout import Layout, check_supported
from blocksieve.integrations.comfyui.override import ForwardPass
from blocksieve.integrations.comfyui.sampling import StepRange
from blocksieve.integrations.controller import Controller
from blocksieve.integrations.settings import Settings
from formulas.attention import assert_accurate
from formulas.eight_bit import each_device_and_precision, no_falling_back  # noqa: F401
from integrations.comfyui_host.host import NODE_FOLDER, WORKFLOW
from support.checkout import ROOT

GRID, PROMPT, TOKENS = (2, 16, 20), 30, 670
PROMPT_FIRST, PROMPT_LAST = Layout(GRID, None, PROMPT, True), Layout(GRID, 0, PROMPT, True)
NODE = runpy.run_path(str(NODE_FOLDER / "__init__.py"))["NODE_CLASS_MAPPINGS"]["BlocksieveAttention"]


def stock(*args, **kwargs):
    return "stock", args, kwargs


def override(layout, density=1, precision="full", **options):
    """As ComfyUI calls it, and the controller that records it."""
    controller = Controller(Settings.checked(density, dense_steps=0, dense_layers=0, precision=precision))
    controller.begin_forward(500)
    options = ForwardPass(controller, layout, None).added_to(options)

    def attend(*args, **kwargs):
        return options["optimized_attention_override"](stock, *args, **kwargs, transformer_options=options)

    return attend, controller


def tensors(device="cpu"):
    return torch.randn(3, 2, 2, TOKENS, 32, device=device, dtype=torch.float32 if device == "cpu" else torch.float16)


def joined_heads(x):
    return x.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@each_device_and_precision
@pytest.mark.usefixtures("no_falling_back")
def test_every_layout_of_the_tensors_with_a_scale_and_grouped_heads(
    device, precision, skip_reshape, skip_output_reshape
):
    q, k, v = tensors(device)
    k, v = k[:, :1], v[:, :1]
    given = (q, k, v) if skip_reshape else map(joined_heads, (q, k, v))
    out = override(PROMPT_FIRST, 0.3, precision)[0](*given, 2, None, None, skip_reshape, skip_output_reshape, scale=0.3)
    expected = bs.video_attention(q, k, v, GRID, 0.3, PROMPT, scale=0.3, precision=precision)
    assert torch.equal(out, expected if skip_output_reshape else joined_heads(expected))


@pytest.mark.parametrize("grid_start", [None, 0], ids=["prompt-first", "prompt-last"])
def test_a_long_prompt_comes_on_top_of_the_density(grid_start):
    video, prompt = 1024, 512
    attend, controller = override(Layout((4, 16, 16), grid_start, prompt, True), 0.25)
    attend(*torch.randn(3, 1, 2, video + prompt, 32), heads=2, skip_reshape=True)
    (call,) = controller.report().calls
    assert call.density == pytest.approx(1 - 0.75 * (video / (video + prompt)) ** 2, abs=0.005)


@pytest.mark.parametrize(("layout", "hidden"), [(PROMPT_FIRST, [3, *range(20, 30)]), (PROMPT_LAST, [650, 669])])
@pytest.mark.parametrize("is_bias", [True, False])
def test_a_mask_of_the_prompts_padding_is_obeyed_in_a_sparse_call(device, layout, hidden, is_bias):
    q, k, v = tensors(device)
    visible = torch.ones(TOKENS, dtype=torch.bool, device=device)
    visible[hidden], k[:, :, hidden], v[:, :, hidden] = False, torch.nan, torch.nan
    mask = (~visible).to(q.dtype) * torch.finfo(q.dtype).min if is_bias else visible
    attend, controller = override(layout)
    out = attend(q, k, v, heads=2, mask=mask[None, None], skip_reshape=True, skip_output_reshape=True)
    assert_accurate(out, q, k[:, :, visible], v[:, :, visible])
    assert controller.report().calls[0].dense_reason is None


@pytest.mark.parametrize(
    "mask",
    [
        torch.zeros(1, 1, TOKENS).index_fill(2, torch.tensor(5), -1),
        (torch.arange(TOKENS) != 100)[None, None],
        torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(),
        torch.arange(TOKENS) >= torch.tensor([[[3]], [[5]]]),
    ],
    ids=["a bias", "a key of the video", "by query", "by sample"],
)
def test_any_other_mask_goes_to_comfyui_and_is_reported(mask):
    attend, controller = override(PROMPT_FIRST)
    name, _, options = attend(*tensors(), 2, mask=mask, skip_reshape=True)
    assert (name, controller.report().calls[0].dense_reason) == ("stock", "mask")
    assert options["mask"] is mask


@pytest.mark.parametrize(("queries", "keys"), [(TOKENS, PROMPT), (PROMPT, PROMPT), (640, 640)])
def test_other_attention_goes_unchanged_to_the_earlier_override(queries, keys):
    attend, controller = override(PROMPT_FIRST, optimized_attention_override=lambda *args, **kwargs: (args, kwargs))
    q, k = torch.empty(1, queries, 64), torch.empty(1, keys, 64)
    args, kwargs = attend(q, k, k, heads=2, unknown=7)
    assert list(map(id, args)) == list(map(id, (stock, q, k, k)))
    assert (kwargs["heads"], kwargs["unknown"], controller.report().calls) == (2, 7, ())


def test_hunyuans_single_blocks_count_on_from_its_double_blocks():
    attend, controller = override(PROMPT_FIRST._replace(double_blocks=20), block_index=3, block_type="single")
    attend(*tensors(), 2, skip_reshape=True)
    assert controller.report().calls[0].layer == 23


@pytest.mark.parametrize("shift", [1, 5, 8, 17])
def test_a_step_on_the_start_is_sparse_and_one_on_the_end_is_dense(shift):
    def sigma_at(percent):
        return shift * (1 - percent) / (1 + (shift - 1) * (1 - percent))

    sigmas = sigma_at(torch.arange(20) / 20).tolist()
    reasons = [StepRange.checked(0.2, 0.9).dense_reason(sigma, sigma_at) for sigma in sigmas]
    assert reasons == ["early step"] * 4 + [None] * 14 + ["late step"] * 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((0, 0.2, 1, 1), "density is 0.0"),
        ((0.2, 0.5, 0.5, 1), "start_percent is 0.5 and end_percent is 0.5"),
        ((0.2, 20, 100, 1), "end_percent <= 1"),
        ((0.2, 0, 1, -1), "dense_layers is -1"),
        ((0.2, 0, 1, 1, "fp8"), "precision is 'fp8'"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(ValueError, match=message):
        NODE().patch(None, *inputs)


def test_another_model_is_refused():
    with pytest.raises(TypeError, match="Identity, expected a video model of Wan or HunyuanVideo"):
        check_supported(torch.nn.Identity())


def test_the_workflow_samples_the_nodes_model_at_its_defaults():
    workflow = json.loads(WORKFLOW.read_text())
    nodes = {node["type"]: node for node in workflow["nodes"]}
    node, inputs = nodes["BlocksieveAttention"], NODE.INPUT_TYPES()["required"] | NODE.INPUT_TYPES()["optional"]
    assert [entry["name"] for entry in node["inputs"]] == ["model"]
    assert node["widgets_values"] == [options["default"] for _, options in list(inputs.values())[1:]]
    assert [node["id"], 0, nodes["KSampler"]["id"], 0, *NODE.RETURN_TYPES] in [link[1:] for link in workflow["links"]]


def test_without_the_package_the_folder_says_how_to_install_it():
    result = subprocess.run([sys.executable, "-IS", NODE_FOLDER / "__init__.py"], capture_output=True, text=True)
    assert f'"{sys.executable}" -m pip install' in result.stderr


@pytest.mark.parametrize(("parent", "status"), [("custom_nodes", 0), ("src", 2)])
def test_install_py_prepares_a_clone_and_keeps_an_installed_package(tmp_path, parent, status):
    clone, installed = tmp_path / parent / "blocksieve", tmp_path / "site" / "blocksieve-1.dist-info"
    shutil.copytree(NODE_FOLDER, clone / "comfyui")
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: blocksieve\n")
    command = [sys.executable, "-S", shutil.copy(ROOT / "install.py", clone)]
    assert subprocess.run(command, env={"PYTHONPATH": str(installed.parent)}, capture_output=True).returncode == status
    made = [(clone / path).exists() for path in ("__init__.py", WORKFLOW.relative_to(NODE_FOLDER))]
    assert made == [status == 0] * 2
