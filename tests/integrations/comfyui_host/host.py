"""A real ComfyUI on the CPU, with the node in its custom_nodes, and its model classes built small."""

import asyncio
import importlib
import json
import shutil
import sys

import pytest
import torch

from support.checkout import ROOT
from support.hosts import checkout, noise, randomised

NODE_FOLDER = ROOT / "comfyui"
WORKFLOW = NODE_FOLDER / "example_workflows" / "wan_text_to_video.json"
LAYERS = 3
LATENTS = 3, 31, 40  # ComfyUI pads the odd side, which gives 3 x 16 x 20 tokens.
WAN = {"dim": 64, "ffn_dim": 32, "freq_dim": 16, "text_dim": 8, "num_heads": 2, "num_layers": LAYERS, "out_dim": 16}
HUNYUAN = {
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": [1, 2, 2],
    "vec_in_dim": 8,
    "context_in_dim": 8,
    "hidden_size": 64,
    "num_heads": 2,
    "axes_dim": [8, 12, 12],
    "mlp_ratio": 1,
    "theta": 256,
    "qkv_bias": True,
    "depth": 1,
    "depth_single_blocks": LAYERS - 1,
    "guidance_embed": True,
    "byt5": False,
    "meanflow": False,
    "use_cond_type_embedding": False,
    "vision_in_dim": None,
    "meanflow_sum": False,
}


def start(base):
    """Keeps ComfyUI's models, custom nodes and outputs under `base`, and returns its module `nodes`."""
    with checkout("BLOCKSIEVE_TEST_COMFYUI", "Comfy-Org/ComfyUI") as folder:
        sys.path.insert(0, str(folder))
        arguments = importlib.import_module("comfy.cli_args").args
        arguments.cpu, arguments.use_pytorch_cross_attention, arguments.base_directory = True, True, str(base)
        shutil.copytree(NODE_FOLDER, base / "custom_nodes" / "blocksieve")
        importlib.import_module("utils.install_util")  # before ComfyUI puts another `utils` on the path
        nodes = importlib.import_module("nodes")
    asyncio.run(nodes.init_extra_nodes(init_api_nodes=False))
    return nodes


def build(kind, **config):
    """As ComfyUI's loader does, once it has read the sizes from a checkpoint."""
    import comfy.ldm.hunyuan_video.model
    import comfy.model_patcher
    import comfy.supported_models

    if not hasattr(comfy.supported_models, kind):
        pytest.skip(f"this ComfyUI has no {kind}")
    if kind == "WAN22_S2V" and importlib.import_module("comfyui_version").__version__ == "0.3.64":
        pytest.skip("this ComfyUI's S2V ignores the attention override, so the node refuses it")
    config = {**WAN, **config}
    if kind.startswith("Hunyuan"):
        known = comfy.ldm.hunyuan_video.model.HunyuanVideoParams.__annotations__
        config = {name: value for name, value in {**HUNYUAN, **config}.items() if name in known}
    description = getattr(comfy.supported_models, kind)(config)
    description.set_inference_dtype(torch.float32, None)
    model = description.get_model({})
    randomised(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def sample(model, steps=2, sampler="euler", size=LATENTS, prompt_tokens=24, conditions=None, **options):
    import nodes

    prompts = noise(2, 1, prompt_tokens, 8)
    positive, negative = ([[prompt, {"pooled_output": noise(1, 8), **(conditions or {})}]] for prompt in prompts)
    latent = {"samples": torch.zeros(1, model.model.latent_format.latent_channels, *size)}
    # HunyuanVideo's guidance is distilled, and ComfyUI fails on its mask or reference in a batch of two.
    cfg = 1.0 if hasattr(model.model.diffusion_model, "double_blocks") else 2.0
    with torch.inference_mode():
        out = nodes.common_ksampler(model, 1, steps, cfg, sampler, "simple", positive, negative, latent, **options)
    return out[0]["samples"]


def workflow_as_prompt(node_classes):
    """What the editor sends to the server: each node's inputs by name."""
    workflow = json.loads(WORKFLOW.read_text())
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        inputs = {entry["name"]: sources[entry["link"]] for entry in node["inputs"]}
        values = iter(node["widgets_values"])
        declared = node_classes[node["type"]].INPUT_TYPES()
        for name, (_, *options) in {**declared["required"], **declared.get("optional", {})}.items():
            if name not in inputs and (value := next(values, None)) is not None:
                inputs[name] = value
                if options and options[0].get("control_after_generate"):
                    next(values)
        assert next(values, None) is None, f"{node['type']} has more values than inputs"
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt
