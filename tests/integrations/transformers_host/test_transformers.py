"""attn_implementation="blocksieve" in small models with random weights, against transformers' own attention."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("transformers", minversion="5.4")
from blocksieve.integrations.transformers import register

TOKENS, WINDOW = 330, 150
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = dict(SIZES, num_key_value_heads=2, head_dim=16)
MIXED = dict(GROUPED, sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS = {
    "llama": GROUPED,
    "mistral": dict(GROUPED, sliding_window=WINDOW),
    "gemma3_text": MIXED,
    "gpt2": dict(SIZES, scale_attn_by_inverse_layer_idx=True),
    "deepseek_v3": dict(SIZES, **LATENT, num_key_value_heads=4, first_k_dense_replace=2),
}
# The tokens that each row of a batch leaves out.
PADDINGS = {
    "none": [slice(0), slice(0)],
    "left": [slice(0), slice(70), slice(200)],
    "right": [slice(0), slice(290, None), slice(3, None)],
    "alike": [slice(9), slice(9)],
    "empty row": [slice(None), slice(1)],
}

pytestmark = pytest.mark.filterwarnings("error:blocksieve leaves")


def build(kind, device="cpu", auto=transformers.AutoModelForCausalLM, **settings):
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **{**MODELS.get(kind, {}), **tokens, **settings})
    config.initializer_range = 0.15  # At the default, attention is nearly even and a wrong mask hardly shows.
    model = auto.from_config(config, attn_implementation="blocksieve")
    return model.to(device, torch.float32 if device == "cpu" else torch.float16).eval()


def batch(padding, device="cpu", tokens=TOKENS):
    present = torch.ones(len(padding), tokens, dtype=torch.int64)
    for row, absent in zip(present, padding):
        row[absent] = 0
    return {"input_ids": torch.randint(1, 50, present.shape).to(device), "attention_mask": present.to(device)}


@torch.no_grad()
def ours_and_stock(model, run):
    ours = run()
    model.set_attn_implementation("sdpa")
    stock = run()
    model.set_attn_implementation("blocksieve")
    return ours, stock


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=(0.02 if ours.is_cuda else 2e-5) * stock.abs().max().item())


def steps_and_layers(calls):
    return [(call.step, call.layer) for call in calls]


@pytest.fixture(autouse=True)
def attention():
    return register(1, min_tokens=0)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", MODELS)
def test_density_1_is_the_stock_result(attention, device, kind, padding):
    model, inputs = build(kind, device), batch(PADDINGS[padding], device)
    ours, stock = ours_and_stock(model, lambda: model(**inputs).logits)
    present = inputs["attention_mask"].bool()
    assert_close(ours[present], stock[present])
    assert ours.isfinite().all()
    assert [(call.layer, call.density) for call in attention.take_calls()] == [(0, 1), (1, 1)]


@pytest.mark.parametrize("chunk", [None, 140])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text"])
def test_generation(attention, device, kind, cache, chunk):
    model, inputs = build(kind, device), batch(PADDINGS["left"], device)
    # Forcing each token keeps rounding from choosing another one.
    options = {
        "max_new_tokens": 3,
        "prefix_allowed_tokens_fn": lambda row, ids: [len(ids) % 50],
        "disable_compile": True,
    }
    options.update(cache_implementation=cache, prefill_chunk_size=chunk, output_logits=True)
    ours, stock = ours_and_stock(model, lambda: model.generate(**inputs, **options, return_dict_in_generate=True))
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))
    long_passes = 2 if chunk else 1  # The last chunk has 50 tokens.
    assert steps_and_layers(attention.take_calls()) == [(s, layer) for s in range(long_passes) for layer in (0, 1)]


def test_values_wider_than_keys():
    model, inputs = build("deepseek_v3", v_head_dim=40), batch(PADDINGS["none"])
    assert_close(*ours_and_stock(model, lambda: model(**inputs).logits))


def test_padding_between_two_turns(device):
    model, inputs = build("llama", device), batch([slice(150, 190), slice(100, 260)], device)
    ids, present = inputs.values()

    def second_turn():
        cache = transformers.DynamicCache()  # It goes by position, since releases name it differently.
        model(ids[:, :170], present[:, :170], None, cache)
        logits = model(ids[:, 170:], present, None, cache).logits
        return logits[present[:, 170:].bool()]

    assert_close(*ours_and_stock(model, second_turn))


@pytest.mark.parametrize("lengths", [(200, 1, 129), (5, 20)])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences(device, kind, lengths):
    model, ids = build(kind, device), torch.randint(1, 50, (1, sum(lengths)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    starts = torch.tensor([0, *lengths]).cumsum(0)
    with torch.no_grad():
        packed = model(ids, position_ids=positions, cu_seq_lens_q=starts, use_cache=False).logits
        with pytest.raises(ValueError, match="does not read cu_seq_lens_q"):
            model(ids, cu_seq_lens_q=starts)
        model.set_attn_implementation("sdpa")
        assert_close(packed, torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1))


@pytest.fixture
def compiler():
    """Dynamo remembers where it broke a graph."""
    if torch.__version__ < "2.7":
        pytest.skip("torch 2.6 cannot trace transformers' own decorators")
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("tokens", [20, TOKENS])
def test_a_compiled_call_does_not_drop_its_sequences(attention, compiler, tokens):
    model, ids = torch.compile(build("llama"), backend="eager"), torch.randint(1, 50, (1, tokens))
    with pytest.raises(ValueError, match="does not read cu_seq_lens_q"):
        model(ids, cu_seq_lens_q=torch.tensor([0, tokens // 2, tokens]), use_cache=False)


def test_gradients(device):
    model, inputs = build("gemma3_text", device), batch(PADDINGS["right"], device)

    @torch.enable_grad()
    def gradients():
        loss = model(**inputs).logits[inputs["attention_mask"].bool()].float().square().mean()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])

    assert_close(*ours_and_stock(model, gradients))


def test_dropout_applies_in_training():
    model, inputs = build("llama", attention_dropout=0.5), batch(PADDINGS["none"])
    assert not torch.allclose(model(**inputs).logits, model.train()(**inputs).logits, atol=0.1)


@torch.no_grad()
def test_a_sparse_row_depends_on_neither_its_padding_nor_its_neighbours(device):
    attention = register(0.1, min_tokens=900, dense_queries=0)
    model, inputs = build("gemma3_text", device), batch([slice(37), slice(400)], device, 1200)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    ours, stock = ours_and_stock(model, lambda: model(**inputs, position_ids=positions).logits)
    windowed, full = attention.take_calls()
    assert (windowed.dense_reason, full.dense_reason) == ("sliding window", None)
    assert 0.5 < full.density < 0.8  # The blocks that are always kept are most of so short a prompt.
    assert_close(ours[0, 37:], model(inputs["input_ids"][:1, 37:]).logits[0])
    assert_close(ours[1, 400:], stock[1, 400:])  # It is shorter than min_tokens.
    assert not torch.allclose(ours[0, 37:], stock[0, 37:], atol=0.05)


@pytest.mark.parametrize("chunk", [1500, 900, 1400], ids=["whole", "in chunks", "a short last chunk"])
@pytest.mark.parametrize("padding", [slice(0), slice(170), slice(1330, None)], ids=["none", "left", "right"])
def test_the_last_queries_of_a_prompt_are_exact(device, padding, chunk):
    """With one layer, a token's logits depend on its own row of attention alone."""
    register(0.05, min_tokens=0, local=0)
    model, inputs = build("llama", device, num_hidden_layers=1), batch([slice(0), padding], device, 1500)
    ids, present = inputs.values()

    def prefill():
        cache = transformers.DynamicCache()
        ends = [*range(chunk, 1500, chunk), 1500]
        parts = [model(ids[:, first:end], present[:, :end], None, cache).logits for first, end in zip([0, *ends], ends)]
        return torch.cat(parts, 1)[1, present[1].bool()]

    ours, stock = ours_and_stock(model, prefill)
    assert_close(ours[-256:], stock[-256:])
    assert not torch.allclose(ours, stock, atol=0.05)


