"""Attention and its gradients by their formulas, and the accuracy rule that every back end is held to.

The rule: against float64, at most twice the largest error of the unfused formula computed in the input dtype, and
three times for gradients. Tensors are [batch, heads, tokens, dim]; packed sequences have a batch of one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from formulas.dropout import kept_pairs

# With fewer visible pairs than a block holds, or few elements in a gradient, the unfused formula can be exact by luck.
TINY_PAIRS = 128 * 128
TINY_ELEMENTS = 256
TINY_ULPS = 4
GRADIENT_CEILING_ULPS = 4


class Packing(NamedTuple):
    """The arguments of varlen_attention that follow q, k and v."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Changes(NamedTuple):
    """What ALiBi adds to the scores and dropout multiplies the weights by: float64 [batch, heads, rows, keys]."""

    bias: torch.Tensor | None = None
    factors: torch.Tensor | None = None
    kept_factor: float = 1.0


def visible_in_sequences(
    rows,
    queries,
    keys,
    blocks=None,
    block=(128, 128),
    causal=False,
    key_lengths=None,
    window=None,
    streaming=None,
    align_to_lengths=False,
):
    """bool [batch or 1, heads or 1, rows, keys], for sequences of one size. The letters are blocksieve.h's."""

    def along(axis, values):
        return torch.as_tensor(values, device=rows.device).long().view([-1 if at == axis else 1 for at in range(4)])

    i, j = along(2, rows), along(3, torch.arange(keys, device=rows.device))
    length = along(0, keys if key_lengths is None else key_lengths)
    shift = (length if align_to_lengths else keys) - queries
    p = i + shift
    left, right = window or (None, None)
    visible = (j < length).expand(-1, 1, len(rows), keys)
    if blocks is not None:
        on = torch.as_tensor(blocks, device=rows.device)[:, :, rows // block[0]]
        visible = visible & on.repeat_interleave(block[1], 3)[..., :keys]
    if causal:
        visible = visible & (j <= p)
    if left is not None:
        visible = visible & (p - j <= left)
    if right is not None:
        visible = visible & (j - p <= right)
    if streaming is not None:
        sink, local = along(1, streaming.sink), along(1, streaming.local)
        if streaming.block is None:
            visible = visible & ((j < sink) | (p - j < local))
        else:
            m, n = streaming.block
            g = (m * (i // m) + m - 1 + shift) // n if causal else (length - 1) // n
            visible = visible & ((j // n < sink) | (g - j // n < local))
    return visible


def visible_pairs(q, k, rows, blocks=None, block=(128, 128), causal=False, key_lengths=None, *, packing=None, **rules):
    """bool [batch, heads, rows, kv_tokens]. `rules` are `window`, `streaming` and `align_to_lengths`."""
    batch, heads, q_tokens, _ = q.shape
    if packing is None:
        visible = visible_in_sequences(rows, q_tokens, k.shape[2], blocks, block, causal, key_lengths, **rules)
        return visible.expand(batch, heads, len(rows), k.shape[2])
    # On the CPU, because a GPU would be waited for at each sequence.
    visible = torch.zeros(1, heads, q_tokens, k.shape[2], dtype=torch.bool)
    blocks, key_lengths = (None if rule is None else torch.as_tensor(rule).cpu() for rule in (blocks, key_lengths))
    q_starts, k_starts = (torch.as_tensor(starts).tolist() for starts in packing[:2])
    for index, (q_start, q_end, k_start, k_end) in enumerate(zip(q_starts, q_starts[1:], k_starts, k_starts[1:])):
        visible[:, :, q_start:q_end, k_start:k_end] = visible_in_sequences(
            torch.arange(q_end - q_start),
            q_end - q_start,
            k_end - k_start,
            None if blocks is None else blocks[None, index % len(blocks)],
            block,
            causal,
            None if key_lengths is None else key_lengths[index],
            **rules,
        )
    return visible.to(q.device)[:, :, rows]


def weight_changes(q, k, rows, dropout, alibi_slopes, packing=None, key_lengths=None, align_to_lengths=False, **_):
    """`dropout` is a Dropout with a seed, or None."""
    if dropout is None and alibi_slopes is None:
        return Changes()
    batch, heads, q_tokens, _ = q.shape
    if packing is None:
        spans = [(index, 0, q_tokens, 0, k.shape[2]) for index in range(batch)]
    else:
        q_starts, k_starts = (torch.as_tensor(starts).tolist() for starts in packing[:2])
        spans = [(0, *ends) for ends in zip(q_starts, q_starts[1:], k_starts, k_starts[1:])]
    bias, factors = (torch.zeros(batch, heads, q_tokens, k.shape[2], dtype=torch.float64) for _ in range(2))
    kept_factor = 1.0 if dropout is None else dropout.factor or 1 / (1 - dropout.probability)
    for index, (slab, q_start, q_end, k_start, k_end) in enumerate(spans):
        queries, keys = q_end - q_start, k_end - k_start
        pairs = slab, slice(None), slice(q_start, q_end), slice(k_start, k_end)
        if alibi_slopes is not None:
            end = int(key_lengths[index]) if align_to_lengths and key_lengths is not None else keys
            distances = (torch.arange(queries)[:, None] + end - queries - torch.arange(keys)).abs()
            bias[pairs] = -alibi_slopes.cpu().double().expand(len(spans), heads)[index, :, None, None] * distances
        if dropout is not None:
            factors[pairs] = kept_pairs(dropout, [index], *map(range, (heads, queries, keys)))[0].double() * kept_factor
    return Changes(
        None if alibi_slopes is None else bias.to(q.device)[:, :, rows],
        None if dropout is None else factors.to(q.device)[:, :, rows],
        kept_factor,
    )


def rounded(values, dtype):
    """A 16-bit step is summed in float32 and then rounded, as torch does it, but spelt out so that devices agree."""
    return values.to(dtype).to(torch.promote_types(dtype, torch.float32))


def dropped(values, changes, dtype):
    return values if changes.factors is None else rounded(values * changes.factors, dtype)


def scores_and_weights(q, k, visible, scale, dtype, bias=None):
    products = rounded(rounded(q, dtype) @ rounded(k, dtype).mT, dtype)
    scores = rounded(products.mul_(scale), dtype)
    if bias is not None:
        scores = rounded(scores.add_(rounded(bias, dtype)), dtype)
    hidden = ~visible
    scores.masked_fill_(hidden, -math.inf)
    weights = rounded(scores.softmax(-1), dtype)
    # Hidden keys weigh 0 already, unless their whole row is NaN, as it is if it sees none.
    return scores, weights.masked_fill_(hidden, 0) if weights[..., :1].isnan().any() else weights


def log_sum_exp(scores, weights):
    """In float64 the largest weight gives the sum, without the second round of exponentials."""
    if scores.dtype != torch.float64 or not scores.numel():
        return scores.logsumexp(-1)
    top = scores.amax(-1)
    return torch.where(top.isfinite(), top - weights.amax(-1).log(), top)


def formula(q, k, v, visible, scale, dtype, changes):
    """(out, lse), with each step's result rounded to `dtype`."""
    scores, weights = scores_and_weights(q, k, visible, scale, dtype, changes.bias)
    out = dropped(weights, changes, dtype) @ rounded(v, dtype)
    return rounded(out, dtype).double(), rounded(log_sum_exp(scores, weights), dtype).double()


def gradient_formula(q, k, v, d_out, d_lse, weights, scale, dtype, changes):
    """(dq, dk, dv) of each query head, with each step's result rounded to `dtype`."""
    q, k, v, d_out, d_lse = (rounded(tensor, dtype) for tensor in (q, k, v, d_out, d_lse))
    d_weights = dropped(rounded(d_out @ v.mT, dtype), changes, dtype)
    d_scores = rounded(d_weights.sub_((weights * d_weights).sum(3, keepdim=True)).mul_(weights), dtype)
    if d_lse.any():
        d_scores = rounded(d_scores + rounded(weights * d_lse[..., None], dtype), dtype)
    d_products = rounded(d_scores.mul_(scale), dtype)
    dv = dropped(weights, changes, dtype).mT @ d_out
    return [rounded(gradient, dtype) for gradient in (d_products @ k, d_products.mT @ q, dv)]


def score_gradient_terms(v, d_out, d_lse, weights, scale, kept_factor):
    """The size that the gradient of each q . k would have if its terms did not cancel."""
    eps_ratio = torch.finfo(torch.float32).eps / torch.finfo(v.dtype).eps
    v, d_out = v.float(), d_out.float() * kept_factor
    # The second term is for the roundings within the sum d_out . v, which is taken in float32 whatever the dtype.
    d_weights = (d_out.square() @ v.square().mT).sqrt_().add_(d_out.abs() @ v.abs().mT, alpha=eps_ratio)
    return d_weights.add_(d_lse.abs()[..., None]).mul_(weights).mul_(abs(scale))


def squared_sizes(q, k, terms):
    """Of dq and dk. Errors add up as squares, except in a row of dq, whose terms all share that of d_out . out."""
    return (terms @ k.float().abs()).square(), terms.square().mT @ q.float().square()


def largest(values) -> float:
    """The largest magnitude; infinite if there is a NaN."""
    return values.abs().nan_to_num(math.inf, math.inf).max().item() if values.numel() else 0.0


def mismatch(name, result, exact, bound, tokens=None) -> str | None:
    """Where `result` is farther from `exact` than `bound`, if anywhere. `tokens` numbers the third axis."""
    errors = torch.where(result == exact, 0, result.double() - exact).abs().nan_to_num(math.inf, math.inf)
    is_wrong = errors > bound
    if not is_wrong.any():
        return None
    at = tuple(int(index) for index in torch.unravel_index((errors * is_wrong).nan_to_num().argmax(), errors.shape))
    tokens = range(errors.shape[2]) if tokens is None else tokens.tolist()
    wrong_tokens = [tokens[index] for index in is_wrong[at[:2]].nonzero()[:, 0].unique().tolist()]
    place = ", ".join(map("{} {}".format, ("batch", "head", "token", "channel"), (*at[:2], tokens[at[2]], *at[3:])))
    return (
        f"{name} is off by {errors[at]:.3g}, and may be by {torch.as_tensor(bound).expand_as(errors)[at]:.3g}: "
        f"at {place} it is {result[at]:.6g}, expected {exact[at]:.6g}. "
        f"{is_wrong.sum()} of {errors.numel()} elements are wrong, {result.isnan().sum()} NaN; "
        f"in that head, {len(wrong_tokens)} tokens from {wrong_tokens[0]} to {wrong_tokens[-1]}"
    )


def assert_none(mismatches):
    found = [message for message in mismatches if message]
    assert not found, "\n".join(found)


def for_each_query_head(q, visible, *keys_and_values):
    """With zeros for the keys that the head does not see, which may hold NaN."""
    is_unseen = ~visible.any(2)[..., None]
    group = q.shape[1] // max(keys_and_values[0].shape[1], 1)
    return [tensor.repeat_interleave(group, 1).masked_fill(is_unseen, 0) for tensor in keys_and_values]


def assert_accurate(out, q, k, v, *, lse=None, scale=None, rows=None, dropout=None, alibi_slopes=None, **visibility):
    """Holds `out`, and `lse` if given, to the rule. All are torch tensors on one device.

    `rows` names the queries to check, by default all. `visibility` is the options of `visible_pairs`. Keys that no
    checked query sees may hold NaN. A query that sees no key must get exactly 0 and -inf.
    """
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    rows = torch.as_tensor(range(q.shape[2]) if rows is None else rows, dtype=torch.int64, device=q.device)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    visible = visible_pairs(q, k, rows, **visibility)
    changes = weight_changes(q, k, rows, dropout, alibi_slopes, **visibility)
    sees_keys = visible.any(3)
    k, v = for_each_query_head(q, visible, k, v)
    exact_out, exact_lse = formula(q[:, :, rows], k, v, visible, scale, torch.float64, changes)
    unfused_out, unfused_lse = formula(q[:, :, rows], k, v, visible, scale, q.dtype, changes)
    eps = torch.finfo(q.dtype).eps
    spare = TINY_ULPS * eps if visible.count_nonzero().item() < TINY_PAIRS else 0.0

    def check(name, result, exact, unfused, ceiling):
        bound = 2 * largest((unfused - exact)[sees_keys]) + spare * largest(exact[sees_keys])
        # Large scores ruin or overflow the unfused formula in 16 bits, and the rule alone would then pass anything.
        # The ceiling is what sums in float32 allow.
        if q.dtype != torch.float32:
            bound = min(bound, ceiling)
        assert math.isfinite(bound), f"{name} has no finite reference on these inputs"
        bounds = bound * (sees_keys if result.dim() == 3 else sees_keys[..., None]).double()
        return mismatch(name, result[:, :, rows], exact, bounds, rows)

    largest_out = max(largest(v) * changes.kept_factor, torch.finfo(q.dtype).tiny)
    found = [check("out", out, exact_out, unfused_out, 4 * eps * largest_out)]
    if lse is not None:
        assert (lse.shape, lse.dtype, lse.device) == (q.shape[:3], torch.float32, q.device)
        found.append(check("lse", lse, exact_lse, unfused_lse, eps + 2**-19 * largest(exact_lse[sees_keys])))
    assert_none(found)


def assert_accurate_gradients(
    gradients, q, k, v, d_out=None, d_lse=None, *, scale=None, dropout=None, alibi_slopes=None, **visibility
):
    """Holds (dq, dk, dv) to the rule, given the gradients of out and lse; None stands for zeros.

    Queries that see no key, and keys that no query sees, may hold NaN, and must get exact zeros.
    """
    for gradient, tensor in zip(gradients, (q, k, v)):
        assert (gradient.shape, gradient.dtype, gradient.device) == (tensor.shape, tensor.dtype, tensor.device)
    dtype, limits = q.dtype, torch.finfo(q.dtype)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    rows = torch.arange(q.shape[2], device=q.device)
    visible = visible_pairs(q, k, rows, **visibility)
    changes = weight_changes(q, k, rows, dropout, alibi_slopes, **visibility)
    key_counts = visible.sum(3, keepdim=True)
    is_blind = key_counts == 0
    inputs = (
        q.masked_fill(is_blind, 0),
        *for_each_query_head(q, visible, k, v),
        torch.zeros_like(q) if d_out is None else d_out.masked_fill(is_blind, 0),
        q.new_zeros(q.shape[:3]) if d_lse is None else d_lse.masked_fill(is_blind[..., 0], 0),
    )

    def sum_groups(of_queries, *of_keys):
        groups = k.shape[1], q.shape[1] // max(k.shape[1], 1)
        return of_queries, *(tensor.unflatten(1, groups).sum(2) for tensor in of_keys)

    _, weights = scores_and_weights(*inputs[:2], visible, scale, dtype, changes.bias)
    unfused = sum_groups(*gradient_formula(*inputs, weights, scale, dtype, changes))
    _, weights = scores_and_weights(*inputs[:2], visible, scale, torch.float64, changes.bias)
    exact = sum_groups(*gradient_formula(*inputs, weights, scale, torch.float64, changes))
    weights = weights.float()
    terms = score_gradient_terms(*inputs[2:], weights, scale, changes.kept_factor)
    weights = dropped(weights, changes, torch.float32)
    sizes = sum_groups(*squared_sizes(*inputs[:2], terms), weights.square().mT @ inputs[3].float().square())
    # In a row with one key the terms cancel exactly, and the unfused formula subtracts a number from itself.
    cancelled = [terms.new_zeros(())] * 3
    if (key_counts == 1).any():
        cancelled[:2] = sum_groups(*squared_sizes(*inputs[:2], terms * (key_counts == 1)))
    is_seen = visible.any(2)[..., None]
    in_use = [counts > 0 for counts in sum_groups(~is_blind, is_seen, is_seen)]
    has_few_pairs = key_counts.sum().item() < TINY_PAIRS

    def check(name, result, exact, unfused, squares, cancelled_squares, is_used):
        if result.numel() == 0:
            return None
        # A channel has a size of its own, so that one of large values does not excuse the others.
        ulps = limits.eps * squares.sqrt().maximum(exact.abs()).amax((0, 1, 2)).clamp(min=limits.tiny)
        is_tiny = has_few_pairs or is_used.sum().item() * q.shape[3] < TINY_ELEMENTS
        spare = TINY_ULPS * (ulps if is_tiny else limits.eps * cancelled_squares.double().sqrt())
        bound = 3 * largest(rounded(unfused, dtype) - exact) + spare
        # As in the forward pass, a ceiling keeps a ruined unfused formula from passing anything.
        if dtype != torch.float32:
            bound = bound.minimum(GRADIENT_CEILING_ULPS * ulps)
        assert bound.isfinite().all(), f"{name} has no finite reference on these inputs"
        return mismatch(name, result, exact, bound * is_used)

    assert_none(map(check, ("dq", "dk", "dv"), gradients, exact, unfused, sizes, cancelled, in_use))
