"""What the forward and the backward pass share: a problem's tiles, and the memory that a step may use."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from blocksieve._abi.errors import UnsupportedError
from blocksieve._backends.torch.attention import dropout
from blocksieve._backends.torch.attention.rules import Rules
from blocksieve._backends.torch.common.tiling import Tiling, slices

# Keys are skipped in the same unit as in the native kernels, so that the same keys go unread.
CHUNK = 64
TILE_QUERIES = 128

# The least and the most bytes of a step. A GPU needs a few hundred tiles at once; a CPU is best served from its cache.
GPU_STEP_BYTES = 64 << 20, 512 << 20
CPU_STEP_BYTES = 16 << 20, 16 << 20


class Problem:
    def __init__(self, q: Tensor, k: Tensor, rules: Rules) -> None:
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "the back end 'torch' cannot be captured in a CUDA graph: it waits for the lengths of the mask's rows"
            )
        self.rules = rules
        self.device = q.device
        longest = q.shape[2] if rules.cu_seqlens_q is None else rules.max_seqlen_q
        self.queries = Tiling(q, _tile_queries(rules, longest), None, rules.cu_seqlens_q, rules.max_seqlen_q)
        self.keys = Tiling(k, CHUNK, rules.key_lengths, rules.cu_seqlens_k, rules.max_seqlen_k)
        # Query i of a sequence stands at key i + its shift.
        self.shifts = (self.keys.lengths if rules.align_to_lengths else self.keys.tokens) - self.queries.tokens
        self.salts = None if rules.seed is None else dropout.salts(rules.seed, len(self.shifts), q.shape[1])
        self.dim = q.shape[3]
        self.kv_heads = k.shape[1] if q.numel() and self.queries.count and self.keys.count else 0
        self.group = q.shape[1] // max(k.shape[1], 1)
        self._input_bytes = (q.numel() + 2 * k.numel()) * q.element_size()
        least, most = CPU_STEP_BYTES if q.is_cpu else GPU_STEP_BYTES
        self.step_bytes = min(max(2 * self._input_bytes, least), most)

    def parts(self) -> Iterator[tuple[slice, slice]]:
        """Heads of q, with their heads of k. Tiles are copies, so only about a step's worth is cut at once."""
        for kv_heads in slices(self.kv_heads, self.kv_heads * self.step_bytes // max(self._input_bytes, 1)):
            yield slice(kv_heads.start * self.group, kv_heads.stop * self.group), kv_heads


def _tile_queries(rules: Rules, longest: int) -> int:
    """A tile lies within one block of the mask, and within one of sink and local."""
    blocks = None if rules.bits is None else rules.block, rules.streaming_block
    return min(math.gcd(TILE_QUERIES, *(block[0] for block in blocks if block)), max(longest, 1))
