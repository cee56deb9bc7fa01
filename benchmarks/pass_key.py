"""Whether a language model still finds a pass key that is hidden in a long text, with sparse prefill and without."""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import transformers

from blocksieve.cli.common import terminal
from blocksieve.integrations.transformers import register

NEEDLE = "\n\nThe pass key is {0}. Remember it. {0} is the pass key.\n\n"
QUESTION = "\n\nWhat is the pass key? The pass key is"
# The needle and the question.
OTHER_TOKENS = 41


class Prompt(NamedTuple):
    ids: torch.Tensor
    key: str
    description: str


def make_prompt(tokenizer: Any, text: str, tokens: int, depth: float, key: str) -> torch.Tensor:
    filler = tokenizer(text, verbose=False).input_ids[: tokens - OTHER_TOKENS]
    if len(filler) < tokens - OTHER_TOKENS:
        raise ValueError(f"a text has {len(filler)} tokens, expected {tokens}")
    place = round(depth * len(filler))
    content = tokenizer.decode(filler[:place]) + NEEDLE.format(key) + tokenizer.decode(filler[place:]) + QUESTION
    ids: torch.Tensor = tokenizer(content, return_tensors="pt").input_ids
    return ids


def make_prompts(
    tokenizer: Any, texts: Sequence[Path], count: int, tokens: Sequence[int], seed: int
) -> Iterator[Prompt]:
    """Depths and lengths are each evenly spaced, and paired at random."""
    draws = random.Random(seed)
    steps = [index / max(count - 1, 1) for index in range(count)]
    for index, (depth, step) in enumerate(zip(steps, draws.sample(steps, count))):
        text, key = texts[index % len(texts)], str(draws.randrange(10_000, 100_000))
        length = round(tokens[0] + step * (tokens[1] - tokens[0]))
        ids = make_prompt(tokenizer, text.read_text(encoding="utf-8-sig"), length, depth, key)
        yield Prompt(ids, key, f"{text.name}, {ids.shape[1]} tokens, depth {depth:.2f}")


def answer(model: Any, tokenizer: Any, ids: torch.Tensor, **options: Any) -> str:
    ids = ids.to(model.device)
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=7, do_sample=False, **options)
    return str(tokenizer.decode(made[0, ids.shape[1] :]))


def measure(options: argparse.Namespace) -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompts = list(make_prompts(tokenizer, options.texts, options.prompts, options.tokens, options.seed))
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device)
    attention = register() if options.density is None else register(options.density)
    for implementation in options.implementations:
        model.set_attn_implementation(implementation)
        found = 0
        for prompt in prompts:
            said = answer(model, tokenizer, prompt.ids)
            found += prompt.key in said
            terminal.progress(f"{implementation}, {prompt.description}: {prompt.key} -> {said!r}")
        kept = fmean([call.density for call in attention.take_calls()] or [1])
        print(f"{implementation}: {found} of {len(prompts)} found, {kept:.0%} of the blocks kept", flush=True)
    return 0


if __name__ == "__main__":
    parser = terminal.Parser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="text files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--tokens", type=int, nargs=2, default=[4200, 8000], metavar=("LEAST", "MOST"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--density", type=terminal.density_option, help="default: that of register")
    parser.add_argument("--implementations", nargs="+", default=["blocksieve", "sdpa"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    raise SystemExit(terminal.execute(parser, measure, None))
