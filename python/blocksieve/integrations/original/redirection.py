"""Replaces a host's function, but only for the calls that a chosen module makes.

The repositories call attention by a global name that all their models share. That name is given a dispatcher, which
calls the host's function unless the running thread is inside a module that has a replacement for it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from types import MethodType, ModuleType
from typing import Any, Callable

import torch
from torch import nn

from blocksieve.integrations.controller import Controller

# By the name of the function. Each is given the host's function, and then that function's arguments.
Replacements = Mapping[str, Callable[..., Any]]

_replacements: ContextVar[Replacements | None] = ContextVar("replacements", default=None)


class _Dispatcher:
    def __init__(self, name: str, stock: Any) -> None:
        self.name, self.stock, self.users = name, stock, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        replacement = (_replacements.get() or {}).get(self.name)
        return self.stock(*args, **kwargs) if replacement is None else replacement(self.stock, *args, **kwargs)


def source_files(model: nn.Module) -> set[ModuleType]:
    """The files that define the classes of the model's parts."""
    names = {base.__module__ for part in model.modules() for base in type(part).__mro__}
    return {sys.modules[name] for name in names & sys.modules.keys()}


def redirect(controller: Controller, files: Iterable[ModuleType], name: str) -> None:
    """Lets `replace_within` take effect in those of the files that have this function."""
    for file in files:
        if name not in vars(file):
            continue
        function = getattr(file, name)
        dispatcher = function if isinstance(function, _Dispatcher) else _Dispatcher(name, function)
        dispatcher.users += 1
        setattr(file, name, dispatcher)
        controller.on_remove(partial(_release, file, dispatcher))


def _release(file: ModuleType, dispatcher: _Dispatcher) -> None:
    dispatcher.users -= 1
    if dispatcher.users == 0 and getattr(file, dispatcher.name) is dispatcher:
        setattr(file, dispatcher.name, dispatcher.stock)


def replace_within(controller: Controller, module: nn.Module, replacements: Replacements) -> None:
    """While the module runs. A pair of hooks would not do: torch calls no closing hook after Ctrl-C."""

    def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        token = _replacements.set(replacements)
        try:
            return forward(*args, **kwargs)
        finally:
            _replacements.reset(token)

    wrap_method(controller, module, "forward", around)


def wrap_method(controller: Controller, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Until `remove`, `owner.name(...)` is `around(the method, ...)`."""
    own_method = vars(owner).get(name)
    removed = False

    @wraps(getattr(type(owner), name))
    def wrapper(self: object, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up late, because step caches replace the class's method, often after `apply`.
        method = own_method or MethodType(getattr(type(self), name), self)
        return method(*args, **kwargs) if removed else around(method, *args, **kwargs)

    def unwrap() -> None:
        nonlocal removed
        removed = True
        if vars(owner).get(name) is not bound:  # Someone has wrapped it in turn, and keeps that wrapper.
            return
        if own_method is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own_method)

    bound = MethodType(wrapper, owner)
    setattr(owner, name, bound)
    controller.on_remove(unwrap)
