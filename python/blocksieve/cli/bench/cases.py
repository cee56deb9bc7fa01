"""What is measured, and the targets. Those for a GPU are set for an H100."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import Optional

from blocksieve._api.staged_video import Staged
from blocksieve.cli.bench.masks import Pattern
from blocksieve.cli.common.grids import Sizes
from blocksieve.cli.common.workloads import (
    CPU,
    FLASHVSR,
    HUNYUAN_720P,
    LLM_PREFILL,
    SMALL,
    WAN_480P,
    WAN_720P,
    Workload,
)

MIB = 1 << 20

Targets = tuple[Optional[float], Optional[float]]  # must, goal


class Kernel(Enum):
    OURS = "blocksieve"
    EIGHT_BIT = "blocksieve, 8 bits"
    PORTABLE = "blocksieve, sm80"
    PORTABLE_EIGHT_BIT = "blocksieve, sm80, 8 bits"
    DETERMINISTIC = "blocksieve, sm80, deterministic"
    PLAIN_TORCH = "blocksieve, torch"
    SELECT = "select"
    VIDEO = "video_attention"
    VIDEO_EIGHT_BIT = "video_attention, 8 bits"
    CUDNN = "cuDNN"
    FLASH2 = "FlashAttention-2"
    FLEX = "FlexAttention"
    EFFICIENT = "memory-efficient"
    TORCH = "torch"

    @property
    def backend(self) -> str | None:
        """The back end of ours that it forces."""
        return {Kernel.PORTABLE: "sm80", Kernel.DETERMINISTIC: "sm80", Kernel.PLAIN_TORCH: "torch"}.get(self.twin)

    @property
    def twin(self) -> Kernel:
        """The same in full precision."""
        return {
            Kernel.EIGHT_BIT: Kernel.OURS,
            Kernel.PORTABLE_EIGHT_BIT: Kernel.PORTABLE,
            Kernel.VIDEO_EIGHT_BIT: Kernel.VIDEO,
        }.get(self, self)

    @property
    def precision(self) -> str:
        return "full" if self is self.twin else "8bit"

    @property
    def is_our_attention(self) -> bool:
        return self.twin is Kernel.OURS or self.backend is not None


class Measure(Enum):
    """The dense kernel is cuDNN's on a GPU and torch's on the CPU; without torch it is our own."""

    EFFICIENCY = "efficiency"  # FLOP/s on the kept pairs, over the dense kernel's
    AGAINST_UNIFORM = "rate / uniform"  # FLOP/s, over ours on a uniform mask of equal density
    SPEEDUP = "speed-up"  # over the dense kernel, with launches queued
    SPEEDUP_OVER_EFFICIENT = "speed-up / mem-eff."  # over torch's memory-efficient attention, which older GPUs have
    SPEEDUP_OVER_TWIN = "speed-up / 16 bits"  # of an 8-bit kernel, over the same back end in full precision
    SPEEDUP_WITH_SELECT = "speed-up, selecting"  # of select and attention together
    WALL_SPEEDUP = "speed-up, wall clock"  # with from_dense, and a wait after each call
    HOST_MICROSECONDS = "host time, us"
    EXTRA_MIB = "extra memory, MiB"  # beyond the output and the mask
    EXTRA_OVER_INPUTS = "extra memory / qkv"  # the same, over the bytes of q, k and v together
    SHARE_OF_CALL = "share of the call"  # a stage's time alone, over that of the whole call

    @property
    def is_memory(self) -> bool:
        return self in (Measure.EXTRA_MIB, Measure.EXTRA_OVER_INPUTS)

    def meets(self, value: float, target: float) -> bool:
        return value <= target if self.is_memory or self is Measure.HOST_MICROSECONDS else value >= target


@dataclass(frozen=True)
class Case:
    workload: Workload
    pattern: Pattern | None  # None: no mask
    measure: Measure = Measure.EFFICIENCY
    must: float | None = None
    goal: float | None = None
    kernel: Kernel = Kernel.OURS
    stage: str | None = None  # of video_attention


_SQUARE, _ENGINE, _FINE = (128, 128), (128, 64), (64, 64)


def _memory(workload: Workload) -> Case:
    return Case(workload, Pattern(0.2), Measure.EXTRA_MIB, must=1 + 0.01 * workload.q_bytes / MIB, goal=0)


def _wan(workload: Workload, must: float, goal: float, must_64x64: float) -> list[Case]:
    half = replace(workload, dtype="float16")
    blocks = _SQUARE, _ENGINE
    return [
        *(Case(workload, Pattern(d, block), must=must, goal=goal) for block in blocks for d in (0.1, 0.2, 0.5)),
        *(Case(workload, Pattern(density, _FINE), must=must_64x64, goal=0.95) for density in (0.2, 0.5)),
        Case(workload, None, must=1.12, goal=1.25),
        Case(workload, Pattern(0.2, kind="skewed"), Measure.AGAINST_UNIFORM, must=0.93, goal=0.98),
        Case(workload, Pattern(0.2), Measure.SPEEDUP_WITH_SELECT, kernel=Kernel.SELECT),
        _memory(workload),
        Case(workload, None, kernel=Kernel.FLASH2),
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
        Case(wan_480p, Pattern(0.2, _ENGINE), must=0.85, goal=1.05),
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
    workload: Workload, grid: Sizes, speedup: Targets = (None, None), memory: Targets = (None, None)
) -> list[Case]:
    """The whole call, each stage, and on a GPU the memory."""
    whole = Case(replace(workload, grid=grid), Pattern(0.17, _ENGINE), Measure.SPEEDUP, kernel=Kernel.VIDEO)
    cases = [replace(whole, must=speedup[0], goal=speedup[1])]
    cases += [replace(whole, measure=Measure.SHARE_OF_CALL, stage=stage) for stage in Staged.STAGES]
    if workload.on_gpu:
        cases.append(replace(whole, measure=Measure.EXTRA_OVER_INPUTS, must=memory[0], goal=memory[1]))
    return cases


_VIDEO_720P = video_cases(WAN_720P, (21, 45, 80), speedup=(5.3, 6.2), memory=(1.1, 0.55))

CASES = (
    *_wan(WAN_480P, must=1.00, goal=1.18, must_64x64=0.82),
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
    Case(replace(WAN_480P, dim=64), Pattern(0.2), must=0.85, goal=1.05),
    *_wan(WAN_720P, must=1.08, goal=1.22, must_64x64=0.72),
    Case(WAN_720P, Pattern(0.1), kernel=Kernel.EIGHT_BIT),
    *(Case(WAN_720P, Pattern(density), must=1.40, goal=1.80, kernel=Kernel.EIGHT_BIT) for density in (0.2, 0.5)),
    Case(WAN_720P, Pattern(0.2), Measure.EXTRA_OVER_INPUTS, must=0.55, goal=0.35, kernel=Kernel.EIGHT_BIT),
    Case(HUNYUAN_720P, Pattern(0.2)),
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
    *_backward(),
    *video_cases(WAN_480P, (21, 30, 52)),
    *_VIDEO_720P,
    replace(_VIDEO_720P[0], must=7.2, goal=9, kernel=Kernel.VIDEO_EIGHT_BIT),
    replace(_VIDEO_720P[-1], kernel=Kernel.VIDEO_EIGHT_BIT),
    *video_cases(HUNYUAN_720P, (33, 45, 80)),
    *video_cases(CPU, (8, 32, 32)),
)
