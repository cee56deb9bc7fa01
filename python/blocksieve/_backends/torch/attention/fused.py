"""A batch by torch's fused attention, which keeps the scores out of memory and uses the tensor cores."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from blocksieve._backends.torch.attention.batch import Batch
from blocksieve._backends.torch.attention.problem import Problem
from blocksieve.arrays.torch_private import own_attention

# Not cuDNN, which builds a plan for each new shape: the shapes here change with the mask.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# The tensor cores round their running sums toward zero, which shows in longer rows: under a mask, by a last place of
# float16 at about 75,000 keys.
MOST_KEYS = {torch.float16: 32_768, torch.bfloat16: 81_920}
# The kernels scale a row's maximum apart from its scores, scale hidden scores of -inf, and divide only after summing.
_LARGEST_SCORE = 2.0**16
_SMALLEST_SCALE = 2.0**-64
_LARGEST_VALUE = 2.0**100

_choice_lock = threading.Lock()


def is_suited(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor | bool:
    """Whether a fused kernel takes these tiles and chunks, and is accurate on them. It is the reader who waits."""
    if q.dtype == torch.float32 or scale < _SMALLEST_SCALE or not _has_kernel(q[:1, None], k[:1, None]):
        return False
    q_peak, k_peak, v_peak = torch.stack([_peak(tiles) for tiles in (q, k, v)]).float()
    return torch.logical_and(q_peak * k_peak <= _LARGEST_SCORE / (q.shape[2] * scale), v_peak <= _LARGEST_VALUE)


def steps(problem: Problem, batch: Batch) -> Iterator[Batch]:
    """Parts of the batch that fit in memory."""
    queries, dim = problem.queries.size, problem.dim
    # torch turns the bools of a mask into 16-bit numbers.
    mask_bytes = (
        0
        if batch.visibility is None
        else 4 * max(bound.shape[1] for bound in batch.visibility if bound is not None) + 4
    )
    most_tiles = problem.step_bytes // (batch.keys * (4 * dim + mask_bytes) + 4 * queries * dim)
    return batch.split(most_tiles, _wave(problem.device))


def attend(batch: Batch, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """From tiles of q and chunks of k and v, the batch's out."""
    inputs = q.index_select(0, batch.tiles)[:, None], batch.gather(k)[:, None], batch.gather(v)[:, None]
    visible = batch.visible()
    with _own_kernels():
        mask = None if visible is None else visible[:, None]
        out: Tensor = own_attention(*inputs, mask, dropout_p=0.0, is_causal=False, scale=scale, gqa=False)[:, 0]
    # What a row with no key gets depends on the kernel.
    return out if visible is None else out.masked_fill_(~visible.any(2, keepdim=True), 0)


def _wave(device: torch.device) -> int:
    """How many tiles run at once. One more takes as long as all of them again."""
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _peak(tiles: Tensor) -> Tensor:
    """The largest magnitude. A NaN or an infinity may lie in a block that is off, and must not sway the choice."""
    return tiles.amax((1, 2)).maximum(-tiles.amin((1, 2))).nan_to_num(0, 0).amax()


def _has_kernel(q: Tensor, k: Tensor) -> bool:
    if torch.__version__ < "2.5" or not (q.is_cpu or q.is_cuda):
        return False
    with _own_kernels():
        cuda = torch.backends.cuda
        return q.is_cpu or cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, k, None, 0.0, False, False))


@contextmanager
def _own_kernels() -> Iterator[None]:
    # The choice is global: without the lock, one thread could restore another's and leave it in force.
    with _choice_lock, sdpa_kernel(KERNELS):
        yield
