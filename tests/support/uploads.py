"""Finds copies that do not wait. Except on CUDA, one may read its source after that has been freed."""

import torch
from torch.overrides import TorchFunctionMode


class OnlyCudaCopiesWithoutWaiting(TorchFunctionMode):
    """Fails at any other such copy. `waits_for_lists` says, of each copy of a vector on the host, whether it waited."""

    def __init__(self):
        super().__init__()
        self.waits_for_lists = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        result, waits = function(*arguments, **keywords), not keywords.get("non_blocking")
        assert waits or result.is_cuda
        if function is torch.Tensor.to:
            source = arguments[0]
            if source.is_cpu and source.ndim == 1 and not source.requires_grad:
                self.waits_for_lists.append(waits)
        return result
