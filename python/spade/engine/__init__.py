from spade.engine.engine import SparseAttnEngine, SparseExecutorTable

__all__ = ["SparseAttnEngine", "SparseExecutorTable"]
