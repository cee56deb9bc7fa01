from spade.core.lower.config import SparseHeadConfig

__all__ = ["SparseHeadConfig"]
