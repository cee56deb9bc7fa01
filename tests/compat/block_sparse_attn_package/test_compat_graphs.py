"""No call waits for the GPU, so each can be traced and captured. Values that cannot be checked then are clamped."""

import pytest
import torch
from specification import Problem, int32, normal
from torch.utils._python_dispatch import TorchDispatchMode

import block_sparse_attn as package
from block_sparse_attn.block_sparse_attn_interface import _block_sparse_attn_forward, convert_blockmask_row_reverse


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "eager", **options})


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def inputs(device):
    problem = Problem(device, [1, 0, -1, 1], [100, 30], [140, 200], ranges=[1, 1] * 4)
    return [*problem.positional()[:8], normal(device, 2, 2, 50, 4, 32), int32([7, 31], device)]


def every_function(q, k, v, cu_q, cu_k, types, ranges, mask, caches, lengths):
    packed, batch, slopes = (q, k, v, cu_q, cu_k), q.view(2, 65, 4, 32), q[0, :, 0].float().abs() / 10
    new, (cos, sin), bnsh = batch[:, :3], k[:50, :2, :8].unbind(1), batch.transpose(1, 2)
    numbered = 128, 128, types, ranges, convert_blockmask_row_reverse(mask)
    return (
        package.block_sparse_attn_func(*packed, types, ranges, mask, 100, 200, 0.1, return_attn_probs=True),
        package.block_sparse_attn_func(*packed, torch.ones_like(types), None, mask.repeat(1, 2, 1, 1), 100, 200),
        package.token_streaming_attn_func(*packed, -types.abs(), ranges, 100, 200),
        package.block_sparse_attn_func_bnsh(bnsh, bnsh, bnsh, types, mask.repeat(1, 1, 3, 1), ranges, 150, 90),
        _block_sparse_attn_forward(*packed, *numbered, 100, 200, 0.0, None, False, False, False, 90, 9),
        package.flash_attn_func(batch, batch, batch, window_size=(9, 3), alibi_slopes=slopes),
        package.flash_attn_with_kvcache(new, *caches.unbind(), new, new, cos, sin, lengths, cu_q[:2].clamp(max=1)),
        caches,
    )


def seeded(function, arguments):
    torch.manual_seed(1)
    return function(*(tensor.clone() for tensor in arguments))


def test_every_function_is_traced_whole(device):
    arguments = inputs(device)
    assert_same(seeded(compiled(every_function), arguments), seeded(every_function, arguments))


def test_autocast_changes_nothing(device):
    arguments = [tensor.half() if tensor.is_floating_point() else tensor for tensor in inputs(device)]
    with torch.autocast(device, torch.bfloat16):
        results = seeded(every_function, arguments)
    assert_same(results, seeded(every_function, arguments))


def test_one_graph_serves_every_length_in_both_passes(device):
    def attend(q, k, v, cu_q, cu_k, types, ranges, mask):
        arguments = q, k, v, cu_q, cu_k, types, ranges, mask, q.shape[0], k.shape[0]
        return package.block_sparse_attn_func(*arguments, deterministic=True)

    def both_passes(function, problem):
        out = function(*problem.positional()[:8])
        return out, torch.autograd.grad(out, (problem.q, problem.k, problem.v), out.detach())

    function = compiled(attend, backend="aot_eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in (300, 520), (420, 700):
            problem = Problem(device, [1, 0, -1, 1, 0, 0, 0], [queries], [keys])
            problem.k, problem.v = problem.k.clone(), problem.v.clone()
            assert_same(both_passes(function, problem.requiring_grad()), both_passes(attend, problem))


def test_a_plane_for_every_head_needs_no_work_but_the_masks_and_the_attentions(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if not operator.is_view:
                names.append(operator.name())
            return operator(*arguments, **(keywords or {}))

    names, arguments = [], Problem(device, [1, 1]).positional()
    with Recorder():
        package.block_sparse_attn_func(*arguments)
    assert names == ["blocksieve::mask_from_dense", "blocksieve::attention"]


def unchecked(function, device):
    """Values on the CPU go unchecked only in a trace."""
    return compiled(function) if device == "cpu" else function


@pytest.mark.parametrize(
    ("changes", "meant"),
    [
        ({"head_mask_type": [2**31 - 1, 1, 1, 1]}, [2, 1, 1, 2]),
        ({"base_blockmask": None}, [0, 0, -1, 0]),
        ({"streaming_info": None}, [1, 0, 0, 1]),
    ],
    ids=["planes-past-the-last", "no-mask", "no-streaming-info"],
)
def test_unchecked_head_types_are_harmless(device, changes, meant):
    problem = Problem(device, [1, 0, -1, 1], [150], [300])
    changes = {name: values and int32(values, device) for name, values in changes.items()}
    out = unchecked(package.block_sparse_attn_func, device)(**{**problem.arguments(), **changes})
    problem.types = meant
    problem.check(out)


def test_unchecked_places_in_a_cache_are_clamped(device):
    new, caches = normal(device, 2, 3, 2, 32), normal(device, 2, 4, 20, 2, 32)

    def append(function, lengths, slots):
        written = [cache.clone() for cache in caches]
        places = {"cache_seqlens": int32(lengths, device), "cache_batch_idx": int32(slots, device)}
        return function(new, *written, new, new, **places), written

    results = append(unchecked(package.flash_attn_with_kvcache, device), [2**31 - 1, -5], [-1, 4])
    assert_same(results, append(package.flash_attn_with_kvcache, [17, 0], [0, 3]))


@pytest.mark.gpu
def test_unchecked_lengths_are_clamped():
    arguments = Problem("cuda").arguments()
    arguments.update(cu_seqlens_q=int32([-9, 2**31 - 1, 5, 1000], "cuda"), cu_seqlens_k=int32([0, 900, -1, 7], "cuda"))
    _, lse, s_dmask = package.block_sparse_attn_func(**arguments, p_dropout=0.1, return_attn_probs=True)
    torch.cuda.synchronize()
    assert (lse.shape, s_dmask.shape) == ((3, 6, 260), (3, 6, 384, 512))


@pytest.mark.gpu
def test_every_function_is_captured_and_replayed_with_new_values():
    """Capture fails on any wait for the GPU."""
    arguments = inputs("cuda")
    seeded(every_function, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = every_function(*arguments)
    for types in [-1, 1, 1, 0], [1, 2, -1, 1]:
        for tensor, values in zip(arguments, inputs("cuda")):
            tensor.copy_(values)
        arguments[5].copy_(int32(types, "cuda"))
        expected = seeded(every_function, arguments)
        torch.manual_seed(1)
        graph.replay()
        assert_same(replayed, expected)
