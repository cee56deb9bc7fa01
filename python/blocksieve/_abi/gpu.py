"""The first GPU, for the command line: what it is, and how long work takes on it."""

from __future__ import annotations

import ctypes
from typing import Callable

from blocksieve._abi import header, library

DEVICE = 1


def describe() -> header.DeviceInfo:
    """Raises UnsupportedError, with the reason, where there is no usable GPU."""
    info = header.DeviceInfo(size=ctypes.sizeof(header.DeviceInfo))
    library.check(library.lib.blocksieve_cuda_describe(DEVICE, info))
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
    status = library.lib.blocksieve_cuda_time(DEVICE, header.WORK(run), None, elapsed)
    if failures:
        raise failures[0]
    library.check(status)
    return elapsed.value
