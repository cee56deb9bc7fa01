"""The two ways from a model into Blocksieve, as operators that torch.compile does not look into.

A graph that held the step or the layer as a number would be compiled anew for each. So the choice between dense and
sparse is made as an operator runs, and the operator learns its model and layer from a ticket: a tensor on the CPU,
which is an input of the graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from blocksieve._torch_ops.common import define, follow_autocast

if TYPE_CHECKING:
    from blocksieve.integrations.diffusers.attending import SparseModel

_models: weakref.WeakValueDictionary[int, SparseModel] = weakref.WeakValueDictionary()


class Entry:
    """Leads to one model, and for `attend` to one of its layers."""

    def __init__(self, model: SparseModel, layer: int = 0) -> None:
        self._model = _models[id(model)] = model
        self._ticket = torch.tensor([id(model), layer], device="cpu")

    def before_forward(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A forward pre-hook. Both families' first two arguments have these names."""
        latents = args[0] if args else kwargs.get("hidden_states")
        timestep = args[1] if len(args) > 1 else kwargs.get("timestep")
        if not isinstance(latents, Tensor) or not isinstance(timestep, Tensor) or latents.ndim != 5:
            return None  # The model has the better message.
        if not torch.compiler.is_compiling():
            _begin_untraced(self._ticket, timestep, latents.shape[2:])
            return None
        # Every layer depends on the timestep, so this addition of zero keeps the operator ahead of them.
        timestep = timestep + torch.ops.blocksieve.diffusers_begin(self._ticket, timestep.detach(), latents.shape[2:])
        if len(args) > 1:
            return (args[0], timestep, *args[2:]), kwargs
        return args, {**kwargs, "timestep": timestep}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """On [batch, tokens, heads, dim]."""
        differentiated = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
        in_graph = torch.compiler.is_compiling() and not differentiated  # The operator has no derivative.
        attend = torch.ops.blocksieve.diffusers_attend if in_graph else _attend_untraced
        out: Tensor = attend(query, key, value, mask, self._ticket)
        return out


def _begin(ticket: Tensor, timestep: Tensor, latent_size: Sequence[int]) -> Tensor:
    _models[ticket.tolist()[0]].begin_forward(timestep, latent_size)
    return timestep.new_zeros(())


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, ticket: Tensor) -> Tensor:
    model, layer = ticket.tolist()
    return _models[model].attend(layer, query, key, value, mask)


# A CUDA graph would replay one step's choice in all. torch before 2.8 has no such tag, and skips CUDA graphs because
# of the ticket's device.
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []

_begin_untraced = torch.compiler.disable(_begin)  # type: ignore[no-untyped-call]
_attend_untraced = torch.compiler.disable(_attend)  # type: ignore[no-untyped-call]
define(
    "diffusers_begin",
    "(Tensor ticket, Tensor timestep, SymInt[] latent_size) -> Tensor",
    _begin,
    lambda ticket, timestep, latent_size: timestep.new_empty(()),
    _TAGS,
)
define(
    "diffusers_attend",
    "(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor ticket) -> Tensor",
    lambda query, *others: _attend(query, *others).to(query.dtype).contiguous(),
    lambda query, *others: query.new_empty(query.shape),
    _TAGS,
)
follow_autocast("diffusers_attend")
