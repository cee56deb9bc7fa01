"""A pretrained language model from the hub, reading the project's licence."""

import pytest
import torch
import transformers

from checkout import ROOT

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


@torch.no_grad()
def test_dense_sparse_and_back(model):
    ids = transformers.AutoTokenizer.from_pretrained(NAME)((ROOT / "LICENSE").read_text(), return_tensors="pt")
    ids = ids.input_ids[:, :TOKENS]

    def logits(implementation):
        """Of the prompt's last tokens, and of one more that is decoded from the cache."""
        model.set_attn_implementation(implementation)
        cache = transformers.DynamicCache()  # It goes by position, since releases name it differently.
        prompt = model(ids[:, :-1], None, None, cache, logits_to_keep=SCORED)
        decoded = model(ids[:, -1:], None, None, cache)
        return torch.cat([prompt.logits, decoded.logits], 1)[0]

    stock = logits("sdpa")
    register(1, min_tokens=512)
    torch.testing.assert_close(logits("blocksieve"), stock, rtol=0, atol=2e-3)

    attention = register(0.15, min_tokens=512)
    sparse = logits("blocksieve")
    calls = attention.take_calls()
    assert [(call.step, call.layer, call.dense_reason) for call in calls] == [(0, layer, None) for layer in range(30)]
    assert max(call.density for call in calls) < 0.85
    divergence = torch.nn.functional.kl_div(
        sparse.log_softmax(1), stock.log_softmax(1), reduction="batchmean", log_target=True
    )
    assert 1e-4 < divergence < 0.1

    assert torch.equal(logits("sdpa"), stock)
