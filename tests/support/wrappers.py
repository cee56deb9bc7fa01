"""Tensors that have no memory of their own, or too little."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    """Knows no operator but those that make views."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        form = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device, **form)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def knows(cls, operator):
        return operator.is_view

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if not cls.knows(operator):
            raise NotImplementedError
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


class Transparent(Wrapper):
    """Passes every operator on."""

    @classmethod
    def knows(cls, operator):
        return True


class Pending(AsyncCollectiveTensor):
    """A collective's result whose values arrive only once it is waited for."""

    @staticmethod
    def __new__(cls, values):
        pending = super().__new__(cls, torch.zeros_like(values))
        pending.values_to_come = values
        return pending

    def trigger_wait(self):
        if not self.completed:
            self.elem.copy_(self.values_to_come)
        return super().trigger_wait()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        """torch's views would be of its own class, which does not deliver the values."""
        args, kwargs = tree_map_only(cls, cls.trigger_wait, (args, kwargs or {}))
        return operator(*args, **kwargs)


def at_an_offset(tensor):
    """A copy that ends where its storage does. Its address is not null even when the storage's is."""
    return torch.stack([tensor, tensor])[1]


def freed(tensor):
    view = at_an_offset(tensor)
    view.untyped_storage().resize_(0)
    return view


def shrunk(tensor):
    view = at_an_offset(tensor)
    view.untyped_storage().resize_(view.untyped_storage().nbytes() - 1)
    return view
