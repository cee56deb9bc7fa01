"""Processors that run the stock processor's own code, with its one call of the attention dispatcher sent elsewhere.

diffusers has no hook at that call, and its table of back ends is closed and shared by the whole process. So the stock
`__call__` is run with globals of its own, in which the dispatcher's name means `_dispatch`. Projections, norms and
rotary embeddings stay those of the installed diffusers, and no other model sees a change.
"""

from __future__ import annotations

import functools
import sys
from types import FunctionType, SimpleNamespace
from typing import Any, Callable

from torch import Tensor

from blocksieve.integrations.diffusers.operators import Entry

_DISPATCHER = "dispatch_attention_fn"


def is_stock(processor: object, stock_class: type[Any]) -> bool:
    """Whether its `__call__` is the one that diffusers gave that class."""
    call = type(processor).__call__
    return (
        isinstance(processor, stock_class)
        and isinstance(call, FunctionType)
        and call.__globals__ is vars(sys.modules[stock_class.__module__])
        and _DISPATCHER in call.__code__.co_names
    )


def stock_attention(stock: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """The call that the stock processor would have made."""
    dispatch: Callable[..., Tensor] = type(stock).__call__.__globals__[_DISPATCHER]
    backend, parallel_config = stock._attention_backend, stock._parallel_config
    return dispatch(query, key, value, attn_mask=mask, backend=backend, parallel_config=parallel_config)


def _dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    backend: Entry,
    parallel_config: None = None,
    **others: object,
) -> Tensor:
    if dropout_p or is_causal or others:
        raise ValueError(
            f"this diffusers asks for attention with dropout_p={dropout_p}, is_causal={is_causal} and the further "
            f"arguments {list(others)}, expected none of these: see blocksieve's manual for the versions tested"
        )
    return backend.attend(query, key, value, attn_mask)


@functools.cache
def _rerouted(call: FunctionType) -> Callable[..., Any]:
    # Given a module's name, torch.compile would look globals up in that module. It also keeps its graphs on the code.
    names = {name: value for name, value in call.__globals__.items() if name != "__name__"}
    code = call.__code__.replace(co_name="rerouted")
    rerouted = FunctionType(code, {**names, _DISPATCHER: _dispatch}, None, call.__defaults__, call.__closure__)
    rerouted.__module__, rerouted.__kwdefaults__ = __name__, call.__kwdefaults__
    return rerouted


def _on_stock(name: str) -> property:
    return property(lambda self: getattr(self.stock, name), lambda self, value: setattr(self.stock, name, value))


class Processor:
    """Stands in for one layer's stock processor."""

    # diffusers sets these on whichever processor it finds. They take effect at once, and outlast `remove`.
    _attention_backend = _on_stock("_attention_backend")
    _parallel_config = _on_stock("_parallel_config")

    def __init__(self, stock: Any, entry: Entry) -> None:
        self.stock = stock
        self._call = _rerouted(type(stock).__call__)
        self._self = SimpleNamespace(_attention_backend=entry, _parallel_config=None)  # hands `entry` to `_dispatch`

    def retire(self) -> None:
        """From now on it is the stock processor, for anyone who has kept it."""
        self._call, self._self = type(self.stock).__call__, self.stock


class WanProcessor(Processor):
    def __call__(self, attn: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._self, attn, *args, **kwargs)


class HunyuanVideoProcessor(Processor):
    # Its attention module drops any argument that this signature does not name.
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        return self._call(self._self, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
