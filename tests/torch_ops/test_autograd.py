"""How attention takes part in torch's autograd and autocast. test_gradients.py checks the gradients' values."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import blocksieve as bs
from blocksieve import _dispatch
from support.problems import assert_same, random_d_results, random_qkv
from support.tracing import OperatorCalls


def leaves(device, dtype=torch.bfloat16, **sizes):
    return [tensor.requires_grad_() for tensor in random_qkv(device, dtype, **sizes)]


def sparse(backend, q, k, v, **options):
    mask = bs.select(q, k, density=0.5, causal=True)
    return backend.attention(q, k, v, mask, causal=True, deterministic=True, **options)


@pytest.mark.parametrize("position", range(3), ids=["q", "k", "v"])
def test_one_input_alone_may_require_grad(backend, position):
    inputs = leaves(backend.device)
    d_out, _ = random_d_results(inputs[0])
    expected = torch.autograd.grad(sparse(backend, *inputs), inputs, d_out)[position]
    inputs = [tensor.detach().requires_grad_(index == position) for index, tensor in enumerate(inputs)]
    sparse(backend, *inputs).backward(d_out)
    assert_same(inputs[position].grad, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_recording_changes_no_result(backend, mode):
    inputs = leaves(backend.device)
    recorded = sparse(backend, *inputs, return_lse=True)
    with mode():
        plain = sparse(backend, *inputs, return_lse=True)
    assert [result.requires_grad for result in (*recorded, *plain)] == [True, True, False, False]
    assert_same(plain, recorded)


@pytest.mark.parametrize("used", range(2), ids=["out", "lse"])
def test_the_sum_of_one_result_alone(backend, used):
    """Its gradient has strides of 0, and the other result has none."""
    inputs = leaves(backend.device)
    results = sparse(backend, *inputs, return_lse=True)
    d_results = [torch.full_like(result, index == used) for index, result in enumerate(results)]
    expected = torch.autograd.grad(results, inputs, d_results, retain_graph=True)
    assert_same(torch.autograd.grad(results[used].sum(), inputs), expected)


def test_one_tensor_as_q_k_and_v(backend):
    x = leaves(backend.device)[0]
    copies = [x.detach().clone().requires_grad_() for _ in range(3)]
    dq, dk, dv = torch.autograd.grad(sparse(backend, *copies).sum(), copies)
    assert_same(torch.autograd.grad(sparse(backend, x, x, x).sum(), x)[0], dq + dk + dv)


@pytest.mark.parametrize("changed", ["q", "k", "v", "out", "lse", "key_lengths", "sink", "local", "starts"])
def test_a_change_in_place_before_the_backward_pass_is_caught(device, changed):
    q, k, v = (tensor[0].transpose(0, 1).clone() for tensor in leaves(device))
    lengths, sink, local = (torch.tensor([50, 90], device=device) for _ in range(3))
    starts = torch.tensor([0, 100, 300], device=device)
    options = {"key_lengths": lengths, "streaming": bs.Streaming(sink, local), "return_lse": True}
    out, lse = bs.varlen_attention(q, k, v, starts, starts, 200, 200, **options)
    loss = out.sum()
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "key_lengths": lengths, "sink": sink, "local": local}
    {**tensors, "starts": starts}[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_list_may_change_before_the_backward_pass():
    inputs, lengths, local = leaves("cpu"), [250], [100, 200]
    loss = bs.attention(*inputs, key_lengths=lengths, streaming=bs.Streaming(0, local)).sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    lengths[0] = local[0] = 0
    assert_same(torch.autograd.grad(loss, inputs), expected)


def test_the_backward_pass_frees_what_was_saved():
    q, k, v = leaves("cpu")
    mask = bs.select(q, k)
    bits, out = weakref.ref(mask._bits), bs.attention(q, k, v, mask)
    del mask
    assert bits() is not None
    out.sum().backward()
    assert bits() is None


@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
def test_activation_checkpointing(backend, reentrant):
    def layer(q, k, v):
        out, lse = sparse(backend, 2 * q, k, v, return_lse=True)
        return out * lse[..., None]

    inputs = leaves(backend.device)
    expected = torch.autograd.grad(layer(*inputs).sum(), inputs)
    checkpoint(layer, *inputs, use_reentrant=reentrant).sum().backward()
    assert_same([tensor.grad for tensor in inputs], expected)


def every_rule(q, k):
    lengths, sinks = torch.tensor([250], device=q.device), torch.tensor([3, 70], device=q.device)
    return {
        "mask": bs.select(q, k, density=0.7),
        "key_lengths": lengths,
        "streaming": bs.Streaming(sinks, [100, 200]),
        "dropout": bs.Dropout(0.2, 5),
        "alibi_slopes": sinks / 100,
        "deterministic": True,
    }


def test_hooks_see_all_that_is_saved_and_may_change_its_strides():
    inputs, saved = leaves("cpu"), []
    options = every_rule(*inputs[:2])
    expected = torch.autograd.grad(bs.attention(*inputs, **options).sum(), inputs)

    def spread(tensor):
        saved.append(tensor)
        return torch.stack([tensor.detach()] * 2, -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(spread, lambda tensor: tensor):
        out = bs.attention(*inputs, **options)
    assert len(saved) == len(("q", "k", "v", "out", "lse", "mask", "key_lengths", "sink", "alibi_slopes"))
    assert_same(torch.autograd.grad(out.sum(), inputs), expected)


@pytest.mark.parametrize("has_rules", [False, True])
def test_the_backward_pass_of_an_eager_call_may_be_traced(has_rules):
    inputs = leaves("cpu")
    loss = bs.attention(*inputs, **(every_rule(*inputs[:2]) if has_rules else {})).sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    with OperatorCalls() as mode:
        assert_same(torch.autograd.grad(loss, inputs), expected)
    assert len(mode.calls) == 1


def test_there_is_no_second_derivative(backend):
    q, k, v = leaves(backend.device)
    (dq,) = torch.autograd.grad(sparse(backend, q, k, v).sum(), q, create_graph=True)
    assert_same(dq, torch.autograd.grad(sparse(backend, q, k, v).sum(), q)[0])
    with pytest.raises(NotImplementedError, match="attention has no second derivative"):
        (dq.sum() + q.sum()).backward()


def test_no_tangent_is_dropped_by_the_backward_pass():
    q, k, v = leaves("cpu")
    out = bs.attention(q, k, v)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="d_out has a tangent"):
        torch.autograd.grad(out, q, forward_ad.make_dual(k.detach(), v.detach()))


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize(("argument", "setting"), [(False, False), (True, False), (False, True)])
def test_torchs_deterministic_setting_implies_the_argument(monkeypatch, compiler, argument, setting):
    asked, backward = [], _dispatch.attention_backward
    monkeypatch.setattr(
        _dispatch, "attention_backward", lambda *args: asked.append(args[-1].deterministic) or backward(*args)
    )
    attention = torch.compile(bs.attention, fullgraph=True, backend=compiler) if compiler else bs.attention
    torch.use_deterministic_algorithms(setting)
    try:
        attention(*leaves("cpu"), deterministic=argument).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [argument or setting]


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_as_it_does_for_torchs_attention(backend, half):
    q, k, v = leaves(backend.device, torch.float32)
    mixed = q, k.bfloat16(), v.half()
    expected = sparse(backend, *(tensor.to(half) for tensor in mixed), return_lse=True)
    with torch.autocast(backend.device, half):
        results = sparse(backend, *mixed, return_lse=True)
        assert results[0].dtype == scaled_dot_product_attention(*mixed).dtype
        gradients = torch.autograd.grad(results[0].sum(), (q, k, v), retain_graph=True)
        with torch.no_grad():
            assert_same(sparse(backend, *mixed, return_lse=True), expected)
    assert_same((results, gradients), (expected, torch.autograd.grad(expected[0].sum(), (q, k, v))))


def test_autocast_leaves_alone_what_torch_does():
    q, k, v = random_qkv("cpu", torch.float32)
    with torch.autocast("cpu"):
        assert bs.attention(q.numpy(), k.numpy(), v.numpy()).dtype == "float32"
        with pytest.raises(TypeError, match=r"q is torch\.float64"):
            bs.attention(q.double(), k, v)
        with torch.autocast("cpu", enabled=False):
            assert bs.attention(q, k, v).dtype == torch.float32


@pytest.mark.gpu
def test_autocast_for_another_device_casts_nothing():
    with torch.autocast("cuda"):
        assert bs.attention(*random_qkv("cpu", torch.float32)).dtype == torch.float32
