"""What changes single weights, dropout and ALiBi, for some tiles of queries. It matches src/core/modifiers.hpp."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._backends.torch.attention import dropout
from blocksieve._backends.torch.attention.problem import Problem


class Bias(NamedTuple):
    slopes: Tensor  # [tiles, 1, 1]
    positions: Tensor  # float32 [tiles, queries, 1]: the key at which each query stands

    def of_tiles(self, tiles: slice) -> Bias:
        return Bias(self.slopes[tiles], self.positions[tiles])

    def add_to(self, scores: Tensor, keys: Tensor) -> None:
        scores.addcmul_((self.positions - keys[:, None].float()).abs_(), self.slopes, value=-1)


class Lots(NamedTuple):
    """What dropout draws from."""

    query_codes: Tensor  # [tiles, queries]
    key_salts: Tensor  # [tiles, 1]
    probability: float

    def of_tiles(self, tiles: slice) -> Lots:
        return Lots(self.query_codes[tiles], self.key_salts[tiles], self.probability)

    def keeps(self, keys: Tensor) -> Tensor:
        """From keys [tiles, keys], bool [tiles, queries, keys]."""
        return dropout.keeps(self.query_codes, dropout.codes(self.key_salts, keys), self.probability)


def modifiers_of(problem: Problem, heads: Tensor, tiles: Tensor, rows: Tensor) -> tuple[Bias | None, Lots | None]:
    rules, bias, lots = problem.rules, None, None
    if not rules.changes_weights:
        return None, None
    sequences, queries = problem.queries.sequences[tiles], problem.queries.first_tokens[tiles, None] + rows
    if rules.alibi_slopes is not None:
        slopes = torch.atleast_2d(rules.alibi_slopes)  # type: ignore[no-untyped-call]
        positions = (queries + problem.shifts[sequences, None]).float()
        bias = Bias(slopes[sequences % len(slopes), heads, None, None], positions[..., None])
    if problem.salts is not None:
        query_salts, key_salts = (salts[sequences, heads, None] for salts in problem.salts)
        lots = Lots(dropout.codes(query_salts, queries.int()), key_salts, rules.dropout)
    return bias, lots
