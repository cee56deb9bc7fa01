"""attn_implementation="blocksieve" for transformers: sparse attention over long prompts."""

from __future__ import annotations

import inspect
from typing import Any

from blocksieve._abi import header
from blocksieve._arguments import scalars
from blocksieve._arguments.video import checked_share

try:
    import transformers
    from transformers.masking_utils import sdpa_mask
except ImportError as error:
    raise ImportError(
        "this needs torch, and transformers 5.4 or later: pip install torch 'transformers>=5.4'"
    ) from error
if "q_length" not in inspect.signature(sdpa_mask).parameters:
    raise ImportError(f"transformers is at {transformers.__version__}, expected 5.4 or later")

from blocksieve.integrations.transformers._attention import Attention
from blocksieve.integrations.transformers._masks import make_mask
from blocksieve.integrations.transformers._prefill import Settings

__all__ = ["Attention", "register"]


def register(
    density: float = 0.3,
    *,
    min_tokens: int = 4096,
    name: str = "blocksieve",
    local: int = 256,
    dense_queries: int = 256,
) -> Attention:
    """Makes `attn_implementation="blocksieve"` available. A later call changes it, for loaded models too.

    Args:
        density: in (0, 1], as in `select`, which keeps the first block of keys too.
        min_tokens: a sequence with fewer keys is attended exactly.
        name: "blocksieve" and any ending, for models that are to have different settings in one process.
        local: each block of queries keeps so many keys before it, on top of the density.
        dense_queries: the last so many queries of a prompt, from which the answer starts, are attended exactly.
    """
    density = checked_share(scalars.real(density, "density"), "density")
    min_tokens = scalars.integer(min_tokens, "min_tokens", 0, header.MAX_TOKENS)
    # transformers reads meanings into other names, and those of its own implementations must stay theirs.
    if not (isinstance(name, str) and name.startswith("blocksieve") and name.isidentifier()):
        raise ValueError(f"name is {name!r}, expected 'blocksieve', then only letters, digits and underscores")
    pins = scalars.reach(local, "local"), scalars.reach(dense_queries, "dense_queries")
    attention = Attention(Settings(density, min_tokens, *pins))

    def mask(**request: Any) -> object:
        return make_mask(min_tokens, request)

    transformers.AttentionInterface.register(name, attention._forward)
    transformers.AttentionMaskInterface.register(name, mask)
    return attention
