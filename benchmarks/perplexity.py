"""What sparse prefill costs a language model: its perplexity on the last quarter of a text, at several densities."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import fmean

import torch
import transformers

from blocksieve.cli.common import terminal
from blocksieve.integrations.transformers import register


@torch.no_grad()
def measure(options: argparse.Namespace) -> int:
    text = options.text.read_text(encoding="utf-8-sig")
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids
    if not 512 <= options.tokens <= ids.shape[1]:
        raise ValueError(f"--tokens is {options.tokens}, expected 512 to the text's {ids.shape[1]}")
    ids, scored = ids[:, : options.tokens].to(options.device), options.tokens // 4
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device)

    def perplexity() -> float:
        logits = model(ids, logits_to_keep=scored + 1, use_cache=False).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits.float(), ids[0, -scored:]).exp().item()

    print(f"stock: perplexity {perplexity():.2f}", flush=True)
    for density in options.densities:
        attention = register(density, min_tokens=0)
        model.set_attn_implementation("blocksieve")
        result, kept = perplexity(), fmean(call.density for call in attention.take_calls())
        print(f"density {density}: perplexity {result:.2f}, {kept:.0%} of the pairs kept", flush=True)
    return 0


if __name__ == "__main__":
    parser = terminal.Parser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--densities", type=terminal.density_option, nargs="+", default=[0.3, 0.15])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    raise SystemExit(terminal.execute(parser, measure, None))
