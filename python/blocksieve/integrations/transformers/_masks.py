"""What stands in for transformers' attention mask. It is made once for each forward pass, and serves every layer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, NamedTuple, NoReturn

import torch
from transformers import masking_utils

from blocksieve.integrations.transformers._prefill import BLOCK, Run, Tokens

_READS_MASK = (
    'this model reads the attention mask itself, which attn_implementation="blocksieve" does not allow: it supports '
    'models that leave attention to transformers\' AttentionInterface, such as Llama, Qwen and Mistral. Use "eager"'
)


@dataclass(frozen=True)
class Plan:
    """Not a tensor, so that a model with attention code of its own cannot mistake it for a mask, or for no mask."""

    runs: tuple[Run, ...] | None = None  # None leaves the call to sdpa
    sdpa_mask: torch.Tensor | None = None
    obstacle: str = ""  # what keeps a long prompt from being sparse
    separates_sequences: bool = False

    ndim: ClassVar[int] = 4  # transformers passes a mask of four axes on as it is.

    def __getitem__(self, index: object) -> NoReturn:
        raise ValueError(_READS_MASK)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_READS_MASK} (it asked for .{name})")

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise ValueError(_READS_MASK)


class _Rule(NamedTuple):
    """Causal attention, perhaps within a window and within each of several packed sequences."""

    window: int | None
    sequence_ids: torch.Tensor | None


def is_long(q_tokens: int, kv_tokens: int, min_tokens: int) -> bool:
    """Less than a block of queries, as in decoding, is bound by reading the cache, and sdpa does that best."""
    return q_tokens >= BLOCK[0] and kv_tokens >= min_tokens


def make_mask(min_tokens: int, request: dict[str, Any]) -> Plan | None:
    """`request` is what transformers gives to `sdpa_mask`."""
    given = request.get("attention_mask")
    if isinstance(given, Plan):  # For a static cache, `generate` makes the mask, and the model then asks again.
        return given
    if not is_long(request["q_length"], request["kv_length"], min_tokens):
        return _left_to_sdpa(request)
    plan: Plan | None = _plan_prefill(request)
    return plan


def _left_to_sdpa(request: dict[str, Any], obstacle: str = "") -> Plan | None:
    mask = masking_utils.sdpa_mask(**request)
    hides_nothing = mask is None and request.get("allow_is_bidirectional_skip")
    return None if hides_nothing else Plan(None, mask, obstacle, _is_packed(request))


def _is_packed(request: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling():  # transformers then adds the rule even for one sequence.
        return False
    return any(_maker(term) == "packed_sequence_mask_function" for term in _terms(request["mask_function"]))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _plan_prefill(request: dict[str, Any]) -> Plan | None:
    """Reads the padding on the host, so that no layer has to wait for the device."""
    rule = _recognise(request["mask_function"])
    if rule is None:
        return _left_to_sdpa(request, "its mask is not causal, with or without a sliding window")
    q_tokens, kv_offset = request["q_length"], int(request.get("kv_offset", 0))
    first_query = int(request.get("q_offset", 0)) - kv_offset
    filled = first_query + q_tokens  # A static cache is longer.
    if first_query < 0 or filled > request["kv_length"]:
        return _left_to_sdpa(request, "its queries are not among its keys")
    padding = masking_utils.prepare_padding_mask(request.get("attention_mask"), filled, kv_offset)
    if padding is None:
        present = torch.ones(1, filled, dtype=torch.bool, device="cpu")
    else:
        present = padding[:, kv_offset : kv_offset + filled].cpu().bool()
    ids = torch.zeros_like(present, dtype=torch.int64) if rule.sequence_ids is None else rule.sequence_ids.cpu()
    labels = torch.where(present, ids, -1)
    alike = bool((labels == labels[:1]).all())
    runs = []
    for index, row in enumerate(labels[:1] if alike else labels):
        rows = slice(None) if alike else slice(index, index + 1)
        for keys in _sequences(row):
            queries = keys[keys >= first_query] - first_query
            if len(queries) == 0:
                continue
            window = rule.window if rule.window is not None and rule.window < _extent(keys) else None
            if window is not None and _extent(keys) != len(keys):
                return _left_to_sdpa(request, "it has padding between tokens, within a sliding window")
            runs.append(Run(rows, _tokens(queries, request["device"]), _tokens(keys, request["device"]), window))
    return Plan(tuple(runs), separates_sequences=bool((ids != ids[:, :1]).any()))


def _sequences(labels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The places of each sequence's tokens in a row, whose padding has the label -1."""
    places = (labels >= 0).nonzero()[:, 0]
    return places.tensor_split(labels[places].diff().nonzero()[:, 0] + 1)


def _extent(places: torch.Tensor) -> int:
    return int(places[-1] - places[0]) + 1


def _tokens(places: torch.Tensor, device: torch.device) -> Tokens:
    """A slice where that will do, since it copies nothing."""
    return slice(int(places[0]), int(places[-1]) + 1) if _extent(places) == len(places) else places.to(device)


def _recognise(mask_function: Callable[..., Any]) -> _Rule | None:
    """transformers states a mask as nested closures. Sampling one could miss a pair, so they are taken apart."""
    terms = list(_terms(mask_function))
    found = {_maker(term): _captured(term) for term in terms}
    window = found.pop("sliding_window_overlay", None)
    packing = found.pop("packed_sequence_mask_function", None)
    # Counting positions from each packed sequence's start moves neither the diagonal nor a window.
    if packing and set(found) == {"remap_positions_for_packed_sequence"} and len(terms) == 2:
        inner = _recognise(found["remap_positions_for_packed_sequence"]["mask_function"])
        return None if inner is None else _Rule(inner.window, packing["packed_sequence_mask"])
    if set(found) != {"causal_mask_function"} or len(terms) != 1 + bool(window) + bool(packing):
        return None
    return _Rule(window["sliding_window"] if window else None, packing["packed_sequence_mask"] if packing else None)


def _terms(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    if _maker(function) == "and_masks":
        for term in _captured(function)["mask_functions"]:
            yield from _terms(term)
    else:
        yield function


def _maker(function: Callable[..., Any]) -> str:
    """The function of masking_utils that is, or that returned, this one; or nothing."""
    is_stock = inspect.isfunction(function) and function.__module__ == masking_utils.__name__
    return function.__qualname__.partition(".")[0] if is_stock else ""


def _captured(function: Callable[..., Any]) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if _maker(function) else {}
