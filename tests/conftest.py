"""Runs a test once for each back end or device, and decides what becomes of GPU tests where there is no GPU.

A test that takes `backend` runs on every back end, and one that also takes `dtype` in each dtype of that back end.
A test that takes `device` runs on "cpu" and "cuda".
support/grids.py says which cases of a grid run.
"""

from __future__ import annotations

import functools
import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

import blocksieve as bs
from blocksieve._abi import gpu
from blocksieve._abi.errors import UnsupportedError
from blocksieve._backends.native import args_cache
from support.backend_table import BACKENDS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests, not skip them, with no GPU")


def pytest_generate_tests(metafunc):
    def case(device, *values, name):
        return pytest.param(*values, id=name, marks=[] if device == "cpu" else [pytest.mark.gpu])

    given = {
        name.strip()
        for mark in metafunc.definition.iter_markers("parametrize")
        for name in (mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0])
    }
    wanted = set(metafunc.fixturenames) - given
    if {"backend", "dtype"} <= wanted:
        cases = [
            case(backend.device, backend, dtype, name=f"{backend.label}-{str(dtype).removeprefix('torch.')}")
            for backend in BACKENDS
            for dtype in backend.dtypes
        ]
        metafunc.parametrize(("backend", "dtype"), cases)
    elif "backend" in wanted:
        metafunc.parametrize("backend", [case(backend.device, backend, name=backend.label) for backend in BACKENDS])
    elif "device" in wanted:
        metafunc.parametrize("device", [case(device, device, name=device) for device in ("cpu", "cuda")])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests' items stay until the end, and each full collection would walk all of them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def why_no_gpu(backend_name: str | None) -> str | None:
    try:
        name = gpu.describe().name.decode()
    except UnsupportedError as error:
        return str(error)
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use the {name}"
    probe = torch.empty(1, 1, 1, 64, dtype=torch.float16, device="cuda")
    if backend_name is not None and backend_name not in bs.backends(probe):
        return f"{backend_name} does not run on the {name}"
    return None


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    backend = backend_of(item)
    name = getattr(backend, "name", backend)
    if name == "sm90" and torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("sm90 needs a GPU of compute capability 9.0")
    if reason := why_no_gpu(name):
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"needs a GPU: {reason}", pytrace=False)
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    """No test depends on which ran before it, or on the caller's BLOCKSIEVE_CHECK."""
    # With no GPU, torch.manual_seed would only add the time to format its callers' stack.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)
    args_cache._kept.clear()
    monkeypatch.delenv("BLOCKSIEVE_CHECK", raising=False)


@pytest.fixture(autouse=True)
def _simulated_gpu(request, monkeypatch):
    """For the whole test, because autograd runs the backward pass after the call has returned, on another thread."""
    if limit := getattr(backend_of(request.node), "shared_kib", ""):
        monkeypatch.setenv("BLOCKSIEVE_SHARED_KIB", limit)


def pytest_runtest_teardown(item):
    """Other workers share the GPU, and cannot use what torch keeps cached in this one."""
    if item.get_closest_marker("large") and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
