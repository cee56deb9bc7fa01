"""The API as torch operators, for torch's tracers and dispatch modes, none of which sees a call through ctypes.

While one is active, each public function hands over to its namesake here, which calls an operator. torch runs the
operator's kernel with them all suspended. Eager calls share the rules for autocast and autograd, but call no operator,
whose dispatch would multiply their host time; only video_attention does, and only for a gradient.
"""

from blocksieve._torch_ops.attending import attention, eager_attention
from blocksieve._torch_ops.common import checked_autocast
from blocksieve._torch_ops.dropping import dropout_kept
from blocksieve._torch_ops.masks import count_pairs, mask_from_dense, mask_from_indices, mask_to_dense, select
from blocksieve._torch_ops.video import eager_video_attention, video_attention
from blocksieve._torch_ops.wrappers import on_wrappers

__all__ = [
    "attention",
    "checked_autocast",
    "count_pairs",
    "dropout_kept",
    "eager_attention",
    "eager_video_attention",
    "mask_from_dense",
    "mask_from_indices",
    "mask_to_dense",
    "on_wrappers",
    "select",
    "video_attention",
]
