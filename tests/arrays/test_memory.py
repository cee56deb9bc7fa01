"""No array is read unless it holds the memory that its shape claims. Wrappers are unwrapped, or refused by name."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import blocksieve as bs
from block_sparse_attn import flash_attn_func
from blocksieve._api import stages
from support.foreign import on_foreign_device
from support.layouts import LAYOUTS
from support.problems import assert_same, random_qkv, to_numpy
from support.wrappers import Pending, Transparent, Wrapper, at_an_offset, freed, shrunk

GRID = 2, 8, 12
TOKENS = 192
SEED = "the seed of dropout"
LACKS_MEMORY = r"has shape \[.*\] in \d+ bytes of memory, expected at least \d+: it may have been freed or shrunk"


def good_arrays(device):
    q, k, v = random_qkv(device, queries=TOKENS)
    others = {
        "blocks": torch.tensor([[[[True, False], [True, True]]]]),
        "indices": torch.tensor([[[[1, 0], [0, 1]]]]),
        "counts": torch.tensor([[[1, 2]]]),
        "mask": torch.tensor([[[[2], [3]]]], dtype=torch.int32),
        "key_lengths": torch.tensor([150]),
        "sink": torch.tensor([3, 9]),
        "local": torch.tensor([70, 20]),
        "cu_seqlens_q": torch.tensor([0, TOKENS]),
        "cu_seqlens_k": torch.tensor([0, TOKENS]),
        SEED: torch.tensor([5]),
        "alibi_slopes": torch.tensor([0.1, 0.01]),
        "density": torch.tensor([0.3, 0.7]),
        "head_shares": torch.tensor([0.3, 0.7]),
        "order": torch.randperm(TOKENS, dtype=torch.int32)[None, None],
        "scores": torch.randn(1, 2, 3, 9),
        "chunk_lengths": torch.tensor([[[64, 9, 30]]], dtype=torch.int32),
    }
    arrays = {"q": q, "k": k, "v": v, "tokens": torch.zeros_like(q), "slots": k}
    return {**arrays, **{name: array.to(device) for name, array in others.items()}}


def mask_of(bits):
    return stages.mask_of(bits, 2, (128, 128))


def plain(backend, q, k, v, bits):
    return bs.attention(q, k, v, mask_of(bits), backend=backend)


def ruled(backend, q, k, v, lengths, sink, local):
    return bs.attention(q, k, v, key_lengths=lengths, streaming=bs.Streaming(sink, local), backend=backend)


def packed(backend, q, k, v, q_starts, k_starts):
    return bs.varlen_attention(q, k, v, q_starts, k_starts, TOKENS, TOKENS, backend=backend)


def video(backend, q, k, v, density, lengths):
    return bs.video_attention(q, k, v, GRID, density, key_lengths=lengths, backend=backend)


def scatter(backend, slots, order, tokens):
    stages.scatter(slots, order, tokens, backend)
    return tokens.clone()


# Each function, and the names of the arrays that it is given after the back end's.
CALLS = {
    "attention": (plain, "q", "k", "v", "mask"),
    "rules": (ruled, "q", "k", "v", "key_lengths", "sink", "local"),
    "varlen": (packed, "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"),
    "video": (video, "q", "k", "v", "density", "key_lengths"),
    "select": (lambda _, q, k, lengths: bs.select(q, k, 0.5, key_lengths=lengths).to_dense(), "q", "k", "key_lengths"),
    "from_dense": (lambda _, blocks: bs.BlockMask.from_dense(blocks).to_dense(), "blocks"),
    "from_indices": (lambda _, *lists: bs.BlockMask.from_indices(*lists, 2).to_dense(), "indices", "counts"),
    "to_dense": (lambda _, bits: mask_of(bits).to_dense(), "mask"),
    "gather": (lambda backend, *arrays: stages.gather(*arrays, 64, ["slots"], backend)["slots"], "tokens", "order"),
    "scatter": (scatter, "slots", "order", "tokens"),
    "rank": (lambda backend, *arrays: stages.rank(*arrays, backend=backend).to_dense(), "scores", "head_shares"),
    "chunks": (lambda backend, *x: stages.attention(*x[:3], None, x[3], backend), "q", "k", "v", "chunk_lengths"),
}
each_call = pytest.mark.parametrize("call", CALLS)
each_loss = pytest.mark.parametrize("lose", [freed, shrunk])


def each_change(call, backend, change):
    """The name of each array in turn, the good call's result, and the same call but for that array."""
    function, *names = CALLS[call]
    arrays = good_arrays(backend.device)
    if call == "varlen":
        arrays.update({name: arrays[name][0].transpose(0, 1).contiguous() for name in "qkv"})
    for name in names:
        expected = function(backend.name, *(arrays[other].clone() for other in names))  # so that the next is a repeat
        changed = [change(arrays[other].clone()) if other == name else arrays[other].clone() for other in names]
        yield name, expected, lambda changed=changed: function(backend.name, *changed)


