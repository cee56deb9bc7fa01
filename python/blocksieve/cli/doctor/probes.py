"""What may crash: asking the driver, importing torch, and the self-test. Each public function is run in isolation."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any, Callable, TypedDict

import numpy as np
from numpy.typing import NDArray

import blocksieve
from blocksieve import _dispatch
from blocksieve._abi import header, library
from blocksieve._backends.native import support
from blocksieve._types.options import Options
from blocksieve.arrays import Array
from blocksieve.arrays.gpu_array import GpuArray
from blocksieve.cli.common import driver
from blocksieve.cli.common.devices import Cpu
from blocksieve.cli.common.reference import GradientReference, Reference
from blocksieve.cli.common.workloads import Workload

HEAD_SIZE = 128
_HEADS = 2
# Each ends in a part of a block, and the keys are enough for the backward kernel that long sequences get.
_QUERIES, _KEYS = 300, 2100
_BLOCK = 128, 64


class SelfTest(TypedDict):
    device: str
    arrays: str  # "numpy", which on a GPU are copied there and back, or "torch"
    backend: str | None
    relative_error: float | None
    failure: str | None


class Torch(TypedDict):
    version: str | None
    error: str | None  # of importing it
    cuda: str | None
    rocm: str | None
    architectures: list[str]
    devices: dict[str, str]  # the name of each, besides the CPU


def broken_torch(error: str) -> Torch:
    return Torch(version=None, error=error, cuda=None, rocm=None, architectures=[], devices={})


def failed(device: str, arrays: str, backend: str | None, failure: str) -> SelfTest:
    return SelfTest(device=device, arrays=arrays, backend=backend, relative_error=None, failure=failure)


def nvidia() -> Iterator[Any]:
    """The driver; and then why this build can use no GPU, or None."""
    yield driver.describe()
    try:
        library.check(library.lib.blocksieve_cuda_device_count(ctypes.c_int32()))
        yield None
    except (ValueError, RuntimeError) as error:
        yield str(error)


def native(number: int) -> Iterator[Any]:
    """On a device of the C ABI: each back end's objection, and then a self-test of each that has none."""
    on_cpu = number == header.CPU
    device = "cpu" if on_cpu else f"cuda:{number - 1}"
    dtype = "bfloat16"  # which on a CPU takes its newest instructions
    refusals = {name: support.refusal(header.DTYPES[dtype], number, HEAD_SIZE, name) for name in library.BACKENDS}
    objections = {
        name: "" if error is None else error.objections.get(name, str(error)) for name, error in refusals.items()
    }
    yield objections
    for backend, objection in objections.items():
        if "this build" in objection:  # The GPU is one that Blocksieve serves, so the install is at fault.
            yield failed(device, "numpy", backend, objection)
        if objection:
            continue
        if on_cpu:
            yield _self_test(device, "numpy", backend, dtype, np.asarray, np.asarray)
        else:
            yield _self_test(
                device, "numpy", backend, dtype, lambda values: GpuArray.from_numpy(values, number), GpuArray.to_numpy
            )


def with_torch() -> Iterator[Any]:
    """What torch is, and then a self-test on each of its devices."""
    try:
        found = _describe_torch()
    except Exception as error:
        yield broken_torch(_error_text(error))
        return
    yield found
    for device in "cpu", *found["devices"]:
        yield _torch_self_test(device)


def _error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _describe_torch() -> Torch:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(count)}
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    return Torch(
        version=str(torch.__version__),
        error=None,
        cuda=torch.version.cuda,
        rocm=torch.version.hip,
        architectures=torch.cuda.get_arch_list(),
        devices=devices,
    )


def _torch_self_test(device: str) -> SelfTest:
    import torch

    def download(tensor: Array) -> NDArray[Any]:
        # The product runs one of torch's own kernels, which neither a transfer nor a native back end does.
        return np.asarray(tensor.mul(1).cpu().numpy())

    # Every GPU has float16, and not every one bfloat16.
    dtype = "float32" if device == "cpu" else "float16"
    return _self_test(device, "torch", None, dtype, lambda values: torch.from_numpy(values).to(device), download)


def _self_test(
    device: str,
    arrays: str,
    backend: str | None,
    dtype: str,
    upload: Callable[[NDArray[Any]], Array],
    download: Callable[[Array], NDArray[Any]],
) -> SelfTest:
    """Dense attention and its gradients, a given mask and a selected one, on synthetic input, against float64."""
    shapes = [(1, _HEADS, tokens, HEAD_SIZE) for tokens in (_QUERIES, _KEYS, _KEYS)]
    values = [Cpu().normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    reference = Reference(Cpu(), *values)
    of_gradients = GradientReference(
        reference, Workload("self-test", _HEADS, _HEADS, _QUERIES, _KEYS, HEAD_SIZE, dtype)
    )
    checkerboard = np.indices((1, _HEADS, -(-_QUERIES // _BLOCK[0]), -(-_KEYS // _BLOCK[1]))).sum(0) % 2 == 0
    ran = backend
    try:
        q, k, v = map(upload, values)
        ran = backend or blocksieve.backends(q)[0]
        out, lse = blocksieve.attention(q, k, v, return_lse=True, backend=backend)
        errors = [reference.check(download(out))]
        gradients = _dispatch.attention_backward(
            q, k, v, out, lse, upload(of_gradients.d_out), None, Options(backend=backend)
        )
        errors.append(of_gradients.check([download(gradient) for gradient in gradients]))
        given = blocksieve.BlockMask.from_dense(upload(checkerboard), _BLOCK)
        selected = blocksieve.select(q, k, density=0.5, block=_BLOCK)
        for mask, blocks in (given, checkerboard), (selected, download(selected.to_dense()).astype(bool)):
            out = download(blocksieve.attention(q, k, v, mask, backend=backend))
            errors.append(reference.check(out, (blocks, _BLOCK)))
    except Exception as error:
        return failed(device, arrays, ran, _error_text(error))
    return SelfTest(device=device, arrays=arrays, backend=ran, relative_error=max(errors), failure=None)
