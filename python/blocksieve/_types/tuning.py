"""The tuned constants of select and of the video engine. The C++ headers set and explain them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Tuning(NamedTuple):
    """The field `least_novelty` is the header's kLeastNovelty, and so on. src/api/video.cpp lists them."""

    # video.hpp
    default_density: float
    least_sparse_keys: int
    # ordering.hpp
    samples: int
    features: int
    power_steps: int
    least_novelty: float
    largest_feature: int
    farthest: float
    sample_peak: float
    # moments.hpp
    sampled_keys: int
    enough_blocks: int
    step_blocks: int
    slight_spread: float
    wide_spread: float
    # voting.hpp
    voters: int
    blocks_of_one_round: int
    most_rounds: int
    own_weight: float
    group_members: int
    # spread.hpp
    bonus: float
    stands_out: float
    faint: float

    @classmethod
    def of(cls, constants: Mapping[str, float]) -> Tuning:
        """From the library's table, in which counts are floats too."""
        fields: dict[str, Any] = {
            name: int(value) if value.is_integer() else value for name, value in constants.items()
        }
        return cls(**fields)
