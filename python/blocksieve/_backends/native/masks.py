"""Making and reading masks."""

from __future__ import annotations

from blocksieve._abi import header
from blocksieve._abi.header import ABSENT
from blocksieve._abi.library import check, lib
from blocksieve._arguments import scalars
from blocksieve._arguments.uploads import upload_lists
from blocksieve._backends.native import args_cache
from blocksieve._backends.native.calling import call, describe_mask
from blocksieve._backends.native.support import need_kernels
from blocksieve._types.mask import MaskBits, empty_mask
from blocksieve._types.options import Options, SelectOptions
from blocksieve._types.shapes import BLOCK_AXES, KV_AXES, LIST_AXES, Q_AXES, ROW_AXES, mask_shape
from blocksieve.arrays import Array, describe


def select(q: Array, k: Array, selection: SelectOptions, options: Options) -> MaskBits:
    kind = need_kernels(q, "q")
    inputs = describe(q, "q", Q_AXES), describe(k, "k", KV_AXES)
    scalars.check_tokens(q, "q")
    scalars.check_tokens(k, "k")
    if options.key_lengths is not None:
        options = upload_lists(options, k)
    mask = empty_mask(q, mask_shape(q, k, selection.block), selection.block)
    args = _select_args(inputs, mask, selection, options)
    call(lib.blocksieve_select, lib.blocksieve_select_query, args, kind, q, names_backend=False)
    return mask


def from_dense(blocks: Array, block: tuple[int, int]) -> MaskBits:
    signature = args_cache.mask_signature(blocks, block)
    if signature is not None and (mask := args_cache.repeat_mask(signature, blocks, block)) is not None:
        return mask
    kind = need_kernels(blocks, "blocks")
    tensor = describe(blocks, "blocks", BLOCK_AXES)
    mask = empty_mask(blocks, blocks.shape, block)
    described, (context, _) = describe_mask(mask), kind.context(blocks)
    check(lib.blocksieve_mask_from_dense(tensor, described, context))
    if signature is not None:
        args_cache.keep_mask(signature, blocks, tensor, mask, described)
    return mask


def from_indices(indices: Array, counts: Array, kv_blocks: int, block: tuple[int, int]) -> MaskBits:
    kind = need_kernels(indices, "indices")
    lists = describe(indices, "indices", LIST_AXES), describe(counts, "counts", ROW_AXES)
    mask = empty_mask(indices, (*indices.shape[:3], kv_blocks), block)
    context, _ = kind.context(indices)
    check(lib.blocksieve_mask_from_indices(*lists, describe_mask(mask), context))
    return mask


def to_dense(mask: MaskBits) -> Array:
    kind, described = need_kernels(mask._bits, "mask"), describe_mask(mask)
    blocks = kind.empty(mask._bits, mask.shape, "bool")
    context, _ = kind.context(mask._bits)
    check(lib.blocksieve_mask_to_dense(described, kind.describe_new(blocks), context))
    return blocks


def count_pairs(mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Array:
    kind, described = need_kernels(mask._bits, "mask"), describe_mask(mask)
    lengths = ABSENT if options.key_lengths is None else describe(options.key_lengths, "key_lengths", ("batch",))
    pairs = kind.empty(mask._bits, (*mask.shape[:2], 2), "int64")
    args = header.COUNT_ARGS.pack(
        header.COUNT_ARGS.size, described, q_tokens, kv_tokens, lengths, options.causal, 0, kind.describe_new(pairs)
    )
    context, _ = kind.context(mask._bits)
    check(lib.blocksieve_mask_count(args, context))
    return pairs


def _select_args(inputs: tuple[bytes, bytes], result: MaskBits, selection: SelectOptions, options: Options) -> bytes:
    return header.SELECT_ARGS.pack(
        header.SELECT_ARGS.size,
        *inputs,
        ABSENT if options.key_lengths is None else describe(options.key_lengths, "key_lengths", ("batch",)),
        describe_mask(result),
        0.0 if options.scale is None else options.scale,
        options.scale is not None,
        options.causal,
        selection.budget,
        selection.by_top_p,
        not selection.spread,
        selection.sink is not None,
        0,
        selection.sink or 0,
        selection.local,
        selection.dense_queries,
    )
