"""Ways to lay a tensor's values out in memory. Any gaps hold NaN."""

import math

import torch


def in_order(*axes):
    return lambda tensor: tensor.permute(axes).contiguous().permute([axes.index(axis) for axis in range(4)])


def spaced(axis, step):
    def lay_out(tensor):
        shape = [size * step if index == axis else size for index, size in enumerate(tensor.shape)]
        return tensor.new_full(shape, math.nan)[(slice(None),) * axis + (slice(None, None, step),)].copy_(tensor)

    return lay_out


def padded_rows(extra):
    return lambda tensor: torch.nn.functional.pad(tensor, (0, extra), value=math.nan)[..., :-extra]


def unaligned(tensor):
    return tensor.new_full((tensor.numel() + 1,), math.nan)[1:].view(tensor.shape).copy_(tensor)


DENSE_LAYOUTS = {
    "tokens-before-heads": in_order(0, 2, 1, 3),
    "tokens-first": in_order(2, 0, 1, 3),
    "heads-first": in_order(1, 0, 2, 3),
    "tokens-last": in_order(0, 1, 3, 2),
    "reversed": in_order(3, 2, 1, 0),
}
LAYOUTS = {
    **DENSE_LAYOUTS,
    "every-other-head": spaced(1, 2),
    "every-third-token": spaced(2, 3),
    "every-other-channel": spaced(3, 2),
    "odd-row-stride": padded_rows(3),
    "padded-rows": padded_rows(8),
    "unaligned": unaligned,
}
