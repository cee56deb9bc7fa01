"""The core's checks for torch tensors that native code will not run on, so that every back end refuses alike.

Each method makes the native back end's own call, on outlines of the tensors. That call only validates.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import Tensor

from blocksieve._arguments.scalars import is_array
from blocksieve._backends.native import attention, masks, stages, video
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import SEED, Modifiers, Options, Packing, SelectOptions, Streaming
from blocksieve._types.video import ChoiceArrays, VideoOptions
from blocksieve.arrays import Array, kind_of, type_text
from blocksieve.arrays.outline import Outline
from blocksieve.arrays.torch_kind import check_device
from blocksieve.arrays.torch_memory import check_plain


class Validator:
    """It has the interface of a back end. Its results are outlines."""

    def attention(self, q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
        of = _Outlines(q, "q")
        return attention.forward(of.first, of.shape(k, "k"), of.shape(v, "v"), of.options(options), with_lse)

    def packed_attention(self, q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
        of = _Outlines(q, "q")
        q, k, v = map(_as_batch, (of.first, of.shape(k, "k"), of.shape(v, "v")))
        return attention.forward(q, k, v, of.options(options), with_lse)

    def attention_backward(
        self, q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
    ) -> tuple[Array, Array, Array]:
        of = _Outlines(q, "q")
        k, v, out, lse, d_out = map(of.shape, (k, v, out, lse, d_out), ("k", "v", "out", "lse", "d_out"))
        d_lse = None if d_lse is None else of.shape(d_lse, "d_lse")
        return attention.backward(of.first, k, v, out, lse, d_out, d_lse, of.options(options))

    def video_attention(
        self, q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool
    ) -> tuple[Array, ChoiceArrays | None]:
        of = _Outlines(q, "q")
        return video.forward(of.first, of.shape(k, "k"), of.shape(v, "v"), of.video_options(options), with_choice)

    def video_backward(
        self, q: Array, k: Array, v: Array, out: Array, d_out: Array, chosen: ChoiceArrays, options: VideoOptions
    ) -> tuple[Array, Array, Array]:
        of = _Outlines(q, "q")
        k, v, out, d_out = map(of.shape, (k, v, out, d_out), ("k", "v", "out", "d_out"))
        chosen = ChoiceArrays._make([*map(of.shape, chosen[:-1], chosen._fields), of.mask(chosen.mask)])
        return video.backward(of.first, k, v, out, d_out, chosen, of.video_options(options))

    def select(self, q: Array, k: Array, selection: SelectOptions, options: Options) -> MaskBits:
        of = _Outlines(q, "q")
        return masks.select(of.first, of.shape(k, "k"), selection, of.options(options))

    def mask_from_dense(self, blocks: Array, block: tuple[int, int]) -> MaskBits:
        return masks.from_dense(outline(blocks, "blocks"), block)

    def mask_from_indices(self, indices: Array, counts: Array, kv_blocks: int, block: tuple[int, int]) -> MaskBits:
        of = _Outlines(indices, "indices")
        return masks.from_indices(of.values(indices, "indices"), of.values(counts, "counts"), kv_blocks, block)

    def mask_to_dense(self, mask: MaskBits) -> Array:
        return masks.to_dense(MaskBits(outline(mask._bits, "mask"), mask.shape[3], mask.block))

    def count_pairs(self, mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Array:
        of = _Outlines(mask._bits, "mask")
        return masks.count_pairs(
            MaskBits(of.first, mask.shape[3], mask.block), q_tokens, kv_tokens, of.options(options)
        )

    def gather(self, tokens: Array, order: Array, block: int, wanted: Collection[str]) -> dict[str, Array]:
        of = _Outlines(tokens, "tokens")
        return stages.gather(of.first, of.shape(order, "order"), block, wanted)

    def scatter(self, slots: Array, order: Array, tokens: Array) -> None:
        of = _Outlines(slots, "slots")
        stages.scatter(of.first, of.shape(order, "order"), of.shape(tokens, "tokens"))

    def rank(self, scores: Array, share: float | Array, by_top_p: bool) -> MaskBits:
        of = _Outlines(scores, "scores")
        return stages.rank(of.first, of.values_if_array(share, "head_shares"), by_top_p)


def outline(tensor: object, name: str) -> Outline:
    """Checks what an outline cannot show: that this is a torch tensor that holds its values."""
    if not isinstance(tensor, Tensor):
        kind_of(tensor, name)
        raise TypeError(f"{name} is {type_text(type(tensor))}, expected a torch tensor for the back end 'torch'")
    check_plain(tensor, name)
    return Outline(tuple(tensor.shape), tensor.stride(), str(tensor.dtype))


class _Outlines:
    """Of the tensors of one call, which must all be on the device of its first."""

    def __init__(self, first: Array, name: str) -> None:
        shape = outline(first, name)
        # As in native code, values are checked where that needs no wait, or on request.
        self.first = replace(shape, reads_values=first.is_cpu or os.environ.get("BLOCKSIEVE_CHECK") == "1")
        self._beside = first, name

    def shape(self, tensor: Array, name: str) -> Outline:
        """Of a tensor whose elements the core never checks."""
        result = outline(tensor, name)
        check_device(tensor, name, *self._beside)
        return result

    def values(self, tensor: Array, name: str) -> Outline:
        """Of a small one, with its elements on the host if they are to be checked."""
        result = self.shape(tensor, name)
        if not self.first.reads_values:
            return result
        host = check_plain(tensor, name).cpu()
        return replace(result, strides=host.stride(), reads_values=True, address=host.data_ptr(), owner=host)

    def values_if_array(self, value: Any, name: str) -> Any:
        return self.values(value, name) if is_array(value) else value

    def mask(self, mask: MaskBits) -> MaskBits:
        return MaskBits(self.shape(mask._bits, "mask"), mask.shape[3], mask.block)

    def video_options(self, options: VideoOptions) -> VideoOptions:
        share = self.values_if_array(options.share, options.share_name)
        return options._replace(attention=self.options(options.attention), share=share)

    def options(self, options: Options) -> Options:
        """Lists and numbers stay. The name of the back end goes, since the library does not know it."""
        mask, streaming, packing, modifiers = options.mask, options.streaming, options.packing, options.modifiers
        lengths, chunks = options.key_lengths, options.chunk_lengths
        if mask is not None:
            mask = self.mask(mask)
        if not (lengths is None or isinstance(lengths, (list, tuple))):
            lengths = self.values(lengths, "key_lengths")
        if streaming is not None:
            sink, local = self.values_if_array(streaming.sink, "sink"), self.values_if_array(streaming.local, "local")
            streaming = Streaming(sink, local, streaming.block)
        if packing is not None:
            starts = (
                self.values(packing.cu_seqlens_q, "cu_seqlens_q"),
                self.values(packing.cu_seqlens_k, "cu_seqlens_k"),
            )
            packing = Packing(*starts, packing.max_seqlen_q, packing.max_seqlen_k)
        if modifiers is not None:
            dropout, slopes, aligns = modifiers
            if dropout is not None:
                dropout = dropout._replace(seed=self.values_if_array(dropout.seed, SEED))
            modifiers = Modifiers(dropout, None if slopes is None else self.values(slopes, "alibi_slopes"), aligns)
        return options._replace(
            mask=mask,
            key_lengths=lengths,
            backend=None,
            streaming=streaming,
            packing=packing,
            modifiers=modifiers,
            chunk_lengths=None if chunks is None else self.values(chunks, "chunk_lengths"),
        )


def _as_batch(packed: Outline) -> Outline:
    """Its `batch_view`."""
    (total, heads, dim), (by_token, by_head, by_dim) = packed.shape, packed.strides
    return replace(packed, shape=(1, heads, total, dim), strides=(0, by_head, by_token, by_dim))
