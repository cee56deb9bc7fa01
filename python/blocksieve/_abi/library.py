"""The binding of include/blocksieve.h.

Argument structs are packed with `struct`, which costs a tenth of filling a ctypes.Structure field by field.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from ctypes import POINTER, c_char_p, c_double, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

CPU = 0  # GPU number i is device i + 1
DTYPES = {"float32": 1, "float16": 2, "bfloat16": 3, "int32": 4, "int64": 5, "bool": 6}
MAX_TOKENS = 1 << 24
MAX_PACKED_TOKENS = 1 << 30
MAX_DIM = 256
BLOCK_UNIT = 64
WORD_BITS = 32

TENSOR = struct.Struct("Pii4q4q")
MASK = struct.Struct("Pii4q2q")
CONTEXT = struct.Struct("NPPNq")
WINDOW = struct.Struct("iiqq")
STREAMING = struct.Struct("iiqq" + f"{TENSOR.size}s" * 2 + "2q")
PACKING = struct.Struct(f"{TENSOR.size}s" * 2 + "qq")
DROPOUT = struct.Struct(f"dd{TENSOR.size}s")
ATTENTION_ARGS = struct.Struct(
    "N"
    + f"{TENSOR.size}s" * 6
    + f"{MASK.size}s"
    + "diiP"
    + f"{WINDOW.size}s{STREAMING.size}s{PACKING.size}s{DROPOUT.size}s{TENSOR.size}sii"
)
BACKWARD_ARGS = struct.Struct("NP" + f"{TENSOR.size}s" * 5 + "ii")
SELECT_ARGS = struct.Struct("N" + f"{TENSOR.size}s" * 3 + f"{MASK.size}s" + "diidiiiiqqq")
CHUNKED_ATTENTION_ARGS = struct.Struct(f"{ATTENTION_ARGS.format}{TENSOR.size}s")  # with chunk_lengths
BUDGET = struct.Struct(f"d{TENSOR.size}sii")
RANK_ARGS = struct.Struct(f"N{TENSOR.size}s{MASK.size}s{BUDGET.size}s")
VIDEO_ARGS = struct.Struct(
    "N"
    + f"{TENSOR.size}s" * 5
    + f"3qq{BUDGET.size}sdiiP"
    + f"{TENSOR.size}s" * 3
    + f"{MASK.size}siiPq"
    + f"{TENSOR.size}s" * 3
)
GATHER_ARGS = struct.Struct("N" + f"{TENSOR.size}s" * 2 + "q" + f"{TENSOR.size}s" * 5)
ABSENT = b""  # packs as zeros

WORK = ctypes.CFUNCTYPE(None, c_void_p)


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", ctypes.c_char * 256),
        ("capability", c_int32),
        ("multiprocessors", c_int32),
        ("runtime_version", c_int32),
        ("driver_version", c_int32),
    )


class KernelInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("backend", c_char_p),
        ("symbol", c_char_p),
        ("threads", c_int32),
        ("shared_bytes", c_int32),
    )


class UnsupportedError(ValueError):
    """The arguments are valid, but this build cannot run them on their device."""


_ERRORS: dict[int, type[Exception]] = {1: ValueError, 2: TypeError, 3: UnsupportedError, 4: MemoryError}

_TEXT_FUNCTIONS: dict[str, tuple[Any, ...]] = {"version": (), "last_error": (), "backend_name": (c_int32,)}
_STATUS_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "attention_query": (c_char_p, POINTER(c_char_p), POINTER(c_size_t)),
    "attention": (c_char_p, c_char_p),
    "backward_query": (c_char_p, POINTER(c_char_p), POINTER(c_size_t)),
    "backward": (c_char_p, c_char_p),
    "select_query": (c_char_p, POINTER(c_size_t)),
    "select": (c_char_p, c_char_p),
    "rank_query": (c_char_p, POINTER(c_size_t)),
    "rank": (c_char_p, c_char_p),
    "video_query": (c_char_p, POINTER(c_char_p), POINTER(c_size_t)),
    "video": (c_char_p, c_char_p),
    "gather": (c_char_p, c_char_p),
    "scatter": (c_char_p, c_char_p, c_char_p, c_char_p),
    "mask_from_dense": (c_char_p, c_char_p, c_char_p),
    "mask_to_dense": (c_char_p, c_char_p, c_char_p),
    "mask_from_indices": (c_char_p, c_char_p, c_char_p, c_char_p),
    "cpu_isa": (POINTER(c_char_p),),
    "cuda_device_count": (POINTER(c_int32),),
    "cuda_kernel": (c_int32, c_int32, POINTER(KernelInfo)),
    "cuda_describe": (c_int32, POINTER(DeviceInfo)),
    "cuda_allocate": (c_int32, c_size_t, POINTER(c_void_p)),
    "cuda_free": (c_int32, c_void_p),
    "cuda_copy": (c_int32, c_void_p, c_void_p, c_size_t),
    "cuda_time": (c_int32, WORK, c_void_p, POINTER(c_double)),
}


def library_path() -> Path:
    """The native library: the package's own, unless BLOCKSIEVE_LIBRARY names another build."""
    if override := os.environ.get("BLOCKSIEVE_LIBRARY"):
        return Path(override).absolute()  # A bare name would be sought among the system's libraries.
    name = {"win32": "blocksieve.dll", "darwin": "libblocksieve.dylib"}.get(sys.platform, "libblocksieve.so")
    # An editable install spreads the package over two folders.
    for folder in sys.modules["blocksieve"].__path__:
        if (path := Path(folder, "lib", name)).exists():
            return path
    raise ImportError(f"{name} is missing from the blocksieve package; install the package with pip")


def load(path: Path) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:  # Callers that treat the package as optional catch ImportError.
        raise ImportError(f"cannot load {path}: {error}") from error
    for result, functions in (c_char_p, _TEXT_FUNCTIONS), (ctypes.c_int, _STATUS_FUNCTIONS):
        for name, arguments in functions.items():
            function = getattr(loaded, f"blocksieve_{name}")
            function.restype, function.argtypes = result, arguments
    return loaded


library = load(library_path())


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, RuntimeError)(library.blocksieve_last_error().decode(errors="replace"))


def version() -> str:
    return str(library.blocksieve_version().decode())


def backend_names() -> list[str]:
    names: list[str] = []
    while name := library.blocksieve_backend_name(len(names)):
        names.append(name.decode())
    return names


# Best first, each with its name as a string that an argument struct can point to.
BACKENDS = {name: ctypes.create_string_buffer(name.encode()) for name in backend_names()}


def objection(dtype: int, device: int, dim: int, backend: str | None = None, eight_bit: bool = False) -> str:
    """Why this back end, or every one, cannot attend on such tensors. Empty if it can."""
    no_tokens = TENSOR.pack(0, dtype, device, 1, 1, 0, dim, 0, 0, 0, 1)
    name = 0 if backend is None else ctypes.addressof(BACKENDS[backend])
    args = ATTENTION_ARGS.pack(
        ATTENTION_ARGS.size, *[no_tokens] * 4, *[ABSENT] * 3, 0.0, 0, 0, name, *[ABSENT] * 5, 0, eight_bit
    )
    try:
        check(library.blocksieve_attention_query(args, None, None))
    except UnsupportedError as error:
        return str(error)
    return ""


def cpu_isa() -> str:
    name = c_char_p()
    check(library.blocksieve_cpu_isa(name))
    return (name.value or b"").decode()
