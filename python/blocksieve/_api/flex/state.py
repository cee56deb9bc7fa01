"""Tells whether a mask of FlexAttention still means what it did.

Its lists can be written in place, and its mask_mod can read tensors and numbers that change, such as the offset of a
decoding step. So mask_mod is run on one pair of tokens, and what it does and reads is compared.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from blocksieve.arrays.torch_private import write_count


class State:
    def __init__(self, flex_mask: Any) -> None:
        with torch.inference_mode(False):
            # With one axis, since indexing by a tensor of none waits for the GPU.
            self._index = torch.zeros(1, dtype=torch.int64, device=flex_mask.kv_indices.device)
        self._steps, tensors = _observe(flex_mask, self._index)
        # Tensors of inference mode do not count their writes.
        self._marks = [(tensor, tensor.clone() if tensor.is_inference() else write_count(tensor)) for tensor in tensors]

    def is_that_of(self, flex_mask: Any) -> bool:
        steps, tensors = _observe(flex_mask, self._index)
        if steps is None or steps != self._steps or len(tensors) != len(self._marks):
            return False
        return all(
            tensor is before and (write_count(tensor) == mark if isinstance(mark, int) else torch.equal(tensor, mark))
            for tensor, (before, mark) in zip(tensors, self._marks)
        )


class _Observer(TorchFunctionMode):
    """Notes each call of torch. A tensor is noted as its place among those that have been met."""

    def __init__(self, made: Iterable[Tensor]) -> None:
        super().__init__()
        self.steps: list[object] = []
        self.captured: list[Tensor] = []
        self._met = list(made)  # held, so that no id is used twice
        self._places = {id(tensor): place for place, tensor in enumerate(self._met)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps.append(func)
        self.note((args, kwargs))
        result = func(*args, **(kwargs or {}))
        for value in _leaves(result):
            if isinstance(value, Tensor) and id(value) not in self._places:
                self._meet(value)
        return result

    def note(self, values: object) -> None:
        for value in _leaves(values):
            if isinstance(value, Tensor):
                if id(value) not in self._places:
                    self._meet(value)
                    self.captured.append(value)
                self.steps.append((Tensor, self._places[id(value)]))
            else:  # An array of NumPy's would compare element by element, and could change after it was noted.
                self.steps.append((type(value), value.tolist() if hasattr(value, "tolist") else value))

    def _meet(self, tensor: Tensor) -> None:
        self._places[id(tensor)] = len(self._met)
        self._met.append(tensor)


def _observe(flex_mask: Any, index: Tensor) -> tuple[list[object] | None, list[Tensor]]:
    """The steps of mask_mod, or None if they cannot be told; and the tensors that the mask depends on."""
    lists = flex_mask.kv_num_blocks, flex_mask.kv_indices, flex_mask.full_kv_num_blocks, flex_mask.full_kv_indices
    indices = index.expand(4, 1).unbind()  # four objects, so that the steps tell a query from a key
    observer = _Observer(indices)
    try:
        with observer:
            result = flex_mask.mask_mod(*indices)
    except Exception:  # It may need indices with no axis. Such a mask is translated at each call.
        return None, []
    observer.note((result, lists))
    return observer.steps, observer.captured


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for entry in value:
            yield from _leaves(entry)
    elif isinstance(value, dict):
        yield from _leaves(list(value.items()))
    else:
        yield value
