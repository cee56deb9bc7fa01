"""Calls of flash-attn, SageAttention and diffusers' back ends.

The two libraries need a GPU, so here they are stand-ins with their signatures, which compute the plain formula.
"""

import sys
from types import ModuleType

import pytest
import torch
from diffusers.models import attention_dispatch

from integrations.any_module.test_interception import begin_compiling, eager_and_compiled
from integrations.any_module.toy import LAYERS, TOKENS, Toy, apply, reasons
from support.hosts import error

pytestmark = pytest.mark.filterwarnings("ignore:blocksieve makes no call")
SCALE = 0.2


def formula(q, k, v, scale, causal=False):
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v)


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), return_attn_probs=False
):
    out = formula(q, k, v, softmax_scale, causal)
    return (out, None, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, return_attn_probs=False
):
    parts = zip(*(x.tensor_split(cu_seqlens_q[1:-1].tolist()) for x in (q, k, v)))
    return torch.cat([formula(*part, softmax_scale) for part in parts])


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, return_attn_probs=False):
    return formula(*qkv.unbind(2), softmax_scale)


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    if tensor_layout == "NHD":
        return formula(q, k, v, sm_scale)
    return formula(*(x.transpose(1, 2) for x in (q, k, v)), sm_scale).transpose(1, 2)


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    for name, prefix in ("flash_attn", "flash_attn_"), ("sageattention", "sageattn"):
        library = ModuleType(name)
        vars(library).update({name: function for name, function in globals().items() if name.startswith(prefix)})
        monkeypatch.setitem(sys.modules, name, library)
    monkeypatch.setattr(attention_dispatch, "sageattn", sageattn)


def packed(q, k, v, starts=(0, TOKENS, 2 * TOKENS)):
    starts = torch.tensor(starts, dtype=torch.int32)
    return flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), starts, starts, TOKENS, TOKENS, SCALE)


def heads_first(function, **options):
    return lambda *qkv: function()(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def dispatched(backend):
    return lambda q, k, v: attention_dispatch.dispatch_attention_fn(q, k, v, scale=SCALE, backend=backend)


ROUTES = {
    "flash-attn": lambda q, k, v: flash_attn_func(q, k, v, 0.0, SCALE, window_size=(-1, -1)),
    "flash-attn by its module": lambda q, k, v: sys.modules["flash_attn"].flash_attn_func(q, k, v, softmax_scale=SCALE),
    "flash-attn on qkv": lambda *qkv: flash_attn_qkvpacked_func(torch.stack(qkv, 2), softmax_scale=SCALE),
    "flash-attn on packed sequences": packed,
    "SageAttention": heads_first(lambda: sageattn, sm_scale=SCALE, smooth_k=True),
    "SageAttention with tokens first": lambda q, k, v: sageattn(q, k, v, "NHD", sm_scale=SCALE),
    "diffusers' sage": dispatched("sage"),
    "diffusers' flex": dispatched("flex"),
    "diffusers' math": dispatched("_native_math"),
}


@pytest.fixture(scope="module")
def sparse():
    """Through torch's own function."""
    model = Toy(dispatched("native"))
    with apply(model):
        return model()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ROUTES)
@eager_and_compiled
def test_each_route_gives_the_same_sparse_result_and_keeps_its_own_dense_one(name, prepared, sparse):
    model = Toy(ROUTES[name])
    stock, functions = model(), dict(globals())
    with apply(model, dense_steps=1) as handle:
        run = prepared(model)
        assert error(run(torch.tensor(900)), stock) <= (1e-5 if name == "diffusers' flex" else 0)
        assert torch.equal(run(torch.tensor(500)), sparse)
        assert torch.equal(Toy(ROUTES[name])(), stock)
    assert set(reasons(handle)) == {"early step", None}
    assert error(sparse, stock) > 0.01
    assert dict(globals()) == functions


def test_sage_in_the_place_of_torchs_function(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sageattn)
    model = Toy()
    with apply(model) as handle:
        model()
    assert reasons(handle) == [None] * LAYERS
    assert torch.nn.functional.scaled_dot_product_attention is sageattn


def test_short_and_empty_sequences_among_packed_ones_are_exact():
    model = Toy(lambda *qkv: packed(*qkv, starts=(0, 350, 384, 384, 700, 768)))
    stock = model()
    with apply(model, 1) as handle:
        assert error(model(), stock) < 1e-5
    assert reasons(handle) == [None] * 2 * LAYERS


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"causal": True}, "causal"), ({"window_size": (0, -1)}, "window_size"), ({"return_attn_probs": True}, "return")],
)
def test_a_call_with_an_argument_that_the_engine_lacks_is_the_librarys(options, cause):
    def attend(q, k, v):
        out = flash_attn_func(q, k, v, **options)
        return out[0] if isinstance(out, tuple) else out

    model = Toy(attend)
    stock = model()
    with apply(model) as handle:
        assert torch.equal(model(), stock)
    assert [reason.startswith(f"it is called with {cause}") for reason in reasons(handle)] == [True] * LAYERS


def test_two_models_share_a_stand_in_until_the_last_is_removed():
    stock, models = flash_attn_func, [Toy(ROUTES["flash-attn"]) for _ in range(2)]
    first, second = map(apply, models)
    first.remove()
    models[0](), models[1]()
    second.remove()
    assert (reasons(first), reasons(second), flash_attn_func) == ([], [None] * LAYERS, stock)


def test_a_dense_call_of_a_compiled_block_counts_once_however_many_routes_it_passes():
    begin_compiling()
    model = Toy(ROUTES["diffusers' sage"])
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True)
    with apply(model, dense_layers=1) as handle:
        model()
    assert reasons(handle) == ["first layer", None]
