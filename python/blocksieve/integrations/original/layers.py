"""Tells a layer's attention which layer it is, and the size of the video."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, nn

from blocksieve.integrations.controller import Controller
from blocksieve.integrations.original.redirection import replace_within

_Call = TypeVar("_Call")


class Video:
    """Follows the forward passes of one transformer, whose first arguments are the latents `x` and the timestep `t`."""

    def __init__(self, controller: Controller, model: Any, begin_forward: Callable[[Tensor], None]) -> None:
        self.controller = controller
        self._grids: list[tuple[int, ...]] = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            given = {**dict(zip(("x", "t"), args)), **kwargs}
            begin_forward(given["t"])
            self._grids = [_grid(latents.shape[-3:], model.patch_size) for latents in given["x"]]

        controller.on_remove(model.register_forward_pre_hook(before, with_kwargs=True).remove)

    def sparse(self, layer: int, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None) -> Tensor:
        """q, k, v and the result are [batch, tokens, heads, dim], with the video's tokens first."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if len(set(self._grids)) == 1:
            return self.controller.sparse(layer, q, k, v, self._grids[0], key_lengths=lengths).transpose(1, 2)
        outs = []
        for sample, grid in enumerate(self._grids):  # Wan takes videos of different sizes in one batch.
            one = slice(sample, sample + 1)
            length = None if lengths is None else lengths[one]
            outs.append(self.controller.sparse(layer, q[one], k[one], v[one], grid, key_lengths=length).transpose(1, 2))
        return torch.cat(outs)

    def add_layer(self, layer: int, module: nn.Module, function_name: str, attend: Callable[..., Tensor]) -> None:
        """The module's calls of that function go to `attend(self, layer, the host's function, ...)`."""
        attended = False

        def replacement(*args: Any, **kwargs: Any) -> Tensor:
            nonlocal attended
            attended = True
            return attend(self, layer, *args, **kwargs)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def after(*_: object) -> None:
            nonlocal attended
            if not attended:
                raise RuntimeError(
                    f"layer {layer} ran without calling the repository's {function_name}, so blocksieve cannot make it "
                    "sparse: undo whatever replaced its attention, or call remove()"
                )
            attended = False

        replace_within(self.controller, module, {function_name: replacement})
        self.controller.on_remove(module.register_forward_hook(after).remove)


def read_call(signature: Callable[..., _Call], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    """An argument that a fork has added could be a mask, so it is not ignored."""
    try:
        return signature(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            "the model calls its attention with other arguments than the original Wan2.1, Wan2.2 and HunyuanVideo "
            f"repositories do, which are the ones supported: {error}"
        ) from None


def _grid(sizes: Sequence[int], patch: Sequence[int]) -> tuple[int, ...]:
    return tuple(size // step for size, step in zip(sizes, patch))
