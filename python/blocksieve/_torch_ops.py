"""The API as torch operators, for torch's tracers and dispatch modes, none of which sees a call through ctypes.

While one is active, each public function hands over to its namesake here, which calls an operator. The operator's
kernel, which torch runs with them all suspended, calls the public function again. Plain eager calls never come here: an
operator's dispatch would double their host time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve import _arguments, _attention, _select
from blocksieve._arguments import KV_AXES, Q_AXES
from blocksieve._mask import BLOCK_AXES, LIST_AXES, ROW_AXES, BlockMask, bits_shape
from blocksieve.arrays import check_axes
from blocksieve.arrays.torch_kind import TorchKind


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask | None,
    causal: bool,
    scale: float | None,
    key_lengths: Tensor | Sequence[int] | None,
    return_lse: bool,
    backend: str | None,
) -> Any:
    _check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES), (v, "v", KV_AXES))
    for tensor, name in (q, "q"), (k, "k"), (v, "v"):
        TorchKind().check_constant(tensor, name)
    if mask is not None:
        _check_tensors((mask._bits, "mask", BLOCK_AXES))
    mask_fields = (None, 0, (0, 0)) if mask is None else (mask._bits, mask.shape[3], mask.block)
    options = _pair_options(k, causal, scale, key_lengths)
    out, lse = torch.ops.blocksieve.attention(q, k, v, *mask_fields, *options, return_lse, backend)
    return (out, lse) if return_lse else out


def select(
    q: Tensor,
    k: Tensor,
    budget: float,
    by_top_p: bool,
    spread: bool,
    block: tuple[int, int],
    causal: bool,
    scale: float | None,
    key_lengths: Tensor | Sequence[int] | None,
) -> BlockMask:
    _check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES))
    options = _pair_options(k, causal, scale, key_lengths)
    bits = torch.ops.blocksieve.select(q.detach(), k.detach(), budget, by_top_p, spread, block, *options)
    return BlockMask(bits, _select.mask_shape(q, k, block)[3], block)


def mask_from_dense(blocks: Tensor, block: tuple[int, int]) -> BlockMask:
    _check_tensors((blocks, "blocks", BLOCK_AXES))
    return BlockMask(torch.ops.blocksieve.mask_from_dense(blocks, block), blocks.shape[3], block)


def mask_from_indices(indices: Tensor, counts: Tensor, kv_blocks: int, block: tuple[int, int]) -> BlockMask:
    _check_tensors((indices, "indices", LIST_AXES), (counts, "counts", ROW_AXES))
    if not isinstance(kv_blocks, (torch.SymInt, Tensor)):  # A traced size, which the kernel checks.
        kv_blocks = _arguments.block_count(kv_blocks)
    return BlockMask(torch.ops.blocksieve.mask_from_indices(indices, counts, kv_blocks, block), kv_blocks, block)


def mask_to_dense(mask: BlockMask) -> Any:
    _check_tensors((mask._bits, "mask", BLOCK_AXES))
    return torch.ops.blocksieve.mask_to_dense(mask._bits, mask.shape[3], mask.block)


def _check_tensors(*arguments: tuple[object, str, tuple[str, ...]]) -> None:
    """Only what the shapes of the results depend on. The rest is checked when the graph runs."""
    for value, name, axes in arguments:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is not a torch tensor, which is all that torch can trace")
        check_axes(value, name, axes)


def _pair_options(
    k: Tensor, causal: bool, scale: float | None, key_lengths: Tensor | Sequence[int] | None
) -> tuple[bool, float | None, Tensor | None, list[int] | None]:
    """The arguments of _PAIR_OPTIONS. A list of lengths stays one, so that its values are checked on the host."""
    common = _arguments.flag(causal, "causal"), None if scale is None else _arguments.real(scale, "scale")
    if isinstance(key_lengths, (list, tuple)):
        return (*common, None, _arguments.length_list(key_lengths, k))
    if key_lengths is not None and not isinstance(key_lengths, Tensor):
        raise TypeError("key_lengths is neither a list nor a torch tensor, which is all that torch can trace")
    return (*common, key_lengths, None)


_MASK = "SymInt kv_blocks, int[] block"
_PAIR_OPTIONS = "bool causal, float? scale, Tensor? key_lengths, SymInt[]? length_list"


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """`fake` gives the shapes, dtypes and strides of what `run` returns."""
    torch.library.define(f"blocksieve::{name}", schema)
    torch.library.impl(f"blocksieve::{name}", ("cpu", "cuda"), run)
    torch.library.register_fake(f"blocksieve::{name}", fake)


def _mask(bits: Tensor, kv_blocks: int, block: Sequence[int]) -> BlockMask:
    # torch.jit.trace freezes kv_blocks, and the core cannot see where the bits end.
    if bits.shape != bits_shape((*bits.shape[:3], kv_blocks)):
        raise ValueError(f"mask does not have the {kv_blocks} key blocks that it was traced with")
    return BlockMask(bits.contiguous(), kv_blocks, (block[0], block[1]))


def _pair_keywords(causal: bool, scale: float | None, lengths: Tensor | None, listed: list[int] | None) -> Any:
    return {"causal": causal, "scale": scale, "key_lengths": listed if lengths is None else lengths}


def _run_attention(
    q: Tensor, k: Tensor, v: Tensor, bits: Tensor | None, kv_blocks: int, block: list[int], *options: Any
) -> Any:
    *pair_options, return_lse, backend = options
    mask = None if bits is None else _mask(bits, kv_blocks, block)
    result = _attention.attention(
        q, k, v, mask, **_pair_keywords(*pair_options), return_lse=return_lse, backend=backend
    )
    return result if return_lse else (result, q.new_empty(0, dtype=torch.float32))


def _fake_attention(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, return_lse, _backend = others
    return torch.empty_like(q), q.new_empty(q.shape[:3] if return_lse else (0,), dtype=torch.float32)


def _run_select(
    q: Tensor, k: Tensor, budget: float, by_top_p: bool, spread: bool, block: list[int], *options: Any
) -> Any:
    density, top_p = (None, budget) if by_top_p else (budget, None)
    return _select.select(q, k, density, block, top_p=top_p, spread=spread, **_pair_keywords(*options))._bits


def _fake_bits(like: Tensor, mask_shape: Sequence[int]) -> Tensor:
    return like.new_empty(bits_shape(mask_shape), dtype=torch.int32)


_define(
    "attention",
    f"(Tensor q, Tensor k, Tensor v, Tensor? bits, {_MASK}, {_PAIR_OPTIONS}, bool return_lse, str? backend)"
    " -> (Tensor, Tensor)",
    _run_attention,
    _fake_attention,
)
_define(
    "select",
    f"(Tensor q, Tensor k, float budget, bool by_top_p, bool spread, int[] block, {_PAIR_OPTIONS}) -> Tensor",
    _run_select,
    lambda q, k, budget, by_top_p, spread, block, *options: _fake_bits(q, _select.mask_shape(q, k, block)),
)
_define(
    "mask_from_dense",
    "(Tensor blocks, int[] block) -> Tensor",
    lambda blocks, block: BlockMask.from_dense(blocks, block)._bits,
    lambda blocks, block: _fake_bits(blocks, blocks.shape),
)
_define(
    "mask_from_indices",
    f"(Tensor indices, Tensor counts, {_MASK}) -> Tensor",
    lambda indices, counts, kv_blocks, block: BlockMask.from_indices(indices, counts, kv_blocks, block)._bits,
    lambda indices, counts, kv_blocks, block: _fake_bits(indices, (*indices.shape[:3], kv_blocks)),
)
_define(
    "mask_to_dense",
    f"(Tensor bits, {_MASK}) -> Tensor",
    lambda bits, kv_blocks, block: _mask(bits, kv_blocks, block).to_dense(),
    lambda bits, kv_blocks, block: bits.new_empty((*bits.shape[:3], kv_blocks), dtype=torch.bool),
)
