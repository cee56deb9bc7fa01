"""What a benchmark can use on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, Optional

import numpy as np
from numpy.typing import NDArray

from blocksieve import Dropout
from blocksieve.arrays import Array
from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.common.devices import Device
from blocksieve.cli.common.reference import Factors
from blocksieve.cli.common.timing import Contender

# bool [1, heads, q_blocks, kv_blocks] on the device and the block's size, if there is a mask.
DeviceMask = Optional[tuple[Array, tuple[int, int]]]


class UnavailableError(Exception):
    """A peer or a measurement that cannot be had here."""


class Platform:
    """Blocksieve alone. torch_platform.TorchPlatform adds the peers."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.dense_kernel = Kernel.OURS
        self.peer_versions: dict[str, str] = {}  # of the packages whose kernels have run

    def peer(self, kernel: Kernel, inputs: Sequence[Array], causal: bool = False, mask: DeviceMask = None) -> Contender:
        """Another library's attention. FlexAttention needs a mask, and FlashAttention-4 may have one."""
        raise UnavailableError("needs torch")

    def sol_attn(
        self, inputs: Sequence[Array], density: float, prefix_tokens: int
    ) -> tuple[Contender, NDArray[np.bool_]]:
        """comfy-kitchen's call, and the blocks that it keeps. The prefix comes on top of the density."""
        raise UnavailableError("needs torch")

    def backward(self, out: Array, inputs: Sequence[Array], d_out: Array) -> Contender:
        """The backward call of what made `out` from `inputs`, which require gradients."""
        raise UnavailableError("needs torch")

    def both_passes(self, forward: Contender, inputs: Sequence[Array], d_out: Array) -> Contender:
        """Likewise, with the forward call."""
        raise UnavailableError("needs torch")

    def dropout_factors(self, dropout: Dropout, rows: NDArray[np.int64], keys: int) -> Factors:
        """Of the first sequence. The seed is an integer."""
        raise UnavailableError("needs torch")

    def extra_bytes(self, call: Callable[[], Array]) -> int:
        """The most device memory that `call` holds at once, beyond its result."""
        raise UnavailableError("needs torch")
