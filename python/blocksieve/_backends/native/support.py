"""What this build can run on this machine."""

from __future__ import annotations

import ctypes
import functools

from blocksieve._abi import header, library
from blocksieve._abi.errors import UnsupportedError
from blocksieve._abi.header import ABSENT
from blocksieve._types.shapes import Q_AXES
from blocksieve.arrays import Array, Kind, describe, kind_of


def refusal(
    dtype: int, device: int, dim: int, backend: str | None = None, eight_bit: bool = False
) -> UnsupportedError | None:
    """Why this back end, or every one, cannot attend on such tensors. None if it can."""
    no_tokens = header.TENSOR.pack(0, dtype, device, 1, 1, 0, dim, 0, 0, 0, 1)
    name = 0 if backend is None else ctypes.addressof(library.BACKENDS[backend])
    args = header.ATTENTION_ARGS.pack(
        header.ATTENTION_ARGS.size,
        *[no_tokens] * 4,
        *[ABSENT] * 3,
        0.0,
        0,
        0,
        name,
        *[ABSENT] * 5,
        0,
        eight_bit,
        ABSENT,
    )
    try:
        library.check(library.lib.blocksieve_attention_query(args, None, None))
    except UnsupportedError as error:
        return error.with_traceback(None)
    return None


def backends(q: Array) -> list[str]:
    """The library's own that take q's device, dtype and head size, best first."""
    _, dtype, device, *sizes = header.TENSOR.unpack(describe(q, "q", Q_AXES))
    return [name for name in library.BACKENDS if refusal(dtype, device, sizes[3], name) is None]


def lacks_kernels(kind: Kind, array: Array) -> bool:
    """Whether this is a torch tensor on a device where no native code runs."""
    if kind.needs_torch(array):
        return True
    return getattr(array, "is_cuda", False) and not _has_kernels(array.get_device() + 1)


def need_kernels(array: Array, name: str) -> Kind:
    """For all but attention: only there does the library itself ask whether the GPU can run its kernels."""
    kind = kind_of(array, name)
    if lacks_kernels(kind, array):
        raise UnsupportedError(f"{name} is on {array.device}, for which this build has no native code")
    return kind


@functools.cache
def _has_kernels(device: int) -> bool:
    return refusal(header.DTYPES["float16"], device, 64) is None
