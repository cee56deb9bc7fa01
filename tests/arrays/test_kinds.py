"""NumPy, CuPy and bare GPU arrays give what torch tensors give, and each back end is offered where it can run."""

import numpy as np
import pytest
import torch

import blocksieve as bs
from blocksieve.arrays.gpu_array import GpuArray
from support.backend_table import BACKENDS
from support.problems import assert_same, random_packed, random_qkv, to_numpy


def inputs_of_every_function(device, dtype):
    others = torch.rand(2, 1, 3, 5) < 0.6, torch.randint(5, (1, 2, 3, 4)), torch.randint(5, (1, 2, 3))
    return [*random_qkv(device, dtype, batch=2), *(x.to(device) for x in (*others, torch.tensor([300, 99])))]


def call_every_function(q, k, v, blocks, indices, counts, lengths):
    chosen = bs.select(q, k, density=0.5, key_lengths=lengths)
    listed = bs.BlockMask.from_indices(indices, counts, 5, (128, 64))
    assert 0 < chosen.density() < 1
    return (
        chosen.to_dense(),
        *bs.attention(q, k, v, chosen, key_lengths=lengths, return_lse=True),
        bs.attention(q, k, v, bs.BlockMask.from_dense(blocks, (128, 64)), causal=True),
        bs.attention(q, k, v, listed, key_lengths=[17, 300]),
        bs.attention(q, k, v, window=(70, 9), streaming=bs.Streaming(lengths, [40, 7])),
    )


def check_packed_kind(device, dtype, kind, upload, download):
    *inputs, packing = random_packed(device, dtype, [70, 0, 130], [100, 5, 64], heads=4, kv_heads=2)
    tensors = [*(tensor[0].transpose(0, 1) for tensor in inputs), *packing[:2]]
    arrays = [upload(to_numpy(tensor)) for tensor in tensors]
    results, expected = (bs.varlen_attention(*x, 130, 100, causal=True, return_lse=True) for x in (arrays, tensors))
    assert results[0].flags.c_contiguous
    for result, tensor in zip(results, expected):
        assert type(result) is kind
        np.testing.assert_array_equal(download(result), to_numpy(tensor), strict=True)


def check_kind(device, dtype, kind, upload, download):
    tensors = inputs_of_every_function(device, dtype)
    results = call_every_function(*(upload(to_numpy(tensor)) for tensor in tensors))
    for result, expected in zip(results, call_every_function(*tensors)):
        assert type(result) is kind
        np.testing.assert_array_equal(download(result), to_numpy(expected), strict=True)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_numpy(dtype):
    check_kind("cpu", dtype, np.ndarray, np.asarray, np.asarray)
    check_packed_kind("cpu", dtype, np.ndarray, np.asarray, np.asarray)


@pytest.mark.parametrize("axis", range(4))
def test_numpy_with_negative_strides(axis):
    views = [np.flip(to_numpy(tensor), axis) for tensor in random_qkv("cpu", torch.float32, batch=2)]
    np.testing.assert_array_equal(bs.attention(*views), bs.attention(*(view.copy() for view in views)))


def test_numpy_arrays_that_are_read_only_or_transposed():
    q = np.random.default_rng(0).standard_normal((1, 200, 3, 16), np.float32).transpose(0, 2, 1, 3)
    q.flags.writeable = False
    out = bs.attention(q, q, q)
    assert (out.strides[1:], out.flags.writeable) == (q.strides[1:], True)
    np.testing.assert_array_equal(out, bs.attention(*[q.copy()] * 3))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cupy(cupy, dtype):
    if dtype == torch.bfloat16 and int(cupy.__version__.split(".")[0]) < 14:
        pytest.skip("needs CuPy 14 for bfloat16")
    check_kind("cuda", dtype, cupy.ndarray, cupy.asarray, cupy.asnumpy)
    check_packed_kind("cuda", dtype, cupy.ndarray, cupy.asarray, cupy.asnumpy)


