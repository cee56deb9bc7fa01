"""What a benchmark can use on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from blocksieve.arrays import Array
from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.common.devices import Device
from blocksieve.cli.common.timing import Contender


class UnavailableError(Exception):
    """A peer or a measurement that cannot be had here."""


class Platform:
    """Blocksieve alone. torch_platform.TorchPlatform adds the peers."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.dense_kernel = Kernel.OURS

    def peer(
        self, kernel: Kernel, inputs: Sequence[Array], causal: bool = False, blocks: Array | None = None
    ) -> Contender:
        """Another library's attention. `blocks`, of 128 x 128 and on the device, is for FlexAttention."""
        raise UnavailableError("needs torch")

    def backward(self, out: Array, inputs: Sequence[Array], d_out: Array) -> Contender:
        """The backward call of what made `out` from `inputs`, which require gradients."""
        raise UnavailableError("needs torch")

    def extra_bytes(self, call: Callable[[], Array]) -> int:
        """The most device memory that `call` holds at once, beyond its result."""
        raise UnavailableError("needs torch")
