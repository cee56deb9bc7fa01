"""Attention by its formula, and the accuracy rule that every back end is held to.

The rule: against float64, at most twice the largest error of the unfused formula computed in the input dtype.
"""

from __future__ import annotations

import math

import torch

# With fewer visible pairs than one block holds, the unfused formula can be exact by luck.
TINY_PAIRS = 128 * 128
TINY_ULPS = 4


def visible_pairs(q, k, rows, blocks=None, block=(128, 128), causal=False, key_lengths=None):
    """bool [batch, heads, rows, kv_tokens]"""
    batch, heads, q_tokens, _ = q.shape
    keys = torch.arange(k.shape[2], device=q.device)
    visible = torch.ones(1, 1, len(rows), len(keys), dtype=torch.bool, device=q.device)
    if blocks is not None:
        visible = torch.as_tensor(blocks, device=q.device)[:, :, rows // block[0]][..., keys // block[1]]
    if causal:
        visible = visible & (keys <= rows[:, None] + len(keys) - q_tokens)
    if key_lengths is not None:
        visible = visible & (keys < torch.as_tensor(key_lengths, device=q.device).view(batch, 1, 1, 1))
    return visible.expand(batch, heads, len(rows), len(keys))


def formula(q, k, v, visible, scale, dtype):
    """(out, lse), with each step's result rounded to `dtype`.

    A 16-bit step is summed in float32 and then rounded, as torch does it, but spelt out so that every device agrees.
    """
    wide = torch.promote_types(dtype, torch.float32)

    def rounded(values):
        return values.to(dtype).to(wide)

    scores = rounded(rounded(q.to(wide) @ k.to(wide).mT) * scale).masked_fill(~visible, -math.inf)
    weights = rounded(scores.softmax(-1)).masked_fill(~visible, 0)
    return rounded(weights @ v.to(wide)).double(), rounded(scores.logsumexp(-1)).double()


def largest(values) -> float:
    """The largest magnitude; infinite if there is a NaN."""
    return values.abs().nan_to_num(math.inf, math.inf).max().item() if values.numel() else 0.0


def assert_accurate(out, q, k, v, *, lse=None, scale=None, rows=None, **visibility):
    """Holds `out`, and `lse` if given, to the rule. All are torch tensors on one device.

    `rows` names the queries to check, by default all. `visibility` is any of `blocks` (the mask, as bools), `block`,
    `causal` and `key_lengths`. Keys that no checked query sees may hold NaN.
    """
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    rows = torch.as_tensor(range(q.shape[2]) if rows is None else rows, dtype=torch.int64, device=q.device)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    visible = visible_pairs(q, k, rows, **visibility)
    sees_keys, is_unseen = visible.any(3), ~visible.any(2)[..., None]
    group = q.shape[1] // max(k.shape[1], 1)
    k, v = (tensor.repeat_interleave(group, 1).masked_fill(is_unseen, 0) for tensor in (k, v))
    exact_out, exact_lse = formula(q[:, :, rows], k, v, visible, scale, torch.float64)
    unfused_out, unfused_lse = formula(q[:, :, rows], k, v, visible, scale, q.dtype)
    eps = torch.finfo(q.dtype).eps
    spare = TINY_ULPS * eps if visible.sum().item() < TINY_PAIRS else 0.0

    def check(name, result, exact, unfused, ceiling):
        result, exact, unfused = (values[sees_keys] for values in (result.double(), exact, unfused))
        bound = 2 * largest(unfused - exact) + spare * largest(exact)
        # Large scores ruin or overflow the unfused formula in 16 bits, and the rule alone would then pass anything.
        # The ceiling is what sums in float32 allow.
        if q.dtype != torch.float32:
            bound = min(bound, ceiling)
        assert math.isfinite(bound), f"{name} has no finite reference on these inputs"
        error = largest(result - exact)
        assert error <= bound, f"{name} is off by {error:.3g}, and may be by {bound:.3g}; {worst_row(result - exact)}"

    def worst_row(errors):
        by_row = errors.abs().nan_to_num(math.inf).view(len(errors), -1).amax(1)
        batch, head, row = sees_keys.nonzero()[by_row.argmax()].tolist()
        return f"the worst is batch {batch}, head {head}, query {rows[row].item()}"

    assert (out[:, :, rows][~sees_keys] == 0).all(), "a query that sees no key must get zeros"
    check("out", out[:, :, rows], exact_out, unfused_out, 4 * eps * max(largest(v), torch.finfo(q.dtype).tiny))
    if lse is not None:
        assert (lse.shape, lse.dtype, lse.device) == (q.shape[:3], torch.float32, q.device)
        assert (lse[:, :, rows][~sees_keys] == -math.inf).all(), "a query that sees no key must get lse = -inf"
        check("lse", lse[:, :, rows], exact_lse, unfused_lse, eps + 2**-19 * largest(exact_lse[sees_keys]))
