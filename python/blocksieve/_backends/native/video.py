"""video_attention in native code: allocate the results, pack the arguments, call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from blocksieve._abi import library as _native
from blocksieve._abi.library import ABSENT, check, library
from blocksieve._api.mask import BlockMask, mask_shape
from blocksieve._arguments import scalars
from blocksieve._backends.native import attention as _calls
from blocksieve._types.options import checked_options
from blocksieve._types.video import BLOCK, NO_GRID, VideoOptions, checked_grid, checked_share, upload_video_lists
from blocksieve.arrays import Array, describe, kind_of


class Chosen(NamedTuple):
    """The arrays of a VideoChoice."""

    q_order: Array
    k_order: Array
    probe: Array
    variances: Array
    slope: Array
    reach: Array
    mask: BlockMask


def forward(q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool) -> tuple[Array, Chosen | None]:
    inputs = _describe_inputs(q, k, v)
    kind = kind_of(q, "q")
    options = upload_video_lists(options, k)
    out = kind.empty_like(q)
    chosen = _empty_choice(q, k) if with_choice else None
    args = video_args(inputs, kind.describe_new(out), chosen, options)
    context, _held_workspace = kind.context(q, _workspace_bytes(args))
    check(library.blocksieve_video(args, context))
    return out, chosen


class Staged:
    """Runs single stages of one call, for timing. All have run once when it is made, so any may follow any other.

    It never falls back, to another precision or to the back end `torch`.
    """

    STAGES = ("order", "gather", "select", "attend", "scatter")  # in the order of the bits of blocksieve_video_stage

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        grid: Sequence[int] | None,
        density: float | Sequence[float] | Array,
        grid_start: int = 0,
        backend: str | None = None,
        precision: str = "full",
    ) -> None:
        inputs = _describe_inputs(q, k, v)
        attention = checked_options(None, False, None, None, precision, backend)
        options = VideoOptions(*checked_grid(grid, grid_start), checked_share(density, "density"), attention=attention)
        options = upload_video_lists(options, k)
        self._q, self._kind = q, kind_of(q, "q")
        # A whole call keeps the ordered queries in out, where its last stage overwrites them.
        self.out, ordered_queries = self._kind.empty_like(q), self._kind.empty_like(q)
        self.chosen = _empty_choice(q, k)
        self._held = k, v, ordered_queries, options
        self._args = {}
        for index, stage in enumerate(self.STAGES):
            out = self._kind.describe_new(self.out if stage == "scatter" else ordered_queries)
            other_stages = (1 << len(self.STAGES)) - 1 - (1 << index)
            self._args[stage] = video_args(inputs, out, self.chosen, options, other_stages)
        self._workspace_bytes = max(map(_workspace_bytes, self._args.values()))
        self._workspace, self._held_workspace = self._kind.workspace(q, self._workspace_bytes)
        for stage in self.STAGES:
            self.run(stage)

    def run(self, stage_name: str) -> None:
        if stage_name not in self._args:
            raise ValueError(f"stage_name is {stage_name!r}, expected one of {', '.join(self.STAGES)}")
        stream, threads = self._kind.queue(self._q)
        context = _native.CONTEXT.pack(_native.CONTEXT.size, stream, self._workspace, self._workspace_bytes, threads)
        check(library.blocksieve_video(self._args[stage_name], context))


def video_args(
    inputs: tuple[bytes, bytes, bytes],
    out: bytes,
    chosen: Chosen | None,
    options: VideoOptions,
    skipped_stages: int = 0,
) -> bytes:
    """A blocksieve_video_args. It points into the arrays of `options`, which the caller holds."""
    scale, key_lengths, backend = options.attention.scale, options.attention.key_lengths, options.attention.backend
    if options.head_shares is None:
        share, head_shares = options.share or 0.0, ABSENT
    else:
        share, head_shares = 0.0, describe(options.head_shares, options.share_name, ("heads",))
    *results, mask = [ABSENT] * len(Chosen._fields) if chosen is None else _describe_choice(chosen)
    return _native.VIDEO_ARGS.pack(
        _native.VIDEO_ARGS.size,
        *inputs,
        out,
        ABSENT if key_lengths is None else describe(key_lengths, "key_lengths", ("batch",)),
        *(options.grid or NO_GRID),
        options.grid_start,
        _native.BUDGET.pack(share, head_shares, options.by_top_p, 0),
        0.0 if scale is None else scale,
        scale is not None,
        not options.tail,
        0 if backend is None else ctypes.addressof(_native.BACKENDS[backend]),
        *results[:3],
        mask,
        skipped_stages,
        options.attention.eight_bit,
        options.exact.ctypes.data if len(options.exact) else 0,
        len(options.exact) // 2,
        *results[3:],
    )


def _describe_inputs(q: Array, k: Array, v: Array) -> tuple[bytes, bytes, bytes]:
    inputs = _calls.describe_inputs(q, k, v)
    scalars.check_tokens(q, "q")
    scalars.check_tokens(k, "k")
    if k.shape[3] > _native.MAX_DIM:  # The core checks this too, but a slope is allocated first.
        raise ValueError(f"k has head size {k.shape[3]}, expected 1 to {_native.MAX_DIM}")
    return inputs


def choice_forms(q: Array, k: Array) -> list[tuple[tuple[int, ...], str | None]]:
    """The shape and the dtype of each array of a choice, but for the mask. None is q's dtype."""
    (batch, kv_heads, _, dim), blocks = k.shape, mask_shape(q, k, BLOCK)[3]
    return [
        (tuple(q.shape[:3]), "int32"),
        (tuple(k.shape[:3]), "int32"),
        ((batch, kv_heads, dim), "float32"),
        ((batch, kv_heads, blocks), "float32"),
        ((batch, kv_heads, dim, dim), None),
        ((batch, kv_heads), "float32"),
    ]


def _empty_choice(q: Array, k: Array) -> Chosen:
    kind, of_q = kind_of(q, "q"), str(q.dtype).removeprefix("torch.")
    arrays = [kind.empty(q, shape, dtype or of_q) for shape, dtype in choice_forms(q, k)]
    return Chosen._make([*arrays, BlockMask._empty(q, mask_shape(q, k, BLOCK), BLOCK)])


def _describe_choice(chosen: Chosen) -> list[bytes]:
    return [*map(kind_of(chosen.q_order, "q_order").describe_new, chosen[:-1]), chosen.mask._describe()]


def _workspace_bytes(args: bytes) -> int:
    size = ctypes.c_size_t()
    check(library.blocksieve_video_query(args, None, size))
    return size.value
