"""Defining an operator, and the arguments that several take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.amp import autocast_mode
from torch.autograd import forward_ad

from blocksieve import _dispatch
from blocksieve._arguments import scalars
from blocksieve._types.mask import MaskBits
from blocksieve._types.shapes import bits_shape
from blocksieve.arrays import Array, check_axes, kind_of, torch_private
from blocksieve.arrays.torch_kind import check_device
from blocksieve.arrays.torch_memory import check_plain

if not hasattr(torch.library, "register_fake"):
    raise ImportError(f"torch is {torch.__version__}, expected 2.4 or later for gradients, autocast and torch.compile")


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    tags: Sequence[torch.Tag] = (torch.Tag.pt2_compliant_tag,),
) -> None:
    """`run` serves every device. `fake` gives the shapes, dtypes and strides of what it returns."""
    torch.library.define(f"blocksieve::{name}", schema, tags=tags)
    torch.library.impl(f"blocksieve::{name}", "default", run)
    torch.library.register_fake(f"blocksieve::{name}", fake)


def autocast(value: Any) -> Any:
    """The value as autocast would hand it to scaled_dot_product_attention."""
    dtype = _cast_dtype(value)
    return value if dtype is None else value.to(dtype)


def checked_autocast(value: Any, name: str) -> Any:
    """For eager calls. torch's cast would itself read past the end of a storage that has been freed."""
    dtype = _cast_dtype(value)
    if dtype is None:
        return value
    check_plain(value, name)
    return value.to(dtype)


def _cast_dtype(value: Any) -> torch.dtype | None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return None
    device_type = value.device.type
    if not (autocast_mode.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return None
    dtype = torch.get_autocast_dtype(device_type)
    return None if value.dtype == dtype else dtype


def follow_autocast(name: str) -> None:
    """torch.library.register_autocast would cast to one fixed dtype, whichever the caller has chosen."""
    operator = getattr(torch.ops.blocksieve, name).default

    def cast_and_run(*arguments: Any) -> Any:
        cast = [autocast(value) for value in arguments[:3]]  # q, k and any v; ALiBi's slopes stay float32
        with torch_private.autocast_disabled():
            return operator(*cast, *arguments[3:])

    for key in "AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS", "AutocastPrivateUse1":
        if torch_private.knows_dispatch_key(key):  # An older torch knows fewer devices.
            torch.library.impl(f"blocksieve::{name}", key, cast_and_run)


def needs_gradient(q: Array, k: Array, v: Array) -> bool:
    return torch.is_grad_enabled() and (
        (isinstance(q, Tensor) and q.requires_grad)
        or (isinstance(k, Tensor) and k.requires_grad)
        or (isinstance(v, Tensor) and v.requires_grad)
    )


def warn_if_differentiated(eight_bit: bool, is_differentiated: bool) -> None:
    if eight_bit and is_differentiated:
        _dispatch.warn_of_full_precision("q, k or v requires a gradient, and 8 bits have no backward pass")


def refuse_tangents(**arrays: Array) -> None:
    if not torch_private.may_have_tangents():
        return
    with torch_private.views_tracked():  # Unpacking makes a view.
        for name, array in arrays.items():
            if isinstance(array, Tensor) and forward_ad.unpack_dual(array).tangent is not None:  # type: ignore[no-untyped-call]
                raise NotImplementedError(
                    f"attention has no forward-mode derivative, and {name} has a tangent: detach it"
                )


def refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("attention has no second derivative: its gradients cannot be differentiated again")


def check_tensor(value: object, name: str, beside: Tensor | None = None, beside_name: str = "q") -> Tensor:
    if not isinstance(value, Tensor):
        if not torch.compiler.is_dynamo_compiling():
            kind_of(value, name)  # has the better message for what is no array at all
        raise TypeError(f"{name} is not a torch tensor, which is all that torch can trace or differentiate")
    if beside is not None:  # One meta tensor would send the call to the fake, and the others' results would be noise.
        check_device(value, name, beside, beside_name)
    return value


def check_tensors(*arguments: tuple[object, str, tuple[str, ...]]) -> None:
    """Only what the results' shapes and device depend on. The rest is checked when the operator runs."""
    first = check_tensor(arguments[0][0], arguments[0][1])
    device = first.device
    for value, name, axes in arguments:
        if not isinstance(value, Tensor) or value.device != device or value.ndim != len(axes):  # spares three calls
            check_axes(check_tensor(value, name, first, arguments[0][1]), name, axes)


def split_lengths(key_lengths: Any, q: Tensor, k: Tensor) -> tuple[Tensor | None, list[int] | None]:
    """As a tensor or as a list. A list stays one, so that its values are checked on the host."""
    if isinstance(key_lengths, (list, tuple)):
        return None, scalars.length_list(key_lengths, k)
    return None if key_lengths is None else check_tensor(key_lengths, "key_lengths", q), None


def join_mask(bits: Tensor, kv_blocks: int, block: Sequence[int]) -> MaskBits:
    # torch.jit.trace freezes kv_blocks, and the core cannot see where the bits end.
    if bits.dtype != torch.int32 or bits.shape != bits_shape((*bits.shape[:3], kv_blocks)):
        raise ValueError(f"mask does not have the {kv_blocks} key blocks that it was traced with")
    return MaskBits(bits.contiguous(), kv_blocks, (block[0], block[1]))


def either(*forms: Any) -> Any:
    """The one form of an argument that is given, if any."""
    return next((form for form in forms if form is not None), None)
