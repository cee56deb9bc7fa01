"""Everything about a call of video_attention but q, k and v; and what it chooses."""

from __future__ import annotations

from typing import Any, NamedTuple

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import Options
from blocksieve._types.shapes import mask_shape
from blocksieve.arrays import Array


class VideoOptions(NamedTuple):
    """Python values here have been checked. Arrays, and whatever depends on q and k, are left to the core."""

    grid: tuple[int, int, int] | None
    grid_start: int
    share: Any  # a float for all heads, or a list or an array with one for each; None: the default
    by_top_p: bool = False
    tail: bool = True
    attention: Options = Options()  # its scale, key_lengths, backend, deterministic and eight_bit
    exact: Any = ()  # starts and stops, in turn

    @property
    def backend(self) -> str | None:
        return self.attention.backend

    @property
    def eight_bit(self) -> bool:
        return self.attention.eight_bit

    @property
    def share_name(self) -> str:
        return "top_p" if self.by_top_p else "density"

    @property
    def head_shares(self) -> Any:
        """The list or the array, if each head has a share of its own."""
        return None if isinstance(self.share, float) else self.share

    def in_full_precision(self) -> VideoOptions:
        return self._replace(attention=self.attention.in_full_precision())


class ChoiceArrays(NamedTuple):
    """The arrays of a VideoChoice, and two for the backward pass. blocksieve_video_args describes them all."""

    q_order: Array
    k_order: Array
    probe: Array
    variances: Array
    slope: Array
    reach: Array
    lse: Array
    tail_shares: Array
    mask: MaskBits


# Of each of those, but for the mask.
CHOICE_AXES = (
    ("batch", "heads", "tokens"),
    ("batch", "kv_heads", "tokens"),
    ("batch", "kv_heads", "dim"),
    ("batch", "kv_heads", "key blocks"),
    ("batch", "kv_heads", "dim", "dim"),
    ("batch", "kv_heads"),
    ("batch", "heads", "tokens"),
    ("batch", "heads", "tokens"),
)


def choice_forms(q: Array, k: Array) -> list[tuple[tuple[int, ...], str | None]]:
    """The shape and the dtype of each array of a choice, but for the mask. None is q's dtype."""
    (batch, kv_heads, _, dim), blocks = k.shape, mask_shape(q, k, VIDEO_BLOCK)[3]
    return [
        (tuple(q.shape[:3]), "int32"),
        (tuple(k.shape[:3]), "int32"),
        ((batch, kv_heads, dim), "float32"),
        ((batch, kv_heads, blocks), "float32"),
        ((batch, kv_heads, dim, dim), None),
        ((batch, kv_heads), "float32"),
        *[(tuple(q.shape[:3]), "float32")] * 2,
    ]
