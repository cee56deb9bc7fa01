"""What `apply` does for the original repositories, as far as that can be tested with no checkout of them."""

from types import ModuleType

import pytest
import torch

import blocksieve as bs
from blocksieve.integrations.controller import Controller
from blocksieve.integrations.original import hunyuan, wan
from blocksieve.integrations.original.layers import Video
from blocksieve.integrations.original.redirection import redirect, replace_within
from blocksieve.integrations.settings import Settings
from formulas.attention import assert_accurate
from support.checkout import run_python
from support.uploads import OnlyCudaCopiesWithoutWaiting


def controller(**settings):
    return Controller(Settings.checked(**settings))


def unusable(**names):
    """A host's function that could not import flash-attn, as the names in its file say."""
    exec("def flash_attention(*args, **kwargs): raise AssertionError", names)
    return names["flash_attention"]


WAN_STOCK = unusable(FLASH_ATTN_2_AVAILABLE=False, FLASH_ATTN_3_AVAILABLE=False)
HUNYUAN_STOCK = unusable(flash_attn_varlen_func=None)


def tensors(device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return torch.randn(3, 2, 650, 2, 32, device=device, dtype=dtype)


def assert_is_attention(out, q, k, v, **options):
    assert_accurate(*(x.transpose(1, 2) for x in (out, q, k, v)), **options)


def video_in_progress(sizes, **settings):
    """As after the start of a forward pass on latents of these sizes."""
    model, control = torch.nn.Module(), controller(dense_steps=0, **settings)
    model.patch_size, model.forward = (1, 2, 2), lambda x, t: None
    video = Video(control, model, control.begin_forward)
    model([torch.empty(4, *size) for size in sizes], t=torch.tensor([500]))
    return video


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({}, {}),
        ({"k_lens": torch.tensor([650, 77])}, {"key_lengths": [650, 77]}),
        ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
        ({"q_scale": 2, "version": 2}, {"scale": 2 * 32**-0.5}),
        ({"window_size": (9, -1)}, {"window": (9, None)}),
    ],
)
def test_wans_other_attention_needs_no_flash_attn(device, given, meaning):
    q, k, v = tensors(device)
    assert_is_attention(wan._other_attention(WAN_STOCK, q, k, v, **given), q, k, v, **meaning)


@pytest.mark.parametrize("layer", [0, 1], ids=["dense", "sparse"])
def test_wans_self_attention_on_videos_of_two_sizes(device, layer):
    video = video_in_progress([(2, 32, 40), (3, 10, 14)], density=1)
    q, k, v = tensors(device)
    out = wan._self_attention(video, layer, WAN_STOCK, q=q.float(), k=k.float(), v=v, k_lens=torch.tensor([640, 105]))
    assert out.dtype == torch.float32
    assert_is_attention(out.to(v.dtype), q, k, v, key_lengths=[640, 105])
    assert {call.dense_reason for call in video.controller.report().calls} == {None if layer else "first layer"}


def test_no_copy_of_the_lengths_outlives_its_source(device):
    video, (q, k, v) = video_in_progress([(2, 32, 40)] * 2), tensors(device)
    with OnlyCudaCopiesWithoutWaiting():
        wan._self_attention(video, 1, WAN_STOCK, q=q, k=k, v=v, k_lens=torch.tensor([640, 640]))
    assert video.controller.report().calls[0].dense_reason is None


def test_a_causal_self_attention_stays_causal_and_is_reported():
    video = video_in_progress([(2, 32, 40)] * 2)
    q, k, v = tensors("cpu")
    assert_is_attention(wan._self_attention(video, 1, WAN_STOCK, q, k, v, causal=True), q, k, v, causal=True)
    assert video.controller.report().calls[0].dense_reason == "not plain attention"


def test_an_argument_of_a_fork_is_refused():
    with pytest.raises(TypeError, match=r"ones supported.*block_mask"):
        wan._self_attention(video_in_progress([(2, 32, 40)] * 2), 1, WAN_STOCK, *tensors("cpu"), block_mask=object())


@pytest.mark.parametrize("layer", [0, 1], ids=["dense", "sparse"])
def test_hunyuans_attention_hides_the_prompts_padding(device, layer):
    video = video_in_progress([(2, 32, 40)] * 2, density=1)
    q, k, v = tensors(device)
    text_mask = torch.arange(10, device=device) < torch.tensor([[3], [10]], device=device)
    boundaries = hunyuan._boundaries(None, text_mask, 640)
    assert boundaries.tolist() == [0, 643, 650, 1300, 1300]
    out = hunyuan._joint_attention(video, layer, HUNYUAN_STOCK, q, k, v, cu_seqlens_kv=boundaries, batch_size=2)
    assert_is_attention(out.unflatten(2, (2, 32)), q, k, v, key_lengths=[643, 650])


class Caller(torch.nn.Module):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def forward(self):
        return self.file.attend()


def test_a_function_is_replaced_only_within_its_module_and_until_the_last_remove():
    file = ModuleType("file")
    stock = file.attend = lambda: "stock"
    callers, controllers = [Caller(file) for _ in range(3)], [controller(), controller()]
    for caller, control, name in zip(callers, controllers, ("first", "second")):
        redirect(control, [file], "attend")
        replace_within(control, caller, {"attend": lambda stock, name=name: f"{name} {stock()}"})
    assert [caller() for caller in callers] == ["first stock", "second stock", "stock"]
    controllers[0].remove()
    assert [caller() for caller in callers] == ["stock", "second stock", "stock"]
    controllers[1].remove()
    assert file.attend is stock
    assert not any("forward" in vars(caller) for caller in callers)


def test_remove_keeps_a_wrapper_that_came_later():
    file, control = ModuleType("file"), controller()
    file.attend = lambda: "stock"
    caller = Caller(file)
    redirect(control, [file], "attend")
    replace_within(control, caller, {"attend": lambda stock: "replaced"})
    inner = caller.forward
    caller.forward = lambda: f"offloaded {inner()}"
    assert caller() == "offloaded replaced"
    control.remove()
    assert caller() == "offloaded stock"


def test_a_namesake_from_elsewhere_is_refused():
    with pytest.raises(TypeError, match=r"WanModel.*original repository"):
        bs.apply(type("WanModel", (torch.nn.Module,), {})())


def test_recognising_imports_no_torch():
    program = "import sys, blocksieve.integrations.original as o; print(o.recognises(sys), 'torch' in sys.modules)"
    assert run_python("-c", program) == "False False\n"
