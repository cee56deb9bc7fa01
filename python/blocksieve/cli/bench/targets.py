"""What is measured, and the targets. Those for a GPU are set for an H100."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Optional

from blocksieve._api.staged_video import Staged
from blocksieve.cli.bench.cases import MIB, Case, Kernel, Measure
from blocksieve.cli.bench.masks import Pattern
from blocksieve.cli.common.grids import Sizes
from blocksieve.cli.common.workloads import (
    CPU,
    CPU_DECODE,
    DECODE,
    DECODE_BATCH,
    FLASHVSR,
    H3,
    HUNYUAN_720P,
    LLM_PREFILL,
    SHORT,
    SMALL,
    WAN_480P,
    WAN_720P,
    WIDE,
    Workload,
)

Targets = tuple[Optional[float], Optional[float]]  # must, goal

_NO_TARGETS = None, None
_SQUARE, _ENGINE, _FINE = (128, 128), (128, 64), (64, 64)


def _memory(workload: Workload) -> Case:
    return Case(workload, Pattern(0.2), Measure.EXTRA_MIB, must=1 + 0.01 * workload.q_bytes / MIB, goal=0)


def _wan(workload: Workload, usual: Targets, engine: Targets, must_64x64: float) -> list[Case]:
    """`engine` is for 20% in the blocks of video_attention, and `usual` for the other masks of 128 queries."""
    half = replace(workload, dtype="float16")
    blocks = _SQUARE, _ENGINE
    targets = {Pattern(density, block): usual for block in blocks for density in (0.1, 0.2, 0.5)}
    targets[Pattern(0.2, _ENGINE)] = engine
    return [
        *(Case(workload, pattern, Measure.EFFICIENCY, *its) for pattern, its in targets.items()),
        *(Case(workload, Pattern(density, _FINE), must=must_64x64, goal=0.95) for density in (0.2, 0.5)),
        Case(workload, None, must=1.12, goal=1.25),
        Case(workload, Pattern(0.2, kind="skewed"), Measure.AGAINST_UNIFORM, must=0.93, goal=0.98),
        Case(workload, Pattern(0.2), Measure.SPEEDUP_WITH_SELECT, kernel=Kernel.SELECT),
        _memory(workload),
        Case(workload, None, kernel=Kernel.FLASH2),
        Case(workload, None, kernel=Kernel.FLASH4),
        *(Case(workload, Pattern(0.2, block), kernel=Kernel.FLASH4) for block in blocks),
        Case(workload, Pattern(0.2, _SQUARE), kernel=Kernel.FLEX),
        *(Case(half, Pattern(0.2, block), must=0.97, goal=1.08) for block in blocks),
    ]


def _backward() -> list[Case]:
    wan_480p, wan_720p, llm_prefill, cpu = (
        replace(workload, backward=True) for workload in (WAN_480P, WAN_720P, LLM_PREFILL, CPU)
    )
    blocks = _SQUARE, _ENGINE
    return [
        Case(wan_480p, Pattern(0.2, _SQUARE), must=0.90, goal=1.10),
        Case(wan_480p, Pattern(0.2, _ENGINE), must=1.03, goal=1.12),
        Case(wan_480p, Pattern(0.2), Measure.AGAINST_NO_DROPOUT, kernel=Kernel.DROPOUT),
        Case(wan_480p, Pattern(0.2, _FINE)),
        Case(wan_480p, None),
        Case(wan_480p, Pattern(0.2, kind="skewed"), Measure.AGAINST_UNIFORM),
        Case(wan_480p, None, kernel=Kernel.FLASH2),
        *(Case(wan_480p, Pattern(0.2, block), must=0.49, goal=0.58, kernel=Kernel.PORTABLE) for block in blocks),
        Case(wan_480p, Pattern(0.2, _SQUARE), kernel=Kernel.DETERMINISTIC),
        *(Case(wan_720p, Pattern(0.2, block)) for block in blocks),
        Case(llm_prefill, Pattern(0.2)),
        Case(cpu, Pattern(0.1), Measure.SPEEDUP),
    ]


def video_cases(
    workload: Workload,
    grid: Sizes | None = None,
    density: float = 0.17,
    speedup: Targets = _NO_TARGETS,
    memory: Targets = _NO_TARGETS,
) -> list[Case]:
    """The whole call, each stage, and on a GPU the memory."""
    video, pattern = replace(workload, video=True, grid=grid), Pattern(density, _ENGINE)
    cases = [Case(video, pattern, Measure.SPEEDUP, *speedup, Kernel.VIDEO)]
    cases += [Case(video, pattern, Measure.SHARE_OF_CALL, kernel=Kernel.VIDEO, stage=stage) for stage in Staged.STAGES]
    if workload.on_gpu:
        cases.append(Case(video, pattern, Measure.EXTRA_OVER_INPUTS, *memory, Kernel.VIDEO))
    return cases


def _with_8_bits(
    cases: list[Case], speedup: Targets = _NO_TARGETS, portable_over_sol_attn: Targets = _NO_TARGETS
) -> list[Case]:
    """Adds to a GPU's `video_cases` the call in 8 bits, by default and on the portable kernels, beside Sol-Attn."""
    memory = cases[-1]
    call = partial(Case, memory.workload, memory.pattern)
    return [
        *cases,
        call(Measure.SPEEDUP, *speedup, Kernel.VIDEO_EIGHT_BIT),
        replace(memory, kernel=Kernel.VIDEO_EIGHT_BIT),
        call(Measure.SPEEDUP_OVER_SOL_ATTN, kernel=Kernel.VIDEO_EIGHT_BIT),
        call(Measure.SPEEDUP, kernel=Kernel.PORTABLE_VIDEO_EIGHT_BIT),
        call(Measure.SPEEDUP_OVER_SOL_ATTN, *portable_over_sol_attn, Kernel.PORTABLE_VIDEO_EIGHT_BIT),
    ]


