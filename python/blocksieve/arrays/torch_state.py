"""What torch is doing, asked without importing it. Every call pays for these questions, so each is kept cheap."""

from __future__ import annotations

import sys
from typing import Any

from blocksieve.arrays.kind import Array


def _torch_is_imported() -> bool:
    return sys.modules.get("torch") is not None


# The mark of torch.compiler.assume_constant_result. Tracing would iterate sys.modules, and fail if it grew meanwhile.
vars(_torch_is_imported)["_dynamo_marked_constant"] = True


def imported_torch() -> Any:
    """torch, or None if the program has not imported it."""
    if not _torch_is_imported():
        return None
    import torch

    return torch


def is_tensor(value: object) -> bool:
    torch = imported_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def is_symbolic(value: object) -> bool:
    """Whether this is a size that a tracer keeps open."""
    torch = imported_torch()
    return torch is not None and isinstance(value, torch.SymInt)


def wants_gradient(value: Any) -> bool:
    return is_tensor(value) and bool(value.requires_grad and imported_torch().is_grad_enabled())


def is_traced(*array_types: type[Any]) -> bool:
    """Whether torch is recording or intercepting operators on such arrays. It would not see a call through ctypes.

    It takes types because torch.compile, having given up on a caller, still traces any callee that is handed an array.
    """
    torch = imported_torch()
    if torch is None:
        return False
    try:
        if torch.compiler.is_dynamo_compiling():
            return True
    except AttributeError:  # torch before 2.3
        return False
    state = torch._C  # torch has no public way to ask most of this
    if not (
        state._len_torch_dispatch_stack()
        or state._len_torch_function_stack()
        or (hasattr(state, "_is_tracing") and state._is_tracing())  # torch.jit.trace, which torch is removing
        or state._are_functorch_transforms_active()
    ):
        return False
    from blocksieve.arrays.torch_kind import is_intercepted

    return is_intercepted(array_types)


def is_cast_or_differentiated(q: Array, k: Array, v: Array = None) -> bool:
    """Whether torch.autocast may apply to these arrays, or torch may expect a derivative with respect to one."""
    torch = imported_torch()
    if torch is None:
        return False
    # The first question leaves out Apple's GPUs. torch.no_grad() does not stop a tangent.
    if (
        torch._C._is_any_autocast_enabled()
        or getattr(q, "is_mps", False)
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return is_tensor(q) or is_tensor(k) or is_tensor(v)
    if not torch.is_grad_enabled():
        return False
    return (
        getattr(q, "requires_grad", False) or getattr(k, "requires_grad", False) or getattr(v, "requires_grad", False)
    )
