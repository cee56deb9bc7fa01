"""Under torch.compile and other tracers, every function gives the eager result, bit for bit, with no graph break."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._mode_utils import no_dispatch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import blocksieve as bs
from support.checkout import run_python
from support.problems import random_blocks, random_qkv
from support.tracing import OperatorCalls, assert_same, check_both_passes, compiled, with_gradient


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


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


def packed_layer(qkv, starts, longest, local, backend=None):
    q, k, v = qkv.unbind(1)
    rules = {"causal": True, "window": (longest // 2, None), "streaming": bs.Streaming([3, 0], local)}
    options = {"return_lse": True, "backend": backend, "deterministic": True}
    return bs.varlen_attention(q, k, v, starts, starts, longest, longest, **rules, **options)


def packed_inputs(device, *lengths):
    qkv = torch.randn(sum(lengths), 3, 2, 64).bfloat16().to(device).requires_grad_()
    return qkv, torch.tensor([0, *lengths]).cumsum(0).to(device), max(lengths), torch.tensor([40, 9], device=device)


def sparse_layer(qkv, backend=None):
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    mask = bs.select(q, k[:, :1], density=0.5)
    options = {"streaming": bs.Streaming(1, 3, (64, 64)), "backend": backend, "deterministic": True}
    return bs.attention(q, k[:, :1], v[:, :1], mask, return_lse=True, **options)


def sparse_input(device, tokens, dtype=torch.bfloat16):
    return torch.randn(2, tokens, 3, 2, 64).to(device, dtype).requires_grad_()


def test_both_passes_on_every_back_end(backend):
    check_both_passes(compiled(sparse_layer), sparse_layer, sparse_input(backend.device, 300), backend.name)
    check_both_passes(compiled(packed_layer), packed_layer, *packed_inputs(backend.device, 70, 0, 200), backend.name)


def test_both_passes_under_inductor(device):
    check_both_passes(compiled(sparse_layer, backend="inductor"), sparse_layer, sparse_input(device, 300))
    check_both_passes(compiled(packed_layer, backend="inductor"), packed_layer, *packed_inputs(device, 70, 0, 200))


def test_one_pair_of_graphs_serves_every_size():
    sparse, packed = compiled(sparse_layer, dynamic=True), compiled(packed_layer, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 300, 450:
            check_both_passes(sparse, sparse_layer, sparse_input("cpu", tokens))
        for lengths in (70, 0, 200), (5, 310, 64, 9, 100):
            check_both_passes(packed, packed_layer, *packed_inputs("cpu", *lengths))


def test_the_longest_length_may_be_computed_in_the_graph():
    def measure_and_attend(qkv, starts):
        longest = starts.diff().max().item()
        return bs.varlen_attention(*qkv.unbind(1), starts, starts, longest, longest, return_lse=True)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check_both_passes(compiled(measure_and_attend), measure_and_attend, *packed_inputs("cpu", 70, 200)[:2])


def modified_layer(qkv, seed, probability=0.3):
    slopes = torch.linspace(0.01, 0.3, 2, device=qkv.device)
    options = {"key_lengths": [70, 30], "align_to_lengths": True, "return_lse": True, "deterministic": True}
    dropout = bs.Dropout(probability, seed, factor=1.5)
    return bs.attention(*qkv.permute(2, 0, 3, 1, 4).unbind(), dropout=dropout, alibi_slopes=slopes, **options)


def test_seeds_and_probabilities_may_change_between_calls(device):
    function, qkv = compiled(modified_layer), sparse_input(device, 70)
    for arguments in (1, 0.3), (2**64 - 5, 0.3), (-(2**63), 0.6), (torch.tensor([7], device=device), 0.6):
        check_both_passes(function, modified_layer, qkv, *arguments)


def test_autocast_leaves_slopes_in_float32(device):
    qkv = sparse_input(device, 70, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        check_both_passes(compiled(modified_layer), lambda qkv, seed: modified_layer(qkv.bfloat16(), seed), qkv, 1)


def test_one_graph_gives_the_pattern_of_dropout_at_every_size(device):
    def kept(seed, scores):
        return bs.Dropout(0.3, seed).kept(*scores.shape)

    function, seed = compiled(kept, dynamic=True), torch.tensor([-(3**39)], device=device)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for scores in torch.empty(2, 3, 20, 70), torch.empty(4, 5, 33, 9):
            assert_same(function(seed, scores), kept(seed, scores))


def test_a_streaming_rule_enters_a_graph():
    q, k, v = random_qkv("cpu")
    function = compiled(lambda streaming: bs.attention(q, k, v, streaming=streaming))
    for rule in bs.Streaming(4, 50), bs.Streaming(9, 70), bs.Streaming(torch.tensor([0, 1]), (2, 1), [64, 128]):
        assert_same(function(rule), bs.attention(q, k, v, streaming=rule))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_outside_and_inside_a_graph(device, dtype):
    def cast_inside(qkv):
        with torch.autocast(device, dtype):
            return sparse_layer(qkv)

    qkv = sparse_input(device, 300, torch.float32)
    check_both_passes(compiled(cast_inside), lambda qkv: sparse_layer(qkv.to(dtype)), qkv)
    with torch.autocast(device, dtype):
        check_both_passes(compiled(sparse_layer), cast_inside, qkv)


def test_checkpointing_inside_a_graph(device):
    function = compiled(lambda qkv: checkpoint(sparse_layer, qkv, use_reentrant=False))
    check_both_passes(function, sparse_layer, sparse_input(device, 300))


def test_a_traced_graph_is_differentiable():
    with torch.no_grad():
        graph = make_fx(lambda qkv: sparse_layer(qkv))(sparse_input("cpu", 300))
    check_both_passes(graph, sparse_layer, sparse_input("cpu", 300))


def test_an_exported_program_keeps_the_number_of_tokens_open():
    class Packed(torch.nn.Module):
        def forward(self, qkv, starts, local):
            return packed_layer(qkv, starts, qkv.shape[0], local)

    examples, others = (packed_inputs("cpu", *lengths) for lengths in ((70, 200), (300, 64)))
    sizes = {0: torch.export.Dim.DYNAMIC}, None, None
    program = torch.export.export(Packed(), (*examples[:2], examples[3]), dynamic_shapes=sizes, strict=False)
    check_both_passes(program.module(), Packed(), *others[:2], others[3])


def check_operators(calls, names):
    """With all of opcheck's tests. Only attention has a derivative."""
    assert {operator.name().removeprefix("blocksieve::") for operator, _ in calls} == names
    for operator, arguments in calls:
        leaves = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
        for tensor in leaves[:3] if operator is torch.ops.blocksieve.attention.default else ():
            tensor.requires_grad_()
        torch.library.opcheck(operator, tuple(leaves))


