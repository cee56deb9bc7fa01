"""The back end `torch` is tuned by the library's constants."""

import pytest
import torch

from blocksieve._abi import library
from blocksieve._arguments.defaults import TUNING
from blocksieve._backends.torch.backend import TorchBackend
from blocksieve._types.tuning import Tuning
from blocksieve._types.video import VideoOptions


def test_the_library_gives_every_constant():
    assert set(library.tuning()) == set(Tuning._fields)


@pytest.mark.parametrize(
    ("name", "value", "result"),
    [
        ("default_density", 0.5, "mask"),
        ("power_steps", 1, "q_order"),
        ("sampled_keys", 8, "reach"),
        ("voters", 1, "mask"),
    ],
)
def test_each_stage_reads_what_it_is_given(name, value, result):
    q, k, v = torch.randn(3, 1, 1, 1024, 16)

    def chosen(**changes):
        backend = TorchBackend(TUNING._replace(least_sparse_keys=0, **changes))
        found = getattr(backend.video_attention(q, k, v, VideoOptions(None, 0, None), True)[1], result)
        return found._bits if result == "mask" else found

    assert not torch.equal(chosen(**{name: value}), chosen())
