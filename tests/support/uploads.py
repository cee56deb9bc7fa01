"""Finds copies that do not wait. Except on CUDA, one may read its source after that has been freed."""

from torch.overrides import TorchFunctionMode


class OnlyCudaCopiesWithoutWaiting(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        assert not (keywords or {}).get("non_blocking") or result.is_cuda
        return result
