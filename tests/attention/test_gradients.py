"""The backward pass. Where the dtype is beside the point, cases take turns at a back end's dtypes."""

import math

import pytest
import torch

from formulas.attention import assert_accurate_gradients
from support.backend_table import BACKENDS
from support.layouts import LAYOUTS
from support.problems import (
    TUNED_BLOCKS,
    add_to_scores,
    assert_same,
    blocks_with_counts,
    check_gradients,
    checkerboard,
    differentiate,
    each_native_gpu_backend,
    each_of,
    each_tile_height,
    each_tuned_block,
    each_tuned_dim,
    full_and_causal,
    hide_packed_past,
    hide_past,
    mask_shape,
    need_memory,
    random_blocks,
    random_d_results,
    random_packed,
    random_packed_blocks,
    random_qkv,
    random_values,
    three_blocks,
)

both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])


@full_and_causal
@each_tuned_dim
def test_dense(backend, dtype, dim, causal):
    check_gradients(backend, *random_qkv(backend.device, dtype, queries=384, dim=dim), causal=causal)


@each_tuned_dim
@pytest.mark.parametrize("block", [*TUNED_BLOCKS, (64, 128), (192, 320), (256, 192), (1024, 1024)], ids=str)
def test_blocks(backend, block, dim):
    for index, causal in enumerate([False, True]):
        q, k, v = random_qkv(backend.device, backend.dtype(index + dim // 64), queries=450, keys=710, dim=dim)
        blocks = random_blocks(q, k, block)
        blocks[0, 0, 0, 0] = True
        check_gradients(backend, q, k, v, blocks, block, causal=causal)


def test_a_checkerboard_of_small_blocks(backend, dtype):
    check_gradients(backend, *random_qkv(backend.device, dtype, queries=320), checkerboard(5, backend.device), (64, 64))


@pytest.mark.parametrize("dim", [1, 2, 7, 8, 24, 32, 40, 63, 64, 65, 80, 96, 127, 128, 129, 160, 192, 255, 256])
def test_head_sizes(backend, dim):
    for index, (block, causal) in enumerate([((128, 64), True), ((64, 64), False)]):
        q, k, v = random_qkv(backend.device, backend.dtype(index + dim), queries=200, keys=330, dim=dim)
        check_gradients(backend, q, k, v, random_blocks(q, k, block, 0.8), block, causal=causal)


@pytest.mark.parametrize("block", [None, (128, 64), (256, 128)], ids=str)
def test_wide_heads_with_empty_rows_and_keys_of_nan(backend, block):
    sizes = {"batch": 3, "heads": 4, "kv_heads": 2, "queries": 290, "keys": 450, "dim": 256}
    q, k, v = random_qkv(backend.device, backend.dtype(block is None), **sizes)
    mask = () if block is None else (random_blocks(q, k, block, 0.4), block)
    options = {"key_lengths": hide_past([450, 0, 131], k, v), "scale": -0.05, "window": (200, 30)}
    check_gradients(backend, q, k, v, *mask, d_results=random_d_results(q), **options)


@pytest.mark.parametrize("queries", [0, 1, 63, 65, 128, 129, 300])
def test_token_counts(backend, queries):
    for index, keys in enumerate([0, 1, 2, 63, 64, 129, 300], start=queries):
        q, k, v = random_qkv(backend.device, backend.dtype(index), queries=queries, keys=keys, dim=64 << index // 2 % 2)
        check_gradients(backend, q, k, v, d_results=random_d_results(q) if index % 3 == 0 else None)
        check_gradients(backend, q, k, v, random_blocks(q, k, (64, 64), 0.8), (64, 64), causal=True)


@pytest.mark.parametrize(("batch", "heads"), [(0, 2), (2, 0)])
def test_no_sequences_or_no_heads(backend, batch, heads):
    q, k, v = random_qkv(backend.device, batch=batch, heads=heads)
    check_gradients(backend, q, k, v)
    check_gradients(backend, q, k, v, random_blocks(q, k, (128, 128)), d_results=random_d_results(q))


@each_tuned_dim
@pytest.mark.parametrize(("queries", "keys"), [(100, 500), (256, 320), (500, 100), (320, 256), (257, 256)])
def test_causality_is_aligned_bottom_right(backend, queries, keys, dim):
    check_gradients(backend, *random_qkv(backend.device, queries=queries, keys=keys, dim=dim), causal=True)


@pytest.mark.parametrize("block", [None, *TUNED_BLOCKS], ids=str)
@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_a_key_head_gets_the_sum_over_its_group(backend, kv_heads, block):
    sizes = {"batch": 2, "heads": 6, "kv_heads": kv_heads, "queries": 140, "keys": 270, "dim": 64 << kv_heads % 2}
    q, k, v = random_qkv(backend.device, backend.dtype(kv_heads), **sizes)
    check_gradients(backend, q, k, v, *(() if block is None else (random_blocks(q, k, block), block)))


@pytest.mark.parametrize("planes", [(1, 1), (1, 4), (2, 1)], ids=str)
@each_tile_height
def test_a_mask_is_shared_along_its_axes_of_one(backend, planes, block):
    q, k, v = random_qkv(backend.device, batch=2, heads=4, kv_heads=2)
    check_gradients(backend, q, k, v, random_blocks(q, k, block)[: planes[0], : planes[1]], block)


@pytest.mark.parametrize("block", [(128, 64), (64, 64), (64, 128)], ids=str)
@pytest.mark.parametrize("long_axis", [2, 3], ids=["columns", "rows"])
def test_rows_and_columns_of_several_words(backend, long_axis, block):
    """Kept blocks on both sides of each 32-bit word's edge, with whole empty words between them."""
    blocks = torch.zeros(1, 1, 3, 98, dtype=torch.bool)
    for line, kept in enumerate([[31, 32], [97], [0, 63, 64, 96]]):
        blocks[0, 0, line, kept] = True
    blocks = blocks.transpose(3, long_axis).to(backend.device)
    queries, keys = (count * side - 5 for count, side in zip(blocks.shape[2:], block))
    check_gradients(backend, *random_qkv(backend.device, heads=1, queries=queries, keys=keys, dim=32), blocks, block)


@both_modes
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "dim"), [(1, 9000, 70, 128), (2, 5000, 1, 64), (37, 300, 200, 64), (5, 1500, 130, 200)]
)
def test_one_key_head_under_many_queries(backend, heads, queries, keys, dim, deterministic):
    """There are too few key tiles to fill a GPU, so its kernels split each key's sum into parts."""
    sizes = {"heads": heads, "kv_heads": 1, "queries": queries, "keys": keys, "dim": dim}
    q, k, v = random_qkv(backend.device, backend.dtype(heads), **sizes)
    check_gradients(backend, q, k, v, deterministic=deterministic)
    # Some parts have nothing to add.
    blocks = random_blocks(q, k, (64, 64), 0.3)
    blocks[:, 1::3] = blocks[:, :, 10:60] = False
    check_gradients(backend, q, k, v, blocks, (64, 64), deterministic=deterministic)


def uneven_problem(backend, dtype, block, dim):
    """On a GPU, several tiles for each multiprocessor on either side. Some rows, columns and heads are empty."""
    heads = 64 if backend.device == "cuda" else 4
    q, k, v = random_qkv(backend.device, dtype, batch=3, heads=heads, kv_heads=heads // 2, keys=580, dim=dim)
    blocks = blocks_with_counts(q, k, block, [0, 0, 1, 1, 2, 3, 4, 1000])
    blocks &= (torch.rand(3, heads // 2, 1, blocks.shape[3]) < 0.8).repeat_interleave(2, 1).to(q.device)
    blocks[1, 2:5] = False
    return (q, k, v), (blocks, block), {"causal": dim == 64, "key_lengths": hide_past([580, 321, 450], k, v)}


@each_tuned_block
@each_tuned_dim
def test_many_uneven_tiles(backend, block, dim):
    inputs, mask, options = uneven_problem(backend, backend.dtype(dim // 64), block, dim)
    check_gradients(backend, *inputs, *mask, **options)


@each_tile_height
@each_tuned_dim
def test_deterministic_gradients_are_accurate_and_repeat(backend, block, dim):
    inputs, mask, options = uneven_problem(backend, backend.dtype(dim // 128), block, dim)
    d_results = random_d_results(inputs[0])
    first = check_gradients(backend, *inputs, *mask, d_results, deterministic=True, **options)
    for _ in range(3):
        assert_same(differentiate(backend, *inputs, *d_results, *mask, deterministic=True, **options), first)
    assert_same(differentiate(backend, *inputs, *d_results, *mask, **options)[:2], first[:2])


@pytest.mark.parametrize(("heads", "queries", "keys"), [(2, 200, 6000), (8, 1500, 130)], ids=["rows", "columns"])
def test_deterministic_gradients_repeat_where_many_tiles_share_a_sum(backend, heads, queries, keys):
    q, k, v = random_qkv(backend.device, torch.float16, heads=heads, kv_heads=1, queries=queries, keys=keys, dim=128)
    d_results = random_d_results(q)
    first = check_gradients(backend, q, k, v, d_results=d_results, deterministic=True)
    for _ in range(10 if backend.device == "cuda" else 2):
        assert_same(differentiate(backend, q, k, v, *d_results, deterministic=True), first)


@each_native_gpu_backend
@pytest.mark.parametrize("dim", [72, 104, 128])
@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"window": (900, 70)}], ids=["full", "causal", "window"])
def test_enough_keys_for_hopper_to_sum_dq(backend, dim, rules):
    """From 2,048 keys on, its tiles of keys add their shares of dq. There are several for each multiprocessor."""
    sizes = {"batch": 4, "heads": 12, "kv_heads": 6, "queries": 333, "keys": 2100, "dim": dim}
    q, k, v = random_qkv(backend.device, backend.dtype(dim // 32 + len(rules)), **sizes)
    blocks = blocks_with_counts(q, k, (64, 128), [0, 1, 2, 9, 1000])
    lengths = hide_past([2100, 2049, 1221, 0], k, v)
    check_gradients(backend, q, k, v, blocks, (64, 128), random_d_results(q), key_lengths=lengths, **rules)


@each_native_gpu_backend
@pytest.mark.parametrize("q_lengths", [[129, 1, 300, 64, 0], [5000, 1, 70, 64, 0]], ids=["short", "long"])
def test_enough_packed_keys_for_hopper_to_sum_dq(backend, q_lengths):
    sizes = {"margins": (5, 3), "kv_heads": 1, "dim": 128}
    q, k, v, packing = random_packed(backend.device, torch.float16, q_lengths, [2100, 70, 391, 0, 50], **sizes)
    options = {"packing": packing, "key_lengths": hide_packed_past([2077, 70, 200, 0, 50], packing, k, v)}
    check_gradients(backend, q, k, v, **options)
    check_gradients(backend, q, k, v, random_packed_blocks(q, packing, (128, 128), 0.7), causal=True, **options)


@each_of(backend for backend in BACKENDS if backend.shared_kib == "163")
@both_modes
@pytest.mark.parametrize("dim", [72, 128])
def test_the_portable_shapes_for_all_the_shared_memory(backend, monkeypatch, dim, deterministic):
    """Past 163 KiB, tiles of 64 keys take longer steps."""
    monkeypatch.delenv("BLOCKSIEVE_SHARED_KIB")
    inputs, mask, options = uneven_problem(backend, backend.dtype(dim // 128 + deterministic), (128, 64), dim)
    check_gradients(backend, *inputs, *mask, deterministic=deterministic, **options)


@each_tuned_block
@pytest.mark.parametrize("empty", [0, -1, slice(None)], ids=["first", "last", "all"])
def test_an_empty_row_adds_nothing_whatever_its_d_lse(backend, block, empty):
    q, k, v = random_qkv(backend.device, heads=3, queries=300)
    blocks = random_blocks(q, k, block, 1.0)
    blocks[:, :, empty] = False
    _, lse, *_ = check_gradients(backend, q, k, v, blocks, block)
    d_out, d_lse = random_d_results(q)
    d_lse = d_lse.where(lse.isfinite(), d_lse.new_tensor([math.nan, math.inf, 1e30])[:, None])
    check_gradients(backend, q, k, v, blocks, block, (d_out, d_lse))


@each_tuned_dim
def test_queries_that_stand_before_the_first_key_add_nothing_whatever_their_d_lse(backend, dim):
    """They share a tile with queries that do see keys."""
    q, k, v = random_qkv(backend.device, queries=300, keys=200, dim=dim)
    d_out, d_lse = random_d_results(q)
    d_lse[:, :, :100] = math.nan
    check_gradients(backend, q, k, v, d_results=(d_out, d_lse), causal=True)


@each_tuned_dim
@pytest.mark.parametrize("block", [None, (128, 64), (64, 64), (192, 192)], ids=str)
def test_key_lengths_hide_nan(backend, block, dim):
    lengths = [0, 1, 63, 64, 65, 128, 200, 329, 330]
    q, k, v = random_qkv(backend.device, backend.dtype(dim // 64), batch=9, kv_heads=1, queries=140, keys=330, dim=dim)
    mask = () if block is None else (random_blocks(q, k, block, 0.7), block)
    check_gradients(backend, q, k, v, *mask, causal=dim == 64, key_lengths=hide_past(lengths, k, v))


@pytest.mark.parametrize("dim", [40, 64, 128])
def test_views_into_buffers_of_nan(backend, dtype, dim):
    def surround(tensor):
        buffer = tensor.new_full((1, 4, 512, dim + 128), math.nan)
        return buffer[:, 1:3, 128 : 128 + 129, 64 : 64 + dim].copy_(tensor)

    q, k, v = map(surround, random_qkv(backend.device, dtype, queries=129, dim=dim))
    d_out, d_lse = random_d_results(q)
    d_lse = torch.nn.functional.pad(d_lse, (64, 200), value=math.nan)[..., 64:-200]
    check_gradients(backend, q, k, v, d_results=(surround(d_out), d_lse))


@each_tuned_block
@each_tuned_dim
def test_nan_in_blocks_that_are_off(backend, block, dim):
    q, k, v = random_qkv(backend.device, heads=4, kv_heads=2, keys=700, dim=dim)
    columns = torch.rand(1, 2, 1, mask_shape(q, k, block)[3]).to(backend.device) < 0.6
    columns[:, 0, :, :4] = torch.tensor([False, True, True, False])
    is_off = ~columns.repeat_interleave(block[1], 3)[..., :700].mT
    k, v = (tensor.masked_fill(is_off, math.nan) for tensor in (k, v))
    check_gradients(backend, q, k, v, random_blocks(q, k, block, 0.7) & columns.repeat_interleave(2, 1), block)


@each_tuned_block
@each_tuned_dim
def test_nan_in_a_block_reaches_only_the_rows_that_keep_it_and_their_keys(backend, block, dim):
    """On a checkerboard, odd rows and columns never meet even ones."""
    q, k, v = random_qkv(backend.device, queries=4 * block[0], keys=4 * block[1], dim=dim)
    arguments = *random_d_results(q), checkerboard(4, backend.device), block

    def even_blocks():
        results = differentiate(backend, q, k, v, *arguments, deterministic=True)
        return [result.unflatten(2, (4, -1))[:, :, ::2] for result in results]

    clean = even_blocks()
    k[:, :, block[1] : 2 * block[1]] = v[:, :, block[1] : 2 * block[1]] = math.nan
    assert_same(even_blocks(), clean)


@pytest.mark.parametrize("with_out", [False, True], ids=["alone", "with-out"])
def test_through_lse(backend, dtype, with_out):
    q, k, v = random_qkv(backend.device, dtype, batch=2, heads=4, kv_heads=2, queries=200, keys=330)
    d_out, d_lse = random_d_results(q)
    d_results = d_out if with_out else None, 8 * d_lse
    *_, dv = check_gradients(backend, q, k, v, random_blocks(q, k, (128, 64)), (128, 64), d_results, causal=True)
    assert dv.any() == with_out


@pytest.mark.parametrize("scale", [0.0, -0.125, 0.3, 1])
def test_scales(backend, dtype, scale):
    q, k, v = random_qkv(backend.device, dtype, batch=2)
    options = {"scale": scale, "causal": True, "key_lengths": hide_past([300, 170], k, v)}
    check_gradients(backend, q, k, v, random_blocks(q, k, (128, 64)), (128, 64), random_d_results(q), **options)


@pytest.mark.parametrize(("climb", "causal", "dim"), [(300, True, 64), (300, False, 128), (-300, True, 128)])
def test_scores_that_climb_or_fall(backend, dtype, climb, causal, dim):
    """Under causality the keys that a query must not see score far above its lse."""
    q, k, v = random_qkv(backend.device, dtype, queries=400, keys=500, dim=dim)
    add_to_scores(q, k, torch.linspace(0, climb, 500))
    check_gradients(backend, q, k, v, random_blocks(q, k, (64, 64), 0.8), (64, 64), causal=causal)


@pytest.mark.parametrize("offset", [-200, 200])
def test_scores_that_are_all_far_from_zero(backend, dtype, offset):
    """A tile's padding scores zero, and exp(0 - lse) overflows."""
    q, k, v = random_qkv(backend.device, dtype, queries=200, keys=330)
    add_to_scores(q, k, torch.tensor(offset))
    check_gradients(backend, q, k, v)


@pytest.mark.parametrize("factor", [2**-7, 2**10])
def test_a_scaled_loss_in_float16(backend, factor):
    q, k, v = random_qkv(backend.device, torch.float16)
    check_gradients(backend, q, k, v, d_results=[factor * tensor for tensor in random_d_results(q)], causal=True)


@both_modes
def test_a_long_column_in_float16(backend, deterministic):
    """Over terms of one sign, a sum in 16 bits stalls, and one that rounds toward zero drifts."""
    queries = 2**19 if backend.device == "cuda" else 2**15
    q, k, v = random_qkv(backend.device, torch.float16, heads=1, queries=queries, keys=64, dim=16)
    d_out = random_values(q.shape, q.dtype, q.device) / 10 + 1.9
    check_gradients(backend, q / 4 + 0.25, k, v, d_results=(d_out, None), deterministic=deterministic)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_bit(backend, layout):
    dim = (20, 64, 128)[list(LAYOUTS).index(layout) % 3]
    q, k, v = random_qkv(backend.device, batch=2, heads=4, kv_heads=2, queries=140, keys=200, dim=dim)
    d_out, d_lse = random_d_results(q)
    tensors, mask = (q, k, v, d_out, d_lse[..., None]), (random_blocks(q, k, (64, 64), 0.7), (64, 64))

    def results(changed):
        views = [LAYOUTS[layout](tensor) if index in changed else tensor for index, tensor in enumerate(tensors)]
        return differentiate(backend, *views[:4], views[4][..., 0], *mask, deterministic=True)

    expected = results(())
    for changed in {0}, {1}, {2}, {3, 4}, range(5):
        assert_same(results(changed), expected)


@pytest.mark.parametrize("layout", ["tokens-before-heads", "tokens-last", "odd-row-stride", "unaligned"])
def test_layouts_are_accurate(backend, layout):
    q, k, v = map(LAYOUTS[layout], random_qkv(backend.device, batch=2, heads=4, kv_heads=2, queries=140, keys=200))
    check_gradients(backend, q, k, v, d_results=(LAYOUTS[layout](random_d_results(q)[0]), None), causal=True)


def test_broadcast_gradients_as_a_sum_gives_them(backend):
    q, k, v = random_qkv(backend.device, batch=2)
    d_results = q.new_ones(()).expand_as(q), torch.ones((), device=q.device).expand(q.shape[:3])
    check_gradients(backend, q, k[:1].expand_as(k), v[:, :1].expand_as(v), d_results=d_results)


@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(backend, batch, heads):
    check_gradients(backend, *random_qkv(backend.device, batch=batch, heads=heads, queries=2, keys=3, dim=8))


@pytest.mark.large
def test_a_row_stride_past_32_bits(backend):
    need_memory(backend.device, 12)
    buffer = torch.empty(1, 1, 4200, 2**19, dtype=torch.bfloat16, device=backend.device)
    values = random_values((4, 1, 1, 4200, 128), buffer.dtype, buffer.device)
    q, k, v, d_out = (view.copy_(tensor) for view, tensor in zip(buffer[..., :512].chunk(4, 3), values))
    is_used, tokens = three_blocks(4200, backend.device)
    gradients = differentiate(backend, q, k, v, d_out, None, (is_used[:, None] & is_used)[None, None])[2:]
    assert_accurate_gradients([gradient[:, :, tokens] for gradient in gradients], *values[:, :, :, tokens])


@pytest.mark.large
@pytest.mark.parametrize("long_side", ["queries", "keys"])
def test_150000_tokens_of_128_heads(backend, long_side):
    """The mask keeps three blocks of the long side, and only those are filled in. Its gradients pass 2^31 elements."""
    need_memory(backend.device, 40)
    buffer = torch.empty(1, 129, 150_000, 128, dtype=torch.bfloat16, device=backend.device)
    is_used, tokens = three_blocks(150_000, backend.device)
    buffer[:, :, tokens] = random_values((1, 129, len(tokens), 128), buffer.dtype, buffer.device)
    long, short = (buffer[:, :-1], buffer[:, 1:]), random_values((2, 1, 128, 128, 128), buffer.dtype, buffer.device)
    (q, d_out), (k, v) = (long, short) if long_side == "queries" else (short, long)

    gradients = differentiate(backend, q, k, v, d_out, None, is_used.view(1, 1, mask_shape(q, k, (128, 128))[2], -1))[
        2:
    ]

    def used(tensor):
        return tensor[:, :, tokens] if tensor.shape[2] == 150_000 else tensor

    assert_accurate_gradients([used(gradient) for gradient in gradients], *map(used, (q, k, v, d_out)))
    assert not any(gradient[:, :, 149_000:149_888].any() for gradient in gradients)


@both_modes
def test_memory_is_linear_in_tokens(backend, deterministic):
    if backend.device != "cuda":
        pytest.skip("torch counts the memory in use only on a GPU")

    def peak_bytes(tokens):
        q, k, v = random_qkv("cuda", heads=1, queries=tokens)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        differentiate(backend, q, k, v, q, causal=True, deterministic=deterministic)
        return torch.cuda.max_memory_allocated() - before

    # Anything quadratic grows 16 times. A byte for each pair would be 4 GiB.
    small, large = peak_bytes(2**14), peak_bytes(2**16)
    assert large <= min(4.5 * small, 2**31)
