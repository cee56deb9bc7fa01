"""How near video_attention comes to dense attention, on seeded synthetic input that is made to be hard."""

import dataclasses

import pytest
import torch

import blocksieve as bs
from formulas.video import Formula, relative_error, rival_blocks
from support.video_problems import correlated_qkv


def attend(backend, inputs, *arguments, **options):
    return bs.video_attention(*inputs, *arguments, return_choice=True, backend=backend.name, **options)


def dense(q, k, v, rows):
    return (q[:, :, rows].double() @ k.double().mT * q.shape[3] ** -0.5).softmax(3) @ v.double()


def error_without(terms, inputs, choice, rows):
    """That of the formula on the same blocks, if these statistics were zero."""
    plain = dataclasses.replace(choice, **{name: torch.zeros_like(getattr(choice, name)) for name in terms})
    return relative_error(Formula(*inputs, plain, rows=rows).out(torch.float64), dense(*inputs, rows))


@pytest.mark.parametrize("term", ["variances", "slope"])
def test_each_term_of_second_order_lowers_the_error(backend, term):
    q, k, v = correlated_qkv(backend.device, tokens=4096)
    inputs, rows = (1.5 * q, k, v), range(0, 4096, 16)
    out, choice = attend(backend, inputs, None, 0.25)
    assert relative_error(out[:, :, rows], dense(*inputs, rows)) < 0.8 * error_without([term], inputs, choice, rows)


@pytest.mark.parametrize("sharpness", [2, 5, 30, 1000])
def test_the_terms_do_little_harm_on_sharp_heads(backend, sharpness):
    q, k, v = correlated_qkv(backend.device, tokens=4096)
    inputs, rows = (sharpness * q, k, v), range(0, 4096, 16)
    out, choice = attend(backend, inputs, None, 0.15)
    first_order = error_without(["variances", "slope"], inputs, choice, rows)
    assert relative_error(out[:, :, rows], dense(*inputs, rows)) < 1.1 * first_order


@pytest.mark.parametrize("sharp", ["a head of the same group", "a tenth of the queries"])
def test_sharp_queries_do_not_spoil_flat_ones(backend, sharp):
    """Text holds about half the attention, which too heavy a tail would drown."""
    q, k, v = torch.randn(3, 1, 1, 4096, 32)
    k[..., 0], k[:, :, :64, 0], v[:, :, :64] = 0, 4.2, v[:, :, :64] + 1
    if sharp == "a tenth of the queries":
        q[:, :, 5::10] *= 8
    else:
        q = torch.cat([q, 4 * q], 1)
    q *= 0.5
    q[..., 0] = 32**0.5
    inputs, rows = [x.to(backend.device, torch.bfloat16) for x in (q, k, v)], range(0, 4096, 10)
    out, choice = attend(backend, inputs, None, 0.15, 64)
    plain = dataclasses.replace(choice, variances=0 * choice.variances, slope=0 * choice.slope)
    first_order, exact = Formula(*inputs, plain, rows=rows).out(torch.float64), dense(*inputs, rows)
    assert relative_error(out[:, 0, rows], exact[:, 0]) < 1.1 * relative_error(first_order[:, 0], exact[:, 0])


def local_qkv(grid):
    """Scores fall with the distance in the grid."""
    places = torch.cartesian_prod(*map(torch.arange, grid)).float()
    angles = places @ torch.randn(3, 32) / 4
    waves = 1.6 * torch.cat([angles.cos(), angles.sin()], 1)[None, None]
    return [x + 0.3 * torch.randn_like(x) for x in (waves, waves, waves @ torch.randn(64, 64) / 8)]


@pytest.mark.parametrize("marked_by", ["grid", "exact"])
def test_references_take_no_blocks_from_the_video(backend, marked_by):
    grid = 6, 32, 32
    video = [x.to(backend.device, torch.bfloat16) for x in local_qkv(grid)]
    video[0][..., 0], video[1][..., 0] = 8, 0
    both = [torch.cat([x, torch.randn_like(x[:, :, :1536])], 2) for x in video]
    both[1][:, :, 6144:, 0] = -10  # They draw little attention, so the right result is that of the video alone.
    alone, choice_alone = attend(backend, video, grid, 0.125)
    out, choice = attend(
        backend, both, density=0.125, **{marked_by: {"grid": grid, "exact": [(6144, 7680)]}[marked_by]}
    )
    assert (choice.mask.to_dense() & rival_blocks(choice)).sum() == choice_alone.mask.to_dense().sum()
    error = relative_error(out[:, :, :6144], backend.attention(*both)[:, :, :6144])
    assert error < 1.1 * relative_error(alone, backend.attention(*video))


def test_queries_that_attend_to_others_get_those_blocks_and_not_their_own(backend):
    tokens, classes = 32760, 64
    centres, values = 1.5 * torch.randn(classes, 64), torch.randn(classes, 64)
    q_classes, k_classes = torch.randint(classes, (2, 1, 1, tokens))
    means = centres[q_classes], centres[k_classes], 0.3 * values[k_classes]
    inputs = [
        (x + noise * torch.randn_like(x)).to(backend.device, torch.bfloat16) for x, noise in zip(means, (0.3, 0.3, 1))
    ]
    rows = range(0, tokens, 128)
    out, choice = attend(backend, inputs, None, 0.1)
    weights = (inputs[0][:, :, rows].double() @ inputs[1].double().mT / 8).softmax(3)
    is_exact = Formula(*inputs, choice, rows=rows).visible[..., :tokens]
    held = (weights.gather(3, choice.k_order[:, :, None].long().expand_as(weights)) * is_exact).sum(3).mean()
    assert held > 0.95
    assert relative_error(out[:, :, rows], dense(*inputs, rows)) < 0.03
