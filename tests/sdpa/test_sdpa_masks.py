"""A mask that only hides tokens is obeyed, and any other goes to torch."""

import pytest
import torch

import blocksieve as bs
from blocksieve._api.sdpa import hiding
from support.sdpa_problems import (
    OWN,
    TOKENS,
    additive,
    check_exact,
    check_left_to_torch,
    sdpa,
    tensors,
    visible_tokens,
    with_warnings,
)
from support.tracing import assert_same


def eye(like):
    return torch.eye(TOKENS, dtype=torch.bool, device=like.device)


# From [batch, 1, 1, keys].
FORMS = {
    "keys": lambda keys: keys,
    "one for all samples": lambda keys: keys[0, 0],
    "trailing": lambda keys: keys[1:],
    "each head": lambda keys: keys.repeat(1, 2, 1, 1),
    "each query": lambda keys: keys.repeat(1, 1, TOKENS, 1),
    "padding sees nothing": lambda keys: keys & keys.mT,
    "padding sees itself": lambda keys: keys & keys.mT | eye(keys),
    "all see the first": lambda keys: keys & keys.mT | eye(keys)[0],
    "queries": lambda keys: keys.mT,
}
ODD_FORMS = {
    "bias": lambda keys: additive(keys, -5.0),
    "NaN": lambda keys: additive(keys, torch.nan),
    "one bias for all": lambda keys: additive(keys & False, -1e4),
    "by head": lambda keys: torch.cat([keys, keys.flip(0)], 1),
    "triangle": lambda keys: (keys | keys.mT | True).tril(),
    "two sequences": lambda keys: keys == keys.mT,
    "one more pair": lambda keys: keys | eye(keys)[-1:].mT & eye(keys)[0],
}


@pytest.fixture(autouse=True)
def _several_steps(monkeypatch):
    monkeypatch.setattr(hiding, "_STEP_ENTRIES", 120_000)


@pytest.fixture
def keys(device):
    return visible_tokens(device)[:, None, None]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="before 2.5, torch gives NaN for a row that sees nothing")
@pytest.mark.parametrize("low", [None, -torch.inf], ids=["bool", "additive"])
@pytest.mark.parametrize("form", FORMS)
def test_hidden_tokens_are_obeyed(device, keys, form, low):
    mask = FORMS[form](keys)
    check_exact(*tensors(device), mask if low is None else additive(mask, low), reference_mask=mask)


@pytest.mark.parametrize(
    ("low", "dtype"), [(-1e4, torch.bfloat16), (torch.finfo(torch.bfloat16).min, torch.bfloat16), (-1e9, torch.float32)]
)
def test_a_large_negative_number_hides(device, keys, low, dtype):
    q, k, v = tensors(device, dtype=torch.bfloat16)
    for mask in keys, keys & keys.mT:
        assert_same(sdpa(q, k, v, additive(mask, low, dtype)), sdpa(q, k, v, mask))


@pytest.mark.parametrize(
    ("shapes", "mask_shape"),
    [
        ([(2, TOKENS, 32)], (2, 1, TOKENS)),
        ([(2, 2, 1, TOKENS, 32)], (2, 1, 1, 1, TOKENS)),
        ([(2, 2, 170, 32), (2, 1, TOKENS, 32), (2, 1, TOKENS, 16)], (2, 1, 1, TOKENS)),
    ],
)
def test_masks_of_other_shapes(device, keys, shapes, mask_shape):
    check_exact(*tensors(device, *shapes), keys.view(mask_shape))


def test_padded_rows_with_shared_keys(device, keys):
    check_exact(*tensors(device, k=(2, 1, TOKENS, 32)), FORMS["padding sees itself"](keys))


def test_it_is_video_attention_on_the_visible_tokens(device, keys):
    q, k, v = tensors(device)
    out = sdpa(q, k, v, keys, density=0.4)
    for sample, visible in enumerate(keys[:, 0, 0]):
        order = torch.cat([visible.nonzero(), (~visible).nonzero()])[:, 0]
        moved = [tensor[sample : sample + 1, :, order] for tensor in (q, k, v)]
        expected = bs.video_attention(*moved, density=0.4, key_lengths=[int(visible.sum())])
        assert torch.equal(out[sample][:, order], expected[0])


