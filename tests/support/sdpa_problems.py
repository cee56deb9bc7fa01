"""Inputs and masks for scaled_dot_product_attention, and a call checked against torch's own."""

import functools

import torch

import blocksieve as bs
from blocksieve import _dispatch
from support.fallback_warnings import warnings_of

TOKENS = 400
OWN = torch.nn.functional.scaled_dot_product_attention
sdpa = functools.partial(bs.scaled_dot_product_attention, min_tokens=100)


def tensors(device, q=(2, 2, TOKENS, 32), k=None, v=None, dtype=torch.float16):
    return [torch.randn(shape).to(device, dtype) for shape in (q, k or q, v or k or q)]


def visible_tokens(device):
    """One sample is padded at the front and in the middle, and the other at the end."""
    visible = torch.ones(2, TOKENS, dtype=torch.bool)
    visible[0, :30] = visible[0, 200:245] = visible[1, -70:] = False
    return visible.to(device)


def additive(mask, low=-torch.inf, dtype=torch.float16):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, low)


def with_warnings(function, *arguments, **options):
    _dispatch._warned.clear()
    results = []
    said = warnings_of(lambda: results.append(function(*arguments, **options)))
    return results[0], said


def check_exact(q, k, v, mask=None, *, reference_mask=None, **options):
    """At a density of 1, the engine gives torch's result and gradients in float64."""
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, said = with_warnings(sdpa, *leaves, mask, density=1, **options)
    assert said == []
    doubles = [tensor.detach().cpu().double().requires_grad_() for tensor in (q, k, v)]
    mask = mask if reference_mask is None else reference_mask
    expected = OWN(*doubles, None if mask is None else mask.cpu(), **options)
    d_out = torch.randn(expected.shape).to(out)
    assert out.dtype == q.dtype
    results = out, *torch.autograd.grad(out, leaves, d_out)
    wanted = expected, *torch.autograd.grad(expected, doubles, d_out.cpu().double())
    torch.testing.assert_close([result.cpu().double() for result in results], list(wanted), rtol=5e-3, atol=5e-3)


def check_left_to_torch(reason, *arguments, function=sdpa, **options):
    """Bit for bit, and with one warning that holds the reason; or with none, if there is no reason."""
    torch.manual_seed(1)
    out, said = with_warnings(function, *arguments, **options)
    torch.manual_seed(1)
    torch.testing.assert_close(out, OWN(*arguments, **options), rtol=0, atol=0, equal_nan=True)
    assert [reason in message for message in said] == ([True] if reason else [])
    assert warnings_of(lambda: function(*arguments, **options)) == []
