"""LPIPS: the distance between two frames in AlexNet's features."""

from __future__ import annotations

import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Callable

import lpips  # type: ignore[import-untyped]
import torch

from blocksieve.cli.compare.videos import Frame


def load() -> Callable[[Frame, Frame], float]:
    """It runs on the CPU, so that it takes no memory from a model on the GPU."""
    try:
        # torchvision announces a download on stdout, and warns of the way in which lpips calls it.
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            network = lpips.LPIPS(net="alex", pretrained=False, verbose=False)
    except Exception as error:  # A failed download, or a damaged file, comes as any of a dozen types.
        folder, cause = torch.hub.get_dir(), str(error).partition("\n")[0]
        raise ValueError(f"LPIPS could not load AlexNet, which torchvision keeps in {folder} ({cause})") from error
    # lpips cannot load its own linear layers on newer releases of torch, whose safe loader refuses so old a format.
    # The file is part of that package, and is trusted as its code is.
    linear_layers = torch.load(Path(lpips.__file__).parent / "weights" / "v0.1" / "alex.pth", "cpu", weights_only=False)
    network.load_state_dict(linear_layers, strict=False)

    @torch.no_grad()
    def distance(a: Frame, b: Frame) -> float:
        return float(network(*(torch.from_numpy(frame.copy()).permute(2, 0, 1)[None] / 127.5 - 1 for frame in (a, b))))

    return distance
