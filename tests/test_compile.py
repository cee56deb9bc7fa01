"""Under torch.compile and other tracers, every function gives the eager result, bit for bit, with no graph break."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._mode_utils import no_dispatch
from torch.utils.flop_counter import FlopCounterMode

import blocksieve as bs
from checkout import run_python
from problems import random_blocks, random_qkv


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(function, **options):
    """aot_eager runs the fake implementations and functionalisation, and spares the time of generating code."""
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)


def layer(qkv, lengths, blocks, indices, counts):
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    chosen = bs.select(q, k, density=0.5, causal=True, key_lengths=lengths)
    out, lse = bs.attention(q, k, v, chosen, causal=True, key_lengths=lengths, return_lse=True)
    given = bs.BlockMask.from_dense(blocks, block=(64, 64))
    listed = bs.BlockMask.from_indices(indices, counts, kv_blocks=blocks.shape[3], block=(64, 64))
    return (
        out,
        lse,
        chosen.to_dense(),
        bs.select(q, k, top_p=0.7, block=(64, 128), scale=2.0, key_lengths=[100, 7]).to_dense(),
        bs.attention(q, k, v, given, scale=0.2),
        bs.attention(q, k, v, listed, key_lengths=[100, 7]),
        bs.attention(q, k, v),
    )


def layer_inputs(device, tokens):
    rows = (2, 3, -(-tokens // 64))
    inputs = (
        torch.randn(2, tokens, 3, 3, 64).bfloat16(),
        torch.tensor([tokens, 130]),
        torch.rand(*rows, rows[2]) < 0.5,
        torch.randint(rows[2], (*rows, 4)),
        torch.randint(5, rows),
    )
    return [tensor.to(device) for tensor in inputs]


def test_every_function_under_inductor(device):
    function = compiled(layer, backend="inductor")
    for _ in range(2):
        inputs = layer_inputs(device, 300)
        assert_same(function(*inputs), layer(*inputs))


def test_one_graph_serves_every_token_count():
    def attend(q, k, v):
        return bs.attention(q, k, v, bs.select(q, k, density=0.5))

    function = compiled(attend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 2500, 2700, 4200:
            q, k, v = random_qkv("cpu", queries=300, keys=tokens)
            assert_same(function(q, k, v), attend(q, k, v))


def test_shapes_and_numbers_may_change_between_calls():
    def attend(inputs, density, length):
        q, k, v = inputs[0].permute(2, 0, 3, 1, 4).unbind()
        mask = bs.select(q, k, density, key_lengths=[length, 9])
        return *layer(*inputs), bs.attention(q, k, v, mask, scale=density, key_lengths=[length, 9])

    function = compiled(attend)
    for tokens, density in (300, 0.3), (450, 0.6):
        arguments = layer_inputs("cpu", tokens), density, tokens - 20
        assert_same(function(*arguments), attend(*arguments))


def test_masks_enter_and_leave_a_graph(backend):
    q, k, v = random_qkv(backend.device)
    make = compiled(lambda blocks: bs.BlockMask.from_dense(blocks, (128, 64)))
    use = compiled(lambda mask: bs.attention(q, k, v, mask, backend=backend.name))
    for _ in range(2):
        blocks = random_blocks(q, k, (128, 64))
        mask = make(blocks)
        assert (mask.shape, mask.block) == (blocks.shape, (128, 64))
        assert_same(mask.to_dense(), blocks)
        assert_same(use(mask), backend.attention(q, k, v, mask))


def test_the_first_call_of_a_process_may_be_traced():
    program = """
