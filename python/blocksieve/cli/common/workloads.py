"""The shapes that are measured."""

from __future__ import annotations

from dataclasses import dataclass

from blocksieve.arrays import Array
from blocksieve.cli.common.devices import DTYPES, Device
from blocksieve.cli.common.grids import Sizes
from blocksieve.cli.common.pairs import dense_flops

# Five products of a block's size, where the forward pass has two.
_BACKWARD_FLOPS = 2.5


def passes_text(video: bool, backward: bool) -> str:
    if video:
        return ", both passes of a video" if backward else ", video"
    return ", backward" if backward else ""


@dataclass(frozen=True)
class Workload:
    name: str
    heads: int
    kv_heads: int
    q_tokens: int
    kv_tokens: int
    dim: int = 128
    dtype: str = "bfloat16"
    causal: bool = False
    text_tokens: int = 0  # the last tokens, whose rows and columns are dense
    prefix_tokens: int = 0  # likewise, the first
    on_gpu: bool = True
    backward: bool = False  # the backward call is timed: alone, or for a video with its forward call
    video: bool = False  # video_attention is timed
    grid: Sizes | None = None  # of the tokens after the prefix; None is all of them
    batch: int = 1  # results are checked in the first sequence

    @property
    def pass_name(self) -> str:
        return "backward" if self.backward else "video" if self.video else "forward"

    @property
    def title(self) -> str:
        return f"{self.name}, {self.dtype}, dim {self.dim}" + passes_text(self.video, self.backward)

    @property
    def q_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.q_tokens, self.dim

    @property
    def q_bytes(self) -> int:
        return self.batch * self.heads * self.q_tokens * self.dim * DTYPES[self.dtype]

    @property
    def dense_flops(self) -> float:
        forward_passes = 1 if self.video or not self.backward else 0
        return dense_flops(self.q_shape, self.kv_tokens, self.causal) * (
            forward_passes + _BACKWARD_FLOPS * self.backward
        )

    def inputs(self, device: Device) -> tuple[Array, Array, Array]:
        """q, k and v, of normal random values: zeros would draw less power, and run faster."""
        kv_shape = self.batch, self.kv_heads, self.kv_tokens, self.dim
        q, k, v = (device.normal(shape, self.dtype, seed) for seed, shape in enumerate((self.q_shape, *[kv_shape] * 2)))
        return q, k, v


WAN_480P = Workload("wan-480p", 12, 12, 32_760, 32_760)
WAN_720P = Workload("wan-720p", 40, 40, 75_600, 75_600)
HUNYUAN_720P = Workload("hunyuan-720p", 24, 24, 119_056, 119_056, text_tokens=256)
H3 = Workload("h3", 56, 56, 37_700, 37_700, prefix_tokens=1_200)
FLASHVSR = Workload("flashvsr", 12, 12, 7_680, 30_720)
LLM_PREFILL = Workload("llm-prefill", 32, 8, 32_768, 32_768, causal=True)
SMALL = Workload("small", 24, 24, 6_656, 6_656)
SHORT = Workload("short", 24, 24, 4_608, 4_608)
WIDE = Workload("wide", 24, 24, 17_776, 17_776, dim=256)
DECODE = Workload("decode", 32, 8, 1, 32_768)
DECODE_BATCH = Workload("decode-batch", 32, 8, 1, 4_096, batch=32)
CPU = Workload("cpu", 4, 4, 8_192, 8_192, dtype="float32", on_gpu=False)
CPU_DECODE = Workload("cpu-decode", 32, 8, 1, 32_768, dtype="float32", on_gpu=False)
