"""The numbers and structs of include/blocksieve.h. Importing this loads no native code.

Argument structs are packed with `struct`, which costs a tenth of filling a ctypes.Structure field by field.
"""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_char_p, c_double, c_int32, c_size_t, c_void_p

CPU = 0  # GPU number i is device i + 1
DTYPES = {"float32": 1, "float16": 2, "bfloat16": 3, "int32": 4, "int64": 5, "bool": 6}
MAX_TOKENS = 1 << 24
MAX_PACKED_TOKENS = 1 << 30
MAX_DIM = 256
BLOCK_UNIT = 64
WORD_BITS = 32
VIDEO_BLOCK = 128, 64
VALIDATE_AND_RUN, VALIDATE_SHAPES, VALIDATE_VALUES = range(3)

TENSOR = struct.Struct("Pii4q4q")
MASK = struct.Struct("Pii4q2q")
CONTEXT = struct.Struct("NPPNqii")
WINDOW = struct.Struct("iiqq")
STREAMING = struct.Struct("iiqq" + f"{TENSOR.size}s" * 2 + "2q")
PACKING = struct.Struct(f"{TENSOR.size}s" * 2 + "qq")
DROPOUT = struct.Struct(f"dd{TENSOR.size}s")
ATTENTION_ARGS = struct.Struct(
    "N"
    + f"{TENSOR.size}s" * 6
    + f"{MASK.size}s"
    + "diiP"
    + f"{WINDOW.size}s{STREAMING.size}s{PACKING.size}s{DROPOUT.size}s{TENSOR.size}sii{TENSOR.size}s"
)
BACKWARD_ARGS = struct.Struct("NP" + f"{TENSOR.size}s" * 5 + "ii")
SELECT_ARGS = struct.Struct("N" + f"{TENSOR.size}s" * 3 + f"{MASK.size}s" + "diidiiiiqqq")
BUDGET = struct.Struct(f"d{TENSOR.size}sii")
RANK_ARGS = struct.Struct(f"N{TENSOR.size}s{MASK.size}s{BUDGET.size}s")
COUNT_ARGS = struct.Struct(f"N{MASK.size}sqq{TENSOR.size}sii{TENSOR.size}s")
VIDEO_ARGS = struct.Struct(
    "N"
    + f"{TENSOR.size}s" * 5
    + f"3qq{BUDGET.size}sdiiP"
    + f"{TENSOR.size}s" * 3
    + f"{MASK.size}siiPq"
    + f"{TENSOR.size}s" * 5
)
VIDEO_BACKWARD_ARGS = struct.Struct("NP" + f"{TENSOR.size}s" * 4 + "ii")
GATHER_ARGS = struct.Struct("N" + f"{TENSOR.size}s" * 2 + "q" + f"{TENSOR.size}s" * 5)
GATHER_RESULTS = ("slots", "mean", "maximum", "minimum", "cosines")  # its last fields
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


class Constant(ctypes.Structure):
    _fields_ = ("name", c_char_p), ("value", c_double)