@each_call
@each_loss
def test_an_array_that_lacks_its_memory_is_refused(backend, call, lose):
    for name, _, run in each_change(call, backend, lose):
        with pytest.raises(ValueError, match=f"^{name} {LACKS_MEMORY}"):
            run()


@each_call
def test_a_wrapper_that_hides_its_values_is_refused(backend, call):
    for name, _, run in each_change(call, backend, lambda array: Wrapper(at_an_offset(array))):
        with pytest.raises(TypeError, match=f"^{name} is of type Wrapper, expected a tensor that holds its own values"):
            run()


class Subclass(torch.Tensor):
    pass


@each_call
@pytest.mark.parametrize(
    "change",
    [at_an_offset, Pending, lambda x: x.as_subclass(Subclass), lambda x: torch.nn.Parameter(x, requires_grad=False)],
    ids=["offset", "pending", "subclass", "parameter"],
)
def test_an_array_that_has_its_values_is_taken(backend, call, change):
    for _, expected, run in each_change(call, backend, change):
        assert torch.equal(run(), expected)


@pytest.mark.parametrize("name", [SEED, "alibi_slopes"])
def test_seeds_and_slopes(backend, name):
    arrays = good_arrays(backend.device)

    def run(array):
        options = {"dropout": bs.Dropout(0.5, array)} if name == SEED else {name: array}
        return backend.attention(arrays["q"], arrays["k"], arrays["v"], **options)

    assert_same(run(Pending(arrays[name])), run(arrays[name]))
    with pytest.raises(ValueError, match=f"^{name} {LACKS_MEMORY}"):
        run(freed(arrays[name]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_byte_counts_in_every_layout(device, layout):
    q, k, v = random_qkv(device, batch=2, queries=70)
    k = LAYOUTS[layout](k)
    expected = bs.attention(q, k, v)
    end = (k[-1:, -1:, -1:, -1:].storage_offset() + 1) * k.element_size()
    k.untyped_storage().resize_(end)
    assert_same(bs.attention(q, k, v), expected)
    assert_same(bs.attention(q, k, v, key_lengths=[70, 70]), expected)
    k.untyped_storage().resize_(end - 1)
    with pytest.raises(ValueError, match=f"^k has shape .* in {end - 1} bytes of memory, expected at least {end}:"):
        bs.attention(q, k, v)


@pytest.mark.parametrize("call", ["attention", "varlen", "video", "select"])
@pytest.mark.parametrize("setting", ["autocast", "gradient", "foreign"])
def test_nothing_reads_a_freed_tensor_before_it_is_checked(call, setting):
    function, *names = CALLS[call]
    arrays = good_arrays("cpu")
    if call == "varlen":
        arrays.update({name: arrays[name][0].transpose(0, 1) for name in "qkv"})
    if setting == "foreign":
        arrays = {name: on_foreign_device(array) for name, array in arrays.items()}
    arrays["k"] = freed(arrays["k"]).requires_grad_(setting == "gradient")
    autocast = torch.autocast("cpu", torch.float16, enabled=setting == "autocast")
    with autocast, pytest.raises(ValueError, match=f"^k {LACKS_MEMORY}"):
        function(None, *(arrays[name] for name in names))


def attend(backend, q, k, v):
    return backend.attention(q, k, v, causal=True, deterministic=True)


def attend_video(backend, q, k, v):
    return bs.video_attention(q, k, v, GRID, 0.5, backend=backend.name, deterministic=True)


each_differentiable = pytest.mark.parametrize("function", [attend, attend_video])


def both_passes(function, backend, tensors, wrap=lambda tensor: tensor):
    *leaves, d_out = (wrap(tensor.clone()) for tensor in tensors)
    out = function(backend, *(leaf.requires_grad_() for leaf in leaves))
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)


def inputs_and_gradient(device):
    return *random_qkv(device, queries=TOKENS), random_qkv(device, queries=TOKENS)[0]


@each_differentiable
@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_memory_that_is_freed_between_the_passes(backend, function, name):
    tensors = dict(zip(("q", "k", "v", "d_out"), map(at_an_offset, inputs_and_gradient(backend.device))))
    *leaves, d_out = tensors.values()
    out = function(backend, *(leaf.requires_grad_() for leaf in leaves))
    tensors[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} {LACKS_MEMORY}"):
        torch.autograd.grad(out, leaves, d_out)


@each_differentiable
@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, Transparent])
def test_gradients_flow_through_wrappers(backend, function, wrap):
    tensors = inputs_and_gradient(backend.device)
    results = both_passes(function, backend, tensors, wrap)
    assert_same(
        [x.inner if type(x) is Transparent else x + 0 for x in results], both_passes(function, backend, tensors)
    )


