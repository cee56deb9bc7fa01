"""Calls share no state, run on the caller's stream, and never wait for the GPU."""

import random

import pytest
import torch

import blocksieve as bs
from support.problems import (
    TUNED_BLOCKS,
    add_to_scores,
    assert_same,
    busy_side_stream,
    differentiate,
    each_native_gpu_backend,
    each_tile_height,
    random_blocks,
    random_d_results,
    random_qkv,
)


def changing_calls(backend, count):
    """Functions of no arguments. Each copies its inputs first, on the stream that is current when it runs."""
    draw = random.Random(0)
    pools = [random_qkv(backend.device, dtype, heads=4, queries=600, dim=128) for dtype in backend.dtypes]

    def make_call():
        pool, block, causal = draw.choice(pools), draw.choice(TUNED_BLOCKS), draw.random() < 0.5
        heads, dim, scale = draw.randint(1, 4), draw.choice([20, 64, 128]), draw.choice([None, None, 30.0])
        queries, keys, density = draw.randint(1, 600), draw.randint(1, 600), draw.uniform(0.1, 1)

        def call():
            q, k, v = (x[:, :heads, :tokens, :dim].clone() for x, tokens in zip(pool, (queries, keys, keys)))
            blocks = bs.select(q, k, density, block, causal).to_dense()
            return backend.attention(q, k, v, bs.BlockMask.from_dense(blocks, block), causal, scale, return_lse=True)

        return call

    return [make_call() for _ in range(count)]


def test_hundreds_of_calls_on_a_side_stream(backend):
    calls = changing_calls(backend, 300)
    alone = [[result.cpu() for result in call()] for call in reversed(calls)][::-1]
    with busy_side_stream(backend.device):
        queued = [call() for call in calls]
    assert_same([[result.cpu() for result in results] for results in queued], alone)


@each_native_gpu_backend
def test_calls_on_several_streams_at_once(backend):
    problems = [random_qkv("cuda", heads=heads, queries=3000) for heads in (1, 3, 8, 20)]

    def attend(q, k, v):
        return backend.attention(q, k, v, bs.select(q, k, top_p=0.5))

    alone = [attend(*problem) for problem in problems]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    together = []
    for stream, problem in list(zip(streams, problems)) * 10:
        with torch.cuda.stream(stream):
            together.append(attend(*problem))
    torch.cuda.synchronize()
    assert_same(together, alone * 10)


@each_native_gpu_backend
@each_tile_height
@pytest.mark.parametrize("dim", [20, 128])
def test_a_graph_is_replayed_with_new_masks_and_values(backend, dim, block):
    """Capture fails on any wait for the GPU or allocation by the library, so this rules those out too."""

    def new_inputs(density, climb):
        q, k, v = random_qkv("cuda", batch=2, heads=24, queries=700, dim=dim)
        add_to_scores(q, k, torch.linspace(0, climb, 700))
        blocks = random_blocks(q, k, block, density)
        return q, k, v, blocks, blocks.int().argsort(dim=3, descending=True), blocks.sum(3), torch.randint(701, (2,))

    def step(q, k, v, blocks, indices, counts, lengths):
        masks = (
            None,
            bs.BlockMask.from_dense(blocks, block),
            bs.BlockMask.from_indices(indices, counts, blocks.shape[3], block),
            bs.select(q, k, density=0.4, block=block, key_lengths=lengths),
            bs.select(q, k, top_p=0.8, block=block, causal=True),
        )
        outs = [backend.attention(q, k, v, mask, key_lengths=lengths, return_lse=True) for mask in masks]
        return outs, masks[-1].to_dense()

    inputs = [tensor.cuda() for tensor in new_inputs(0.5, 0)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(*inputs)
    for density, climb in (0.9, 0), (0.5, 300), (0.0, 0), (0.2, 0):
        for tensor, values in zip(inputs, new_inputs(density, climb)):
            tensor.copy_(values)
        graph.replay()
        assert_same(replayed, step(*inputs))


def check_replays(step, new_inputs):
    """Captures step(*new_inputs(0)), and compares it with eager calls on the inputs of later turns."""
    inputs = new_inputs(0)
    with torch.cuda.stream(torch.cuda.Stream()):  # Autograd starts its threads outside the capture.
        torch.cuda.synchronize()
        step(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(*inputs)
    for turn in 1, 2, 3:
        for tensor, values in zip(inputs, new_inputs(turn)):
            tensor.copy_(values)
        graph.replay()
        assert_same(replayed, step(*inputs))


@each_native_gpu_backend
@pytest.mark.parametrize("dim", [20, 128])
def test_a_graph_of_selection_and_both_passes_is_replayed(backend, dim):
    def new_inputs(turn):
        q, k, v = random_qkv("cuda", batch=2, heads=4, kv_heads=2, queries=700, dim=dim)
        return q, k, v, *random_d_results(q), torch.randint(701, (2,)).cuda(), torch.randint(500, (4,)).cuda()

    def step(q, k, v, d_out, d_lse, lengths, local):
        blocks = bs.select(q, k, density=0.5, causal=True, key_lengths=lengths).to_dense()
        rules = {"causal": True, "key_lengths": lengths, "streaming": bs.Streaming(70, local)}
        return differentiate(backend, q, k, v, d_out, d_lse, blocks, (128, 64), **rules, deterministic=True)

    check_replays(step, new_inputs)


@each_native_gpu_backend
def test_a_graph_of_a_backward_pass_that_clears_its_sums_is_replayed(backend):
    """On Hopper its main kernel starts early, and here follows the clearing in place of a kernel."""

    def new_inputs(turn):
        q, k, v = random_qkv("cuda", queries=128, keys=2048, dim=128)
        return q, k, v, random_d_results(q)[0]

    def step(*inputs):
        _, _, dq, dk, dv = differentiate(backend, *inputs)
        exact = differentiate(backend, *inputs, deterministic=True)[2]
        return dk, dv, (dq - exact).norm() < 0.01 * exact.norm()  # dq is summed in any order

    assert step(*new_inputs(0))[2]
    check_replays(step, new_inputs)


@each_native_gpu_backend
def test_a_graph_of_packed_sequences_is_replayed_with_new_lengths(backend):
    starts = [0, 300, 600, 900], [0, 0, 400, 800], [50, 51, 451, 700], [0, 0, 0, 0]

    def new_inputs(turn):
        q, k, v = random_qkv("cuda", heads=4, kv_heads=2, queries=900)
        return q, k, v, *random_d_results(q), torch.tensor(starts[turn]).cuda(), (torch.rand(3, 4, 4, 4) < 0.6).cuda()

    def step(q, k, v, d_out, d_lse, cu_seqlens, blocks):
        packing = cu_seqlens, cu_seqlens, 400, 400
        options = {"packing": packing, "window": (200, 50), "deterministic": True}
        return differentiate(backend, q, k, v, d_out, d_lse, blocks, (128, 128), **options)

    check_replays(step, new_inputs)


@each_native_gpu_backend
def test_the_backward_pass_runs_on_the_stream_of_the_forward_pass(backend):
    inputs = random_qkv("cuda")
    inputs += random_d_results(inputs[0])
    expected = differentiate(backend, *inputs, deterministic=True)
    with busy_side_stream("cuda"):
        results = differentiate(backend, *(tensor.clone() for tensor in inputs), deterministic=True)
    assert_same(results, expected)
