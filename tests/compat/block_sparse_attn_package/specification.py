"""What the interface of block_sparse_attn promises, by its formulas. Tensors are packed: [total, heads, dim]."""

import itertools
import math

import torch

from formulas.attention import TINY_ULPS, largest, rounded


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(lengths, device):
    return int32([0, *itertools.accumulate(lengths)], device)


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def ceil_div(a, b):
    return -(-a // b)


def sees(queries, keys, kind=0, plane=None, sink=0, local=0, causal=False, exact=False, block=(128, 128), window=None):
    """bool [queries, keys], for one head of one sequence."""
    i, j, delta, (m, n) = torch.arange(queries)[:, None], torch.arange(keys), keys - queries, block
    if kind == 0:
        rule = torch.tensor(True)
    elif kind > 0:
        rule = plane.cpu()[i // m, j // n] != 0
    elif exact:
        rule = (j < sink) | (j > i + delta - local)
    elif causal:
        g = i // m + ceil_div(delta, n) if m == n else (m * (i // m) + m - 1 + delta) // n
        rule = (j // n < sink) | (j // n > g - local)
    else:
        rule = (j // n < sink) | (j // n >= ceil_div(keys, n) - local)
    left, right = window or (-1, -1)
    right = 0 if causal else right
    return rule & ((left < 0) | (j >= i + delta - left)) & ((right < 0) | (j <= i + delta + right))


def visible(q_lengths, k_lengths, types, ranges=None, mask=None, **rules):
    """bool [heads, total_q, total_k]"""

    def of_head(sequence, head):
        kind = types[head]
        plane = None if kind <= 0 else mask[sequence, types[:head].count(1) if kind == 1 else kind - 1]
        sink, local = ranges[2 * head : 2 * head + 2] if kind < 0 else (0, 0)
        return sees(q_lengths[sequence], k_lengths[sequence], kind, plane, sink, local, **rules)

    sequences = range(len(q_lengths))
    return torch.stack([torch.block_diag(*(of_head(b, head) for b in sequences)) for head in range(len(types))])


def alibi(q_lengths, k_lengths, slopes):
    """[heads, total_q, total_k], from slopes [heads] or [batch, heads]."""
    distances = [(torch.arange(q)[:, None] + k - q - torch.arange(k)).abs() for q, k in zip(q_lengths, k_lengths)]
    by_head = slopes.cpu().expand(len(q_lengths), -1).T
    return torch.stack([torch.block_diag(*(-slope * far for slope, far in zip(row, distances))) for row in by_head])


def scores(q, k, is_visible, scale=None, bias=0, dtype=torch.float64):
    """[heads, total_q, total_k], on the CPU."""
    q, k = (rounded(tensor.cpu(), dtype).transpose(0, 1) for tensor in (q, k))
    products = rounded(q @ k.repeat_interleave(len(q) // len(k), 0).mT, dtype)
    scaled = products * (q.shape[2] ** -0.5 if scale is None else scale)
    return rounded(scaled + bias, dtype).masked_fill(~is_visible, -math.inf)


def attention(q, k, v, is_visible, factors=1, dtype=torch.float64, **score_options):
    """Each step is rounded to `dtype`. `factors` is what dropout multiplies each weight by."""
    weights = scores(q, k, is_visible, dtype=dtype, **score_options).softmax(2).masked_fill(~is_visible, 0)
    v = rounded(v.cpu(), dtype).transpose(0, 1).repeat_interleave(q.shape[1] // v.shape[1], 0)
    return rounded(rounded(rounded(weights, dtype) * factors, dtype) @ v, dtype).transpose(0, 1)


def assert_attends(out, q, k, v, is_visible, gradients=None, d_out=None, **options):
    """Holds out to twice the error of the formula in q's dtype, and (dq, dk, dv) to three times."""

    def results(dtype):
        inputs = [tensor.detach().cpu().double().requires_grad_(gradients is not None) for tensor in (q, k, v)]
        out = attention(*inputs, is_visible, dtype=dtype, **options)
        return out.detach(), *(() if gradients is None else torch.autograd.grad(out, inputs, d_out.cpu().to(out)))

    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    assert not out.cpu()[~is_visible.any(2).T].any(), "a query that sees no key gets zeros"
    # On inputs this small, the formula in 16 bits can be nearly exact by luck.
    spare = torch.finfo(q.dtype).eps * (TINY_ULPS if is_visible.sum() < 128 * 128 else 0)
    cases = zip(("out", "dq", "dk", "dv"), (out, *(gradients or ())), results(torch.float64), results(q.dtype))
    for name, result, exact, unfused in cases:
        bound = (2 if name == "out" else 3) * largest(unfused - exact) + spare * largest(exact)
        assert math.isfinite(bound)
        assert largest(result.detach().cpu() - exact) <= bound, name


def assert_lse(lse, q, k, is_visible, q_lengths, longest, **score_options):
    rows = scores(q.detach(), k.detach(), is_visible, **score_options).logsumexp(2)
    expected = torch.full((len(q_lengths), q.shape[1], longest), math.inf)
    for sequence, part in enumerate(rows.split(list(q_lengths), 1)):
        expected[sequence, :, : part.shape[1]] = part.masked_fill(part.isinf(), math.inf)
    assert lse.is_contiguous()
    torch.testing.assert_close(lse.detach(), expected.to(q.device), rtol=0, atol=torch.finfo(q.dtype).eps)


def unscrambled(s_dmask, tile, q_lengths, k_lengths):
    """float64 [heads, total_q, total_k]. The padding must hold zeros."""
    bm, bn = tile
    row, column = torch.arange(s_dmask.shape[2])[:, None], torch.arange(s_dmask.shape[3])
    r, c = row % bm, column % bn
    f = c % 2 + 2 * (r // 8 % 2) + 4 * (c // 8 % 2) + 8 * (c % 8 // 2) + 32 * (r % 8) + 256 * (r // 16)
    f = f + 16 * bm * (c // 16)
    plain = s_dmask.detach().cpu().double()[:, :, row - r + f // bn, column - c + f % bn]
    parts = [matrix[:, :queries, :keys] for matrix, queries, keys in zip(plain, q_lengths, k_lengths)]
    assert sum(part.count_nonzero() for part in parts) == plain.count_nonzero()
    return torch.stack([torch.block_diag(*of_head) for of_head in zip(*parts)])


def assert_magnitudes(weights, all_scores, columns, q_lengths, k_lengths, dtype):
    """exp(s - m), where m is the largest score from the start of the key's tile on."""
    for rows, row_scores, first, keys in zip(
        weights.split(list(q_lengths), 1),
        all_scores.split(list(q_lengths), 1),
        itertools.accumulate([0, *k_lengths]),
        k_lengths,
    ):
        for start in range(first, first + keys, columns):
            tile = slice(start, min(start + columns, first + keys))
            expected = (row_scores[..., tile] - row_scores[..., start:].amax(2, keepdim=True)).exp().nan_to_num()
            torch.testing.assert_close(rows[..., tile].abs(), expected, rtol=torch.finfo(dtype).eps, atol=1e-7)


class Problem:
    """The first ten arguments of block_sparse_attn_func, random but for what is given."""

    def __init__(
        self,
        device,
        types=(1, 0, 1, -1, 2, -3),
        q_lengths=(150, 0, 260),
        k_lengths=(400, 20, 130),
        *,
        ranges=None,
        longest=None,
        kv_heads=None,
        dim=32,
        dtype=torch.bfloat16,
        block=(128, 128),
    ):
        self.types, self.q_lengths, self.k_lengths, self.block = list(types), q_lengths, k_lengths, block
        self.ranges = list(ranges or [0, 1] * len(types)) if min(types) < 0 else None
        self.longest = longest or (max(q_lengths), max(k_lengths))
        self.q = normal(device, sum(q_lengths), len(types), dim, dtype=dtype)
        self.k, self.v = normal(device, 2, sum(k_lengths), kv_heads or len(types), dim, dtype=dtype).unbind()
        shape = len(q_lengths), self.types.count(1), *map(ceil_div, self.longest, block)
        self.mask = (torch.rand(shape) < 0.6).to(device) if 1 in types else None

    def arguments(self):
        device = self.q.device
        return {
            "q": self.q,
            "k": self.k,
            "v": self.v,
            "cu_seqlens_q": starts(self.q_lengths, device),
            "cu_seqlens_k": starts(self.k_lengths, device),
            "head_mask_type": int32(self.types, device),
            "streaming_info": None if self.ranges is None else int32(self.ranges, device),
            "base_blockmask": self.mask,
            "max_seqlen_q_": self.longest[0],
            "max_seqlen_k_": self.longest[1],
        }

    def positional(self, *left_out):
        return [value for name, value in self.arguments().items() if name not in left_out]

    def requiring_grad(self):
        self.q, self.k, self.v = (tensor.detach().requires_grad_() for tensor in (self.q, self.k, self.v))
        return self

    def visible(self, **rules):
        return visible(self.q_lengths, self.k_lengths, self.types, self.ranges, self.mask, block=self.block, **rules)

    def check(self, out, causal=False, exact=False, window=None, **options):
        """With the gradients, if out has them."""
        inputs = self.q, self.k, self.v
        if out.requires_grad:
            options["d_out"] = normal(out.device, *out.shape, dtype=out.dtype)
            options["gradients"] = torch.autograd.grad(out, inputs, options["d_out"])
        assert_attends(out, *inputs, self.visible(causal=causal, exact=exact, window=window), **options)
