"""FlexAttention's BlockMask as `mask`: it is taken where whole blocks and a causal diagonal describe it exactly."""

from blocksieve._api.flex.calling import with_flex_mask

__all__ = ["with_flex_mask"]
