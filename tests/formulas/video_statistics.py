"""What video_attention estimates from samples, in float64 and one head at a time: the tail's statistics and the votes.

src/video/stages/moments.hpp and voting.hpp state the rules. The inputs must have no stray token.
"""

from __future__ import annotations

import itertools
import math

import torch

from formulas.video import (
    BLOCK_KEYS,
    BLOCK_QUERIES,
    Pooled,
    block_keys,
    free_keys,
    in_groups,
    lengths_of,
    real_queries,
    real_rows,
    rival_blocks,
)

SAMPLES, SAMPLED_KEYS, ENOUGH_BLOCKS, STEP_BLOCKS, VOTERS = 256, 16, 512, 4, 8


class KeyHead:
    """One head of k, in one sequence, with the query heads that go with it."""

    def __init__(self, choice, q, k, pooled, at):
        sequence, head = self.at = at
        group, self.shift = q.shape[1] // k.shape[1], k.shape[2] - q.shape[2]
        self.heads, self.length = range(head * group, (head + 1) * group), int(lengths_of(choice)[sequence])
        self.scaled = q[sequence].double() * q.shape[3] ** -0.5
        self.is_candidate = block_keys(choice)[sequence, 0, 0] > 0
        self.rivals = rival_blocks(choice)[sequence, self.heads[0]].any(0).nonzero()[:, 0]

        is_free, turns = free_keys(choice), torch.arange(SAMPLES, device=q.device)
        keys = is_free[: self.length].nonzero()[:, 0]
        queries = is_free[self.shift :].nonzero()[:, 0] if self.shift else keys
        places = turns * 65536 + (turns * 40503 + 32768) % 65536
        queries, keys = (tokens[places * len(tokens) // (SAMPLES * 65536)] for tokens in (queries, keys))
        self.offsets = self.scaled[self.heads[0] + turns % group, queries] - choice.probe[at]
        distances = self.offsets.norm(dim=1, keepdim=True)
        self.offsets *= (1.25 * min(distances[turn::group].mean() for turn in range(group)) / distances).clamp(max=1)
        mean = k[at][keys].double().mean(0)
        self.keys, self.pooled_keys = k[at] - mean, pooled.keys[at] - mean

        self.dk, self.dv = pooled.k[at] - pooled.keys[at][:, None], pooled.v[at] - pooled.values[at][:, None]
        self.weights, self.entropies = pooled.weights[at][..., 0], pooled.bias[at]
        self.spreads = (self.weights * (self.dk.square() @ self.offsets.square().mean(0))).sum(1)

    def moments(self, probe):
        """(variances, slope, reach)"""
        step, blocks = BLOCK_KEYS // SAMPLED_KEYS, self.rivals[:: max(len(self.rivals) // ENOUGH_BLOCKS, 1)]
        dk, dv, spreads = self.dk[blocks, ::step], self.dv[blocks, ::step], self.spreads[blocks, None]
        weights = step * (dk @ probe.double() - self.entropies[blocks, None]).clamp(max=0).exp()
        turns = torch.arange(weights.numel(), device=dk.device).view_as(weights)
        squares = weights * (dk * self.offsets[turns % SAMPLES]).sum(2).square()
        gain = ((squares / (spreads + 0.1)).sum() + 1) / ((spreads / (spreads + 0.1)).sum() + 1)
        reach = ((weights * dv.square().sum(2)).sum() / weights.sum()).sqrt()
        terms = (dk * (weights / (1 + spreads / 4).sqrt())[..., None]).mT @ dv / (len(blocks) * reach)
        is_odd = turns[:, 0] // (SAMPLED_KEYS * STEP_BLOCKS) % 2 == 1
        even, odd = terms[~is_odd].sum(0), terms[is_odd].sum(0)
        credence = (4 * (even * odd).sum() / (even + odd).square().sum()).clamp(0, 1)
        halves = gain.clamp(0.25, 4) * self.spreads / 2
        return halves / (1 + halves / math.log(BLOCK_KEYS)), credence * (even + odd), reach

    def votes(self, choice, head, power, own_weight):
        """[q_blocks, kv_blocks]"""
        biases = (self.entropies + choice.variances[self.at]).masked_fill(~self.is_candidate, -math.inf)
        key_blocks, rows = choice.k_order[self.at].argsort() // BLOCK_KEYS, []
        is_real, rounds = real_queries(choice)[self.at[0], 0], min(max(512 // int(self.is_candidate.sum()), 1), 4)
        for tokens in choice.q_order[self.at[0], head].long().split(BLOCK_QUERIES):
            tokens = tokens[is_real[tokens]] if is_real[tokens[0]] else tokens
            queries, own_keys = self.scaled[head, tokens], tokens + self.shift
            own = (queries * self.keys[own_keys]).sum(1).masked_fill(own_keys >= self.length, -math.inf)
            voters = [(2 * voter + 1) * len(tokens) // (2 * VOTERS * rounds) for voter in range(VOTERS * rounds)]
            scores = queries[voters] @ self.pooled_keys.T + biases
            shares = torch.cat([scores, own[voters, None]], 1).softmax(1)[:, :-1]
            own_shares = (own - scores[::rounds].logsumexp(1).median()).sigmoid()
            rows.append(
                (len(tokens) * shares.pow(power).mean(0)).index_add(
                    0, key_blocks[own_keys], own_weight * own_shares**power
                )
            )
        return torch.stack(rows)


def key_heads(choice, q, k, v):
    pooled = Pooled(k.double(), v.double(), choice, q.dtype)
    return [KeyHead(choice, q, k, pooled, at) for at in itertools.product(*map(range, k.shape[:2]))]


def assert_moments(choice, q, k, v):
    tolerance = max(4 * torch.finfo(q.dtype).eps, 1e-3)
    for head in key_heads(choice, q, k, v):
        variances, slope, reach = head.moments(choice.probe[head.at])
        found = choice.variances[head.at][head.rivals].double(), choice.reach[head.at].double()
        torch.testing.assert_close(found, (variances[head.rivals], reach), rtol=tolerance, atol=0)
        assert (choice.slope[head.at] - slope).norm() < tolerance * slope.norm(), "the slope is off"


def assert_best(choice, q, k, tail=True, top_p=None, slack=0.02):
    """Of a row's rivals, or a group's, none that is off outranks one that is on by more than `slack`."""
    shares_budget, is_rival = tail and top_p is None, rival_blocks(choice)
    scores = torch.empty_like(is_rival, dtype=torch.float64)
    for of_keys in key_heads(choice, q, k, k):
        for head in of_keys.heads:
            votes = of_keys.votes(choice, head, *((2, 4) if shares_budget else (1, 1)))
            scores[of_keys.at[0], head] = (votes.sqrt() * of_keys.spreads if shares_budget else votes).log()
    is_on, is_off = (is_rival & kept for kept in (choice.mask.to_dense(), ~choice.mask.to_dense()))

    def peaks(is_in):
        return scores.masked_fill(~is_in, -math.inf).amax(3)

    assert (peaks(is_on) >= peaks(is_off) - slack).all(), "a row's best block is off"
    if top_p is not None:
        weights = scores.masked_fill(~is_rival, -math.inf).softmax(3)[is_rival.any(3)]
        kept = weights * is_on[is_rival.any(3)]
        assert (kept.sum(1) >= top_p * (1 - slack)).all(), "too few blocks are on"
        assert (kept.sum(1) - kept.where(kept > 0, 1).amin(1) < top_p * (1 + slack)).all(), "too many blocks are on"
    if shares_budget:
        assert (scores >= peaks(is_off)[..., None] - slack)[is_on].all(), "a row has a poor block on"
        is_on &= real_rows(choice) & (is_on.sum(3, keepdim=True) > 1)  # A row keeps one, whatever its rank.
        scores, is_on, is_off = (in_groups(x).flatten(3) for x in (scores, is_on, is_off & real_rows(choice)))
    assert (scores >= peaks(is_off)[..., None] - slack)[is_on].all(), "a poor block is on, and a better one off"
