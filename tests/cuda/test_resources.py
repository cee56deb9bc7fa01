"""Every compiled kernel fits every GPU that would run it. This reads the library's file, and needs no GPU."""

from __future__ import annotations

import ctypes
import functools
import io
import itertools
import re
import shutil
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from blocksieve._abi import header, library
from support.checkout import run

KIB = 1024

# What a CTA may have, by compute capability. CCCL's cuda::arch_traits has the figures for threads, registers and shared
# memory.
SHARED_BYTES = {80: 163 * KIB, 86: 99 * KIB, 87: 163 * KIB, 89: 99 * KIB, 90: 227 * KIB}
SHARED_BYTES |= {100: 227 * KIB, 103: 227 * KIB, 120: 99 * KIB, 121: 99 * KIB}
STATIC_SHARED_BYTES = 48 * KIB
THREADS = 1024
REGISTERS = 64 * KIB
REGISTERS_OF_A_THREAD = 255
LOCAL_BYTES_OF_A_THREAD = 512 * KIB

# From 9.0 on, a cubin counts the driver's own kibibyte as static shared memory. The limits above leave it out.
RESERVED_SHARED_BYTES = KIB
# Grid::covering, which launches the kernels that state no bound.
UNBOUNDED_THREADS = 128
# What cuobjdump calls EIATTR_MAX_THREADS and EIFMT_SVAL.
MAX_THREADS, SIZED_VALUE = 5, 4
# An instruction is two 64-bit words. Its opcode is the first 12 bits, and bit 91.
INSTRUCTION = np.dtype(("<u8", 2))
OPCODE_BITS = 0xFFF, 1 << (91 - 64)


class Compiled(NamedTuple):
    name: str
    target: str  # such as "90a"
    registers: int
    local_bytes: int
    shared_bytes: int
    most_threads: int | None

    def runs_on(self, capability):
        """Machine code serves later minor versions too, unless its target ends in "a"."""
        own = int(self.target.rstrip("af"))
        return capability == own if self.target.endswith("a") else own <= capability and own // 10 == capability // 10


class Launch(NamedTuple):
    backend: str
    name: str
    threads: int
    shared_bytes: int


def tool(name):
    """From the PATH, or from beside nvcc."""
    nvcc = shutil.which("nvcc")
    path = shutil.which(name) or (nvcc and shutil.which(name, path=Path(nvcc).resolve().parent))
    return path or pytest.skip(f"needs {name}")


def cuobjdump(*options, cwd=None):
    if library.backend_names() == ["cpu"]:
        pytest.skip("the library is CPU-only")
    return run(tool("cuobjdump"), *options, library.library_path(), cwd=cwd)


def cubins(*options):
    """(target, what cuobjdump prints of it) for each piece of machine code."""
    pieces = re.split(r"^Fatbin ", cuobjdump(*options), flags=re.MULTILINE)
    return [(re.search(r"arch = sm_(\w+)", piece)[1], piece) for piece in pieces if piece.startswith("elf code")]


@functools.cache
def sections():
    """(target, name, bytes), read from the cubins, which `cuobjdump --dump-elf` takes half a minute to print."""
    with tempfile.TemporaryDirectory() as folder:
        cuobjdump("--extract-elf", "all", cwd=folder)
        return [
            (re.search(r"\.sm_(\w+)", path.name)[1], section.name, section.data())
            for path in Path(folder).iterdir()
            for section in ELFFile(io.BytesIO(path.read_bytes())).iter_sections()
            if section.name.startswith((".nv.info.", ".text."))
        ]


def thread_bounds():
    """By target and kernel."""
    bounds = {
        (target.rstrip("af"), name.removeprefix(".nv.info.")): int.from_bytes(bound[:4], "little")
        for target, name, data in sections()
        if name.startswith(".nv.info.") and (bound := attributes(data).get(MAX_THREADS))
    }
    assert bounds, "the cubins have changed their form"
    return bounds


def attributes(info):
    """Each record has a byte for its format, one for its attribute, and two for its value or the size of that."""
    found, start = {}, 0
    while start < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, start)
        end = start + 4 + (size if form == SIZED_VALUE else 0)
        found[attribute], start = info[start + 4 : end], end
    return found


@functools.cache
def compiled_kernels():
    bounds = thread_bounds()
    kernels = []
    for target, text in cubins("--dump-resource-usage"):
        for name, line in re.findall(r"Function (\S+):\n(.*)", text):
            usage = {field: int(value) for field, value in re.findall(r"(\w+):(\d+)", line)}
            reserved = RESERVED_SHARED_BYTES if int(target.rstrip("af")) >= 90 else 0
            sizes = usage["REG"], usage["STACK"] + usage["LOCAL"], max(usage["SHARED"] - reserved, 0)
            kernels.append(Compiled(name, target, *sizes, bounds.get((target.rstrip("af"), name))))
    assert kernels
    return kernels


