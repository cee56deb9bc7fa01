"""The public values can be copied and pickled, and are then still of their public classes."""

import copy
import pickle

import pytest

import blocksieve as bs
from support.problems import assert_same, random_qkv


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_serves_as_the_original(clone):
    q, k, v = random_qkv("cpu")
    values = {"mask": bs.select(q, k, 0.5), "streaming": bs.Streaming(70, [9, 90]), "dropout": bs.Dropout(0.2, seed=1)}
    copies = clone(values)
    assert list(map(type, copies.values())) == [bs.BlockMask, bs.Streaming, bs.Dropout]
    assert_same(bs.attention(q, k, v, **copies), bs.attention(q, k, v, **values))

    choice = bs.video_attention(q, k, v, density=0.5, return_choice=True)[1]
    assert type(clone(choice).mask) is bs.BlockMask
    assert clone(choice).density() == choice.density()
