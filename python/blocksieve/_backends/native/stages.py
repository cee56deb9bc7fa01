"""Single stages of sparse attention: gather, scatter and rank."""

from __future__ import annotations

from collections.abc import Collection

from blocksieve._abi import header
from blocksieve._abi.header import ABSENT, GATHER_RESULTS
from blocksieve._abi.library import check, lib
from blocksieve._backends.native.calling import call, describe_mask
from blocksieve._backends.native.support import need_kernels
from blocksieve._types.mask import MaskBits, empty_mask
from blocksieve._types.shapes import BLOCK_AXES
from blocksieve.arrays import Array, describe, kind_of

TOKEN_AXES = ("batch", "heads", "tokens", "dim")
SLOT_AXES = ("batch", "heads", "slots", "dim")
ORDER_AXES = ("batch or 1", "heads or 1", "slots")

_DTYPE_NAMES = {code: name for name, code in header.DTYPES.items()}


def gather(tokens: Array, order: Array, block: int, wanted: Collection[str]) -> dict[str, Array]:
    need_kernels(tokens, "tokens")
    inputs = describe(tokens, "tokens", TOKEN_AXES), describe(order, "order", ORDER_AXES)
    kind, dtype = kind_of(tokens, "tokens"), _DTYPE_NAMES[header.TENSOR.unpack(inputs[0])[1]]
    (batch, heads, _, dim), slots = tokens.shape, order.shape[2]
    blocks = batch, heads, (slots + block - 1) // block
    forms = {"slots": ((batch, heads, slots, dim), dtype), "cosines": (blocks, "float32")}
    results = {name: kind.empty(tokens, *forms.get(name, ((*blocks, dim), dtype))) for name in wanted}
    outputs = (kind.describe_new(results[name]) if name in results else ABSENT for name in GATHER_RESULTS)
    args = header.GATHER_ARGS.pack(header.GATHER_ARGS.size, *inputs, block, *outputs)
    check(lib.blocksieve_gather(args, kind.context(tokens)[0]))
    return results


def scatter(slots: Array, order: Array, tokens: Array) -> None:
    need_kernels(slots, "slots")
    inputs = describe(slots, "slots", SLOT_AXES), describe(order, "order", ORDER_AXES)
    context, _ = kind_of(slots, "slots").context(slots)
    check(lib.blocksieve_scatter(*inputs, describe(tokens, "tokens", TOKEN_AXES), context))


def rank(scores: Array, share: float | Array, by_top_p: bool) -> MaskBits:
    need_kernels(scores, "scores")
    described = describe(scores, "scores", BLOCK_AXES)
    mask = empty_mask(scores, scores.shape, (header.BLOCK_UNIT, header.BLOCK_UNIT))
    shares = (share, ABSENT) if isinstance(share, float) else (1.0, describe(share, "head_shares", ("heads",)))
    budget = header.BUDGET.pack(*shares, by_top_p, 0)
    args = header.RANK_ARGS.pack(header.RANK_ARGS.size, described, describe_mask(mask), budget)
    call(lib.blocksieve_rank, lib.blocksieve_rank_query, args, kind_of(scores, "scores"), scores, names_backend=False)
    return mask
