"""What `_dispatch` asks of a back end. include/blocksieve.h gives the meaning of each operation.

New kernels for a GPU or a CPU need nothing here: they are a row of the library's own table, in src/api/devices.cpp.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from blocksieve._types.mask import MaskBits
from blocksieve._types.options import Options, SelectOptions
from blocksieve._types.video import ChoiceArrays, VideoOptions
from blocksieve.arrays import Array


class Backend(Protocol):
    """A method raises UnsupportedError for a valid call that this back end cannot run."""

    def attention(self, q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
        """(out, lse), where lse is None unless it is asked for."""

    def packed_attention(self, q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
        """Likewise, on arrays that are known to be [total, heads, dim]. lse is [heads, total]."""

    def attention_backward(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
    ) -> tuple[Array, Array, Array]:
        """(dq, dk, dv)"""

    def video_attention(
        self, q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool
    ) -> tuple[Array, ChoiceArrays | None]:
        """(out, choice), where the choice may be None unless it is asked for."""

    def video_backward(
        self, q: Array, k: Array, v: Array, out: Array, d_out: Array, chosen: ChoiceArrays, options: VideoOptions
    ) -> tuple[Array, Array, Array]:
        """(dq, dk, dv)"""

    def select(self, q: Array, k: Array, selection: SelectOptions, options: Options) -> MaskBits:
        """Of the options, it reads causal, scale and key_lengths."""

    def mask_from_dense(self, blocks: Array, block: tuple[int, int]) -> MaskBits:
        """From bool [batch or 1, heads or 1, q_blocks, kv_blocks]."""

    def mask_from_indices(self, indices: Array, counts: Array, kv_blocks: int, block: tuple[int, int]) -> MaskBits:
        """Each row keeps the first `counts` of its `indices`."""

    def mask_to_dense(self, mask: MaskBits) -> Array:
        """The reverse of `mask_from_dense`."""

    def count_pairs(self, mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Array:
        """int64 [the mask's batch, its heads, 2]: those kept, and those visible by causal and key_lengths."""

    def gather(self, tokens: Array, order: Array, block: int, wanted: Collection[str]) -> dict[str, Array]:
        """The results of blocksieve_gather_args that are wanted, by name."""

    def scatter(self, slots: Array, order: Array, tokens: Array) -> None:
        """Writes into `tokens`."""

    def rank(self, scores: Array, share: float | Array, by_top_p: bool) -> MaskBits:
        """A mask of 64 x 64."""
