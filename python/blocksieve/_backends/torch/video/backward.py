"""The backward pass of video_attention: attention's own for the kept blocks, and then the tail's."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from blocksieve._backends.torch.attention.backward_pass import backward
from blocksieve._backends.torch.attention.forward_pass import forward
from blocksieve._backends.torch.attention.rules import rules_of
from blocksieve._backends.torch.common.arithmetic import plain_arithmetic
from blocksieve._backends.torch.video.moments import Moments
from blocksieve._backends.torch.video.ordering import to_places, to_tokens
from blocksieve._backends.torch.video.pooling import Pooling
from blocksieve._backends.torch.video.tail import Tail
from blocksieve._types.video import ChoiceArrays, VideoOptions


def video_backward(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, chosen: ChoiceArrays, options: VideoOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """From options whose lists have been uploaded. The out and the lse of the kept blocks are computed again."""
    if q.numel() == 0:  # Then nothing was chosen.
        return q.clone(), k.clone().zero_(), v.clone().zero_()
    q_order, k_order, mask = chosen.q_order, chosen.k_order, chosen.mask
    exact = replace(rules_of(options.attention, q), bits=mask._bits, kv_blocks=mask.shape[3], block=mask.block)
    with plain_arithmetic(q.device):
        queries, keys, values = to_places(q, q_order), to_places(k, k_order), to_places(v, k_order)
        d_out = to_places(d_out, q_order)
        out, lse = forward(queries, keys, values, exact, wants_lse=True)
        assert lse is not None
        if options.tail:
            moments = Moments(chosen.variances, chosen.slope, chosen.reach)
            tail = Tail(
                queries, Pooling(keys, chosen.probe, exact.key_lengths), moments, values, mask._bits, exact.scale
            )
            d_out, d_lse, *of_tail = tail.differentiate(out, lse, d_out)
            of_kept = backward(queries, keys, values, out, lse, d_out, d_lse, exact)
            dq, dk, dv = (gradient.add_(part) for gradient, part in zip(of_kept, of_tail))
        else:
            dq, dk, dv = backward(queries, keys, values, out, lse, d_out, None, exact)
        return to_tokens(dq, q_order, q), to_tokens(dk, k_order, k), to_tokens(dv, k_order, v)
