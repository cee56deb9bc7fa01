"""Each 8-bit kernel against float64."""

import math

import pytest
import torch

import blocksieve as bs
from formulas import attention as reference
from formulas.eight_bit import (  # noqa: F401
    OF_ALL_ROWS,
    ON_NORMAL_INPUT,
    assert_near,
    check_attention,
    no_falling_back,
    offset_keys,
    on_each_kernel,
)
from formulas.video import relative_error
from support.guards import Guards
from support.layouts import LAYOUTS
from support.problems import (
    add_to_scores,
    assert_same,
    attend,
    blocks_with_counts,
    each_tile_height,
    hide_packed_past,
    hide_past,
    random_blocks,
    random_packed,
    random_packed_blocks,
    random_qkv,
)

pytestmark = [on_each_kernel, pytest.mark.usefixtures("no_falling_back")]
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def attend_in_8_bits(*arguments, **options):
    return attend(*arguments, **options, precision="8bit")


def exactly(q, k, v, **options):
    return torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)


def error_of(backend, q, k, v):
    return relative_error(attend_in_8_bits(backend, q, k, v)[0], exactly(q, k, v))


@each_dtype
@pytest.mark.parametrize("keys", [64, 1000, 75_600, 131_072])
def test_the_error_on_normal_input_does_not_grow_with_the_keys(backend, dtype, keys):
    inputs = random_qkv(backend.device, dtype, heads=1, queries=128, keys=keys, dim=128)
    assert error_of(backend, *inputs) <= ON_NORMAL_INPUT[backend.name]


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("factor", [50, 1 / 50, 2000], ids=["50", "1/50", "2000"])
def test_a_channel_that_is_large_on_one_side_and_small_on_the_other(backend, factor, dim):
    q, k, v = random_qkv(backend.device, heads=4, kv_heads=2, queries=128, keys=2048, dim=dim)
    k[:, 0, :, 3] *= factor
    q[:, :2, :, 3] /= factor
    k[:, 1, :, dim - 9] /= factor
    q[:, 2:, :, dim - 9] *= factor
    check_attention(backend, q, k, v)
    assert error_of(backend, q, *(x.repeat_interleave(2, 1) for x in (k, v))) <= ON_NORMAL_INPUT[backend.name]


def test_a_few_channels_that_hold_the_signal(backend):
    """No balance helps where a channel is large on both sides. Without the rotation the error is 0.036."""
    q, k, v = random_qkv(backend.device, queries=256, keys=4096, dim=128)
    q[..., 3] *= 4
    k[..., 3] *= 4
    assert error_of(backend, q, k, v) <= ON_NORMAL_INPUT[backend.name]


@each_dtype
@pytest.mark.parametrize("keys", [100, 4096])
@pytest.mark.parametrize("channels", [slice(5, 6), slice(None)], ids=["one channel", "all channels"])
def test_a_huge_value_that_has_no_weight(backend, dtype, keys, channels):
    q, k, v = random_qkv(backend.device, dtype, queries=128, keys=keys, dim=128)
    add_to_scores(q, k, -10.0 * (torch.arange(keys) == 0), 4.0)
    v[:, :, 0, channels] = 30_000
    assert error_of(backend, q, k, v) <= ON_NORMAL_INPUT[backend.name]


@pytest.mark.parametrize("huge", [30_000, math.inf, math.nan])
def test_a_hidden_key_leaves_its_neighbours_sound(backend, huge):
    q, k, v = random_qkv(backend.device, heads=2, queries=128, dim=128)
    exact = exactly(q, k, v, is_causal=True)
    k[:, 0, 124] = v[:, 1, 124] = huge
    out, _ = attend_in_8_bits(backend, q, k, v, causal=True)
    assert relative_error(out[:, :, 64:124], exact[:, :, 64:124]) <= ON_NORMAL_INPUT[backend.name]


