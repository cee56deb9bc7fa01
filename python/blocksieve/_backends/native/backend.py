"""The back end that calls the library."""

from __future__ import annotations

from blocksieve._backends.native import masks, stages, video
from blocksieve._backends.native.attention import backward, forward, packed_forward


class NativeBackend:
    """Its methods are the functions themselves, since each Python call shows in the host time."""

    attention = staticmethod(forward)
    packed_attention = staticmethod(packed_forward)
    attention_backward = staticmethod(backward)
    video_attention = staticmethod(video.forward)
    video_backward = staticmethod(video.backward)
    select = staticmethod(masks.select)
    mask_from_dense = staticmethod(masks.from_dense)
    mask_from_indices = staticmethod(masks.from_indices)
    mask_to_dense = staticmethod(masks.to_dense)
    count_pairs = staticmethod(masks.count_pairs)
    gather = staticmethod(stages.gather)
    scatter = staticmethod(stages.scatter)
    rank = staticmethod(stages.rank)
