"""Puts the lists among the options on the device, just before a back end runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from blocksieve._arguments import scalars
from blocksieve._types.options import Options, Streaming
from blocksieve._types.video import VideoOptions
from blocksieve.arrays import Array, kind_of


def upload_lists(options: Options, k: Array) -> Options:
    """The options, with each list, and a seed that is a number, as an array on k's device. Themselves if none."""
    lengths, streaming, modifiers = options.key_lengths, options.streaming, options.modifiers
    if modifiers is not None and (dropout := modifiers.dropout) is not None and isinstance(dropout.seed, int):
        dropout = dropout._replace(seed=kind_of(k, "k").given_seed(k, dropout.seed))
        options = options._replace(modifiers=modifiers._replace(dropout=dropout))
    if isinstance(lengths, (list, tuple)):
        options = options._replace(key_lengths=_upload(scalars.length_list(lengths, k), "key_lengths", k))
    if streaming is not None and (isinstance(streaming.sink, list) or isinstance(streaming.local, list)):
        ranges = _upload(streaming.sink, "sink", k), _upload(streaming.local, "local", k)
        options = options._replace(streaming=Streaming(*ranges, streaming.block))
    return options


def upload_video_lists(options: VideoOptions, k: Array) -> VideoOptions:
    """The options, with each list as an array on k's device, and the exact ranges as one on the host."""
    if len(options.exact):
        options = options._replace(exact=np.array(options.exact, np.int64))
    if isinstance(options.share, list):
        options = options._replace(share=_upload(options.share, options.share_name, k, "float32"))
    attention = upload_lists(options.attention, k)
    return options if attention is options.attention else options._replace(attention=attention)


def _upload(value: Any, name: str, like: Array, dtype: str = "int64") -> Any:
    if not isinstance(value, list):
        return value
    kind = kind_of(like, "k")
    if kind.is_capturing(like):  # A replay would copy from host memory that is long gone.
        raise ValueError(f"{name} is a list, expected an array on the GPU while a CUDA graph is captured")
    return kind.from_numpy(like, np.array(value, dtype))
