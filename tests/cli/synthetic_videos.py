"""Videos for the tests of `compare`, and weights that let LPIPS run with no download."""

from __future__ import annotations

from pathlib import Path

import av
import numpy as np


def clip(frames=5, width=48, height=32, noise=0, seed=0):
    """Coloured waves that drift: uint8 [frames, rows, columns, RGB]."""
    t, y, x, colour = np.ogrid[:frames, :height, :width, :3]
    waves = 128 + 90 * np.sin(x / (3 + colour) + t) * np.cos(y / (6 - colour))
    return (waves + noise * np.random.default_rng(seed).standard_normal(waves.shape)).clip(0, 255).astype(np.uint8)


def save(name, frames, codec="ffv1", pixel_format="bgr0", rotation=0, title=None):
    """Without loss, by default."""
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file, av.open(file, "w") as container:
        stream = container.add_stream(codec, rate=16)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames[0].shape[:2], pixel_format
        if title:
            container.metadata["title"] = title
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return str(path)


def save_random_alexnet(torch_home):
    """Where torchvision looks before it downloads. LPIPS reads no classifier, so that is saved as one repeated zero."""
    import torch
    import torchvision

    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in torchvision.models.alexnet().state_dict().items()}
    random = torch.Generator().manual_seed(0)
    weights = {
        name: 0.05 * torch.randn(shape, generator=random) if "features" in name else torch.zeros(()).expand(shape)
        for name, shape in shapes.items()
    }
    path = Path(torch_home, "hub", "checkpoints", Path(torchvision.models.AlexNet_Weights.DEFAULT.url).name)
    path.parent.mkdir(parents=True)
    torch.save(weights, path)
    return path
