"""Every use of torch's private names, for what it has no public way to ask. A new release of torch may break these.

Importing this module imports no torch. Every call of the API pays for the first two functions, so they are kept cheap.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable, TypeVar

from blocksieve.arrays.kind import Array
from blocksieve.arrays.torch_state import imported_torch, is_tensor, torch_is_imported

_Function = TypeVar("_Function")


def is_traced(*array_types: type[Any]) -> bool:
    """Whether torch is recording or intercepting operators on such arrays. It would not see a call through ctypes.

    It takes types because torch.compile, having given up on a caller, still traces any callee that is handed an array.
    """
    if not torch_is_imported():
        return False
    import torch

    try:
        if torch.compiler.is_dynamo_compiling():
            return True
    except AttributeError:  # torch before 2.3
        return False
    state: Any = torch._C
    if not (
        state._len_torch_dispatch_stack()
        or state._len_torch_function_stack()
        or (hasattr(state, "_is_tracing") and state._is_tracing())  # torch.jit.trace, which torch is removing
        or state._are_functorch_transforms_active()
    ):
        return False
    return _is_intercepted(array_types)


def is_cast_or_differentiated(q: Array, k: Array, v: Array = None) -> bool:
    """Whether torch.autocast may apply to these arrays, or torch may expect a derivative with respect to one."""
    torch = sys.modules.get("torch")  # A traced call does not get here, so this need not be traceable.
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


def _is_intercepted(array_types: Sequence[type[Any]]) -> bool:
    """Whether an operator on such arrays would reach a tracer or a dispatch mode. None does from inside a kernel."""
    torch = imported_torch()
    if not any(issubclass(array_type, torch.Tensor) for array_type in array_types):
        return False
    state, keys = torch._C, torch._C.DispatchKey
    if state._are_functorch_transforms_active():
        raise NotImplementedError(
            "blocksieve does not run under torch.vmap or another torch.func transform: "
            "call it outside, with any mapped axis folded into the batch"
        )
    return bool(
        (hasattr(state, "_is_tracing") and state._is_tracing())
        or (state._len_torch_dispatch_stack() and not state._dispatch_tls_is_dispatch_key_excluded(keys.Python))
        or state._dispatch_tls_is_dispatch_key_included(keys.PreDispatch)
    )


def may_autocast(tensor: Array) -> bool:
    import torch

    # The first question is the cheapest to ask, but leaves out Apple's GPUs.
    return bool(torch._C._is_any_autocast_enabled() or tensor.is_mps)


def autocast_disabled() -> AbstractContextManager[None]:
    """On every kind of device."""
    guard: AbstractContextManager[None] = imported_torch()._C._DisableAutocast()
    return guard


def function_modes_disabled() -> AbstractContextManager[None]:
    """No TorchFunctionMode, and no subclass's __torch_function__, sees what is done in it."""
    guard: AbstractContextManager[None] = imported_torch()._C.DisableTorchFunction()
    return guard


def knows_dispatch_key(name: str) -> bool:
    return imported_torch()._C._parse_dispatch_key(name) is not None


def is_in_kernel() -> bool:
    """Whether an operator has been handed on past all classes and modes that intercept it."""
    state = imported_torch()._C
    return bool(state._dispatch_tls_is_dispatch_key_excluded(state.DispatchKey.Python))


def is_in_backward_pass() -> bool:
    return bool(imported_torch()._C._current_graph_task_id() >= 0)


def may_have_tangents() -> bool:
    import torch

    return bool(torch.autograd.forward_ad._current_level >= 0)


def views_tracked() -> AbstractContextManager[None]:
    """Lets autograd follow views, which torch turns off below a dispatch mode."""
    state = imported_torch()._C
    guard: AbstractContextManager[None] = state._SetExcludeDispatchKeyGuard(state.DispatchKey.ADInplaceOrView, False)
    return guard


def write_count(tensor: Array) -> int:
    """It rises with each change in place. A tensor of inference mode has none."""
    return int(tensor._version)


def viewed_tensor(tensor: Array) -> Array:
    """The tensor of which this one is a view, or itself. They share a write count."""
    return tensor if tensor._base is None else tensor._base


def is_transformed() -> bool:
    """Whether torch.vmap or another transform of torch.func is at work."""
    return bool(imported_torch()._C._are_functorch_transforms_active())


def constant_to_compiler(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, which would take seconds to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def only_inlined(function: _Function) -> _Function:
    """torch.compile still traces it as a part of its caller, but makes no graph of it alone."""
    from torch._dynamo import eval_frame

    frames: Any = eval_frame
    frames.skip_code(getattr(function, "__code__"))  # noqa: B009
    return function


def own_attention(
    q: Array, k: Array, v: Array, mask: Array, dropout_p: float, is_causal: bool, scale: float | None, gqa: bool
) -> Any:
    """torch's scaled_dot_product_attention, whatever a host has put in its place in torch.nn.functional."""
    import torch

    attend = torch._C._nn.scaled_dot_product_attention
    if mask is not None and type(mask).__name__ == "CausalBias":
        # It acts only for the function that torch.nn.functional now holds. Any other would add its unset memory.
        current = torch.nn.functional.scaled_dot_product_attention
        options = {"scale": scale, "enable_gqa": gqa} if gqa else {"scale": scale}
        return mask.__torch_function__(current, (type(mask),), (q, k, v, mask, dropout_p, is_causal), options)
    if gqa is False:  # torch 2.4 has no such keyword.
        return attend(q, k, v, mask, dropout_p, is_causal, scale=scale)
    return attend(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=gqa)


def own_attention_function() -> Callable[..., Any]:
    """The function by which a TorchFunctionMode knows torch's scaled_dot_product_attention."""
    function: Callable[..., Any] = imported_torch()._C._nn.scaled_dot_product_attention
    return function


def has_other_modes(kind: type) -> bool:
    """Whether a TorchFunctionMode of another kind is active."""
    import torch

    state: Any = torch._C
    modes = [state._get_function_stack_at(index) for index in range(state._len_torch_function_stack())]
    return any(not isinstance(mode, kind) for mode in modes)


def beneath_other_modes(mode: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """From a TorchFunctionMode's handler: makes the call again, with that mode as the last to see it."""
    import torch

    state: Any = torch._C
    others = [state._pop_torch_function_stack() for _ in range(state._len_torch_function_stack())][::-1]
    for entry in mode, *others:
        state._push_on_torch_function_stack(entry)
    try:
        return function(*args, **kwargs)
    finally:
        for _ in mode, *others:
            state._pop_torch_function_stack()
        for entry in others:
            state._push_on_torch_function_stack(entry)


def hidden_wrapper(tensor: Array) -> str | None:
    """The name of a wrapper that torch makes in C++, and that has the plain type."""
    torch = imported_torch()
    if tensor._is_zerotensor():
        return "ZeroTensor"
    if torch._is_functional_tensor(tensor):
        return "FunctionalTensor"
    return "torch.func wrapper" if torch._C._functorch.is_functorch_wrapped_tensor(tensor) else None


def stream_finder() -> Callable[[int], int]:
    """From a GPU's index to its current cudaStream_t.

    It is what torch's own compiler calls. The public current_stream() takes a fifth of a whole call's host time.
    """
    torch = imported_torch()
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
