"""Chooses the device and the dtype that inputs run in, and puts them there."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve._abi import gpu, header
from blocksieve._abi.errors import UnsupportedError
from blocksieve._backends.native import support
from blocksieve.arrays.numpy_kind import numpy_dtype
from blocksieve.cli.common.devices import Cpu, Device, Gpu, rehearse
from blocksieve.cli.run.inputs import Inputs


@dataclass(frozen=True)
class Placement:
    device: Device
    dtype: str
    backend: str
    notes: list[str]  # for the report: why not the GPU, and any cast
    precision: str = "full"

    def in_8_bits(self, dim: int) -> Placement:
        """If the device has a kernel for that; or else with a note."""
        device = gpu.DEVICE if isinstance(self.device, Gpu) else header.CPU
        if refusal := support.refusal(header.DTYPES[self.dtype], device, dim, self.backend, eight_bit=True):
            return replace(self, notes=[*self.notes, f"Ran in full precision: in 8 bits, {refusal}."])
        return replace(self, precision="8bit")

    def cast(self, inputs: Inputs) -> list[NDArray[Any]]:
        """q, k and v in this dtype, still on the host."""
        arrays = []
        for name, values in zip("qkv", (inputs.q, inputs.k, inputs.v)):
            with np.errstate(over="ignore"):
                arrays.append(values.astype(numpy_dtype(self.dtype), copy=False))
            if arrays[-1] is not values and not np.isfinite(arrays[-1]).all():
                raise ValueError(f"{name} reaches {np.abs(values).max():.3g}, which is too large for {self.dtype}")
        return arrays


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=lambda text: "gpu" if text.lower() == "cuda" else text.lower(),
        choices=("auto", "cpu", "gpu"),
        default="auto",
        help="default: auto, the GPU if there is one that can run the problem",
    )


def choose(inputs: Inputs, wanted: str, block: tuple[int, int], video: bool = False) -> Placement:
    """`wanted` is the value of --device. With `video`, the device must run video_attention."""
    if wanted == "cpu":
        return _on(Cpu(), inputs, block, video, [])
    try:
        return _on(Gpu(), inputs, block, video, [])
    except UnsupportedError as error:
        if wanted == "gpu":
            raise ValueError(f"cannot run on a GPU: {error}") from error
        return _on(Cpu(), inputs, block, video, [f"Ran on the CPU: {error}."])


def _on(device: Device, inputs: Inputs, block: tuple[int, int], video: bool, notes: list[str]) -> Placement:
    dtype = saved = inputs.q.dtype.name
    if saved in ("float32", "float64"):
        dtype, where = ("bfloat16", "GPU") if isinstance(device, Gpu) else ("float32", "CPU")
        if dtype != saved:
            notes = [*notes, f"The input was cast from {saved} to {dtype} for the {where}."]
    return Placement(device, dtype, rehearse(device, dtype, inputs.q.shape[3], block, video), notes)
