"""A bare array on a GPU, so that the command line needs neither torch nor CuPy."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from blocksieve._abi import library


class GpuArray:
    """Contiguous and uninitialised. It is allocated and freed in the order of the default stream, with no wait."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, device: int = 1) -> None:
        self.shape = tuple(shape)
        self.ndim = len(self.shape)
        self.dtype = np.dtype(dtype)
        self.device = device
        self.strides = tuple(self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))
        self.nbytes = self.dtype.itemsize * math.prod(self.shape)
        address = ctypes.c_void_p()
        library.check(library.lib.blocksieve_cuda_allocate(device, self.nbytes, address))
        self.address = address.value or 0
        weakref.finalize(self, library.lib.blocksieve_cuda_free, device, self.address)

    @classmethod
    def from_numpy(cls, values: NDArray[Any], device: int = 1) -> GpuArray:
        values = np.ascontiguousarray(values)
        array = cls(values.shape, values.dtype, device)
        library.check(library.lib.blocksieve_cuda_copy(device, array.address, values.ctypes.data, array.nbytes))
        return array

    def to_numpy(self) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        library.check(library.lib.blocksieve_cuda_copy(self.device, values.ctypes.data, self.address, self.nbytes))
        return values
