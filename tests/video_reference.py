"""video_attention by its formula, on a choice that is given, and the rules that any choice obeys.

The keys of the formula are the tokens, followed by the pooled key of each block. A query sees either a block's tokens
or its pooled key. The accuracy rule is that of reference.py.
"""

from __future__ import annotations

import math

import torch

import reference
from reference import TINY_PAIRS, TINY_ULPS, Changes, assert_none, largest, mismatch

BLOCK_QUERIES, BLOCK_KEYS = 128, 64
OWN_BONUS = 1024


def lengths_of(choice):
    """int64 [batch, 1, 1, 1]"""
    batch, _, tokens = choice.q_order.shape
    lengths = [tokens] * batch if choice.key_lengths is None else choice.key_lengths
    return torch.as_tensor(lengths, device=choice.q_order.device).long().view(-1, 1, 1, 1)


def block_keys(choice):
    """The visible keys of each block: [batch, 1, 1, kv_blocks]."""
    firsts = torch.arange(choice.mask.shape[3], device=choice.q_order.device) * BLOCK_KEYS
    return (lengths_of(choice) - firsts).clamp(0, BLOCK_KEYS)


def blocks_with_text(choice, size):
    """bool [blocks]: which blocks of this size hold a token outside the grid."""
    places = torch.arange(choice.q_order.shape[2], device=choice.q_order.device) - choice.grid_start
    is_text = (places < 0) | (places >= math.prod(choice.grid))
    return torch.nn.functional.pad(is_text, (0, -len(places) % size)).view(-1, size).any(1)


def pinned_blocks(choice):
    keys, is_dense_row = block_keys(choice), blocks_with_text(choice, BLOCK_QUERIES)[:, None]
    return (keys > 0) & ((keys < BLOCK_KEYS) | blocks_with_text(choice, BLOCK_KEYS) | is_dense_row)


def in_blocks(tokens, order, size):
    """[batch, heads, blocks, size, dim], with zeros after the last token."""
    ordered = tokens.gather(2, order.long()[..., None].expand_as(tokens))
    return torch.nn.functional.pad(ordered, (0, 0, 0, -tokens.shape[2] % size)).unflatten(2, (-1, size))


class Pooled:
    """The blocks of k and v, and what stands for each. A gradient passes through the rounding to `dtype`."""

    def __init__(self, k, v, choice, dtype):
        is_hidden = torch.arange(BLOCK_KEYS, device=k.device)[:, None] >= block_keys(choice).mT[..., None]
        self.k, self.v = (in_blocks(x, choice.k_order, BLOCK_KEYS).masked_fill(is_hidden, 0) for x in (k, v))
        scores = self.k @ choice.probe.to(k.dtype)[:, :, None, :, None]
        log_weights = scores.masked_fill(is_hidden, -1e30).log_softmax(3)
        weights = log_weights.exp() * ~is_hidden
        sums = ((weights * tokens).sum(3) for tokens in (self.k, self.v))
        self.keys, self.values = (x + (x.to(dtype).to(x.dtype) - x).detach() for x in sums)
        self.bias = -(weights * log_weights.masked_fill(is_hidden, 0)).sum((3, 4))
        self.spreads = (weights * (self.k - self.keys[:, :, :, None]).square()).sum((3, 4))


