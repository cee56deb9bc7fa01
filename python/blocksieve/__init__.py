"""Block-sparse attention whose skipped blocks are free."""

from blocksieve import _native
from blocksieve._apply import Handle, apply
from blocksieve._attention import attention, backends, varlen_attention
from blocksieve._mask import BlockMask
from blocksieve._modifiers import Dropout
from blocksieve._options import Streaming
from blocksieve._select import select
from blocksieve._video import video_attention
from blocksieve._video_choice import VideoChoice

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
