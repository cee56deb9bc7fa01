"""video_attention: as one call, or for timing stage by stage; and its backward pass."""

from __future__ import annotations

import ctypes

from blocksieve._abi import header, library
from blocksieve._abi.header import ABSENT, VIDEO_BLOCK
from blocksieve._abi.library import check, lib
from blocksieve._arguments import scalars
from blocksieve._arguments.uploads import upload_video_lists
from blocksieve._backends.native import args_cache
from blocksieve._backends.native.calling import call, describe_inputs, describe_mask
from blocksieve._types.mask import empty_mask
from blocksieve._types.shapes import Q_AXES, mask_shape
from blocksieve._types.video import CHOICE_AXES, ChoiceArrays, VideoOptions, choice_forms
from blocksieve.arrays import Array, describe, kind_of

_NO_GRID = 0, 0, 0
_NO_CHOICE = [ABSENT] * len(ChoiceArrays._fields)


def forward(
    q: Array, k: Array, v: Array, options: VideoOptions, with_choice: bool
) -> tuple[Array, ChoiceArrays | None]:
    repeated = None
    if not with_choice and options.head_shares is None:
        grid, grid_start, share, by_top_p, tail, attention, exact = options
        repeated = args_cache.call_of((grid, grid_start, share, by_top_p, tail, tuple(exact)), q, k, v, (), attention)
        if repeated is not None and (results := args_cache.repeat_forward(repeated)):
            return results
    inputs = _describe_inputs(q, k, v)
    kind, uploaded = kind_of(q, "q"), upload_video_lists(options, k)
    out = kind.empty_like(q)
    chosen = _empty_choice(q, k) if with_choice else None
    args = _video_args(
        inputs, kind.describe_new(out), _NO_CHOICE if chosen is None else _describe_new(chosen), uploaded
    )
    workspace_bytes = call(lib.blocksieve_video, lib.blocksieve_video_query, args, kind, q)
    if repeated is not None and uploaded.attention is options.attention:
        args_cache.keep_video(repeated, args, uploaded.exact, workspace_bytes)
    return out, chosen


def backward(
    q: Array, k: Array, v: Array, out: Array, d_out: Array, chosen: ChoiceArrays, options: VideoOptions
) -> tuple[Array, Array, Array]:
    inputs = _describe_inputs(q, k, v)
    kind = kind_of(q, "q")
    options = upload_video_lists(options, k)
    dq, dk, dv = kind.empty_like(q), kind.empty_like(k), kind.empty_like(v)
    gradients = [kind.describe_new(gradient) for gradient in (dq, dk, dv)]
    of_forward = _video_args(inputs, describe(out, "out", Q_AXES), _describe_given(chosen), options)
    forward_args = ctypes.create_string_buffer(of_forward)
    args = header.VIDEO_BACKWARD_ARGS.pack(
        header.VIDEO_BACKWARD_ARGS.size,
        ctypes.addressof(forward_args),
        describe(d_out, "d_out", Q_AXES),
        *gradients,
        options.attention.deterministic,
        0,
    )
    call(lib.blocksieve_video_backward, lib.blocksieve_video_backward_query, args, kind, q)
    return dq, dk, dv