def test_opcheck_of_both_passes(backend):
    with OperatorCalls() as mode:
        with_gradient(sparse_layer, sparse_input(backend.device, 200), backend.name)
        with_gradient(packed_layer, *packed_inputs(backend.device, 70, 0, 130), backend.name)
    check_operators(mode.calls, {"attention", "attention_backward", "select"})


def test_opcheck_with_dropout_and_alibi(device):
    with OperatorCalls() as mode:
        with_gradient(modified_layer, sparse_input(device, 70), None)
        bs.Dropout(0.3, torch.tensor([1], device=device)).kept(2, 3, 4, 5)
    check_operators(mode.calls, {"attention", "attention_backward", "dropout_kept"})


def test_opcheck_of_masks(device):
    with OperatorCalls() as mode:
        layer(*layer_inputs(device, 200))
    calls = [call for call in mode.calls if call[0] is not torch.ops.blocksieve.attention.default]
    check_operators(calls, {"select", "mask_from_dense", "mask_from_indices", "mask_to_dense"})


def test_bad_input_keeps_its_message():
    q, k, v = random_qkv("cpu")
    with pytest.raises(TypeError, match="v is float16, expected bfloat16 like q"):
        compiled(bs.attention)(q, k, v.half())


def test_numpy_arrays_break_the_graph_and_stay_right():
    q, k, v = (tensor.numpy() for tensor in random_qkv("cpu", torch.float32))
    np.testing.assert_array_equal(compiled(bs.attention, fullgraph=False)(q, k, v), bs.attention(q, k, v))
    packed = *(array[0].swapaxes(0, 1) for array in (q, k, v)), *[np.array([0, 100, 300])] * 2, 200, 200
    np.testing.assert_array_equal(compiled(bs.varlen_attention, fullgraph=False)(*packed), bs.varlen_attention(*packed))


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


def test_tracing_stays_out_of_the_table_of_modules(monkeypatch):
    """torch copies a dict that it traces, and fails if an import changes it meanwhile."""

    class Untraceable:
        @property
        def modules(self):
            assert not torch.compiler.is_dynamo_compiling()
            return {"torch": torch}

    monkeypatch.setattr("blocksieve.arrays.torch_state.sys", Untraceable())
    q = torch.randn(1, 1, 64, 16, requires_grad=True)
    compiled = torch.compile(lambda q: bs.attention(q, q, q, dropout=0.5), fullgraph=True, backend="aot_eager")
    assert compiled(q).isfinite().all()
