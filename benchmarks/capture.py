"""Write q, k and v of a trained model on real clips, as files for `blocksieve run`.

V-JEPA 2 is a video model with 3D rotary positions, and sees the whole clip. DINOv2 is an image model, and sees each
frame alone. One layer's q, k and v for all patches of all frames make one sequence, on a grid of (frames, rows,
columns). These are real activations with real structure in space and time, but not a diffusion model's.
Needs `pip install '.[capture]'` in the clone.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import cv2
import numpy as np
import safetensors.torch
import torch
import transformers
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from blocksieve.cli.common import outputs, terminal

# ImageNet's, which both models were trained with.
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# By the type of the model.
DEFAULTS = {
    "dinov2": {"layers": [1, 6, 11], "frames": 21, "step": 4, "size": [420, 728]},
    "vjepa2": {"layers": [1, 4, 8, 12, 17], "frames": 64, "step": 2, "size": [256, 256]},
}


def make_parser() -> terminal.Parser:
    parser = terminal.Parser(prog="capture.py", description=__doc__)
    add = parser.add_argument
    add("clips", nargs="+", type=Path, metavar="CLIP", help="a video file")
    add("--out", type=Path, required=True, metavar="FOLDER", help="gets a CLIP-layerN.safetensors for each pair")
    add(
        "--model",
        default="facebook/dinov2-small",
        help="or facebook/vjepa2-vitl-fpc64-256, another of their kinds, or a folder",
    )

    def defaults(name: str) -> str:
        return "default: " + ", ".join(f"{values[name]} for {kind}" for kind, values in DEFAULTS.items())

    add("--layers", nargs="+", type=int, metavar="N", help=f"counted from 0 ({defaults('layers')})")
    add("--frames", type=int, help=defaults("frames"))
    add("--step", type=int, help=f"take every STEP-th frame ({defaults('step')})")
    add("--size", nargs=2, type=int, metavar=("HEIGHT", "WIDTH"), help=defaults("size"))
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if torch can use it")
    return parser


def execute(options: argparse.Namespace) -> int:
    config = transformers.AutoConfig.from_pretrained(options.model)
    if config.model_type not in DEFAULTS:
        raise ValueError(f"--model is of the type {config.model_type}, expected {' or '.join(DEFAULTS)}")
    vars(options).update(
        {name: value for name, value in DEFAULTS[config.model_type].items() if getattr(options, name) is None}
    )
    if min(options.frames, options.step, *options.size) < 1:
        raise ValueError("--frames, --step and --size must be at least 1")
    if len({clip.stem for clip in options.clips}) < len(options.clips):
        raise ValueError("two clips have the same name, and so would their captures")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch cannot use a GPU here")
    clips = {clip: read_frames(clip, options.frames, options.step, *options.size) for clip in options.clips}
    patch, depth, tubelet = config.patch_size, config.num_hidden_layers, getattr(config, "tubelet_size", 1)
    if options.frames % tubelet:
        raise ValueError(f"--frames is {options.frames}, expected a multiple of the {tubelet} frames in a patch")
    if config.model_type == "vjepa2" and options.size != [config.crop_size] * 2:
        raise ValueError(
            f"--size is {options.size}, expected the square of {config.crop_size} that gives the model's positions"
        )
    if any(side % patch for side in options.size):
        raise ValueError(f"--size is {options.size}, expected multiples of the model's patch size, {patch}")
    if not all(0 <= layer < depth for layer in options.layers):
        raise ValueError(f"--layers is {options.layers}, expected values from 0 to {depth - 1}")
    model = load_model(options.model, options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    del model.encoder.layer[max(options.layers) + 1 :]
    grid = [options.frames // tubelet, options.size[0] // patch, options.size[1] // patch]
    options.out.mkdir(parents=True, exist_ok=True)
    for clip, frames in clips.items():
        terminal.progress(f"running the model on {clip.name}")
        for layer, tensors in capture(model, frames, options.layers, getattr(torch, options.dtype)).items():
            description = (
                f"layer {layer} of {Path(options.model).name} on {len(frames)} frames of {clip.name}: "
                "real activations, but not a diffusion model's"
            )
            metadata = {"grid": str(grid), "description": description, "frame_step": str(options.step)}
            path = options.out / f"{clip.stem}-layer{layer}.safetensors"
            with outputs.replacing(path) as file:
                file.write(safetensors.torch.save(tensors, metadata))
            print(path)
    return 0


def read_frames(clip: Path, count: int, step: int, height: int, width: int) -> NDArray[np.uint8]:
    """RGB [count, height, width, 3]."""
    if not clip.is_file():
        raise ValueError(f"cannot read {clip}: there is no such file")
    video = cv2.VideoCapture(str(clip.resolve()))
    needed, frames = (count - 1) * step + 1, []
    try:
        for index in range(needed):
            found, frame = video.read()
            if not found and index == 0:
                raise ValueError(f"cannot read {clip}: it is not a video that OpenCV can decode")
            if not found:
                raise ValueError(f"{clip} has {index} frames, expected {needed}; lower --frames or --step")
            if index % step == 0:
                frames.append(cv2.cvtColor(fit(frame, height, width), cv2.COLOR_BGR2RGB))
    finally:
        video.release()
    return np.stack(frames).astype(np.uint8, copy=False)


def fit(frame: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """The largest middle part of the right proportions, resized."""
    zoom = max(height / frame.shape[0], width / frame.shape[1])
    rows, columns = max(1, round(height / zoom)), max(1, round(width / zoom))
    top, left = (frame.shape[0] - rows) // 2, (frame.shape[1] - columns) // 2
    middle = frame[top : top + rows, left : left + columns]
    return cv2.resize(middle, (width, height), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)


def load_model(name: str, device: str) -> Any:
    model: Any = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa", use_safetensors=True)
    return model.to(device, torch.float32).eval()


class AttentionTap(TorchFunctionMode):
    """Notes q, k and v of each attention call. Unlike module names, that call stays the same between releases."""

    def __init__(self) -> None:
        self.calls: list[Sequence[torch.Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.calls.append(args[:3])
        return func(*args, **(kwargs or {}))


def capture(
    model: Any, frames: NDArray[np.uint8], layers: Sequence[int], dtype: torch.dtype
) -> dict[int, dict[str, torch.Tensor]]:
    """For each layer, q, k and v as [1, heads, frames x patches, dim], with no class token."""
    is_video = model.config.model_type == "vjepa2"
    patches = frames.shape[1] * frames.shape[2] // model.config.patch_size**2
    mean, deviation = torch.tensor([MEAN, DEVIATION], device=model.device)
    pixels = ((torch.from_numpy(frames).to(model.device) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    parts: dict[int, list[torch.Tensor]] = {layer: [] for layer in layers}
    for seen in [pixels] if is_video else pixels:
        with torch.no_grad(), AttentionTap() as tap:
            model(seen[None], **({"skip_predictor": True} if is_video else {}))
        for layer, found in parts.items():
            found.append(torch.stack(list(tap.calls[layer]))[..., 0 if is_video else -patches :, :].to(dtype))
    return {
        layer: {name: values.to("cpu", copy=True) for name, values in zip("qkv", torch.cat(found, dim=-2))}
        for layer, found in parts.items()
    }


def main(arguments: Sequence[str] | None = None) -> int:
    return terminal.execute(make_parser(), execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