def assert_best(choice, q, k, share, by_top_p, slack=0.01):
    """The mask keeps the best blocks, as far as scores that are known to within `slack` can tell."""
    pooled, group = Pooled(k.double(), k.double(), choice, q.dtype), q.shape[1] // k.shape[1]
    keys, bias, spreads = (x.repeat_interleave(group, 1) for x in (pooled.keys, pooled.bias, pooled.spreads))
    sums, counts = (in_blocks(x, choice.q_order, BLOCK_QUERIES).sum(3) for x in (q.double(), torch.ones_like(q)))
    is_candidate, is_pinned = block_keys(choice) > 0, pinned_blocks(choice)
    scores = (sums / counts).to(q.dtype).double() @ keys.mT * q.shape[3] ** -0.5 + bias[:, :, None]
    rows = choice.q_order.argsort(2) // BLOCK_QUERIES
    columns = (choice.k_order.argsort(2) // BLOCK_KEYS).repeat_interleave(group, 1)
    is_own = torch.zeros_like(scores, dtype=torch.bool)
    is_own.flatten(2).scatter_(2, rows * scores.shape[3] + columns, True)
    if by_top_p:
        weights = scores.masked_fill(~is_candidate, -math.inf).softmax(3)
        least, most, is_forced = share * (1 - slack), share * (1 + slack), is_pinned | is_own
    else:
        weights, scores = is_candidate.double(), scores + 2 * (spreads[:, :, None] + 1e-12).log() + OWN_BONUS * is_own
        least = most = (share * weights.sum(3, keepdim=True) + 0.5).floor().clamp(min=1)
        is_forced = is_pinned

    def weight_ahead(margin):
        is_other = ~torch.eye(scores.shape[3], dtype=torch.bool, device=q.device)
        is_ahead = is_pinned[..., None, :] | (scores[..., None, :] > scores[..., None] + margin)
        return (weights[..., None, :] * (is_ahead & is_other)).sum(4)

    kept = choice.mask.to_dense()
    assert (kept | ~(is_candidate & (is_forced | (weight_ahead(-slack) < least)))).all(), "a good block is off"
    assert (~kept | (is_candidate & (is_forced | (weight_ahead(slack) < most)))).all(), "a poor block is on"


def assert_lawful(choice, densities=None):
    """The orders are permutations, and the mask keeps what it must. `densities` has one for each head."""
    places = torch.arange(choice.q_order.shape[2], device=choice.q_order.device)
    is_text = (places < choice.grid_start) | (places >= choice.grid_start + math.prod(choice.grid))
    is_fixed = is_text | (places >= lengths_of(choice)[:, 0])
    for order in choice.q_order, choice.k_order:
        assert order.dtype == torch.int32
        assert (order.sort(2).values == places).all(), "an order is no permutation"
        assert ((order == places) | ~is_fixed).all(), "a token outside the grid, or past a length, has moved"

    assert choice.mask.block == (BLOCK_QUERIES, BLOCK_KEYS)
    keys = block_keys(choice)
    kept = choice.mask.to_dense() & (keys > 0)
    is_pinned = pinned_blocks(choice)
    assert (kept | ~is_pinned).all(), "a block of text, or a short one, is off"
    candidates = (keys > 0).sum(3)
    assert (kept.sum(3) >= candidates.clamp(max=1)).all(), "a row is empty"
    if densities is not None:
        shares = torch.tensor(densities, dtype=torch.float64, device=places.device)[:, None]
        counts = (candidates * shares + 0.5).floor().long().clamp(min=1).minimum(candidates).maximum(is_pinned.sum(3))
        assert kept.sum(3).tolist() == counts.expand(kept.shape[:3]).tolist()


class Formula:
    """For the queries `rows`, in the caller's order."""

    def __init__(self, q, k, v, choice, scale=None, tail=True, rows=None):
        _, heads, tokens, dim = q.shape
        self.rows = torch.as_tensor(range(tokens) if rows is None else rows, dtype=torch.int64, device=q.device)
        self.scale = dim**-0.5 if scale is None else scale
        self.inputs, self.choice, self.group = (q, k, v), choice, heads // k.shape[1]
        self.is_visible = torch.arange(tokens, device=q.device) < lengths_of(choice)
        q_blocks = choice.q_order.argsort(2)[:, :, self.rows, None] // BLOCK_QUERIES
        kept = choice.mask.to_dense().gather(2, q_blocks.expand(-1, -1, -1, choice.mask.shape[3]))
        exact = kept.repeat_interleave(BLOCK_KEYS, 3)[..., :tokens] & self.is_visible
        self.visible = torch.cat([exact, ~kept & (block_keys(choice) == BLOCK_KEYS) & tail], 3)

    def out(self, dtype):
        *inputs, bias = self._extended(*self._leaves(dtype))
        return reference.formula(*inputs, self.visible, self.scale, dtype, Changes(bias))[0].detach()

    def gradients(self, d_out, dtype):
        """Autograd carries them from the formula's keys back to the tokens."""
        leaves = self._leaves(dtype)
        q, k, v, bias = extended = self._extended(*leaves)
        with torch.no_grad():
            _, weights = reference.scores_and_weights(q, k, self.visible, self.scale, dtype, bias)
            others = v, d_out, d_out.new_zeros(d_out.shape[:3]), weights
            d_extended = reference.gradient_formula(q, k, *others, self.scale, dtype, Changes())
            # A bias acts as one more channel of the keys, in which each query is 1.
            d_bias = reference.gradient_formula(torch.ones_like(q[..., :1]), bias.mT, *others, 1, dtype, Changes())[1]
        return [d.to(dtype).double() for d in torch.autograd.grad(extended, leaves, [*d_extended, d_bias.mT])]

    def exact_inputs(self):
        return self._extended(*(x.double() for x in self.inputs))

    def _leaves(self, dtype):
        return [x.detach().to(torch.promote_types(dtype, torch.float32)).requires_grad_() for x in self.inputs]

    def _extended(self, q, k, v):
        """The rows of q, and the formula's keys, values and bias."""
        pooled, tokens = Pooled(k, v, self.choice, self.inputs[0].dtype), k.shape[2]
        keys = torch.cat([pooled.k.flatten(2, 3)[:, :, :tokens], pooled.keys], 2)
        values = torch.cat([pooled.v.flatten(2, 3)[:, :, :tokens], pooled.values], 2)
        bias = torch.nn.functional.pad(pooled.bias, (tokens, 0))[:, :, None]
        return q[:, :, self.rows], *(x.repeat_interleave(self.group, 1) for x in (keys, values, bias))


def assert_accurate(out, q, k, v, choice, **options):
    """`options` are `scale`, `tail` and `rows`. A query that sees no key must get exactly 0."""
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    formula = Formula(q, k, v, choice, **options)
    exact, eps = formula.out(torch.float64), torch.finfo(q.dtype).eps
    spare = TINY_ULPS * eps if formula.visible.sum().item() < TINY_PAIRS else 0.0
    bound = 2 * largest(formula.out(q.dtype) - exact) + spare * largest(exact)
    if q.dtype != torch.float32:
        bound = min(bound, 4 * eps * largest(v.masked_fill(~formula.is_visible.mT, 0)))
    assert math.isfinite(bound), "out has no finite reference on these inputs"
    bounds = bound * formula.visible.any(3, keepdim=True).double()
    assert_none([mismatch("out", out[:, :, formula.rows], exact, bounds, formula.rows)])


def assert_accurate_gradients(gradients, q, k, v, d_out, choice, **options):
    """Keys past a length, and the queries of a sequence with no key, must get exact zeros."""
    formula = Formula(q, k, v, choice, **options)
    in_use = formula.visible.any(3, keepdim=True), formula.is_visible.mT, formula.is_visible.mT
    exact, unfused = formula.gradients(d_out, torch.float64), formula.gradients(d_out, q.dtype)

    def check(name, result, tensor, exact, unfused, is_used):
        assert (result.shape, result.dtype, result.device) == (tensor.shape, tensor.dtype, tensor.device)
        bound = 3 * largest(unfused - exact)
        assert math.isfinite(bound), f"{name} has no finite reference on these inputs"
        return mismatch(name, result, exact, bound * is_used.double())

    assert_none(map(check, ("dq", "dk", "dv"), gradients, (q, k, v), exact, unfused, in_use))


def relative_error(out, exact):
    return ((out.double() - exact.double()).norm() / exact.double().norm()).item()
