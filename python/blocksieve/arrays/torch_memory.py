"""Whether a torch tensor holds the memory that its shape claims. torch itself is not imported.

Its address does not tell: a wrapper has no memory, and a storage can be freed or shrunk under its views, as FSDP does.
A slice of either has an address that is not null.
"""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve.arrays.kind import Array, WrapperError, beyond_its_memory
from blocksieve.arrays.torch_private import hidden_wrapper, is_in_kernel
from blocksieve.arrays.torch_state import imported_torch

_DEVICES_WITH_ADDRESSES = "cpu", "cuda", "mps", "xpu"  # On others, such as XLA's, no tensor need have any memory.


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last, if it has any. torch has no negative strides."""
    if len(shape) == 4:  # Nearly always; a loop takes three times as long.
        batch, heads, tokens, dim = shape
        by_batch, by_head, by_token, by_dim = strides
        return (batch - 1) * by_batch + (heads - 1) * by_head + (tokens - 1) * by_token + (dim - 1) * by_dim + 1
    if len(shape) == 3:
        total, heads, dim = shape
        by_token, by_head, by_dim = strides
        return (total - 1) * by_token + (heads - 1) * by_head + (dim - 1) * by_dim + 1
    if len(shape) == 1:
        return (shape[0] - 1) * strides[0] + 1
    return sum((length - 1) * stride for length, stride in zip(shape, strides)) + 1


def held_bytes(tensor: Array) -> int:
    """From a tensor's first element to the end of its last. 0 if it has none."""
    size: int = tensor.nbytes
    return span(tensor.shape, tensor.stride()) * tensor.itemsize if size and not tensor.is_contiguous() else size


def held_address(tensor: Array, size: int) -> int:
    """The tensor's address, if its storage has `size` bytes from there on. Otherwise 0."""
    try:
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        address: int = tensor.data_ptr()
    except RuntimeError:  # It has no storage, or one that only pretends to a size.
        return 0
    return address if start and address + size <= start + storage.nbytes() else 0


def check_plain(tensor: Array, name: str) -> Array:
    """Raises unless the values lie in memory as the strides say. Gives the tensor, or the one that it stands for."""
    torch = imported_torch()
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor, expected a strided one")
    if tensor.is_meta:
        raise ValueError(f"{name} is on meta, expected a device that holds values")
    if tensor.is_neg():
        raise ValueError(f"{name} has its negative bit set, expected a plain tensor: pass {name}.resolve_neg()")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if _is_distributed(tensor, "AsyncCollectiveTensor"):
            tensor.trigger_wait()  # On a GPU it is the current stream that waits.
            return check_plain(tensor.elem, name)
        # Such a class may give its memory any meaning, unless it has itself just handed an operator on to a kernel.
        if not is_in_kernel():
            raise _wrapper_error(tensor, name)
    if tensor.numel() and tensor.device.type in _DEVICES_WITH_ADDRESSES:
        _check_storage(tensor, name)
    return tensor


def is_dtensor(value: object) -> bool:
    return _is_distributed(value, "DTensor")


def _check_storage(tensor: Array, name: str) -> None:
    try:
        storage = tensor.untyped_storage()
        start, held = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        raise _wrapper_error(tensor, name) from None
    wanted = (tensor.storage_offset() + span(tensor.shape, tensor.stride())) * tensor.element_size()
    if held < wanted:
        raise beyond_its_memory(name, tensor.shape, held, f"at least {wanted}")
    if not start:
        raise _wrapper_error(tensor, name)


def _is_distributed(value: object, class_name: str) -> bool:
    """By name, since these classes have moved between modules, and some builds of torch lack them."""
    bases = type(value).__mro__
    return any(base.__name__ == class_name and base.__module__.startswith("torch.distributed") for base in bases)


def _wrapper_error(tensor: Array, name: str) -> WrapperError:
    label = (type(tensor) is imported_torch().Tensor and hidden_wrapper(tensor)) or type(tensor).__name__
    return WrapperError(f"{name} is of type {label}, expected a tensor that holds its own values")
