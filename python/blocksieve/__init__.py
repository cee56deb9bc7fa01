"""Block-sparse attention whose skipped blocks are free."""

from blocksieve import _native
from blocksieve._attention import attention, backends
from blocksieve._mask import BlockMask
from blocksieve._select import select

__all__ = ["BlockMask", "attention", "backends", "select"]
__version__ = _native.version()
