"""What a row of the benchmark is: a kernel, a measure of it on a workload, and its targets."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from blocksieve.cli.bench.masks import Pattern
from blocksieve.cli.common.workloads import Workload

MIB = 1 << 20


class Kernel(Enum):
    OURS = "blocksieve"
    EIGHT_BIT = "blocksieve, 8 bits"
    DROPOUT = "blocksieve, dropout"
    PORTABLE = "blocksieve, sm80"
    PORTABLE_EIGHT_BIT = "blocksieve, sm80, 8 bits"
    DETERMINISTIC = "blocksieve, sm80, deterministic"
    PLAIN_TORCH = "blocksieve, torch"
    SELECT = "select"
    VIDEO = "video_attention"
    VIDEO_EIGHT_BIT = "video_attention, 8 bits"
    PORTABLE_VIDEO = "video_attention, sm80"
    PORTABLE_VIDEO_EIGHT_BIT = "video_attention, sm80, 8 bits"
    CUDNN = "cuDNN"
    FLASH2 = "FlashAttention-2"
    FLASH4 = "FlashAttention-4"
    SOL_ATTN = "Sol-Attn"
    FLEX = "FlexAttention"
    EFFICIENT = "memory-efficient"
    TORCH = "torch"

    @property
    def backend(self) -> str | None:
        """The back end of ours that it forces."""
        if self.twin in (Kernel.PORTABLE, Kernel.DETERMINISTIC, Kernel.PORTABLE_VIDEO):
            return "sm80"
        return "torch" if self is Kernel.PLAIN_TORCH else None

    @property
    def twin(self) -> Kernel:
        """The same in full precision."""
        return {
            Kernel.EIGHT_BIT: Kernel.OURS,
            Kernel.PORTABLE_EIGHT_BIT: Kernel.PORTABLE,
            Kernel.VIDEO_EIGHT_BIT: Kernel.VIDEO,
            Kernel.PORTABLE_VIDEO_EIGHT_BIT: Kernel.PORTABLE_VIDEO,
        }.get(self, self)

    @property
    def precision(self) -> str:
        return "full" if self is self.twin else "8bit"

    @property
    def is_our_attention(self) -> bool:
        return self.twin in (Kernel.OURS, Kernel.DROPOUT, Kernel.PORTABLE, Kernel.DETERMINISTIC, Kernel.PLAIN_TORCH)

    @property
    def is_our_video(self) -> bool:
        return self.twin in (Kernel.VIDEO, Kernel.PORTABLE_VIDEO)

    @property
    def selects(self) -> bool:
        """It is given a density, and chooses its own blocks."""
        return self.is_our_video or self in (Kernel.SELECT, Kernel.SOL_ATTN)


class Measure(Enum):
    """The dense kernel is cuDNN's on a GPU and torch's on the CPU; without torch it is our own."""

    EFFICIENCY = "efficiency"  # FLOP/s on the kept pairs, over the dense kernel's
    AGAINST_UNIFORM = "rate / uniform"  # FLOP/s, over ours on a uniform mask of equal density
    AGAINST_NO_DROPOUT = "rate / no dropout"
    SPEEDUP = "speed-up"  # over the dense kernel, with launches queued
    SPEEDUP_OVER_EFFICIENT = "speed-up / mem-eff."  # over torch's memory-efficient attention, which older GPUs have
    SPEEDUP_OVER_TWIN = "speed-up / 16 bits"  # of an 8-bit kernel, over the same back end in full precision
    SPEEDUP_OVER_SOL_ATTN = "speed-up / Sol-Attn"  # of a whole call, over comfy-kitchen's at equal density
    SPEEDUP_WITH_SELECT = "speed-up, selecting"  # of select and attention together
    WALL_SPEEDUP = "speed-up, wall clock"  # with from_dense if there is a mask, and a wait after each call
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

    @property
    def needs_peer(self) -> bool:
        """Apart from the dense baselines, which come with torch."""
        peers = Kernel.FLASH2, Kernel.FLASH4, Kernel.FLEX, Kernel.SOL_ATTN
        return self.kernel in peers or self.measure is Measure.SPEEDUP_OVER_SOL_ATTN