@pytest.mark.parametrize(("keys", "score"), [(256, 8), (4096, 8), (4096, 11), (32_768, 12)])
def test_a_sink_whose_value_is_zero(backend, keys, score):
    """It takes 30 to 90% of the weight, so the output is what the small weights make."""
    q, k, v = random_qkv(backend.device, queries=128, keys=keys, dim=128)
    k[:, :, 0] = v[:, :, 0] = 0
    add_to_scores(q, k, score / 4 * (torch.arange(keys) == 0), 4.0)
    assert error_of(backend, q, k, v) <= OF_ALL_ROWS


@each_tile_height
@pytest.mark.parametrize("octaves", [30, 95, 102, 107, 126, 135, 260, 520])
def test_scores_as_large_as_the_norms_allow(backend, block, octaves):
    """Up to about 104 octaves Hopper takes a power with no maximum, and an exponent that overflows would wrap round."""
    q, k, v = random_qkv(backend.device, batch=1, heads=1, queries=256, keys=768, dim=128)
    signs = torch.cat([torch.randperm(256) % 2 * 2 - 1, torch.ones(256), -torch.ones(256)]).to(k)[:, None]
    direction = torch.nn.functional.normalize(q[0, 0, 0].float(), dim=0)
    q[:], k[:], v[:] = direction * 8, signs * direction * 8, v + 4 * signs
    blocks = torch.ones(1, 1, 256 // block[0], 768 // block[1], dtype=torch.bool, device=q.device)
    blocks[:, :, 128 // block[0] :, : 512 // block[1]] = False
    out, _ = attend_in_8_bits(backend, q, k, v, blocks, block, scale=octaves * math.log(2) / 64)
    assert relative_error(out[0, 0, :128], v[0, 0, signs[:, 0] > 0].double().mean(0).expand(128, -1)) <= 0.01
    assert relative_error(out[0, 0, 128:], v[0, 0, 512:].double().mean(0).expand(128, -1)) <= 0.01


@each_tile_height
def test_tokens_of_very_different_sizes(backend, block):
    q, k, v = random_qkv(backend.device, queries=300, keys=900, dim=128)
    k *= (4 ** -(2 * torch.rand(900, 1))).to(k)
    v *= (4 ** (2 * torch.randn(900, 1))).to(v)
    check_attention(backend, q, k, v, random_blocks(q, k, block, 0.7), block, causal=True)


@each_dtype
@pytest.mark.parametrize("wrong", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_shows_in_the_rows_that_meet_it(backend, dtype, wrong):
    q, k, v = random_qkv(backend.device, dtype, heads=3, queries=300, dim=72)
    exact = exactly(q, k, v, is_causal=True)
    q[:, 0, 150, 7] = k[:, 1, 70, 70] = v[:, 2, 0, 33] = wrong
    meets = torch.zeros(1, 3, 300, dtype=torch.bool, device=q.device)
    meets[:, 0, 150] = meets[:, 1, 70:] = meets[:, 2] = True
    out, _ = attend_in_8_bits(backend, q, k, v, causal=True)
    assert torch.equal(out.isnan().any(3), meets)
    assert relative_error(out[~meets], exact[~meets]) <= ON_NORMAL_INPUT[backend.name]


@each_dtype
@pytest.mark.parametrize("dim", [64, 128])
def test_the_error_is_a_few_percent_with_an_offset_in_the_keys(backend, dtype, dim):
    q, k, v = random_qkv(backend.device, dtype, queries=256, keys=1024, dim=dim)
    offset_keys(k)
    out, _ = check_attention(backend, q, k, v)
    exact = exactly(q, k, v)
    assert 0.005 < relative_error(out, exact) <= 0.06  # 16 bits err by 0.003 at most


@pytest.mark.parametrize(
    ("block", "dim"), [((128, 128), 64), ((128, 64), 128), ((64, 64), 128), ((64, 192), 64)], ids=str
)
def test_masks_with_empty_odd_and_even_rows(backend, block, dim):
    q, k, v = random_qkv(backend.device, backend.dtype(dim // 64), batch=2, queries=400, keys=900, dim=dim)
    offset_keys(k)
    check_attention(backend, q, k, v, blocks_with_counts(q, k, block, [0, 1, 2, 3, 4, 7]), block)


@each_tile_height
def test_more_tiles_than_multiprocessors_give_the_same_bits_each_time(backend, block):
    q, k, v = random_qkv(backend.device, heads=6, kv_heads=2, queries=6200, keys=700, dim=128)
    blocks = blocks_with_counts(q, k, block, [0, 1, 2, 5, 11])
    results = check_attention(backend, q, k, v, blocks, block, rows=torch.arange(0, 6200, 13, device=q.device))
    assert_same(attend_in_8_bits(backend, q, k, v, blocks, block), results)
    without_lse = backend.attention(q, k, v, bs.BlockMask.from_dense(blocks, block), precision="8bit")
    assert_same(without_lse, results[0])


@pytest.mark.parametrize("dim", [1, 20, 40, 72, 127])
def test_head_sizes(backend, dim):
    check_attention(backend, *random_qkv(backend.device, backend.dtype(dim // 8), dim=dim))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 333), (65, 63), (129, 129), (70, 0), (0, 70)])
def test_ragged_sizes(backend, queries, keys):
    check_attention(backend, *random_qkv(backend.device, heads=6, queries=queries, keys=keys))


@pytest.mark.parametrize("shared", [(slice(None),), (slice(1), slice(1))], ids=["own masks", "one mask"])
def test_grouped_heads_and_sequences_have_statistics_of_their_own(backend, shared):
    q, k, v = random_qkv(backend.device, torch.float16, batch=2, heads=6, kv_heads=2, keys=600)
    k += 10 * torch.randn(2, 2, 1, 64).to(k)
    v += 3 * torch.randn(2, 2, 1, 64).to(v)
    v *= torch.tensor([[1, 100], [0.01, 10]]).to(v)[..., None, None]
    check_attention(backend, q, k, v, random_blocks(q, k, (128, 64), 0.3)[shared], (128, 64))


def test_layouts_change_nothing(backend):
    inputs = random_qkv(backend.device, batch=2, queries=130, keys=200)
    expected = check_attention(backend, *inputs)
    for name in "tokens-before-heads", "every-third-token", "padded-rows":
        assert_same(attend_in_8_bits(backend, *map(LAYOUTS[name], inputs)), expected)
    for name in "tokens-last", "unaligned":
        check_attention(backend, *map(LAYOUTS[name], inputs))


@pytest.mark.parametrize(
    "rules",
    [
        {"causal": True},
        {"window": (70, 9)},
        {"causal": True, "streaming": bs.Streaming([5, 0], [100, 3])},
        {"causal": True, "streaming": bs.Streaming(1, 2, (64, 64))},
        {"causal": True, "key_lengths": [200], "align_to_lengths": True},
    ],
    ids=["causal", "window", "streaming", "streaming in blocks", "aligned"],
)
def test_rules(backend, rules):
    q, k, v = random_qkv(backend.device, backend.dtype(len(rules)), queries=330, keys=470, dim=128)
    offset_keys(k)
    check_attention(backend, q, k, v, **rules)


@pytest.mark.parametrize("scale", [-0.125, 0.0])
def test_scales(backend, scale):
    q, k, v = random_qkv(backend.device, torch.float16)
    offset_keys(k)
    check_attention(backend, q, k, v, scale=scale, causal=True)


def test_keys_past_a_length_have_no_influence(backend):
    q, k, v = random_qkv(backend.device, batch=5, kv_heads=1, queries=130, keys=300, dim=128)
    lengths = [300, 0, 1, 128, 199]
    expected = attend_in_8_bits(backend, q, k, v, key_lengths=lengths)
    assert_same(check_attention(backend, q, k, v, key_lengths=hide_past(lengths, k, v)), expected)


@each_tile_height
def test_packed_sequences_have_no_influence_on_each_other(backend, block):
    sides = [130, 0, 70, 5, 200], [70, 9, 0, 131, 260]
    q, k, v, packing = random_packed(backend.device, torch.float16, *sides, margins=(3, 7), kv_heads=1)
    offset_keys(k)
    mask = random_packed_blocks(q, packing, block, 0.7), block
    rules = {"packing": packing, "key_lengths": hide_packed_past([70, 9, 0, 100, 259], packing, k, v)}
    expected = check_attention(backend, q, k, v, *mask, **rules, causal=block[0] == 64)
    k[:, :, 82:213] = v[:, :, 82:213] = math.nan  # the fourth sequence's
    results = attend_in_8_bits(backend, q, k, v, *mask, **rules, causal=block[0] == 64)
    for result, wanted in zip(results, expected):
        result[:, :, 203:208] = wanted[:, :, 203:208]
    assert_same(results, expected)


@each_tile_height
def test_blocks_that_are_off_have_no_influence(backend, block):
    q, k, v = random_qkv(backend.device, heads=4, kv_heads=2, queries=256, keys=512)
    blocks = random_blocks(q, k, block, 0.7)
    blocks[..., 1] = blocks[..., 4] = False
    expected = attend_in_8_bits(backend, q, k, v, blocks, block)
    k[:, :, 64:128] = v[:, :, 64:128] = math.nan
    k[:, :, 256:320] = v[:, :, 256:320] = 1e4
    assert_same(check_attention(backend, q, k, v, blocks, block), expected)

    blocks[:, :, 0, 1] = True
    k[:, :, 70] = v[:, :, 71] = math.inf
    check_attention(backend, q, k, v, blocks, block, rows=torch.arange(block[0], 256, device=q.device))


def test_zeros_and_constants(backend):
    q, k, v = random_qkv(backend.device, batch=6, queries=70, keys=200)
    q[0] = k[1] = v[2] = q[3] = k[3] = v[3] = 0
    k[4], v[5] = 3, -7
    check_attention(backend, q, k, v)


@each_dtype
def test_tiny_and_huge_values(backend, dtype):
    far = 2.0**10 if dtype == torch.float16 else 2.0**60
    q, k, v = random_qkv(backend.device, dtype, queries=70, keys=200)
    check_attention(backend, q / far, k * far, v / far)
    check_attention(backend, q * far, k / far, v * far)
    check_attention(backend, q / far, k / far, v)


@each_dtype
def test_huge_scores_give_a_value_in_range(backend, dtype):
    q, k, v = random_qkv(backend.device, dtype, queries=70, keys=500)
    far = 2.0**12 if dtype == torch.float16 else 2.0**40
    out, lse = attend_in_8_bits(backend, q * far, k * far, v)
    assert reference.largest(out) <= 1.07 * reference.largest(v)
    best_scores = (q.double() @ k.double().mT).amax(3) * far**2 / 8
    torch.testing.assert_close(lse.double(), best_scores, rtol=0.05, atol=0)


def test_scores_that_keep_rising_or_falling(backend):
    q, k, v = random_qkv(backend.device, queries=128, keys=2048)
    add_to_scores(q, k, torch.arange(2048) // 64 * 3.0, torch.tensor([4.0, -4.0]).repeat(64).to(q))
    q[..., 1:] = k[..., 1:] = 0  # Beside such a channel the others would have too few steps.
    out, lse = attend_in_8_bits(backend, q, k, v)
    assert_near(out, q, k, v, torch.ones(1, 2, 128, 2048, dtype=torch.bool, device=q.device), 1 / 8)
    # Scores lie up to about 190 from their mean, and a key is rounded by up to half a step of 127.
    torch.testing.assert_close(lse.double(), (q.double() @ k.double().mT / 8).logsumexp(3), rtol=0, atol=200 / 254)


@pytest.mark.parametrize("below", [6.5, 8])
def test_weights_under_half_a_step_keep_their_sum(backend, below):
    """Each chunk has one key far above the others, which alone have a value of 1."""
    q, k, v = random_qkv(backend.device, torch.float16, queries=128, keys=8192, dim=128)
    is_peak = torch.arange(8192) % 64 == torch.randint(64, (128,)).repeat_interleave(64)
    add_to_scores(q, k, below / 4 * is_peak, 4.0)
    k[:, :, is_peak, 1:] = 0
    v[..., 0] = (~is_peak).to(v)
    found, exact = attend_in_8_bits(backend, q, k, v)[0][..., 0], exactly(q, k, v)[..., 0]
    assert abs(found.double().mean() / exact.mean() - 1) < 0.1


def test_many_keys_with_a_mean_in_the_values(backend):
    q, k, v = random_qkv(backend.device, torch.float16, heads=1, queries=64, keys=100_000, dim=128)
    check_attention(backend, q, k, v + 1)


def test_many_keys_whose_terms_do_not_cancel(backend):
    """A sum that stops growing would lose the second half."""
    q, k, v = random_qkv(backend.device, torch.float16, heads=1, queries=64, keys=100_000)
    v[:, :, :50_000] += 1
    v[:, :, 50_000:] -= 1
    out, _ = attend_in_8_bits(backend, q, k, v)
    exact = exactly(q, k, v)
    assert reference.largest(out - exact) < 0.01


@pytest.mark.parametrize("sink", [0, 99_999], ids=["first", "last"])
def test_many_small_weights_hold_their_own_beside_a_sink(backend, sink):
    q, k, v = random_qkv(backend.device, torch.float16, heads=1, queries=64, keys=100_000)
    q.clamp_(-4, 4)
    k[:, :, sink] = 0
    add_to_scores(q, k, 3.0 * (torch.arange(100_000) == sink), 4.0)  # The sink gets about half of the weight.
    v[:, :, sink] -= 2
    check_attention(backend, q, k, v)


def check_stays_in_bounds(backend, inputs, **wrong):
    with pytest.MonkeyPatch.context() as monkeypatch:
        guards = Guards(monkeypatch)
        results = attend_in_8_bits(backend, *map(guards.around, inputs), **wrong)
    assert guards.touched() == []
    assert not results[0].isnan().any(), "out has taken in a guard region"
    return results


def test_wrong_lengths_are_clamped(backend):
    inputs = random_qkv(backend.device, batch=4, kv_heads=1, queries=130, keys=200)
    wrong = torch.tensor([-1, 201, -(2**63), 2**62 + 5], device=backend.device)
    expected = attend_in_8_bits(backend, *inputs, key_lengths=[0, 200, 0, 200])
    assert_same(check_stays_in_bounds(backend, inputs, key_lengths=wrong), expected)


def test_wrong_starts_stay_in_bounds(backend):
    *inputs, right = random_packed(backend.device, torch.bfloat16, [130, 70, 60, 40], kv_heads=1)
    for starts in [-70, -1, 100, 301, 2**31 - 1], [300, 260, 200, 130, 0], [0, 300, 0, 300, 300]:
        wrong = right.cu_seqlens_q.new_tensor(starts)
        check_stays_in_bounds(backend, inputs, packing=right._replace(cu_seqlens_k=wrong))
        check_stays_in_bounds(backend, inputs, packing=right._replace(cu_seqlens_q=wrong, cu_seqlens_k=wrong))


def test_a_graph_quantises_what_it_finds_at_each_replay(backend):
    inputs, later = random_qkv(backend.device), random_qkv(backend.device)
    offset_keys(later[1])
    expected = attend_in_8_bits(backend, *later, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        results = attend_in_8_bits(backend, *inputs, causal=True)
        graph.capture_end()
    for tensor, values in zip(inputs, later):
        tensor.copy_(values)
    graph.replay()
    assert_same(results, expected)


def test_a_packed_sequence_has_the_bits_that_it_has_alone(backend):
    q, k, v = (torch.randn(4500, 2, 64, dtype=torch.bfloat16, device="cuda") + 1 for _ in range(3))

    def attend_packed(*starts):
        ends = torch.tensor(starts, dtype=torch.int32, device="cuda")
        return bs.varlen_attention(q, k, v, ends, ends, 4100, 4100, precision="8bit", backend=backend.name)[300:4400]

    assert torch.equal(attend_packed(300, 4400), attend_packed(0, 10, 50, 50, 200, 300, 4400, 4450, 4500))


def test_the_largest_scale_gives_finite_results(backend):
    q, k, v = (torch.randn(1, 2, 300, 64, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    assert bs.attention(q, k, v, scale=1e38, precision="8bit", backend=backend.name).isfinite().all()
