"""The one form in which a mask of FlexAttention is refused. It advises nothing: any near mask gives another result."""


def refusal(seen: str, wanted: str) -> ValueError:
    return ValueError(f"mask is a FlexAttention BlockMask {seen}, expected {wanted}")
