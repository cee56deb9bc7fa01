"""Whether a value is torch's, asked without importing torch."""

from __future__ import annotations

import sys
from typing import Any


def _torch_is_imported() -> bool:
    return sys.modules.get("torch") is not None


# The mark of torch.compiler.assume_constant_result. Tracing would iterate sys.modules, and fail if it grew meanwhile.
vars(_torch_is_imported)["_dynamo_marked_constant"] = True
# torch 2.4 overwrites a global of such a function's own name with its result, unless that starts with an underscore.
torch_is_imported = _torch_is_imported


def imported_torch() -> Any:
    """torch, or None if the program has not imported it."""
    if not torch_is_imported():
        return None
    import torch

    return torch


def is_tensor(value: object) -> bool:
    if not torch_is_imported():
        return False
    import torch

    return isinstance(value, torch.Tensor)


def is_symbolic(value: object) -> bool:
    """Whether this is a size that a tracer keeps open."""
    torch = imported_torch()
    return torch is not None and isinstance(value, torch.SymInt)


def wants_gradient(value: Any) -> bool:
    return is_tensor(value) and bool(value.requires_grad and imported_torch().is_grad_enabled())
