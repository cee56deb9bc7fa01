"""Block-sparse attention whose skipped blocks are free."""

from blocksieve._abi import library as _native
from blocksieve._api.attention import attention, backends, varlen_attention
from blocksieve._api.dropout import Dropout
from blocksieve._api.mask import BlockMask
from blocksieve._api.select import select
from blocksieve._api.video import video_attention
from blocksieve._api.video_choice import VideoChoice
from blocksieve._types.options import Streaming
from blocksieve.integrations.apply import Handle, apply

__all__ = [
    "BlockMask",
    "Dropout",
    "Handle",
    "Streaming",
    "VideoChoice",
    "apply",
    "attention",
    "backends",
    "select",
    "varlen_attention",
    "video_attention",
]
__version__ = _native.version()