@pytest.mark.parametrize("call", ["attention", "rules", "varlen", "video"])
def test_a_wrapper_that_passes_operators_on_is_taken_for_any_array(backend, call):
    for _, expected, run in each_change(call, backend, lambda array: Transparent(at_an_offset(array))):
        assert_same(run().inner, expected)


def test_a_class_with_memory_may_hand_operators_to_their_kernels(device):
    class Watched(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return super().__torch_dispatch__(operator, types, args, kwargs or {})

    q, k, v = random_qkv(device)
    assert_same(bs.attention(torch.Tensor._make_subclass(Watched, q), k, v), bs.attention(q, k, v))


@each_differentiable
def test_a_zero_tensor_is_zeros(backend, function):
    q, k, v, _ = inputs_and_gradient(backend.device)
    zeros = torch._efficientzerotensor((2, *q.shape), dtype=q.dtype, device=q.device)[1]
    expected = function(backend, torch.zeros_like(q), k, v)
    assert_same(function(backend, zeros, k, v), expected)
    out = function(backend, q.requires_grad_(), k, v)
    assert_same(torch.autograd.grad(out, q, zeros)[0], torch.zeros_like(q))


def test_fake_tensors_outside_their_mode_give_a_fake_result(device):
    q, k, v = map(FakeTensorMode().from_tensor, random_qkv(device))
    out = bs.attention(q[:, 1:], k[:, 1:], v[:, 1:])
    assert (type(out), out.shape) == (FakeTensor, (1, 1, 300, 64))
    with pytest.raises(TypeError, match=r"^q is of type FakeTensor, expected a tensor that holds its own values"):
        bs.attention(q, *random_qkv(device)[1:])


def test_tensors_that_outlive_their_transform_are_refused(device):
    q, k, v = random_qkv(device)
    bs.attention(q, k, v)
    with FunctionalTensorMode():
        functional = FunctionalTensor.to_functional(k)
    mapped = []
    torch.vmap(lambda tensor: mapped.append(tensor) or tensor)(k[None])
    for label, tensor in ("FunctionalTensor", functional), ("torch.func wrapper", mapped[0]):
        with pytest.raises(TypeError, match=f"^k is of type {label}, expected a tensor that holds its own values"):
            bs.attention(q, tensor, v)


def test_the_translation_unwraps_and_refuses_alike(device):
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in random_qkv(device))
    wrapped = AsyncCollectiveTensor(torch.stack([q, k, v]))
    assert_same(flash_attn_func(wrapped[0], wrapped[1], wrapped[2]), flash_attn_func(q, k, v))
    with pytest.raises(RuntimeError, match=r"^k is of type Wrapper"):
        flash_attn_func(q, Wrapper(at_an_offset(k)), v)


def test_a_masked_array_is_taken_only_with_nothing_masked():
    q, k, v = (to_numpy(tensor) for tensor in random_qkv("cpu", torch.float32))
    masked = np.ma.masked_array(k, np.zeros(k.shape, bool))
    np.testing.assert_array_equal(bs.attention(q, masked, v), bs.attention(q, k, v))
    masked[0, 0, 7] = np.ma.masked
    with pytest.raises(ValueError, match=r"^k is a MaskedArray that masks 64 of its values, expected none masked"):
        bs.attention(q, masked, v)
    with pytest.raises(ValueError, match=r"^blocks is a MaskedArray that masks 1 of its values"):
        bs.BlockMask.from_dense(np.ma.masked_array([[[[True, True]]]], [[[[False, True]]]]))


@pytest.mark.parametrize("step", [1, -1])
def test_a_numpy_view_stays_within_what_it_is_a_view_of(step):
    q = np.ones((1, 1, 100, 8), np.float32)
    view = q[:, :, ::step]
    np.testing.assert_array_equal(bs.attention(as_strided(view, q.shape, view.strides), q, q), bs.attention(q, q, q))
    with pytest.raises(ValueError, match=r"^q has shape \[1, 1, 101, 8\] in 3200 bytes of memory, expected"):
        bs.attention(as_strided(view, (1, 1, 101, 8), view.strides), q, q)


@pytest.mark.filterwarnings("error")
def test_a_numpy_array_need_not_be_writable():
    q = to_numpy(random_qkv("cpu", torch.float32, heads=1)[0])
    for view in np.broadcast_to(q, q.shape), np.broadcast_arrays(q[0], q)[0]:
        np.testing.assert_array_equal(bs.attention(view, view, view), bs.attention(q, q, q))


@pytest.mark.gpu
def test_a_cupy_view_stays_within_its_allocation():
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    q = cupy.ones((1, 1, 128, 64), np.float16)
    too_long = cupy.lib.stride_tricks.as_strided(q, (1, 1, 256, 64), q.strides)
    with pytest.raises(ValueError, match=r"^q has shape \[1, 1, 256, 64\] in \d+ bytes of memory, expected"):
        bs.attention(too_long, q, q)