import sys, torch, blocksieve as bs
q = torch.randn(1, 2, 200, 64)
attend = lambda q: bs.attention(q, q, q, bs.select(q, q))
print("blocksieve._torch_ops" in sys.modules)
print(torch.equal(torch.compile(attend, fullgraph=True, backend="eager")(q), attend(q)))
"""
    assert run_python("-c", program).split() == ["False", "True"]


def test_fake_results_are_like_the_real_ones():
    from blocksieve import _torch_ops

    operators = _torch_ops.torch.ops.blocksieve
    qkv, lengths, blocks, indices, counts = layer_inputs("cpu", 300)
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    bits = operators.mask_from_dense(blocks, (64, 64))
    for operator, arguments in [
        (operators.attention, (q, k, v, bits, 5, (64, 64), True, None, lengths, None, True, None)),
        (operators.attention, (q, k, v, None, 0, (0, 0), False, 0.5, None, [3, 4], False, "cpu")),
        (operators.select, (q, k, 0.5, False, True, (128, 64), False, None, None, None)),
        (operators.mask_from_dense, (blocks, (64, 64))),
        (operators.mask_from_indices, (indices, counts, 40, (64, 64))),
        (operators.mask_to_dense, (bits, 5, (64, 64))),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_inputs_that_require_grad_are_refused():
    q, k, v = random_qkv("cpu")
    v.requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        compiled(bs.attention, fullgraph=False)(q, k, v)
    torch.compiler.reset()
    with pytest.raises(Exception, match="no backward pass"):
        compiled(bs.attention)(q, k, v)
    with torch.no_grad():
        assert_same(compiled(bs.attention)(q, k, v), bs.attention(q, k, v))


def test_bad_input_keeps_its_message():
    q, k, v = random_qkv("cpu")
    with pytest.raises(TypeError, match="v is float16, expected bfloat16 like q"):
        compiled(bs.attention)(q, k, v.half())


def test_numpy_arrays_break_the_graph_and_stay_right():
    q, k, v = (tensor.numpy() for tensor in random_qkv("cpu", torch.float32))
    np.testing.assert_array_equal(compiled(bs.attention, fullgraph=False)(q, k, v), bs.attention(q, k, v))


class Layer(torch.nn.Module):
    def forward(self, qkv, lengths, blocks, indices, counts):
        return layer(qkv, lengths, blocks, indices, counts)


needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
TRACERS = {
    "jit.trace": lambda inputs: torch.jit.trace(layer, inputs, check_trace=False),
    "make_fx": lambda inputs: make_fx(layer)(*inputs),
    "make_fx-symbolic": lambda inputs: make_fx(layer, tracing_mode="symbolic")(*inputs),
    "make_fx-pre_dispatch": lambda inputs: make_fx(layer, pre_dispatch=True)(*inputs),
    "export": lambda inputs: torch.export.export(Layer(), inputs, strict=False).module(),
}


@pytest.mark.parametrize(
    "tracer", [pytest.param(name, marks=[needs_jit_trace] * (name == "jit.trace")) for name in TRACERS]
)
def test_other_tracers_record_every_function(device, tracer):
    graph = TRACERS[tracer](tuple(layer_inputs(device, 300)))
    inputs = layer_inputs(device, 300)
    assert_same(graph(*inputs), layer(*inputs))


@needs_jit_trace
def test_a_frozen_size_never_reads_past_a_mask():
    graph = torch.jit.trace(lambda blocks: bs.BlockMask.from_dense(blocks).to_dense(), torch.ones(1, 1, 2, 99).bool())
    with pytest.raises(RuntimeError, match="mask does not have the 99 key blocks that it was traced with"):
        graph(torch.ones(1, 1, 2, 5).bool())


def test_symbolic_sizes_are_not_frozen():
    graph = TRACERS["make_fx-symbolic"](tuple(layer_inputs("cpu", 300)))
    inputs = layer_inputs("cpu", 450)
    assert_same(graph(*inputs), layer(*inputs))


def test_modes_change_no_result():
    inputs = layer_inputs("cpu", 300)
    arrays = [tensor.numpy() for tensor in random_qkv("cpu", torch.float32)]
    expected, expected_array = layer(*inputs), bs.attention(*arrays)
    for mode in FlopCounterMode(display=False), torch.device("cpu"):
        with mode:
            results, array = layer(*inputs), bs.attention(*arrays, bs.select(*arrays[:2], density=1))
            with no_dispatch():
                unseen = layer(*inputs)
        assert_same((results, unseen), (expected, expected))
        np.testing.assert_allclose(array, expected_array, atol=1e-6)


def test_a_tracer_refuses_tensors_among_numpy_arrays():
    q, k, v = random_qkv("cpu", torch.float32)
    array, mask = q.numpy(), bs.select(q.numpy(), k.numpy())
    with pytest.raises(TypeError, match="q is not a torch tensor"):
        make_fx(lambda k: torch.from_numpy(bs.attention(array, k, v)))(k)
    with pytest.raises(TypeError, match="mask is not a torch tensor"):
        make_fx(lambda k: bs.attention(q, k, v, mask))(k)


def test_a_graph_drops_no_tangent():
    q, k, v = random_qkv("cpu")
    expected = bs.attention(q, k, v)
    for graph in make_fx(lambda q: bs.attention(q, k, v))(q), compiled(lambda q: bs.attention(q, k, v)):
        with forward_ad.dual_level():
            assert_same(graph(q), expected)
            with pytest.raises(Exception, match="no forward-mode derivative"):
                graph(forward_ad.make_dual(q, v))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacfwd, torch.func.grad, torch.func.functionalize])
def test_function_transforms_are_refused(transform):
    q = torch.randn(1, 1, 2, 4)
    for function in (lambda q: bs.attention(q, q, q)), (lambda q: bs.select(q, q).to_dense()):
        with pytest.raises(NotImplementedError, match=r"does not run under torch\.vmap or another"):
            transform(function)(q)
