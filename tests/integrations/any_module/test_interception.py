"""apply on a module that it knows nothing of: what is caught, what is left alone, and what it says."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import blocksieve as bs
from integrations.any_module.toy import LAYERS, TOKENS, Block, Toy, apply, reasons, torch_attention
from support.checkout import ROOT, run_python


def engine(q, k, v, **options):
    return bs.video_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def begin_compiling():
    if torch.__version__ < "2.6":
        pytest.skip("compiling under apply needs torch 2.6")
    torch.compiler.reset()


def compiled(model, backend="aot_eager"):
    begin_compiling()
    return torch.compile(model, backend=backend, fullgraph=True)


eager_and_compiled = pytest.mark.parametrize("prepared", [lambda model: model, compiled], ids=["eager", "compiled"])


@pytest.mark.parametrize("budget", [{"density": 0.3}, {"top_p": 0.6}])
def test_a_model_with_no_row_gets_video_attention_on_all_its_tokens(device, budget):
    model, by_hand = (Toy(attend).to(device, torch.bfloat16) for attend in (torch_attention, partial(engine, **budget)))
    stock = model()
    with bs.apply(model, **budget, min_tokens=TOKENS, dense_layers=0) as handle:
        assert torch.equal(model(), by_hand())
    assert all(call.density < 0.9 for call in handle.report().calls)
    assert torch.equal(model(), stock)


class Joint(nn.Module):
    def __init__(self):
        super().__init__()
        self.cross_attn, self.self_attn, self.attn2 = (Block(torch_attention, 16) for _ in range(3))

    def forward(self, x):
        return self.attn2(self.self_attn(self.cross_attn(x)))


def test_cross_attention_is_the_hosts_however_long_it_is():
    model = Toy()
    model.blocks = nn.ModuleList([Joint(), Joint()])
    with torch.no_grad(), apply(model) as handle:
        model()
    assert [call.layer for call in handle.report().calls] == [0, 1]


@pytest.mark.parametrize(
    ("queries", "keys", "is_sparse"), [(100, 200, True), (99, 384, False), (199, 199, False), (384, 383, False)]
)
def test_which_calls_are_long(queries, keys, is_sparse):
    def attend(q, k, v):
        return q.slice_scatter(torch_attention(q[:, :queries], k[:, :keys], v[:, :keys]), 1, 0, queries)

    model = Toy(attend)
    with warnings.catch_warnings(record=True) as caught, apply(model) as handle:
        warnings.simplefilter("always")
        model()
    assert (reasons(handle), len(caught)) == ([None] * LAYERS * is_sparse, not is_sparse)


def test_layers_count_in_the_order_of_their_first_long_call_and_keep_their_numbers():
    model = Toy()
    model.blocks = nn.ModuleList(Block(torch_attention, 16) for _ in range(4)).requires_grad_(False)
    refiner, *blocks = model.blocks
    model.forward = lambda order: [refiner(model.tokens[:, :9]), *(blocks[i](model.tokens) for i in order)]
    handle = apply(model)
    model([2, 0, 1]), model([1, 2])
    assert [call.layer for call in handle.report().calls] == [0, 1, 2, 2, 0]


def test_a_pipeline_that_calls_the_blocks_itself():
    class Pipeline:
        def __init__(self):
            self.dit, self.vae = Toy(), Toy()

        def __call__(self, num_inference_steps):
            for timestep in torch.linspace(1000, 100, num_inference_steps):  # noqa: B007  # apply reads it
                for block in [*self.dit.blocks] * 2:
                    block(self.dit.tokens)
            return self.vae()

    pipe = Pipeline()
    handle = apply(pipe, dense_steps=None)
    assert all(torch.equal(pipe(steps), Toy()()) for steps in (3, 10))
    steps = [(call.step, call.dense_reason is None) for call in handle.report().calls]
    assert steps == [(step, step >= 2) for step in range(10) for _ in range(2 * LAYERS)]


def test_other_threads_are_untouched_and_so_is_this_one_after_ctrl_c():
    model, other = Toy(), Toy()
    stock, results = other(), []

    def interrupt(*_):
        with ThreadPoolExecutor() as pool:
            results.append(pool.submit(other).result())
        raise KeyboardInterrupt

    with apply(model) as handle:
        with model.blocks[1].qkv.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model()
        results.append(other())
        assert not torch.overrides.has_torch_function([stock])
        with ThreadPoolExecutor() as pool:
            assert not torch.equal(pool.submit(model).result(), stock)
    assert [torch.equal(result, stock) for result in results] == [True, True]
    assert len(handle.report().calls) == 1 + LAYERS


class DoublingValues(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is nn.functional.scaled_dot_product_attention:
            args = *args[:2], 2 * args[2]
        return func(*args, **kwargs or {})


@eager_and_compiled
def test_a_hook_on_attention_around_the_whole_model_stays_in_effect(prepared):
    model, expected = Toy(), Toy(lambda q, k, v: engine(q, k, 2 * v, density=0.3))()
    apply(model)
    with DoublingValues():
        assert torch.equal(prepared(model)(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_sparse_calls(reentrant):
    def gradient(run):
        x = model.tokens.clone().requires_grad_()
        model.forward = lambda timestep: run(model.blocks[1], run(model.blocks[0], x))
        with apply(model, dense_layers=1):
            model(500).square().sum().backward()
        return x.grad

    model = Toy()
    assert torch.equal(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(lambda block, x: block(x)))


def test_a_compiled_dense_call_keeps_the_kernel_and_the_autocast_that_its_model_chose():
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", torch.bfloat16):
            return torch_attention(q, k, v, scale=0.3)

    model = Toy(attend)
    stock = model()
    apply(model, dense_steps=1)
    assert torch.equal(compiled(model)(), stock)


def test_operators_that_run_between_graphs_do_not_become_graphs():
    class Broken(Toy):
        def forward(self):
            x = self.tokens
            for block in self.blocks:
                torch._dynamo.graph_break()  # In a loop, it leaves this whole function uncompiled.
                x = block(x).sin() * 2
            return x

    model, graphs = Broken(), []
    begin_compiling()
    with apply(model):
        torch.compile(model, backend=lambda graph, inputs: graphs.append(str(graph.graph)) or graph)()
    assert all("blocksieve" in graph for graph in graphs)
    assert any("host_attention" in graph for graph in graphs)


def test_a_model_that_was_compiled_and_run_becomes_sparse_and_stock_again():
    model = Toy()
    run = compiled(model, "eager")
    stock = run()
    with apply(model):
        assert torch.equal(run(), Toy(partial(engine, density=0.3))())
    assert torch.equal(run(), stock)


@pytest.mark.parametrize(
    ("attend", "settings", "cause"),
    [
        (torch_attention, {"min_tokens": 8192}, "its longest self-attention has 384 tokens, and min_tokens is 8,192"),
        (partial(torch_attention, is_causal=True), {}, r"each long call had a reason to be dense \(it is causal\)"),
        (lambda q, k, v: v + torch_attention(q[:, :1], k, v), {}, ".* has only 1 queries for its 384 keys"),
        (lambda q, k, v: v, {}, r"no self-attention of min_tokens \(200\) or more was seen"),
    ],
)
def test_a_model_with_no_sparse_call_says_why_after_one_pass_and_only_once(attend, settings, cause):
    model = Toy(attend)
    stock, handle = model(), apply(model, **settings)
    with pytest.warns(UserWarning, match=f"blocksieve makes no call of this video sparse: {cause}") as caught:
        outs = [model(timestep) for timestep in (900, 800, 700, 900, 800)]
    assert (len(caught), all(torch.equal(out, stock) for out in outs)) == (1, True)
    assert f"No call was sparse: {handle.report().why_dense}." in str(handle.report())


def test_a_compiled_call_that_cannot_be_sparse_says_why():
    model = Toy(partial(torch_attention, is_causal=True))
    stock = model()
    with pytest.warns(UserWarning, match="it is causal"), apply(model) as handle:
        assert torch.equal(compiled(model)(), stock)
    assert reasons(handle) == ["it is causal"] * LAYERS


def test_a_single_pass_says_that_it_was_dense_as_the_program_ends():
    program = f"""
