"""Block-sparse attention whose skipped blocks are free.

The package has layers. Each uses only those below it, which tests/test_layers.py enforces:

    cli/            the commands, a folder for each
    integrations/   `apply`, and a folder for each host; beside it, distributed.py
    _api/           the public functions and classes
    _torch_ops/     the same as torch operators, for autograd, autocast and torch.compile
    _dispatch.py    chooses a back end, and warns
    _backends/      native/ calls the library; torch/ is plain PyTorch
    _arguments/     checks what callers pass
    _types/         masks, options and results
    arrays/         torch, NumPy and CuPy behind one interface
    _abi/           include/blocksieve.h for Python
"""

from blocksieve._abi.library import version as _version
from blocksieve._api.attention import attention, backends, varlen_attention
from blocksieve._api.dropout import Dropout
from blocksieve._api.mask import BlockMask
from blocksieve._api.sdpa.function import scaled_dot_product_attention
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
    "scaled_dot_product_attention",
    "select",
    "varlen_attention",
    "video_attention",
]
__version__ = _version()
