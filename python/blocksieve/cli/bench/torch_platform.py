"""The benchmark on torch tensors, beside other libraries' kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any, Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from blocksieve import Dropout
from blocksieve._backends.torch.attention import dropout as pattern
from blocksieve.arrays import Array
from blocksieve.arrays.numpy_kind import numpy_dtype
from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.bench.peer_calls import peer_call
from blocksieve.cli.bench.platform import DeviceMask, Platform, UnavailableError
from blocksieve.cli.bench.sol_attn import SolAttn
from blocksieve.cli.common.devices import Device, Gpu
from blocksieve.cli.common.reference import Factors
from blocksieve.cli.common.timing import Contender

_FORCED_BACKENDS = {
    Kernel.CUDNN: SDPBackend.CUDNN_ATTENTION,
    Kernel.FLASH2: SDPBackend.FLASH_ATTENTION,
    Kernel.EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}
# The package and the module of each peer that does not come with torch.
_PACKAGES = {Kernel.FLASH4: ("flash-attn-4", "flash_attn.cute"), Kernel.SOL_ATTN: ("comfy-kitchen", "comfy_kitchen")}


class TorchDevice(Device):
    """The same device as `plain`, holding torch tensors. Both work on the default stream."""

    def __init__(self, plain: Device) -> None:
        self._plain = plain
        self.on_gpu = isinstance(plain, Gpu)
        self._where = torch.device("cuda:0" if self.on_gpu else "cpu")

    def upload(self, values: NDArray[Any]) -> Array:
        # As bytes, since torch does not know NumPy's bfloat16.
        raw = torch.from_numpy(np.ascontiguousarray(values).view(np.uint8))
        return raw.view(getattr(torch, values.dtype.name)).to(self._where)

    def download(self, array: Array) -> NDArray[Any]:
        if array.dtype is torch.bfloat16:
            return np.asarray(array.view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16")))
        return np.asarray(array.numpy(force=True))

    def download_head(self, array: Array, head: int) -> NDArray[Any]:
        return self.download(array[0, head])

    def normal(self, shape: tuple[int, ...], dtype: str, seed: int) -> Array:
        generator = torch.Generator(self._where).manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype), device=self._where)

    def seconds(self, work: Callable[[], object]) -> float:
        return self._plain.seconds(work)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def describe(self) -> dict[str, Any]:
        description = self._plain.describe()
        description["versions"]["torch"] = str(torch.__version__)
        if self.on_gpu:
            description["versions"]["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
        else:
            description["threads"] = torch.get_num_threads()  # Blocksieve follows it on torch tensors
        return description


class TorchPlatform(Platform):
    def __init__(self, plain: Device) -> None:
        device = TorchDevice(plain)
        super().__init__(device)
        self.dense_kernel = Kernel.CUDNN if device.on_gpu else Kernel.TORCH

    @staticmethod
    def can_use(device: Device) -> bool:
        return not isinstance(device, Gpu) or torch.cuda.is_available()

    def peer(self, kernel: Kernel, inputs: Sequence[Array], causal: bool = False, mask: DeviceMask = None) -> Contender:
        with self._trying(kernel):
            contender = Contender(peer_call(kernel, inputs, causal, mask), self.device.seconds)
            if kernel in _FORCED_BACKENDS:
                contender = replace(contender, setting=partial(sdpa_kernel, _FORCED_BACKENDS[kernel]))
            contender.result()
        return contender

    def sol_attn(
        self, inputs: Sequence[Array], density: float, prefix_tokens: int
    ) -> tuple[Contender, NDArray[np.bool_]]:
        with self._trying(Kernel.SOL_ATTN):
            call = SolAttn(inputs, density, prefix_tokens)
            call()
            return Contender(call, self.device.seconds), self.device.download(call.kept_blocks())

    @contextmanager
    def _trying(self, kernel: Kernel) -> Iterator[None]:
        """Around a peer's first call."""
        package, module = _PACKAGES.get(kernel, (None, None))
        try:
            yield
        except UnavailableError:
            raise
        except Exception as error:  # a peer's compiler can fail in any way, and the other figures are still wanted
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise UnavailableError(f"{package} is not installed") from error
            reason = str(error).strip().partition("\n")[0]
            raise UnavailableError(f"{type(error).__name__}: {reason}") from error
        if package:
            with suppress(metadata.PackageNotFoundError):  # a checkout on the path
                self.peer_versions[package] = metadata.version(package)

    def backward(self, out: Array, inputs: Sequence[Array], d_out: Array) -> Contender:
        return Contender(partial(torch.autograd.grad, out, inputs, d_out, retain_graph=True), self.device.seconds)

    def both_passes(self, forward: Contender, inputs: Sequence[Array], d_out: Array) -> Contender:
        return replace(forward, call=lambda: torch.autograd.grad(forward.call(), inputs, d_out))

    def dropout_factors(self, dropout: Dropout, rows: NDArray[np.int64], keys: int) -> Factors:
        def factors(head: int) -> NDArray[np.float64]:
            salts = (salt[:, head:] for salt in pattern.salts(torch.tensor([dropout.seed]), 1, head + 1))
            tokens = torch.from_numpy(rows).int(), torch.arange(keys, dtype=torch.int32)
            query_codes, key_codes = map(pattern.codes, salts, tokens)
            kept = pattern.keeps(query_codes, key_codes, dropout.probability)[0].numpy()
            return np.asarray(kept / (1 - dropout.probability))

        return factors

    def extra_bytes(self, call: Callable[[], Array]) -> int:
        # The library itself never allocates. Requested bytes leave out the allocator's rounding.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes)
