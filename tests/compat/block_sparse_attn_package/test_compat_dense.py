"""The seven flash_attn functions."""

import math

import pytest
import torch
from specification import (
    Problem,
    alibi,
    assert_attends,
    assert_lse,
    assert_magnitudes,
    int32,
    normal,
    scores,
    unscrambled,
    visible,
)

import block_sparse_attn as package
from block_sparse_attn.flash_attn_interface import _get_block_size


def call(problem, is_varlen, stacked, *options):
    tensors = [problem.q, problem.k, problem.v]
    if not is_varlen:
        tensors = [tensor.unflatten(0, (len(problem.q_lengths), -1)) for tensor in tensors]
    if stacked:
        tensors[-len(stacked) :] = [torch.stack(tensors[-len(stacked) :], -3)]
    sequences = problem.positional("head_mask_type", "streaming_info", "base_blockmask")[3:] if is_varlen else []
    function = getattr(package, f"flash_attn_{'varlen_' * is_varlen}{stacked and stacked + 'packed_'}func")
    return function(*tensors, *(sequences[::2] if stacked == "qkv" else sequences), *options)


def dense_problem(device, is_varlen, stacked):
    q_lengths, k_lengths = ([70, 150], [200, 90]) if is_varlen else ([90, 90], [170, 170])
    if stacked == "qkv":
        return Problem(device, [0] * 2, k_lengths, k_lengths, dim=40).requiring_grad()
    return Problem(device, [0] * 4, q_lengths, k_lengths, kv_heads=2, dim=40).requiring_grad()


each_form = pytest.mark.parametrize(
    ("is_varlen", "stacked"), [(is_varlen, stacked) for is_varlen in (False, True) for stacked in ("", "kv", "qkv")]
)


@each_form
def test_defaults(device, is_varlen, stacked):
    problem = dense_problem(device, is_varlen, stacked)
    out = call(problem, is_varlen, stacked)
    assert out.is_contiguous()
    problem.check(out.flatten(0, -3))


@each_form
@pytest.mark.parametrize("causal", [False, True])
def test_every_option(device, is_varlen, stacked, causal):
    problem = dense_problem(device, is_varlen, stacked)
    lengths, heads = (problem.q_lengths, problem.k_lengths), len(problem.types)
    slopes = (torch.rand((heads,) if causal else (2, heads)) / 10).to(device).requires_grad_()
    out, lse, s_dmask = call(problem, is_varlen, stacked, 0.25, 0.2, causal, (60, 11), slopes, True, True)
    is_visible = problem.visible(causal=causal, window=(60, 11))
    options = {"scale": 0.2, "bias": alibi(*lengths, slopes.detach())}
    tile = _get_block_size(device, 40, True, causal)
    weights = unscrambled(s_dmask, tile, *lengths)
    assert_magnitudes(
        weights, scores(problem.q, problem.k, is_visible, **options).detach(), tile[1], *lengths, out.dtype
    )
    assert_lse(lse, problem.q, problem.k, is_visible, lengths[0], max(lengths[0]), **options)
    problem.check(out.flatten(0, -3), causal, window=(60, 11), factors=(weights >= 0) / 0.75, **options)


def rotated(tensor, positions, angles, interleaved):
    """As complex numbers, in float64. `angles` is (cos, sin)."""
    cos, sin = (table.cpu().double()[positions][:, :, None] for table in angles)
    pairs = torch.arange(cos.shape[3])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = tensor.cpu().double()
    turned = torch.complex(result[..., first], result[..., second]) * torch.complex(cos, sin)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result.to(tensor)


def check_cached(out, q, caches, slots, lengths, causal=False, window=None, slopes=None):
    k, v = (torch.cat([cache[slot, :length] for slot, length in zip(slots, lengths)]) for cache in caches)
    q_lengths = [q.shape[1]] * len(q)
    is_visible = visible(q_lengths, lengths, [0] * q.shape[2], causal=causal, window=window)
    bias = 0 if slopes is None else alibi(q_lengths, lengths, slopes)
    assert_attends(out.flatten(0, 1), q.flatten(0, 1), k, v, is_visible, bias=bias)


@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (False, (40, 1))])
@pytest.mark.parametrize(("rotary", "slots"), [(None, None), ("interleaved", [3, 0, 1]), ("halves", None)])
@pytest.mark.parametrize("shared_length", [None, 70])
def test_appending_to_a_cache(device, causal, window, rotary, slots, shared_length):
    q, (k, v) = normal(device, 3, 5, 4, 64), normal(device, 2, 3, 5, 2, 64)
    lengths = [shared_length] * 3 if shared_length else [0, 195, 70]
    caches, places = torch.full((2, 4, 200, 2, 64), math.nan).to(q), slots or range(3)
    for slot, length in zip(places, lengths):
        caches[:, slot, :length] = normal(device, 2, length, 2, 64)
    angles, slopes, expected = torch.rand(200, 16) * 7, torch.rand(3, 4).to(device) / 10, caches.clone()
    tables = (angles.cos().to(q), angles.sin().to(q)) if rotary else (None, None)
    lists = int32(lengths, device), slots and int32(slots, device)
    options = None, causal, window, rotary == "interleaved", slopes, 2
    out = package.flash_attn_with_kvcache(q, *caches, k, v, *tables, shared_length or lists[0], lists[1], *options)
    if rotary:
        positions = torch.tensor(lengths)[:, None] + torch.arange(5)
        moves = causal or window != (-1, -1)
        q = rotated(q, positions if moves else positions[:, :1], tables, rotary == "interleaved")
        k = rotated(k, positions, tables, rotary == "interleaved")
    for sequence, (slot, length) in enumerate(zip(places, lengths)):
        expected[:, slot, length : length + 5] = torch.stack([k[sequence], v[sequence]])
    torch.testing.assert_close(caches, expected, equal_nan=True)
    assert lists[0].tolist() == lengths
    check_cached(out, q, expected, places, [length + 5 for length in lengths], causal, window, slopes)


@pytest.mark.parametrize("slots", [None, [1, 0]])
def test_a_step_of_decoding_that_turns_every_channel(device, slots):
    (q, k, v), caches = normal(device, 3, 2, 1, 2, 64), normal(device, 2, 2, 50, 2, 64)
    lengths, places, angles, expected = [49, 7], slots or range(2), torch.rand(50, 32) * 7, caches.clone()
    tables, lists = (angles.cos().to(q), angles.sin().to(q)), (int32(lengths, device), slots and int32(slots, device))
    out = package.flash_attn_with_kvcache(q, *caches, k, v, *tables, *lists)
    q, k = (rotated(tensor, torch.tensor(lengths)[:, None], tables, True) for tensor in (q, k))
    for sequence, (slot, length) in enumerate(zip(places, lengths)):
        expected[:, slot, length] = torch.stack([k[sequence, 0], v[sequence, 0]])
    torch.testing.assert_close(caches, expected)
    check_cached(out, q, expected, places, [length + 1 for length in lengths])
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("length", [None, 0, 33])
def test_a_cache_with_nothing_to_append(device, length):
    q, caches = normal(device, 2, 3, 4, 64).requires_grad_(), normal(device, 2, 2, 100, 1, 64)
    out = package.flash_attn_with_kvcache(q, *caches, cache_seqlens=length, causal=True)
    assert not out.requires_grad
    check_cached(out, q, caches, range(2), [100 if length is None else length] * 2, causal=True)
