"""Reads from a fatbin in memory which kernels it has, for which GPUs, and the sizes of their parameters."""

from __future__ import annotations

import ctypes
import struct

MAGIC = 0xBA55ED50
PTX, CUBIN = 1, 2
SIZED_VALUE = 4  # the form of an attribute that is followed by its bytes
PARAMETER = 0x17  # EIATTR_KPARAM_INFO
KERNEL_INFO = b".nv.info."


class Fatbin:
    def __init__(self, address):
        magic, _, header, size = struct.unpack("<IHHQ", ctypes.string_at(address, 16))
        assert magic == MAGIC
        assert address % 8 == 0
        self.cubins, self.ptx, self.kernels = [], [], {}
        at, end = address + header, address + header + size
        while at < end:
            kind, _, header, size, capability = struct.unpack("<HHIQ12xI", ctypes.string_at(at, 32))
            if kind == CUBIN and not self.kernels:
                self.kernels = _kernels(ctypes.string_at(at + header, size))
            {PTX: self.ptx, CUBIN: self.cubins}[kind].append(capability)
            at += header + size

    def compiled_for(self, capability):
        """Of the code that runs there. The driver prefers machine code."""
        cubins = [own for own in self.cubins if own <= capability and own // 10 == capability // 10]
        return max(cubins or [own for own in self.ptx if own <= capability])

    def runs_on(self, capability):
        return any(own <= capability for own in self.ptx) or any(
            own <= capability and own // 10 == capability // 10 for own in self.cubins
        )


def _kernels(elf):
    assert elf.startswith(b"\x7fELF")
    table, count, of_names = struct.unpack_from("<Q12xHH", elf, 40)
    sections = [struct.unpack_from("<I20xQQ", elf, table + 64 * index) for index in range(count)]
    kernels = {}
    for name_offset, offset, size in sections:
        start = sections[of_names][1] + name_offset
        name = elf[start : elf.index(0, start)]
        if name.startswith(KERNEL_INFO):
            kernels[name[len(KERNEL_INFO) :].decode()] = _parameter_sizes(elf[offset : offset + size])
    return kernels


def _parameter_sizes(attributes):
    sizes, at = {}, 0
    while at < len(attributes):
        form, attribute, length = struct.unpack_from("<BBH", attributes, at)
        if attribute == PARAMETER:
            ordinal, flags = struct.unpack_from("<H2xI", attributes, at + 8)
            sizes[ordinal] = flags >> 18
        at += 4 + (length if form == SIZED_VALUE else 0)
    return [sizes[ordinal] for ordinal in range(len(sizes))]
