"""scaled_dot_product_attention: torch's signature, for hosts that swap one function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from blocksieve._api.sdpa.length import is_long
from blocksieve._arguments import scalars
from blocksieve._arguments.defaults import DEFAULT_DENSITY, LEAST_SPARSE_KEYS
from blocksieve._arguments.options import checked_host_precision
from blocksieve._arguments.video import checked_exact, checked_share
from blocksieve.arrays import Array
from blocksieve.arrays.torch_private import own_attention


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    density: float | None = None,
    min_tokens: int = LEAST_SPARSE_KEYS,
    precision: str = "auto",
    exact: Sequence[Sequence[int]] | None = None,
) -> Any:
    """torch's function of this name, but long self-attention is approximated by `video_attention`.

    What is short or causal goes to torch's own. So does a long call that has dropout, a mask that does more than hide
    tokens, or no native kernel; that warns once, with the reason. There is no schedule of dense steps or layers.

    Args:
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa: as in torch.
        density: in (0, 1]: the share to keep of the blocks that hold no exact token; by default 0.15.
        min_tokens: a call is long if it has at least so many keys, and half as many queries. If it has fewer
            queries than keys, they are the last tokens, as over a causal model's cache.
        precision: of the long calls, as in `video_attention`. "auto" is 8 bits where that is faster.
        exact: ranges (start, stop) of a long call's keys, such as text or audio, whose tokens attend, and are attended,
            exactly. They count hidden keys too.
    """
    # video_attention's own default would leave a call dense that a lower min_tokens has made long.
    share = DEFAULT_DENSITY if density is None else checked_share(scalars.real(density, "density"), "density")
    # Each call shows in a short attention's time, and the defaults need no check.
    if precision != "auto":
        checked_host_precision(precision)
    edges = () if exact is None else checked_exact(exact)
    if type(min_tokens) is not int or min_tokens != LEAST_SPARSE_KEYS:
        min_tokens = scalars.reach(min_tokens, "min_tokens")
    if is_causal is False and is_long(query, key, min_tokens):
        from blocksieve._api.sdpa import routing

        settings = routing.Settings(share, precision, edges)
        return routing.route(query, key, value, attn_mask, dropout_p, scale, enable_gqa, settings)
    return own_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