def test_new_queries_stay_at_their_own_keys(device):
    q, k, v = tensors(device, (1, 2, 170, 32), (1, 2, TOKENS, 32))
    visible = torch.arange(TOKENS, device=device) >= 30
    expected = bs.video_attention(
        q.roll(-30, 2), k.roll(-30, 2), v.roll(-30, 2), density=0.4, key_lengths=[TOKENS - 30]
    )
    assert torch.equal(sdpa(q, k, v, visible[None], density=0.4), expected.roll(30, 2))


@pytest.mark.parametrize("form", ["keys", "padding sees nothing"])
@pytest.mark.parametrize("queries", [TOKENS, 170])
def test_hidden_keys_influence_nothing(device, keys, form, queries):
    q, k, v = tensors(device, (2, 2, queries, 32), (2, 2, TOKENS, 32))
    mask = FORMS[form](keys)[:, :, -queries:]
    spoilt = [tensor.masked_fill(~keys.mT, torch.nan) for tensor in (k, v)]
    assert_same(sdpa(q, *spoilt, mask, density=0.4), sdpa(q, k, v, mask, density=0.4))


def test_exact_ranges_follow_their_tokens(device, keys):
    q, k, v = tensors(device)
    errors = (sdpa(q, k, v, keys, exact=[(190, 260), (300, 305)]) - OWN(q, k, v, keys)).abs().amax((1, 3))
    assert errors[:, [190, 199, 245, 259, 300, 304]].max() < 5e-3 < errors[:, 310:330].median()
    with pytest.raises(ValueError, match=r"exact\[0\] is \(0, 401\), expected"):
        sdpa(q, k, v, keys, exact=[(0, TOKENS + 1)])
    _, said = with_warnings(sdpa, q[:, :, :170], k, v, keys, exact=[(0, 5)])
    assert ["exact ranges and fewer queries" in message for message in said] == [True]


@pytest.mark.parametrize("form", [None, "keys", "padding sees itself"])
def test_the_result_is_laid_out_like_the_query(device, keys, form):
    plain = tensors(device)
    for q, k, v in plain, [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in plain]:
        assert sdpa(q, k, v, form and FORMS[form](keys)).stride() == q.stride()


@pytest.mark.parametrize("form", ODD_FORMS)
def test_other_masks_go_to_torch(device, keys, form):
    check_left_to_torch("does more than hide tokens", *tensors(device), ODD_FORMS[form](keys))


def test_a_mask_that_is_learnt_goes_to_torch(device, keys):
    check_left_to_torch("requires a gradient", *tensors(device, (2, 1, TOKENS, 32)), additive(keys).requires_grad_())


def test_a_mask_is_read_once_for_each_version(device, keys, monkeypatch):
    q, k, v = tensors(device)
    reads, inspected = [], hiding.inspected_hiding
    monkeypatch.setattr(hiding, "inspected_hiding", lambda mask: reads.append(1) or inspected(mask))
    sdpa(q, k, v, keys.expand(2, 2, TOKENS, TOKENS))
    assert reads == []
    mask = additive(keys[:, 0, 0])
    with torch.inference_mode():
        sdpa(q, k, v, mask[:, None, None])
    sdpa(q.clone().requires_grad_(), k, v, mask[:, None, None])
    assert len(reads) == 1
    mask[:, 100] = -torch.inf
    assert_same(sdpa(q, k, v, mask[:, None, None]), sdpa(q, k, v, mask[:, None, None] == 0))
    assert len(reads) == 2
    owner = id(mask)
    del mask
    assert owner not in hiding._known


def test_a_mask_of_inference_mode_may_change(device, keys):
    q, k, v = tensors(device)
    with torch.inference_mode():
        mask = additive(keys)
        sdpa(q, k, v, mask)
        mask[..., 100] = -torch.inf
        assert_same(sdpa(q, k, v, mask), sdpa(q, k, v, mask == 0))