import sys, warnings
sys.path.insert(0, {str(ROOT / "tests")!r})
from integrations.any_module.toy import Toy, apply
warnings.showwarning = lambda message, *others: print(message)
model = Toy()
apply(model, dense_steps=None)
model(1000)
"""
    assert run_python("-c", program).endswith("sparse: each long call had a reason to be dense (early step)\n")


@pytest.mark.parametrize("cause", ["break", "gradient"])
def test_a_graph_break_within_a_whole_compiled_model(cause):
    def attend(q, k, v):
        if cause == "break":
            torch._dynamo.graph_break()
        return torch_attention(q, k, v)

    model, other = Toy(attend).requires_grad_(cause == "gradient"), Toy()
    stock, handle = other(), apply(model)
    eager = model()
    begin_compiling()
    model.compile(backend="eager")
    assert all(torch.equal(model(), eager) for _ in range(2))
    assert reasons(handle) == [None] * 3 * LAYERS
    assert torch.equal(other(), stock)
    assert not torch.overrides.has_torch_function([stock])


def test_no_mode_is_asked_about_each_parameter():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            asked.extend(argument for argument in args if argument is model.unused)
            return function(*args, **(kwargs or {}))

    model, asked = Toy(), []
    model.unused = nn.Parameter(torch.zeros(1), requires_grad=False)
    apply(model)
    with Noting():
        model()
    assert not asked


class Pair:
    def __init__(self):
        self.transformer, self.controlnet = Toy(), Toy()


def test_two_models_may_share_a_block_and_one_of_them_may_be_replaced():
    pipe = Pair()
    shared = pipe.controlnet.blocks[0] = pipe.transformer.blocks[0]
    handle = apply(pipe)
    forward = shared.forward
    pipe.controlnet(), pipe.transformer()
    assert (shared.forward, reasons(handle)) == (forward, [None] * 2 * LAYERS)
    with pytest.raises(ValueError, match="already applied"):
        apply(shared)
    replaced, pipe.controlnet = pipe.controlnet, Toy()
    apply(pipe).remove()
    assert not any("forward" in vars(part) for part in replaced.modules())


def test_a_pipeline_that_is_a_module_keeps_its_vae_and_has_its_steps():
    class Pipeline(nn.Module):
        def __init__(self):
            super().__init__()
            self.transformer, self.vae = Toy(), Toy()

        def forward(self, num_inference_steps):
            for timestep in torch.linspace(1000, 100, num_inference_steps):
                self.transformer(timestep)
            return self.vae()

    pipe = Pipeline()
    with apply(pipe, dense_steps=None) as handle:
        assert torch.equal(pipe(5), Toy()())
    assert reasons(handle) == ["early step"] * LAYERS + [None] * 4 * LAYERS


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_between_forward_and_backward_does_not_change_the_gradient(reentrant):
    def gradient(in_between):
        x = model.tokens.clone().requires_grad_()
        model.forward = lambda timestep: checkpoint(model.blocks[0], x, use_reentrant=reentrant)
        with apply(model, dense_steps=None):
            loss = model(500).square().sum()
            with torch.no_grad():
                [model(timestep) for timestep in in_between]
            loss.backward()
        return x.grad

    model = Toy()
    assert torch.equal(gradient([980]), gradient([]))


def test_a_model_with_no_timestep_says_that_no_step_can_be_dense():
    block = Toy().blocks[0]
    with apply(block, dense_steps=None), pytest.warns(UserWarning, match="sees no timestep"):
        block(Toy().tokens)
