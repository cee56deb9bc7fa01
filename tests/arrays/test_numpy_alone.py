"""What an install with no torch can do. With pytest's --noconftest, this file runs in one."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import blocksieve as bs
from blocksieve._abi import library
from support.checkout import run_python
from support.instruction_sets import ISA_VARIABLE, ISAS, PAIRED_ISAS

BLOCK = 64
TOKENS = 5 * BLOCK - 7
DTYPES = pytest.mark.parametrize("element", [np.float32, np.float16, ml_dtypes.bfloat16])


@pytest.fixture(params=["avx512", *PAIRED_ISAS], ids="up to {}".format)
def _each_kind_of_product(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)


def inputs(element, tokens=TOKENS):
    return np.random.default_rng(0).standard_normal((3, 2, 3, tokens, 40)).astype(element)


def assert_follows_the_formula(out, q, k, v, visible=True):
    """To within one rounding of the result, and the float32 arithmetic before it."""
    assert out.dtype == q.dtype
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])) * visible
    weights /= weights.sum(-1, keepdims=True)
    expected, eps = weights @ v, float(ml_dtypes.finfo(out.dtype).eps)
    bound = eps * abs(expected) + 4e-6
    if out.dtype == ml_dtypes.bfloat16 and library.cpu_isa() in PAIRED_ISAS:
        # These also round each weight. That moves a mean by at most eps / 2 of the weighted deviation of its values.
        bound += eps / 2 * np.sqrt(abs(weights @ v**2 - expected**2))
    np.testing.assert_array_less(abs(out.astype(np.float64) - expected), bound)


def pairs_of(blocks):
    return blocks.repeat(BLOCK, -1).repeat(BLOCK, -2)[..., :TOKENS, :TOKENS]


@DTYPES
@pytest.mark.parametrize("isa", ISAS)
def test_attention_under_a_mask(element, isa, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, isa)
    q, k, v = inputs(element)
    blocks = (np.random.default_rng(1).random((2, 3, 5, 5)) < 0.5) | np.eye(5, dtype=bool)
    out = bs.attention(q, k, v, bs.BlockMask.from_dense(blocks, (BLOCK, BLOCK)), causal=True)
    assert_follows_the_formula(out, q, k, v, pairs_of(blocks) & np.tri(TOKENS, dtype=bool))


@DTYPES
@pytest.mark.usefixtures("_each_kind_of_product")
def test_attention_over_selected_blocks(element):
    q, k, v = inputs(element)
    mask = bs.select(q, k, density=0.4, block=(BLOCK, BLOCK))
    assert (mask.to_dense().sum(-1) == 2).all()
    assert_follows_the_formula(bs.attention(q, k, v, mask), q, k, v, pairs_of(mask.to_dense()))


@DTYPES
@pytest.mark.usefixtures("_each_kind_of_product")
def test_video_attention_at_full_density(element):
    q, k, v = inputs(element, 3 * 10 * 12 + 9)
    assert_follows_the_formula(bs.video_attention(q, k, v, (3, 10, 12), density=1.0), q, k, v)


def test_an_error_of_the_library_is_raised_and_the_next_call_works():
    """The release has a C++ runtime of its own, whose exceptions must work beside NumPy's."""
    q, k, v = inputs(np.float32)
    with pytest.raises(ValueError, match="heads"):
        bs.attention(q, k[:, :2], v[:, :2])
    assert_follows_the_formula(bs.attention(q, k, v), q, k, v)


def test_the_command_line_runs_on_a_file(tmp_path):
    q, k, v = inputs(np.float32)
    np.savez(tmp_path / "in.npz", q=q, k=k, v=v)
    options = "--density", "1", "--device", "cpu", "--json", "--out", tmp_path / "out.npz"
    assert json.loads(run_python("-m", "blocksieve", "run", tmp_path / "in.npz", *options))["density"] == 1
    with np.load(tmp_path / "out.npz") as stored:
        assert_follows_the_formula(stored["out"], q, k, v)


@pytest.mark.parametrize("element", [np.float32, ml_dtypes.bfloat16])
def test_only_bfloat16_makes_the_command_line_import_ml_dtypes(tmp_path, element):
    safetensors.numpy.save_file(dict(zip("qkv", inputs(element))), tmp_path / "in.safetensors")
    program = "import sys; from blocksieve import cli; print(cli.main(sys.argv[1:]), 'ml_dtypes' in sys.modules)"
    options = "--density", "1", "--device", "cpu", "--json", "--out", tmp_path / "out.npz"
    output = run_python("-c", program, "run", tmp_path / "in.safetensors", *options)
    assert output.splitlines()[-1] == f"0 {element is ml_dtypes.bfloat16}"


def test_a_library_that_cannot_be_loaded_is_named(tmp_path, monkeypatch):
    (tmp_path / "damaged").write_text("not a library")
    monkeypatch.setenv("BLOCKSIEVE_LIBRARY", str(tmp_path / "damaged"))
    result = subprocess.run([sys.executable, "-c", "import blocksieve"], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].startswith(f"ImportError: cannot load {tmp_path / 'damaged'}")
