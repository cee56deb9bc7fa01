"""Tools for scripts."""

from block_sparse_attn.utils import benchmark

__all__ = ["benchmark"]
