"""The first GPU, for the command line: what it is, and how long work takes on it."""

from __future__ import annotations

import ctypes
from typing import Callable

from blocksieve._abi import library as _native

DEVICE = 1


def describe() -> _native.DeviceInfo:
    """Raises UnsupportedError, with the reason, where there is no usable GPU."""
    info = _native.DeviceInfo(size=ctypes.sizeof(_native.DeviceInfo))
    _native.check(_native.library.blocksieve_cuda_describe(DEVICE, info))
    return info


def seconds(work: Callable[[], object]) -> float:
    """The time between CUDA events around what `work` queues on the default stream. Waits for it."""
    failures: list[BaseException] = []

    def run(_: object) -> None:
        try:
            work()
        except BaseException as failure:  # ctypes would print it and carry on
            failures.append(failure)

    elapsed = ctypes.c_double()
    status = _native.library.blocksieve_cuda_time(DEVICE, _native.WORK(run), None, elapsed)
    if failures:
        raise failures[0]
    _native.check(status)
    return elapsed.value
