"""Tensors by name in .safetensors and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Callable

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from blocksieve.arrays.numpy_kind import numpy_dtype

SUFFIXES = ".safetensors", ".npz"

_PICKLED = "it is a pickle (as from torch.save), which could run code; save the tensors as .safetensors or .npz"
# zipfile takes a damaged version or compression field for a feature that it has not implemented.
_DAMAGE = safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError
_SAFETENSORS_HEADER_AT = 8
_SAFETENSORS_FLOATS = "BF16", "F16", "F32", "F64"
_SAFETENSORS_INTEGERS = "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"


@dataclass(frozen=True)
class TensorFile:
    """A tensor is read only when asked for, so the others may be of any size and type."""

    names: list[str]
    read: Callable[[str], NDArray[Any]]
    metadata: Mapping[str, str]


@contextmanager
def reading(path: Path) -> Iterator[TensorFile]:
    """Knows the format by the content. A ValueError from here or from the block is given the file's name."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Both formats are read out of order.
            raise ValueError("it is a pipe, a device or a folder, not a regular file")
        with path.open("rb") as file:
            start = file.read(_SAFETENSORS_HEADER_AT + 1)
        with _opener(start)(path) as tensors:
            yield tensors
    except _DAMAGE as error:
        raise ValueError(f"cannot read {path}: it is truncated or damaged ({error})") from error
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def write(file: BinaryIO, suffix: str, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> None:
    """An .npz file gets no metadata, and float32 in place of bfloat16, for which it has no name."""
    if suffix.lower() == ".npz":
        arrays: dict[str, Any] = {
            name: values.astype(np.float32) if values.dtype.name == "bfloat16" else values
            for name, values in tensors.items()
        }
        np.savez(file, **arrays)
    else:
        arrays = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
        file.write(safetensors.numpy.save(arrays, dict(metadata)))


def _opener(start: bytes) -> Callable[[Path], Any]:
    # First, because the length that a safetensors file starts with can look like any other signature.
    if start[_SAFETENSORS_HEADER_AT:] == b"{":
        return _open_safetensors
    if start.startswith(b"PK"):
        return _open_npz
    if start.startswith(b"\x80") and len(start) > _SAFETENSORS_HEADER_AT:
        raise ValueError(_PICKLED)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it is an .npy file of one array; save all three with numpy.savez(file, q=q, k=k, v=v)")
    if len(start) <= _SAFETENSORS_HEADER_AT:
        raise ValueError("it is truncated" if start else "it is empty")
    raise ValueError("it is neither a .safetensors nor an .npz file")


@contextmanager
def _open_safetensors(path: Path) -> Iterator[TensorFile]:
    with safetensors.safe_open(path, framework="numpy") as file:

        def read(name: str) -> NDArray[Any]:
            if (dtype := file.get_slice(name).get_dtype()) not in _SAFETENSORS_FLOATS + _SAFETENSORS_INTEGERS:
                raise ValueError(f"{name} has dtype {dtype}, expected one of {', '.join(_SAFETENSORS_FLOATS)}")
            if dtype == "BF16":
                numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name, which ml_dtypes registers.
            return np.asarray(file.get_tensor(name))

        yield TensorFile(list(file.keys()), read, file.metadata() or {})


@contextmanager
def _open_npz(path: Path) -> Iterator[TensorFile]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if any(name.endswith("data.pkl") for name in archive.files):
            raise ValueError(_PICKLED)

        def read(name: str) -> NDArray[Any]:
            try:
                values = np.asarray(archive[name])
            except (*_DAMAGE, MemoryError):
                raise
            except Exception as error:  # NumPy parses the header as Python, and passes on whatever that raises.
                cause = "it holds pickled objects" if "allow_pickle" in str(error) else error
                raise ValueError(f"{name} is not a readable array: {cause}") from error
            # NumPy saves ml_dtypes' bfloat16, its only type of that size, as two bytes of no type.
            return values.view(numpy_dtype("bfloat16")) if values.dtype == np.dtype("V2") else values

        yield TensorFile(archive.files, read, {})
