"""scaled_dot_product_attention under torch.compile, with no graph break, and in CUDA graphs."""

import pytest
import torch

import blocksieve as bs
from support.sdpa_problems import (
    OWN,
    additive,
    check_left_to_torch,
    sdpa,
    tensors,
    visible_tokens,
    with_warnings,
)
from support.tracing import assert_same, check_both_passes, compiled


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def layer(q, k, v, mask):
    long = sdpa(q, k, v, density=0.4), sdpa(q, k, v, mask, scale=0.3, exact=[(50, 60)])
    return *long, sdpa(q, k[:, :, :20], v[:, :, :20])


def test_compiled_with_gradients(device):
    q, k, v = tensors(device)
    check_both_passes(compiled(layer), layer, q.requires_grad_(), k, v, visible_tokens(device)[:, None, None])


def test_a_compiled_call_reads_its_mask_as_it_runs(device, monkeypatch):
    def attend(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, min_tokens=100)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", bs.scaled_dot_product_attention)
    function, keys = compiled(attend, dynamic=True), visible_tokens(device)[:, None, None]
    q, k, v = tensors(device)
    mask = additive(keys & keys.mT)
    assert_same(function(q, k, v, mask), sdpa(q, k, v, mask))
    out, said = with_warnings(function, q, k, v, mask.normal_())
    assert torch.equal(out, OWN(q, k, v, mask))
    assert ["does more than hide tokens" in message for message in said] == [True]


def test_a_compiled_call_says_why_it_is_dense(device):
    q, k, v = tensors(device)
    function = compiled(lambda *arguments: sdpa(*arguments), backend="eager")
    mask = additive(visible_tokens(device)[:, None, None])
    check_left_to_torch("traced with gradients", q.requires_grad_(), k, v, mask, function=function)


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_mask():
    q, k, v = tensors("cuda")
    mask, graph = visible_tokens("cuda")[:, None, None], torch.cuda.CUDAGraph()
    bias = additive(mask)
    layer(q, k, v, mask), sdpa(q, k, v, bias), OWN(q, k, v, bias)
    with torch.cuda.graph(graph):
        results = layer(q, k, v, mask)
        dense, said = with_warnings(sdpa, q, k, v, bias)
    mask.copy_(mask.flip(0))
    bias.normal_()
    graph.replay()
    assert_same(results, layer(q, k, v, mask))
    assert_same(dense, OWN(q, k, v, bias))
    assert ["CUDA graph" in message for message in said] == [True]
