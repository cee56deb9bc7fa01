"""A scheme's config, and the executor that runs it."""

from spade.core.lower.config import SparseHeadConfig
from spade.core.lower.executor import E2EExecutor
from spade.core.transform.compile import compile

__all__ = ["E2EExecutor", "SparseHeadConfig", "compile"]