@torch.no_grad()
def test_each_name_keeps_its_settings_and_short_prompts_get_the_stock_bits():
    model, inputs = build("llama"), batch([slice(0), slice(5)], tokens=1024)
    default, sparse = register(), register(0.1, min_tokens=1024, name="blocksieve_sparse")
    assert torch.equal(*ours_and_stock(model, lambda: model(**inputs).logits))
    model.set_attn_implementation("blocksieve_sparse")
    model(**inputs)
    assert (len(default.take_calls()), len(sparse.take_calls()), len(sparse.take_calls())) == (0, 2, 0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_no_mask_of_tokens_by_tokens_is_built(cache):
    register(0.2, min_tokens=0)
    model, inputs = build("gemma3_text"), batch([slice(0), slice(100)], tokens=1000)

    def largest():
        with LargestTensor() as seen:
            model.generate(**inputs, max_new_tokens=2, cache_implementation=cache)
        return seen.elements

    ours, stock = ours_and_stock(model, largest)
    assert ours < 1000 * 1000 / 4 < stock


@pytest.mark.parametrize(
    ("kind", "settings", "mask", "reason"),
    [
        ("llama", {}, torch.rand(2, 1, TOKENS, TOKENS).log(), "custom mask"),
        ("llama", {}, torch.rand(2, 1, TOKENS, TOKENS) < 0.5, "custom mask"),
        ("mistral", {}, batch([slice(0), slice(100, 120)])["attention_mask"], "padding between tokens"),
        ("llama4_text", dict(GROUPED, attention_chunk_size=100, moe_layers=[]), None, "not causal, with or without"),
        ("bert", SIZES, batch(PADDINGS["right"][:2])["attention_mask"], "not causal"),
        ("bert", SIZES, None, "not causal"),
    ],
)
def test_other_masks_are_honoured_densely_with_a_warning(attention, kind, settings, mask, reason):
    model, ids = build(kind, auto=transformers.AutoModel, **settings), torch.randint(1, 50, (2, TOKENS))
    with pytest.warns(UserWarning, match=f"leaves .*Attention dense: .*{reason}"):
        ours, stock = ours_and_stock(model, lambda: model(ids, attention_mask=mask).last_hidden_state)
    assert torch.equal(ours, stock)
    assert [reason in call.dense_reason for call in attention.take_calls()] == [True, True]


@pytest.mark.parametrize("tokens", [4, TOKENS])
@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        ("gemma2", GROUPED, {}, "a cap on the scores"),
        ("gpt_oss", dict(MIXED, num_local_experts=2, num_experts_per_tok=1), {}, "attention sinks"),
        ("llama", {}, {"output_attentions": True}, "attention weights"),
        ("bloom", SIZES, {}, "reads the attention mask itself"),
        ("mpt", SIZES, {}, "reads the attention mask itself"),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, settings, options, cause, tokens):
    with pytest.raises((ValueError, AttributeError), match=cause):
        build(kind, **settings)(torch.ones(1, tokens, dtype=torch.int64), **options)


@torch.no_grad()
def test_decoding_compiles_to_one_graph_and_prefill_still_runs(attention, compiler):
    model, inputs, graphs = build("llama"), batch(PADDINGS["left"]), []
    options = {"max_new_tokens": 4, "cache_implementation": "static"}
    expected, forward = model.generate(**inputs, **options), model.forward
    decode = torch.compile(forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    prefill = torch.compile(forward, backend="eager")
    assert_close(prefill(**inputs).logits, forward(**inputs).logits)

    def by_length(input_ids, attention_mask, position_ids, **more):
        chosen = decode if input_ids.shape[1] == 1 else forward
        return chosen(input_ids, attention_mask=attention_mask, position_ids=position_ids, **more)

    model.forward = by_length
    assert torch.equal(model.generate(**inputs, **options), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"density": 0}, "density is 0.0"),
        ({"density": "0.2"}, "density is '0.2'"),
        ({"min_tokens": -1}, "min_tokens is -1"),
        ({"dense_queries": -1}, "dense_queries is -1"),
        ({"name": "sdpa"}, "name is 'sdpa'"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        register(**options)
