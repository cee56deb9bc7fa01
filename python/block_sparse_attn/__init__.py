"""The interface of the package block_sparse_attn, translated onto Blocksieve."""

from block_sparse_attn import utils
from block_sparse_attn.block_sparse_attn_interface import (
    block_sparse_attn_func,
    block_streaming_attn_func,
    token_streaming_attn_func,
)
from block_sparse_attn.block_sparse_attn_interface_bnsh import block_sparse_attn_func_bnsh
from block_sparse_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__all__ = [
    "block_sparse_attn_func",
    "block_sparse_attn_func_bnsh",
    "block_streaming_attn_func",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "token_streaming_attn_func",
    "utils",
]
__version__ = "0.0.2"  # of the interface, not of Blocksieve
