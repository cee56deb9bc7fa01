"""The shapes of the sweep: those of common models, which the other workloads do not have."""

from __future__ import annotations

import math
from typing import NamedTuple


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_tokens: int
    kv_tokens: int
    dim: int

    def __str__(self) -> str:
        heads = str(self.heads) if self.kv_heads == self.heads else f"{self.heads}/{self.kv_heads}"
        return f"{self.batch} x {heads} x {self.q_tokens} x {self.kv_tokens} x {self.dim}"


def grid_of(tokens: int) -> tuple[int, int, int]:
    """Frames, rows and columns of a video with so many tokens: 30 x 50 a frame, where that divides them."""
    columns = math.gcd(tokens, 50)
    rows = math.gcd(tokens // columns, 30)
    return tokens // (rows * columns), rows, columns


TINY = Shape(1, 4, 4, 16, 16, 32)
WINDOWS = Shape(64, 3, 3, 49, 49, 32)
FRAMES = Shape(256, 8, 8, 16, 16, 40)
PATCHES = Shape(4, 12, 12, 197, 197, 64)
TEXT = Shape(2, 12, 12, 512, 512, 64)
CROSS = Shape(1, 8, 8, 4096, 77, 40)
PROMPT = Shape(1, 8, 2, 1500, 1500, 128)
WIDE = Shape(1, 2, 2, 1300, 1300, 256)
NARROW = Shape(1, 8, 8, 2000, 2000, 16)
EARLY_TOKEN = Shape(1, 12, 12, 1, 100, 64)
LATE_TOKEN = Shape(1, 32, 8, 1, 3000, 128)
MANY_TOKENS = Shape(32, 16, 16, 1, 300, 64)
DRAFT = Shape(1, 32, 8, 16, 2000, 128)
CLIP = Shape(1, 1, 1, 9000, 9000, 64)
SMALL_CLIP = Shape(1, 4, 4, 3000, 3000, 128)
DEEP_CLIP = Shape(1, 1, 1, 12_000, 12_000, 128)
STILL = Shape(1, 4, 4, 300, 300, 64)
QUESTION = Shape(1, 4, 2, 200, 200, 64)
ESSAY = Shape(1, 2, 1, 6000, 6000, 64)

DECODING = EARLY_TOKEN, LATE_TOKEN, MANY_TOKENS
DENSE = TINY, WINDOWS, FRAMES, PATCHES, TEXT, CROSS, PROMPT, WIDE, NARROW, *DECODING, DRAFT

# Those above would leave most of a GPU idle, and show little but the host's time.
MANY_WINDOWS = Shape(2048, 3, 3, 49, 49, 32)
MANY_FRAMES = Shape(4096, 8, 8, 16, 16, 40)
IMAGES = Shape(64, 12, 12, 577, 577, 64)
CAPTION = Shape(2, 12, 12, 20_000, 512, 128)
DOCUMENT = Shape(2, 32, 8, 5000, 5000, 128)
WIDE_DOCUMENT = Shape(1, 16, 8, 6000, 6000, 256)
ODD_HEADS = Shape(2, 16, 16, 4096, 4096, 72)
LONG_CACHE = Shape(1, 28, 4, 1, 100_000, 128)
MANY_CACHES = Shape(128, 32, 8, 1, 1500, 128)
LONG_DRAFT = Shape(4, 32, 8, 8, 12_000, 128)
PREFILL_STEP = Shape(1, 32, 8, 100, 30_000, 128)
SHORT_VIDEO = Shape(1, 24, 24, 9000, 9000, 128)
VIDEO = Shape(2, 30, 30, 17_776, 17_776, 64)
WIDE_VIDEO = Shape(1, 12, 12, 24_000, 24_000, 128)
BOOK = Shape(1, 16, 4, 30_000, 30_000, 128)

GPU_DENSE = (
    *(TINY, PATCHES, TEXT, CROSS, PROMPT, EARLY_TOKEN, LATE_TOKEN, MANY_WINDOWS, MANY_FRAMES, IMAGES, CAPTION),
    *(DOCUMENT, WIDE_DOCUMENT, ODD_HEADS, LONG_CACHE, MANY_CACHES, LONG_DRAFT, PREFILL_STEP),
)
