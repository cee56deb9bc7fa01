"""The back end `torch` as `_dispatch` sees it."""

from __future__ import annotations

from collections.abc import Collection

from blocksieve._abi.header import BLOCK_UNIT
from blocksieve._arguments.uploads import upload_lists, upload_video_lists
from blocksieve._backends.torch import stages
from blocksieve._backends.torch.attention.backward_pass import backward
from blocksieve._backends.torch.attention.forward_pass import forward
from blocksieve._backends.torch.attention.rules import rules_of
from blocksieve._backends.torch.common.bits import pack_blocks, pack_indices, unpack_blocks
from blocksieve._backends.torch.select.counting import count_pairs
from blocksieve._backends.torch.select.selection import select
from blocksieve._backends.torch.video.backward import video_backward
from blocksieve._backends.torch.video.forward import video_forward
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import Options, SelectOptions
from blocksieve._types.shapes import batch_view, mask_shape
from blocksieve._types.tuning import Tuning
from blocksieve._types.video import ChoiceArrays, VideoOptions
from blocksieve.arrays import Array


class TorchBackend:
    """It trusts its arguments, which are torch tensors that have been validated."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning

    def attention(self, q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
        return forward(q, k, v, rules_of(upload_lists(options, k), q), with_lse)

    def packed_attention(self, q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
        out, lse = self.attention(batch_view(q), batch_view(k), batch_view(v), options, with_lse)
        return out.squeeze(0).swapaxes(0, 1), lse.squeeze(0) if with_lse else None

    def attention_backward(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
    ) -> tuple[Array, Array, Array]:
        return backward(q, k, v, out, lse, d_out, d_lse, rules_of(upload_lists(options, k), q))

    def video_attention(
        self, q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool
    ) -> tuple[Array, ChoiceArrays | None]:
        return video_forward(q, k, v, upload_video_lists(options, k), self._tuning)

    def video_backward(
        self, q: Array, k: Array, v: Array, out: Array, d_out: Array, chosen: ChoiceArrays, options: VideoOptions
    ) -> tuple[Array, Array, Array]:
        return video_backward(q, k, v, d_out, chosen, upload_video_lists(options, k))

    def select(self, q: Array, k: Array, selection: SelectOptions, options: Options) -> MaskBits:
        bits = select(q, k, selection, rules_of(upload_lists(options, k), q), self._tuning)
        return MaskBits(bits.contiguous(), mask_shape(q, k, selection.block)[3], selection.block)

    def mask_from_dense(self, blocks: Array, block: tuple[int, int]) -> MaskBits:
        return MaskBits(pack_blocks(blocks).contiguous(), blocks.shape[3], block)

    def mask_from_indices(self, indices: Array, counts: Array, kv_blocks: int, block: tuple[int, int]) -> MaskBits:
        return MaskBits(pack_indices(indices, counts, kv_blocks).contiguous(), kv_blocks, block)

    def mask_to_dense(self, mask: MaskBits) -> Array:
        return unpack_blocks(mask._bits, mask.shape[3])

    def count_pairs(self, mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Array:
        lengths: Array = options.key_lengths
        return count_pairs(mask, q_tokens, kv_tokens, lengths, options.causal)

    def gather(self, tokens: Array, order: Array, block: int, wanted: Collection[str]) -> dict[str, Array]:
        return stages.gather(tokens, order, block, wanted)

    def scatter(self, slots: Array, order: Array, tokens: Array) -> None:
        stages.scatter(slots, order, tokens)

    def rank(self, scores: Array, share: float | Array, by_top_p: bool) -> MaskBits:
        return MaskBits(stages.rank(scores, share, by_top_p), scores.shape[3], (BLOCK_UNIT, BLOCK_UNIT))
