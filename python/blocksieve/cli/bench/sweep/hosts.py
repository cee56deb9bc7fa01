"""Small real models of the hosts, with random weights: with our attention, and as they come.

A model has the heads, the dtype and the device of q, k and v, from which its synthetic input is cut.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

import blocksieve
from blocksieve.cli.bench.sweep import shapes
from blocksieve.cli.bench.sweep.pairs import BFLOAT16, FLOAT32, Call, Pair
from blocksieve.cli.bench.sweep.shapes import Shape

_LAYERS, _MLP_RATIO = 2, 4
_PROMPT_TOKENS = 512
_IMPLEMENTATION = "blocksieve_sweep"


@contextmanager
def _building(like: Tensor) -> Iterator[None]:
    torch.manual_seed(0)
    with like.device:
        yield


@contextmanager
def _applied(model: Any, **settings: Any) -> Iterator[None]:
    with warnings.catch_warnings(), blocksieve.apply(model, dense_layers=0, **settings):
        warnings.filterwarnings("ignore", "blocksieve makes no call of this video sparse")
        yield


def _wan(q: Tensor, k: Tensor, v: Tensor, dense_steps: int = 0, **settings: Any) -> Pair:
    """One forward pass. Its timestep stays the same, so `apply` counts each as the first step."""
    import diffusers

    batch, heads, tokens, dim = q.shape
    with _building(q):
        stock: Any = diffusers.WanTransformer3DModel(  # type: ignore[no-untyped-call]
            (1, 1, 1), heads, dim, dim, dim, dim, ffn_dim=_MLP_RATIO * heads * dim, num_layers=_LAYERS
        )
    for name, parameter in stock.eval().requires_grad_(False).named_parameters():
        if set(name.split(".")).isdisjoint(stock._keep_in_fp32_modules):  # as in from_pretrained
            parameter.data = parameter.data.to(q.dtype)
    model = copy.deepcopy(stock)
    latents = q[:, 0].mT.reshape(batch, dim, *shapes.grid_of(tokens)).contiguous()
    inputs = latents, torch.full((batch,), 500, device=q.device), k[:, 0, :_PROMPT_TOKENS]
    return Pair(
        lambda: model(*inputs).sample,
        lambda: stock(*inputs).sample,
        _applied(model, dense_steps=dense_steps, **settings),
    )


def _llamas(q: Tensor, k: Tensor, **settings: Any) -> tuple[Any, Any]:
    """With our attention, and with sdpa."""
    from blocksieve.integrations.transformers import register  # first, since it says what to install

    register(name=_IMPLEMENTATION, **settings)
    import transformers

    width = q.shape[1] * q.shape[3]
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": _MLP_RATIO * width, "vocab_size": 8}
    sizes.update(num_hidden_layers=_LAYERS, num_attention_heads=q.shape[1], num_key_value_heads=k.shape[1])
    with _building(q):
        stock = transformers.AutoModel.from_config(  # type: ignore[no-untyped-call]
            transformers.LlamaConfig(**sizes), attn_implementation="sdpa", dtype=q.dtype
        )
    model = copy.deepcopy(stock.eval().requires_grad_(False))
    model.set_attn_implementation(_IMPLEMENTATION)
    return model, stock


def _prefill(q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Pair:
    prompt = q.transpose(1, 2).flatten(2)
    model, stock = _llamas(q, k, **settings)
    return Pair(lambda: model(inputs_embeds=prompt)[0], lambda: stock(inputs_embeds=prompt)[0])


def _decoding(q: Tensor, k: Tensor, v: Tensor) -> Pair:
    """One token after k and v, which then leaves the cache again."""
    model, stock = _llamas(q, k)
    import transformers

    token, cache = q.transpose(1, 2).flatten(2), transformers.DynamicCache()
    for layer in range(_LAYERS):
        cache.update(k, v, layer)

    def step(llama: Any) -> Any:
        out = llama(None, None, None, cache, token)[0]  # by position, since releases name the cache differently
        cache.crop(-1)
        return out

    return Pair(partial(step, model), partial(step, stock))


def _calls(dtypes: tuple[str], videos: tuple[Shape, Shape], prompts: tuple[Shape, Shape], token: Shape) -> list[Call]:
    """Of each two shapes, the first is too short to be made sparse."""
    whole_video = partial(_wan, density=1, precision="full")
    return [
        Call("diffusers' Wan, apply, too short", _wan, videos[:1], dtypes),
        Call("diffusers' Wan, apply, dense step", partial(_wan, dense_steps=1), videos[1:], dtypes),
        Call("diffusers' Wan, apply, sparse step", _wan, videos[1:], dtypes, False, whole_video),
        Call("transformers' Llama, short prefill", _prefill, prompts[:1], dtypes),
        Call("transformers' Llama, sparse prefill", _prefill, prompts[1:], dtypes, False, partial(_prefill, density=1)),
        Call("transformers' Llama, decoding", _decoding, (token,), dtypes),
    ]


CPU_CALLS = _calls(FLOAT32, (shapes.STILL, shapes.CLIP), (shapes.QUESTION, shapes.ESSAY), shapes.EARLY_TOKEN)
GPU_CALLS = _calls(BFLOAT16, (shapes.STILL, shapes.WIDE_VIDEO), (shapes.PROMPT, shapes.BOOK), shapes.LATE_TOKEN)
