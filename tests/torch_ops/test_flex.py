"""A mask of FlexAttention gives FlexAttention's result, or is refused by name."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import blocksieve as bs
from formulas.attention import assert_accurate, assert_accurate_gradients
from support.problems import assert_same, random_qkv, to_numpy

flex = pytest.importorskip("torch.nn.attention.flex_attention", reason="needs torch 2.5")
REFUSED = "^mask is a FlexAttention BlockMask "


def causal(b, h, i, j):
    return j <= i


def squares(size):
    return lambda b, h, i, j: (i // size + j // size) % 2 == 0


def flex_mask(mask_mod, q, k, planes=(None, None), block=128):
    return flex.create_block_mask(mask_mod, *planes, q.shape[2], k.shape[2], q.device, BLOCK_SIZE=block)


def pairs_of(mask_mod, q, k):
    return flex.create_mask(mask_mod, *q.shape[:3], k.shape[2], q.device)


def assert_sees(out, q, k, v, pairs, **rules):
    assert_accurate(out, q, k, v, blocks=pairs, block=(1, 1), **rules)


def listed(q, counts, indices, full=(None, None), **options):
    """A mask from lists, for one head."""
    tensors = (x and torch.tensor([[x]], dtype=torch.int32, device=q.device) for x in (counts, indices, *full))
    return flex.BlockMask.from_kv_blocks(*tensors, **options)


# Each has mask_mod, the queries and keys, and what else create_block_mask is given.
EXACT = {
    "all": (flex.noop_mask, 300, 300, {}),
    "nothing": (lambda b, h, i, j: j < 0, 300, 300, {}),
    "squares": (squares(128), 384, 256, {}),
    "squares that end early": (squares(128), 300, 333, {}),
    "squares within blocks": (squares(64), 300, 333, {}),
    "causal": (causal, 300, 300, {}),
    "causal squares": (flex.and_masks(causal, squares(128)), 400, 400, {}),
    "causal squares within blocks": (flex.and_masks(causal, squares(64)), 300, 300, {"block": 256}),
    "causal blocks": (lambda b, h, i, j: j // 128 <= i // 128, 300, 300, {}),
    "bottom right": (lambda b, h, i, j: j <= i + 133, 200, 333, {}),
    "bottom right, few keys": (lambda b, h, i, j: j <= i - 133, 333, 200, {}),
    "top left": (flex.and_masks(causal, squares(64)), 200, 333, {}),
    "top left, few keys": (causal, 333, 200, {}),
    "one query": (causal, 1, 333, {}),
    "by head and sequence": (lambda b, h, i, j: (b + h + i // 64 + j // 128) % 3 > 0, 300, 300, {"planes": (2, 4)}),
    "by sequence": (lambda b, h, i, j: (j <= i) & (j >= 64 * b), 300, 300, {"planes": (2, None)}),
    "oblong blocks": (squares(128), 300, 300, {"block": (64, 256)}),
    "small blocks": (flex.and_masks(causal, squares(64)), 300, 300, {"block": 32}),
    "blocks across tiles": (squares(128), 300, 300, {"block": (96, 48)}),
}
INEXACT = {
    "a window": (lambda b, h, i, j: (j <= i) & (i - j < 100), {}),
    "documents": (lambda b, h, i, j: i // 100 == j // 100, {}),
    "padding": (lambda b, h, i, j: j < 299, {}),
    "below the diagonal": (lambda b, h, i, j: j < i, {}),
    "a prefix": (lambda b, h, i, j: (j <= i) | (j < 128), {}),
    "one pair less": (lambda b, h, i, j: (j <= i) & ((i != 299) | (j != 70)), {}),
    "one pair more": (lambda b, h, i, j: (j <= i) | ((i == 5) & (j == 299)), {}),
    "causal in one head": (lambda b, h, i, j: (j <= i) | (h == 1), {"planes": (None, 4)}),
    "a head that the lists ignore": (lambda b, h, i, j: j <= i - (h == 3).long(), {}),
    "a sequence that the lists ignore": (lambda b, h, i, j: j <= i - b, {}),
    "small whole blocks": (squares(32), {"block": 32}),
}


@pytest.mark.parametrize("case", EXACT)
def test_an_exact_mask_gives_the_formula(backend, case):
    mask_mod, queries, keys, options = EXACT[case]
    inputs = q, k, _ = random_qkv(backend.device, batch=2, heads=4, kv_heads=2, queries=queries, keys=keys)
    leaves, d_out = [tensor.clone().requires_grad_() for tensor in inputs], torch.randn_like(q)
    out, lse = backend.attention(*leaves, flex_mask(mask_mod, q, k, **options), return_lse=True)
    pairs = pairs_of(mask_mod, q, k)
    assert_sees(out.detach(), *inputs, pairs, lse=lse.detach())
    assert_accurate_gradients(torch.autograd.grad(out, leaves, d_out), *inputs, d_out, blocks=pairs, block=(1, 1))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", ["causal squares", "top left", "top left, few keys", "by head and sequence"])
def test_the_result_is_that_of_flex_attention(case):
    mask_mod, queries, keys, options = EXACT[case]
    q, k, v = random_qkv("cpu", torch.float32, batch=2, heads=4, queries=queries, keys=keys)
    mask = flex_mask(mask_mod, q, k, **options)
    torch.testing.assert_close(bs.attention(q, k, v, mask), flex.flex_attention(q, k, v, block_mask=mask))


@pytest.mark.parametrize("case", INEXACT)
def test_any_other_is_refused_by_name(device, case):
    mask_mod, options = INEXACT[case]
    q, k, v = random_qkv(device, batch=2, heads=4)
    with pytest.raises(ValueError, match=REFUSED + "that hides part of a block") as refusal:
        bs.attention(q, k, v, flex_mask(mask_mod, q, k, **options))
    assert "from_dense" not in str(refusal.value)


def test_the_lists_decide_where_mask_mod_applies(device):
    q, k, v = random_qkv(device, queries=256)
    i, j = torch.arange(256, device=device)[:, None], torch.arange(256, device=device)
    diagonal, upper = ([1, 1], [[0, 9], [1, 9]]), ([1, 0], [[1, 0], [0, 0]])
    cases = (
        (listed(q, *diagonal), i // 128 == j // 128),
        (listed(q, *diagonal, mask_mod=causal), (i // 128 == j // 128) & (j <= i)),
        (listed(q, *upper, diagonal, mask_mod=causal), i // 128 == j // 128),
        # The lists serve both heads, and mask_mod is given each.
        (listed(q, *upper, diagonal, mask_mod=lambda b, h, i, j: h == 1), None),
    )
    for mask, pairs in cases:
        pairs = torch.stack([i // 128 == j // 128, i // 128 <= j // 128]) if pairs is None else pairs[None]
        assert_sees(bs.attention(q, k, v, mask), q, k, v, pairs[None])


@pytest.mark.parametrize("case", ["squares", "causal squares", "bottom right", "top left, few keys"])
def test_other_rules_hold_beside_it(device, case):
    mask_mod, queries, keys, _ = EXACT[case]
    q, k, v = random_qkv(device, queries=queries, keys=keys)
    mask, pairs = flex_mask(mask_mod, q, k), pairs_of(mask_mod, q, k)
    rules = {"causal": True}, {"key_lengths": [150]}, {"window": (70, 20)}, {"streaming": bs.Streaming(1, 1, (64, 64))}
    for rule in rules:
        assert_sees(bs.attention(q, k, v, mask, **rule), q, k, v, pairs, **rule)


def test_calls_that_cannot_be_served_are_refused_by_name(device):
    q, k, v = random_qkv(device, batch=2, heads=4, queries=256)
    few, mask = q[:, :, :128], flex_mask(causal, q, k)
    top_left = flex_mask(causal, few, k)
    refusals = {
        r"of shape \[1, 1, 256, 256\], expected \[2 or 1, 4 or 1, 128, 256\]": (few, mask, {}),
        r"of shape \[1, 2, 256, 256\]": (q, flex_mask(causal, q, k, (None, 2)), {}),
        "that lists a block twice": (q, listed(q, [2, 1], [[0, 0], [1, 0]]), {}),
        "that is causal, expected none with align_to": (q, mask, {"key_lengths": [9, 9], "align_to_lengths": True}),
        "that is causal from the top left .* with window": (few, top_left, {"window": (9, 9)}),
        "that is causal from the top left .* with alibi": (few, top_left, {"alibi_slopes": q[0, :, 0, 0].float()}),
        "whose mask_mod raises": (q, listed(q, [1, 1], [[0, 0], [1, 0]], mask_mod=lambda b, h, i, j: j.item()), {}),
    }
    for message, (queries, given, options) in refusals.items():
        with pytest.raises(ValueError, match=REFUSED + message):
            bs.attention(queries, k, v, given, **options)
    with pytest.raises(ValueError, match=r"^v has shape \[2, 4, 200, 64\], expected \[2, 4, 256, 64\]"):
        bs.attention(few, k, v[:, :, :200], top_left)
    with pytest.raises(ValueError, match=REFUSED + "in a trace"):
        make_fx(lambda q: bs.attention(q, k, v, mask))(q)
    with pytest.raises(TypeError, match=r"^q is an ndarray, expected a torch tensor with a FlexAttention mask"):
        bs.attention(*map(to_numpy, (q, k, v)), mask)
    with pytest.raises(TypeError, match=r"^blocks is a FlexAttention BlockMask"):
        bs.BlockMask.from_dense(mask)
    starts = torch.tensor([0, 256], device=device)
    with pytest.raises(TypeError, match=r"^mask is a FlexAttention BlockMask, expected blocksieve's own"):
        bs.varlen_attention(*(x[0].transpose(0, 1) for x in (q, k, v)), starts, starts, 256, 256, mask)


def test_another_librarys_block_mask_is_told_from_ours():
    with pytest.raises(TypeError, match=r"^mask is a test_flex\.BlockMask, expected a BlockMask of blocksieve"):
        bs.attention(*random_qkv("cpu"), type("BlockMask", (), {})())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_on_a_gpu_only_the_first_call_waits():
    q, k, v = random_qkv("cuda")
    documents = torch.arange(300, device="cuda") // 128
    mask = flex_mask(lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i), q, k)
    expected = bs.attention(q, k, v, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = bs.attention(q, k, v, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(out, expected)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match=REFUSED + "in a trace or a CUDA"):
        bs.attention(q, k, v, mask)


@pytest.mark.parametrize("inference", [False, True], ids=["plain", "inference"])
def test_a_mask_is_checked_again_only_when_it_has_changed(device, inference):
    from blocksieve._api.flex import calling

    with torch.inference_mode(inference), mock.patch.object(calling, "translate", wraps=calling.translate) as translate:
        q, k, v = random_qkv(device, queries=256)
        held = SimpleNamespace(documents=torch.arange(256, device=device) // 128, first=0)

        def mask_mod(b, h, i, j):
            return (held.documents[i] == held.documents[j]) & (j >= held.first)

        mask = listed(q, [2, 2], [[0, 1], [0, 1]], mask_mod=flex.and_masks(mask_mod, causal))
        changes = (
            lambda: None,
            lambda: held.documents[:64].fill_(7),
            lambda: setattr(held, "documents", torch.zeros_like(held.documents)),
            lambda: setattr(held, "first", 64),
            lambda: setattr(mask, "mask_mod", mask_mod),
            lambda: mask.kv_num_blocks.fill_(1),
        )
        for count, change in enumerate(changes, 1):
            change()
            pairs = pairs_of(mask.mask_mod, q, k) & (torch.arange(256, device=device) < 128 * mask.kv_num_blocks.max())
            for _ in range(2):
                assert_sees(bs.attention(q, k, v, mask), q, k, v, pairs)
            assert translate.call_count == count


def test_a_mask_first_used_for_inference_serves_training_and_is_not_kept_alive():
    q, k, v = random_qkv("cpu")
    mask = flex_mask(causal, q, k)
    with torch.inference_mode():
        bs.attention(q, k, v, mask)
    outs = bs.attention(q.requires_grad_(), k, v, mask), bs.attention(q, k, v, causal=True)
    assert_same(*(torch.autograd.grad(out.sum(), q) for out in outs))
    reference = weakref.ref(mask)
    del mask
    gc.collect()
    assert reference() is None


def test_the_check_never_holds_all_pairs():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    from blocksieve._api.flex.translation import translate

    rows = torch.arange(512, dtype=torch.int32)
    lists = torch.ones_like(rows), rows[:, None].repeat(1, 512), rows, rows.repeat(512, 1)
    mask = flex.BlockMask.from_kv_blocks(*(tensor[None, None] for tensor in lists), mask_mod=causal)
    with Largest() as largest:
        found, diagonal = translate(mask, 2, 40, 2**16, 2**16)
    assert (found.block, diagonal) == ((128, 128), 0)
    assert_same(found.to_dense(), torch.ones(1, 1, 512, 512, dtype=torch.bool).tril())
    assert 0 < largest.size <= 2**25


def test_a_compiled_caller_breaks_its_graph_and_stays_right(device):
    torch.compiler.reset()
    q, k, v = random_qkv(device)
    function = torch.compile(lambda q, mask: bs.attention(q * 2, k, v, mask) + 1, backend="aot_eager")
    for mask_mod in causal, squares(64):
        mask = flex_mask(mask_mod, q, k)
        assert_same(function(q, mask), bs.attention(q * 2, k, v, mask) + 1)
