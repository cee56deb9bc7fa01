"""Tells the long calls from the rest. Every call of a model pays for this, so it is kept cheap."""

from __future__ import annotations

from typing import Any


def is_long(query: Any, key: Any, min_tokens: int) -> bool:
    """Many queries over few keys attend to a prompt, and few over many would not repay the ordering of the keys.

    What has no number of tokens, such as a nested tensor or no tensor at all, is not long.
    """
    import torch

    if not (isinstance(query, torch.Tensor) and isinstance(key, torch.Tensor)) or query.is_nested or key.is_nested:
        return False
    return query.ndim > 1 and key.ndim > 1 and key.shape[-2] >= min_tokens and query.shape[-2] >= min_tokens