def _short() -> list[Case]:
    whole, *others = video_cases(SHORT, speedup=(1.2, 2))
    return [whole, replace(whole, measure=Measure.WALL_SPEEDUP), *others]


_GRID_720P = 21, 45, 80
_WORKSPACE = 0.4, 0.2

CASES = (
    *_wan(WAN_480P, usual=(1.00, 1.18), engine=(1.00, 1.18), must_64x64=0.82),
    Case(WAN_480P, Pattern(0.2), must=0.48, goal=0.58, kernel=Kernel.PORTABLE),
    Case(WAN_480P, Pattern(0.2), Measure.SPEEDUP_OVER_TWIN, must=1, kernel=Kernel.PORTABLE_EIGHT_BIT),
    Case(
        replace(WAN_480P, dtype="float16"),
        Pattern(0.1, _SQUARE),
        Measure.SPEEDUP_OVER_EFFICIENT,
        must=2,
        goal=5,
        kernel=Kernel.PLAIN_TORCH,
    ),
    Case(WAN_480P, Pattern(0.2), Measure.AGAINST_NO_DROPOUT, must=0.6, goal=0.85, kernel=Kernel.DROPOUT),
    Case(replace(WAN_480P, dim=64), Pattern(0.2), must=0.85, goal=1.05),
    *_wan(WAN_720P, usual=(1.08, 1.22), engine=(1.15, 1.28), must_64x64=0.72),
    Case(WAN_720P, Pattern(0.1), kernel=Kernel.EIGHT_BIT),
    Case(WAN_720P, Pattern(0.2), must=1.65, goal=2.0, kernel=Kernel.EIGHT_BIT),
    Case(WAN_720P, Pattern(0.5), must=1.40, goal=1.80, kernel=Kernel.EIGHT_BIT),
    Case(WAN_720P, Pattern(0.2), Measure.EXTRA_OVER_INPUTS, must=0.55, goal=0.35, kernel=Kernel.EIGHT_BIT),
    Case(WAN_720P, Pattern(0.2), must=0.56, goal=0.66, kernel=Kernel.PORTABLE),
    Case(WAN_720P, Pattern(0.2), must=0.85, goal=1.15, kernel=Kernel.PORTABLE_EIGHT_BIT),
    Case(HUNYUAN_720P, Pattern(0.2)),
    Case(replace(HUNYUAN_720P, dtype="float16"), None, Measure.SPEEDUP, must=1.05, goal=1.15),
    Case(WIDE, None),
    Case(WIDE, Pattern(0.2)),
    *(Case(workload, None, Measure.SPEEDUP, must=0.9, goal=1.1) for workload in (DECODE, DECODE_BATCH)),
    *(Case(H3, Pattern(0.2), kernel=kernel) for kernel in (Kernel.OURS, Kernel.EIGHT_BIT, Kernel.PORTABLE_EIGHT_BIT)),
    Case(FLASHVSR, Pattern(0.125, _SQUARE, "uneven"), Measure.AGAINST_UNIFORM, must=0.93, goal=0.98),
    Case(FLASHVSR, Pattern(0.5, _SQUARE, "uneven"), Measure.AGAINST_UNIFORM, must=0.93, goal=0.98),
    # Both at once: a full row is longer here than a multiprocessor's whole share of the work.
    Case(FLASHVSR, Pattern(0.125, _SQUARE, "skewed"), Measure.AGAINST_UNIFORM),
    Case(LLM_PREFILL, Pattern(0.2), must=0.85, goal=1.05),
    Case(SMALL, Pattern(0.8), Measure.SPEEDUP, must=1.2, goal=1.35),
    Case(SMALL, Pattern(0.2), Measure.SPEEDUP, must=4, goal=5),
    Case(SMALL, Pattern(0.2), Measure.WALL_SPEEDUP, must=3, goal=4.3),
    Case(SMALL, Pattern(0.2), Measure.HOST_MICROSECONDS, must=50, goal=20),
    _memory(SMALL),
    Case(CPU, Pattern(0.1), Measure.SPEEDUP, must=7, goal=11),
    Case(replace(CPU, dtype="bfloat16"), Pattern(0.1), Measure.SPEEDUP, must=7, goal=11),
    Case(CPU_DECODE, None, Measure.SPEEDUP, must=0.9, goal=1.1),
    Case(replace(CPU_DECODE, dtype="bfloat16"), None, Measure.SPEEDUP, must=0.9, goal=1.1),
    *_backward(),
    *video_cases(WAN_480P, (21, 30, 52)),
    *_with_8_bits(
        video_cases(WAN_720P, _GRID_720P, speedup=(5.3, 6.2), memory=_WORKSPACE),
        speedup=(7.2, 9),
        portable_over_sol_attn=(1.25, 2),
    ),
    *_with_8_bits(video_cases(WAN_720P, _GRID_720P, 0.05, speedup=(13, 16), memory=_WORKSPACE), speedup=(16, 22)),
    *video_cases(HUNYUAN_720P, (33, 45, 80)),
    *_with_8_bits(video_cases(H3)),
    *_short(),
    *video_cases(WIDE, speedup=(3, 4.5)),
    video_cases(replace(WAN_480P, backward=True), (21, 30, 52), speedup=(4, 5.5))[0],
    *video_cases(CPU, (8, 32, 32)),
)
