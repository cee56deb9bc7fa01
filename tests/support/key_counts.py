"""Shows that a kernel visits each visible key exactly once."""

import torch

import blocksieve as bs
from formulas.attention import visible_pairs
from support.problems import assert_same


def check_each_key_counts_once(backend, q, k, blocks, block, **options):
    """One block lost from a long row hides in rounding errors. With equal scores it cannot: the results are counts."""
    keys, dim = k.shape[2:]
    rows = torch.arange(q.shape[2], device=q.device)
    chunks = torch.arange(keys, device=q.device) // 64
    marks = torch.nn.functional.one_hot(chunks % dim, dim).float()
    counts = visible_pairs(q, k, rows, blocks, block, **options).float() @ marks
    v = marks.to(k.dtype).expand_as(k).contiguous()
    mask = bs.BlockMask.from_dense(blocks, block)
    out, lse = backend.attention(torch.zeros_like(q), k, v, mask, return_lse=True, **options)
    assert_same(lse.exp().round(), counts.sum(3))
    shares = counts / counts.sum(3, keepdim=True).clamp(min=1)
    torch.testing.assert_close(out.float(), shares, rtol=torch.finfo(q.dtype).eps * 2, atol=1e-7)
