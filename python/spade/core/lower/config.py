"""Where the model patches find SparseHeadConfig."""

from spade._config import SparseHeadConfig

__all__ = ["SparseHeadConfig"]
