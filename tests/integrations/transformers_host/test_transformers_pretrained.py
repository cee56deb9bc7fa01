"""A pretrained language model from the hub, reading the project's licence."""

import pytest
import torch
import transformers

import blocksieve as bs
from formulas.video import relative_error
from support.checkout import ROOT, script

pytest.importorskip("transformers", minversion="5.4")
from blocksieve.integrations.transformers import register

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, SCORED = 896, 128


@pytest.fixture(scope="module")
def model():
    register()
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            NAME, attn_implementation="blocksieve", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"needs {NAME} from the hub: {error}")


@pytest.fixture(scope="module")
def logits(model):
    ids = transformers.AutoTokenizer.from_pretrained(NAME)((ROOT / "LICENSE").read_text(), return_tensors="pt")
    ids = ids.input_ids[:, :TOKENS]

    @torch.no_grad()
    def under(implementation):
        """Of the prompt's last tokens, and of one more that is decoded from the cache."""
        model.set_attn_implementation(implementation)
        cache = transformers.DynamicCache()  # It goes by position, since releases name it differently.
        prompt = model(ids[:, :-1], None, None, cache, logits_to_keep=SCORED)
        decoded = model(ids[:, -1:], None, None, cache)
        return torch.cat([prompt.logits, decoded.logits], 1)[0]

    return under


@pytest.fixture(scope="module")
def stock_pass(logits):
    """Its logits, and q, k and v of each attention call."""
    with script("capture").AttentionTap() as tap:
        return logits("sdpa"), tap.calls


def test_dense_sparse_and_back(logits, stock_pass):
    stock, _ = stock_pass
    register(1, min_tokens=512)
    torch.testing.assert_close(logits("blocksieve"), stock, rtol=0, atol=2e-3)

    attention = register(0.15, min_tokens=512, dense_queries=0)
    sparse = logits("blocksieve")
    calls = attention.take_calls()
    assert [(call.step, call.layer, call.dense_reason) for call in calls] == [(0, layer, None) for layer in range(30)]
    assert max(call.density for call in calls) < 0.85
    divergence = torch.nn.functional.kl_div(
        sparse.log_softmax(1), stock.log_softmax(1), reduction="batchmean", log_target=True
    )
    assert 1e-4 < divergence < 0.1

    assert torch.equal(logits("sdpa"), stock)


def test_the_defaults_find_a_pass_key(model):
    pass_key, tokenizer = script("pass_key"), transformers.AutoTokenizer.from_pretrained(NAME)
    ids = pass_key.make_prompt(tokenizer, 3 * (ROOT / "LICENSE").read_text(), 4200, 0.3, "60417")
    attention = register()
    model.set_attn_implementation("blocksieve")
    assert "60417" in pass_key.answer(model, tokenizer, ids)
    assert max(call.density for call in attention.take_calls()) < 0.55


def test_select_keeps_the_sink_of_a_real_model(stock_pass):
    _, calls = stock_pass
    for q, k, v in calls[6], calls[12]:
        dense = bs.attention(q, k, v, causal=True)
        errors = [
            relative_error(bs.attention(q, k, v, bs.select(q, k, 0.3, causal=True, sink=sink), causal=True), dense)
            for sink in (None, 0)
        ]
        assert errors[0] < 0.25 < errors[1]
