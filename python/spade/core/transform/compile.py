"""From a config to its executor. Nothing is compiled."""

from spade._attending import attend_blocks
from spade._blocking import block_tokens
from spade._masks import choose_blocks
from spade.core.lower.config import SparseHeadConfig
from spade.core.lower.executor import E2EExecutor


def compile(config: SparseHeadConfig, backend: str, layout: str) -> E2EExecutor:
    """Every back end and layout runs the same stages, on the device of the tensors that they are given."""
    if backend not in ("cuda", "torch"):
        raise ValueError(f"backend is {backend!r}, expected 'cuda' or 'torch'")
    if layout not in ("bnsh", "bsnh"):
        raise ValueError(f"layout is {layout!r}, expected 'bnsh' or 'bsnh'")
    return E2EExecutor(config, block_tokens, choose_blocks, attend_blocks)
