"""video_attention by its formula, on a choice that is given, and the rules that any choice obeys.

The keys of the formula are the tokens, followed by the mean of each whole block of them. A query sees either a block's
tokens or its mean. The accuracy rule is that of reference.py.
"""

from __future__ import annotations

import math

import torch

import reference
from reference import TINY_PAIRS, TINY_ULPS, Changes, assert_none, largest, mismatch

BLOCK_QUERIES, BLOCK_KEYS = 128, 64
TAIL_BIAS = math.log(BLOCK_KEYS)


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


def assert_lawful(choice, densities=None):
    """The orders are permutations, and the mask keeps what it must. `densities` has one for each head."""
    places = torch.arange(choice.q_order.shape[2], device=choice.q_order.device)
    is_text = (places < choice.grid_start) | (places >= choice.grid_start + math.prod(choice.grid))
    for order, is_fixed in (choice.q_order, is_text), (choice.k_order, is_text | (places >= lengths_of(choice)[:, 0])):
        assert order.dtype == torch.int32
        assert (order.sort(2).values == places).all(), "an order is no permutation"
        assert ((order == places) | ~is_fixed).all(), "a token outside the grid, or a key past a length, has moved"

    assert choice.mask.block == (BLOCK_QUERIES, BLOCK_KEYS)
    keys = block_keys(choice)
    kept = choice.mask.to_dense() & (keys > 0)
    is_dense_row = blocks_with_text(choice, BLOCK_QUERIES)[:, None]
    is_pinned = (keys > 0) & ((keys < BLOCK_KEYS) | blocks_with_text(choice, BLOCK_KEYS) | is_dense_row)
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
        self.dtype, self.group, self.blocks = q.dtype, heads // k.shape[1], tokens // BLOCK_KEYS
        self.k_order = choice.k_order.long()[..., None].expand_as(k)
        places = torch.arange(tokens, device=q.device)
        self.is_visible = places < lengths_of(choice)
        q_blocks = choice.q_order.long().argsort(2)[:, :, self.rows, None] // BLOCK_QUERIES
        kept = choice.mask.to_dense().gather(2, q_blocks.expand(-1, -1, -1, choice.mask.shape[3]))
        in_tail = (~kept & (block_keys(choice) == BLOCK_KEYS) & tail)[..., : self.blocks]
        self.visible = torch.cat([kept[..., places // BLOCK_KEYS] & self.is_visible, in_tail], 3)
        self.bias = torch.zeros(tokens + self.blocks, dtype=torch.float64, device=q.device)
        self.bias[tokens:] = TAIL_BIAS
        # Leaves in float64, so that autograd can carry a gradient from the formula's keys back to the tokens.
        self.leaves = [tensor.detach().double().requires_grad_() for tensor in (q, k, v)]
        self.inputs = self.leaves[0][:, :, self.rows], *map(self._with_means, self.leaves[1:])

    def _with_means(self, tokens):
        ordered = tokens.gather(2, self.k_order).masked_fill(~self.is_visible.mT, 0)
        means = ordered[:, :, : self.blocks * BLOCK_KEYS].unflatten(2, (self.blocks, BLOCK_KEYS)).mean(3)
        means = means + (means.to(self.dtype).double() - means).detach()
        return torch.cat([ordered, means], 2).repeat_interleave(self.group, 1)

    @torch.no_grad()
    def out(self, dtype):
        return reference.formula(*self.inputs, self.visible, self.scale, dtype, Changes(self.bias))[0]

    def gradients(self, d_out, dtype):
        with torch.no_grad():
            _, weights = reference.scores_and_weights(*self.inputs[:2], self.visible, self.scale, dtype, self.bias)
            d_results = d_out, d_out.new_zeros(d_out.shape[:3])
            d_inputs = reference.gradient_formula(*self.inputs, *d_results, weights, self.scale, dtype, Changes())
        d_leaves = torch.autograd.grad(self.inputs, self.leaves, [d.double() for d in d_inputs], retain_graph=True)
        return [gradient.to(dtype).double() for gradient in d_leaves]


def assert_accurate(out, q, k, v, choice, **options):
    """`options` are `scale`, `tail` and `rows`. A query that sees no key must get exactly 0."""
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    formula = Formula(q, k, v, choice, **options)
    exact, eps = formula.out(torch.float64), torch.finfo(q.dtype).eps
    spare = TINY_ULPS * eps if formula.visible.sum().item() < TINY_PAIRS else 0.0
    bound = 2 * largest(formula.out(q.dtype) - exact) + spare * largest(exact)
    if q.dtype != torch.float32:
        bound = min(bound, 4 * eps * largest(formula.inputs[2]))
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