@pytest.mark.gpu
@pytest.mark.parametrize("axis", range(4))
def test_cupy_with_negative_strides(cupy, axis):
    tensors = random_qkv("cuda", torch.float16, batch=2)
    q, k, v = (cupy.flip(cupy.asarray(to_numpy(tensor)), axis) for tensor in tensors)
    out = bs.attention(q, k, v, bs.select(q, k, 0.5))
    q, k, v = (tensor.flip(axis) for tensor in tensors)
    np.testing.assert_array_equal(cupy.asnumpy(out), to_numpy(bs.attention(q, k, v, bs.select(q, k, 0.5))))


@pytest.mark.gpu
def test_cupy_calls_run_on_the_current_stream(cupy):
    tensors = random_qkv("cuda", torch.float16)
    expected = to_numpy(bs.attention(*tensors))
    sources = [cupy.asarray(to_numpy(tensor)) for tensor in tensors]
    inputs = [cupy.asarray(np.zeros_like(expected)) for _ in tensors]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        for array, source in zip(inputs, sources):
            array.data.copy_from_device_async(source.data, source.nbytes, stream)
        out = bs.attention(*inputs)
    torch.cuda.synchronize()
    np.testing.assert_array_equal(cupy.asnumpy(out), expected)


@pytest.mark.gpu
def test_a_cupy_graph_keeps_its_workspaces_and_masks(cupy):
    q, k, v = (cupy.asarray(to_numpy(tensor)) for tensor in random_qkv("cuda", torch.float16))
    expected = cupy.asnumpy(bs.attention(q, k, v, bs.select(q, k, 0.5)))
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        out = bs.attention(q, k, v, bs.select(q, k, 0.5))
        graph = stream.end_capture()
        # The pool hands out its free memory before it asks for more, so these take all that the capture gave back.
        bystanders = [cupy.full(512, 255, np.uint8) for _ in range(pool.free_bytes() // 512 + 1)]
        graph.launch(stream)
        stream.synchronize()
    np.testing.assert_array_equal(cupy.asnumpy(out), expected)
    assert all((cupy.asnumpy(array) == 255).all() for array in bystanders)


@pytest.mark.gpu
def test_the_command_lines_gpu_array():
    check_kind("cuda", torch.bfloat16, GpuArray, GpuArray.from_numpy, GpuArray.to_numpy)


def test_a_mask_serves_every_kind_on_its_device():
    q, k, v = random_qkv("cpu")
    from_numpy = bs.select(to_numpy(q), to_numpy(k), 0.5)
    assert_same(bs.attention(q, k, v, from_numpy), bs.attention(q, k, v, bs.select(q, k, 0.5)))


@pytest.mark.filterwarnings("ignore:blocksieve is using its slower back end")
@pytest.mark.parametrize("dim", [1, 64, 128, 129, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_back_end_is_listed_where_it_runs(backend, dtype, dim):
    q, k, v = random_qkv(backend.device, dtype, queries=10, dim=dim)
    names = bs.backends(q)
    assert set(names) <= {other.name for other in BACKENDS if other.device == backend.device}
    if dtype in backend.dtypes:
        assert backend.name in names
        assert names[-1] == "torch"
        assert_same(bs.attention(q, k, v), bs.attention(q, k, v, backend=names[0]))
    else:
        assert backend.name not in names
        with pytest.raises(ValueError, match=rf"no back end can run this \({backend.name}: "):
            backend.attention(q, k, v)


def test_backends_of_a_numpy_array():
    assert bs.backends(np.zeros((1, 2, 3, 4), np.float32)) == ["cpu"]


def test_the_torch_back_end_takes_only_tensors():
    q, k, v = random_qkv("cpu", torch.float32)
    with pytest.raises(ValueError, match=r"no back end can run this \(torch: q is an ndarray, expected a torch"):
        bs.attention(q.numpy(), k, v, backend="torch")
    with pytest.raises(TypeError, match="mask is an ndarray, expected a torch tensor for the back end 'torch'"):
        bs.attention(q, k, v, bs.select(q.numpy(), k.numpy()), backend="torch")