class StagedCall:
    """Runs single stages of one call, for timing. All have run once when it is made, so any may follow any other.

    All heads are in one group. "attend" writes `out`, and "scatter" adds the slope's term unless "attend" has.
    It never falls back, to another precision or to the back end `torch`.
    """

    STAGES = ("order", "gather", "select", "attend", "scatter")  # in the order of the bits of blocksieve_video_stage

    def __init__(self, q: Array, k: Array, v: Array, options: VideoOptions) -> None:
        inputs = _describe_inputs(q, k, v)
        options = upload_video_lists(options, k)
        self._q, self._kind = q, kind_of(q, "q")
        self.out = self._kind.empty_like(q)
        self.chosen = _empty_choice(q, k)
        self._held = k, v, options
        self._args = {}
        out = self._kind.describe_new(self.out)
        for index, stage in enumerate(self.STAGES):
            other_stages = (1 << len(self.STAGES)) - 1 - (1 << index)
            self._args[stage] = _video_args(inputs, out, _describe_new(self.chosen), options, other_stages)
        self._workspace_bytes = max(map(_workspace_bytes, self._args.values()))
        self._workspace, self._held_workspace = self._kind.workspace(q, self._workspace_bytes)
        for stage in self.STAGES:
            self.run(stage)

    def run(self, stage_name: str) -> None:
        if stage_name not in self._args:
            raise ValueError(f"stage_name is {stage_name!r}, expected one of {', '.join(self.STAGES)}")
        stream, threads = self._kind.queue(self._q)
        context = header.CONTEXT.pack(
            header.CONTEXT.size, stream, self._workspace, self._workspace_bytes, threads, header.VALIDATE_AND_RUN, 0
        )
        check(lib.blocksieve_video(self._args[stage_name], context))


def _video_args(
    inputs: tuple[bytes, bytes, bytes],
    out: bytes,
    chosen: list[bytes],
    options: VideoOptions,
    skipped_stages: int = 0,
) -> bytes:
    """A blocksieve_video_args. It points into the arrays of `options`, which the caller holds."""
    scale, key_lengths, backend = options.attention.scale, options.attention.key_lengths, options.attention.backend
    if options.head_shares is None:
        share, head_shares = options.share or 0.0, ABSENT
    else:
        share, head_shares = 0.0, describe(options.head_shares, options.share_name, ("heads",))
    *results, mask = chosen
    if options.attention.eight_bit:  # The last two are for a backward pass.
        results[-2:] = ABSENT, ABSENT
    return header.VIDEO_ARGS.pack(
        header.VIDEO_ARGS.size,
        *inputs,
        out,
        ABSENT if key_lengths is None else describe(key_lengths, "key_lengths", ("batch",)),
        *(options.grid or _NO_GRID),
        options.grid_start,
        header.BUDGET.pack(share, head_shares, options.by_top_p, 0),
        0.0 if scale is None else scale,
        scale is not None,
        not options.tail,
        0 if backend is None else ctypes.addressof(library.BACKENDS[backend]),
        *results[:3],
        mask,
        skipped_stages,
        options.attention.eight_bit,
        options.exact.ctypes.data if len(options.exact) else 0,
        len(options.exact) // 2,
        *results[3:],
    )


def _describe_inputs(q: Array, k: Array, v: Array) -> tuple[bytes, bytes, bytes]:
    inputs = describe_inputs(q, k, v)
    _, _, kv_tokens, dim = k.shape
    if max(q.shape[2], kv_tokens) > header.MAX_TOKENS:
        scalars.check_tokens(q, "q")
        scalars.check_tokens(k, "k")
    if dim > header.MAX_DIM:  # The core checks this too, but a slope is allocated first.
        raise ValueError(f"k has head size {dim}, expected 1 to {header.MAX_DIM}")
    return inputs


def _empty_choice(q: Array, k: Array) -> ChoiceArrays:
    kind, of_q = kind_of(q, "q"), str(q.dtype).removeprefix("torch.")
    arrays = [kind.empty(q, shape, dtype or of_q) for shape, dtype in choice_forms(q, k)]
    return ChoiceArrays._make([*arrays, empty_mask(q, mask_shape(q, k, VIDEO_BLOCK), VIDEO_BLOCK)])


def _describe_new(chosen: ChoiceArrays) -> list[bytes]:
    return [*map(kind_of(chosen.q_order, "q_order").describe_new, chosen[:-1]), describe_mask(chosen.mask)]


def _describe_given(chosen: ChoiceArrays) -> list[bytes]:
    return [*map(describe, chosen[:-1], chosen._fields, CHOICE_AXES), describe_mask(chosen.mask)]


def _workspace_bytes(args: bytes) -> int:
    size = ctypes.c_size_t()
    check(lib.blocksieve_video_query(args, None, size))
    return size.value
