"""A temporary on the host is copied without a wait only to CUDA, which stages it first. Apple's GPUs read it later."""

import ast

import pytest

import blocksieve as bs
from support.checkout import ROOT
from support.problems import random_qkv
from support.uploads import OnlyCudaCopiesWithoutWaiting


@pytest.mark.parametrize(
    "call",
    [
        lambda *qkv: bs.attention(*qkv, key_lengths=[100]),
        lambda *qkv: bs.attention(*qkv, streaming=bs.Streaming([1, 2], 3)),
        lambda *qkv: bs.video_attention(*qkv, (3, 10, 10), density=[0.3, 0.6]),
    ],
    ids=["lengths", "sinks", "densities"],
)
def test_a_list_is_copied_without_a_wait_only_to_cuda(device, call):
    inputs = random_qkv(device)
    with OnlyCudaCopiesWithoutWaiting() as copies:
        call(*inputs)
    assert copies.waits_for_lists == [device != "cuda"]


def test_every_copy_without_a_wait_asks_for_cuda():
    conditions = [
        (path.name, ast.unparse(node.value))
        for path in (ROOT / "python").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.keyword) and node.arg == "non_blocking"
    ]
    assert conditions
    assert [condition for condition in conditions if "cuda" not in condition[1]] == []