@functools.cache
def launches(shared_bytes):
    """What the back ends would launch on a GPU that offers this much."""
    found = set()
    for index in itertools.count():
        info = header.KernelInfo(size=ctypes.sizeof(header.KernelInfo))
        library.check(library.lib.blocksieve_cuda_kernel(index, shared_bytes, info))
        if info.symbol is None:
            break
        found.add((info.backend.decode(), info.symbol.decode(), info.threads, info.shared_bytes))
    return [Launch(*fields) for fields in sorted(found)]


def can_launch(launch, capability):
    return capability == 90 or launch.backend != "sm90"


def kernels_for(capability):
    kernels = [kernel for kernel in compiled_kernels() if kernel.runs_on(capability)]
    if all(kernel.target.endswith("a") for kernel in kernels):
        pytest.skip(f"this build has no machine code for compute capability {capability / 10}")
    return kernels


def excesses(kernel, threads, shared_bytes, capability):
    # A warp gets its registers in units of 256, from one of a multiprocessor's four quarters.
    warps = -(-threads // 128) * 4
    uses = {
        "threads": (threads, min(THREADS, kernel.most_threads or THREADS)),
        "registers a thread": (kernel.registers, REGISTERS_OF_A_THREAD),
        "registers": (warps * -(-kernel.registers // 8) * 256, REGISTERS),
        "bytes of local memory": (kernel.local_bytes, LOCAL_BYTES_OF_A_THREAD),
        "bytes of static shared memory": (kernel.shared_bytes, STATIC_SHARED_BYTES),
        "bytes of shared memory": (kernel.shared_bytes + shared_bytes, SHARED_BYTES[capability]),
    }
    return [f"{kernel.name} takes {used} {what}, of {most}" for what, (used, most) in uses.items() if used > most]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_fits_as_it_was_compiled(capability):
    for kernel in kernels_for(capability):
        assert excesses(kernel, kernel.most_threads or UNBOUNDED_THREADS, 0, capability) == []


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_attention_kernels_fit_as_they_are_launched(capability):
    kernels = kernels_for(capability)
    wanted = [launch for launch in launches(SHARED_BYTES[capability]) if can_launch(launch, capability)]
    assert wanted
    for launch in wanted:
        matches = [kernel for kernel in kernels if launch.name == kernel.name]
        assert matches, f"no kernel was compiled for {launch.name}"
        for kernel in matches:
            assert excesses(kernel, launch.threads, launch.shared_bytes, capability) == []


def test_two_portable_forward_ctas_share_the_smallest_multiprocessor():
    """One CTA of four warps leaves the tensor cores idle during its softmax."""
    least = min(SHARED_BYTES.values())
    forward = [launch for launch in launches(least) if "sm80_forward" in launch.name]
    if library.backend_names() == ["cpu"]:
        pytest.skip("the library is CPU-only")
    assert forward
    room = least + RESERVED_SHARED_BYTES
    alone = [launch.name for launch in forward if 2 * (launch.shared_bytes + RESERVED_SHARED_BYTES) > room]
    assert [name for name in alone if "_d256" not in name] == []


def test_every_attention_kernel_is_listed_under_some_limit():
    names = {kernel.name for kernel in compiled_kernels() if re.search(r"sm\d+_(for|back)ward", kernel.name)}
    assert names
    assert names == {launch.name for limit in SHARED_BYTES.values() for launch in launches(limit)}


def disassembled(code, target):
    """The text of each instruction."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "code").write_bytes(code.tobytes())
        listing = run(tool("nvdisasm"), "--binary", f"SM{target}", "code", cwd=folder)
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*);", listing)
    assert len(lines) == len(code), "the disassembly has changed its form"
    return lines


def instructions_named(mnemonic, target):
    """(kernel, text) for each. Disassembling all code takes a minute, so one of each opcode shows which are wanted."""
    kernels = [
        (name.removeprefix(".text."), np.frombuffer(data, INSTRUCTION))
        for its_target, name, data in sections()
        if its_target == target and name.startswith(".text.")
    ]
    code = np.concatenate([code for _, code in kernels])
    owners = np.repeat(range(len(kernels)), [len(code) for _, code in kernels])
    opcodes = np.bitwise_or.reduce(code & np.array(OPCODE_BITS, np.uint64), axis=1)
    distinct, firsts = np.unique(opcodes, return_index=True)
    is_wanted = np.isin(opcodes, distinct[[mnemonic in line for line in disassembled(code[firsts], target)]])
    assert is_wanted.any(), f"no {mnemonic} for {target}"
    return zip((kernels[owner][0] for owner in owners[is_wanted]), disassembled(code[is_wanted], target))


def test_no_integer_minimum_or_maximum_also_sets_a_predicate():
    """ptxas 12.9 merges a comparison into the clamp before it, and gets it wrong: see src/select/rules.hpp."""
    found = set()
    for target in {kernel.target for kernel in compiled_kernels()}:
        for kernel, line in instructions_named("IMNMX", target):
            # Results come first, and an unused predicate result is PT. The last operand only chooses min or max.
            results = re.search(r"IMNMX\S* ((?:U?(?:R\d+|RZ|P\w), ){1,3})", line)[1]
            if re.search(r"P\d", results):
                found.add((target, kernel))
    assert sorted(found) == []
