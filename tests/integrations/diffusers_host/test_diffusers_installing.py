"""What apply and remove change in diffusers' transformers, and which targets are refused."""

import copy
import gc
import sys
import weakref

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import blocksieve as bs
from integrations.diffusers_host import models as hosts
from integrations.diffusers_host.models import ALL_SPARSE, LAYERS, expected_places, forward, places
from support.checkout import run_python


def state(model):
    """Each module's attributes, hooks and processor."""
    return [
        (set(vars(module)), dict(module._forward_pre_hooks), getattr(module, "processor", None))
        for module in model.modules()
    ]


@pytest.mark.parametrize("build", hosts.MODELS.values())
def test_nothing_else_changes_and_remove_leaves_no_trace(build):
    model = build()

    def shared():
        registry = attention_dispatch._AttentionBackendRegistry
        names = dict(vars(sys.modules[type(model).__module__]))
        return dict(registry._backends), registry._active_backend, names, state(other)

    other, before, stock = copy.deepcopy(model), state(model), forward(model)
    outside = shared()
    handle = bs.apply(model, **ALL_SPARSE)
    assert not torch.equal(forward(model), stock)
    assert torch.equal(forward(other), stock)
    assert shared() == outside
    handle.remove()
    handle.remove()
    assert state(model) == before
    assert len(handle.report().calls) == LAYERS


@pytest.mark.parametrize("removed", [True, False])
def test_the_model_can_be_freed(removed):
    model = hosts.wan()
    handle = bs.apply(model, **ALL_SPARSE)
    forward(model)
    weights = weakref.ref(model.blocks[0].attn1.to_q.weight)
    if removed:
        handle.remove()
    else:
        del handle
    del model
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("build", hosts.MODELS.values())
def test_a_second_apply_replaces_the_first_unless_it_fails(build):
    model = build()
    before = state(model)
    first = bs.apply(model, dense_layers=LAYERS)
    second = bs.apply(model, **ALL_SPARSE)
    first.remove()
    with pytest.raises(ValueError, match=r"dense_steps is the share 0\.5, but a model on its own"):
        bs.apply(model, dense_steps=0.5)
    forward(model)
    assert (first.report().calls, places(second.report())) == ((), expected_places(1, 1, 0, 0))
    second.remove()
    assert state(model) == before


class Custom(WanAttnProcessor):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


def test_an_apply_that_fails_at_the_last_layer_changes_nothing():
    pipe = hosts.wan22_text().pipe
    pipe.transformer_2.blocks[-1].attn1.set_processor(Custom())
    before = state(pipe.transformer), state(pipe.transformer_2)
    with pytest.raises(TypeError, match="layer 2's self-attention processor is Custom, expected diffusers' own Wan"):
        bs.apply(pipe)
    assert (state(pipe.transformer), state(pipe.transformer_2)) == before

    handle = bs.apply(pipe.transformer, **ALL_SPARSE)
    with pytest.raises(TypeError, match="Custom"):
        bs.apply(pipe)
    forward(pipe.transformer)
    assert places(handle.report()) == expected_places(1, 1, 0, 0)
    handle.remove()
    assert (state(pipe.transformer), state(pipe.transformer_2)) == before


def test_one_expert_cannot_be_taken_from_a_pipelines_apply():
    pipe = hosts.wan22_text().pipe
    bs.apply(pipe)
    with pytest.raises(ValueError, match="together with another, which would be left dense"):
        bs.apply(pipe.transformer_2)


def test_unsupported_targets_and_versions(monkeypatch):
    pipe = hosts.wan21_text().pipe
    with pytest.raises(TypeError, match=r"the model is AutoencoderKLWan, expected a WanTransformer3DModel \(Wan2"):
        bs.apply(pipe.vae)
    with pytest.raises(TypeError, match="this DDPMPipeline has no transformer, expected a WanTransformer3DModel"):
        bs.apply(diffusers.DDPMPipeline(pipe.vae, pipe.scheduler))
    for target in None, "Wan-AI/Wan2.1", diffusers.WanPipeline, torch.nn.Linear(1, 1):
        with pytest.raises(TypeError, match=r"expected a pipeline or a transformer of Wan2\.1, Wan2\.2 or Hunyuan"):
            bs.apply(target)
    with torch.device("meta"):
        pipe.transformer_2 = diffusers.WanVACETransformer3DModel(num_layers=1, vace_layers=[0])
    with pytest.raises(TypeError, match="the pipeline's transformer_2 is WanVACETransformer3DModel, expected"):
        bs.apply(pipe)
    monkeypatch.setattr(diffusers, "__version__", "0.35.2")
    with pytest.raises(ValueError, match=r"diffusers is version 0\.35\.2, expected 0\.36\.0 or later"):
        bs.apply(pipe.transformer)


def test_a_processor_set_afterwards_is_noticed_and_outlasts_remove():
    model, processor = hosts.wan(), WanAttnProcessor()
    handle = bs.apply(model)
    model.blocks[1].attn1.set_processor(processor)
    with pytest.raises(RuntimeError, match=r"layer 1's attention processor was replaced after blocksieve\.apply"):
        forward(model)
    handle.remove()
    assert model.blocks[1].attn1.processor is processor


@pytest.mark.parametrize("build", hosts.MODELS.values())
def test_processors_saved_while_applied_are_stock_after_remove(build):
    model = build()
    stock = forward(model)
    with bs.apply(model, **ALL_SPARSE) as first:
        saved = model.attn_processors
    model.set_attn_processor(saved)
    assert torch.equal(forward(model), stock)
    second = bs.apply(model, **ALL_SPARSE)
    forward(model)
    assert (first.report().calls, places(second.report())) == ((), expected_places(1, 1, 0, 0))


@torch.no_grad()
def test_a_call_past_the_hook_is_never_given_another_calls_step():
    model = hosts.wan()
    inputs = hosts.model_inputs(model)
    handle = bs.apply(model, **ALL_SPARSE)
    with pytest.raises(RuntimeError, match=r"call model\(\.\.\.\), not its forward"):
        model.forward(**inputs)
    model(**inputs)
    with pytest.raises(RuntimeError, match=r"call model\(\.\.\.\), not its forward"):
        model.forward(**inputs)
    assert len(handle.report().calls) == LAYERS
    assert forward(model).isfinite().all()


def test_saving_works_and_copying_is_refused(tmp_path):
    model = hosts.wan()
    stock = forward(model)
    with bs.apply(model, **ALL_SPARSE):
        model.save_pretrained(tmp_path)
        with pytest.raises(TypeError, match=r"cannot be copied or pickled while blocksieve is applied"):
            copy.deepcopy(model)
    assert torch.equal(forward(type(model).from_pretrained(tmp_path)), stock)
    assert torch.equal(forward(copy.deepcopy(model)), stock)


def test_refusing_a_target_imports_no_host():
    program = """
import sys
import blocksieve as bs

try:
    bs.apply(sys)
except TypeError:
    print({"torch", "diffusers"} & set(sys.modules))
"""
    assert run_python("-c", program) == "set()\n"
