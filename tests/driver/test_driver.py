"""How a library that launches through the driver treats it. tools/test-driver runs this on each platform."""

import functools
import inspect
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stand_in
from calls import both_passes, qkv
from stand_in import A100, FIRST_CONTEXT, H100, T4, Driver

import blocksieve as bs
from blocksieve._abi import gpu, library
from blocksieve._abi.errors import UnsupportedError
from blocksieve._types.options import Options
from blocksieve.arrays.gpu_kind import GpuArrayKind
from blocksieve.cli.common import driver as survey


def in_new_process(test):
    """A process keeps its first driver, and what that told it."""

    @functools.wraps(test)
    def run(**arguments):
        code = f"import test_driver; test_driver.{test.__name__}.__wrapped__(**{arguments!r})"
        result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True)
        assert result.returncode == 0, result.stderr.decode(errors="replace")

    run.__signature__ = inspect.signature(test)
    return run


def assert_the_cpu_still_works():
    ones = np.ones((1, 1, 70, 16), np.float32)
    np.testing.assert_allclose(bs.attention(ones, ones, ones), 1, rtol=1e-6)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
@in_new_process
def test_a_missing_driver_is_named():
    with pytest.raises(UnsupportedError, match="no NVIDIA driver is installed"):
        gpu.describe()
    assert not survey.describe()["installed"]
    assert_the_cpu_still_works()


@pytest.mark.parametrize(
    ("version", "gpus", "reason"),
    [
        (11080, 1, r"driver version is insufficient: it is for CUDA 11\.8, and this build needs 1\d\.0"),
        (13000, 0, "no CUDA-capable device"),
    ],
    ids=["too old", "no GPU"],
)
@in_new_process
def test_a_driver_that_cannot_serve_is_named(version, gpus, reason):
    driver = Driver(*[H100] * gpus, version=version)
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=reason):
            gpu.describe()
    assert [one["name"] for one in survey.describe()["gpus"]] == ["Stand-in 0"] * gpus
    assert_the_cpu_still_works()
    assert driver.faults == []


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("cuLibraryLoadData", stand_in.NO_BINARY),
        ("cuLibraryGetKernel", stand_in.NOT_FOUND),
        ("cuKernelGetFunction", stand_in.NO_BINARY),
    ],
)
@in_new_process
def test_a_gpu_with_no_code_is_declined_and_the_others_work(function, status):
    """A declined torch tensor goes to the back end in PyTorch. A driver may object at any of three steps."""
    driver = Driver(H100, H100, T4)
    driver.failures[function] = status
    with pytest.raises(UnsupportedError, match="no kernels for this GPU's compute capability"):
        bs.attention(*qkv(1))
    with pytest.raises(UnsupportedError, match=r"compute capability 7\.5"):
        bs.attention(*qkv(3))
    driver.failures.clear()
    bs.attention(*qkv(2))
    assert {work["gpu"] for work in driver.work} == {1}
    assert driver.faults == []


@in_new_process
def test_failures_have_their_cause_and_leave_the_process_usable():
    driver = Driver(H100)
    arrays = qkv()
    for function, status, error, text in (
        ("cuMemAllocFromPoolAsync", stand_in.OUT_OF_MEMORY, MemoryError, "allocating GPU memory: out of memory"),
        ("cuKernelSetAttribute", stand_in.INVALID_VALUE, RuntimeError, "reserving shared memory: invalid argument"),
        ("cuLaunchKernelEx", 98765, RuntimeError, "launching a kernel: an unknown error"),
    ):
        driver.failures = {function: status}
        with pytest.raises(error, match=text):
            bs.attention(*arrays)
        assert (driver.thread.context, driver.thread.capture_mode) == (0, 0)
    driver.failures = {}
    bs.attention(*arrays)
    assert driver.work[-1]["name"] == "sieve_sm90_forward_d64_r128_f16"
    assert driver.faults == []


@in_new_process
def test_kernels_load_when_they_are_first_wanted_and_once():
    driver = Driver(H100, A100)
    assert gpu.describe().name == b"Stand-in 0"
    assert (driver.fatbins, driver.contexts) == ([], {})
    for _ in range(3):
        bs.attention(*qkv())
    wanted = ["sieve_loading_probe", "sieve_sm90_forward_d64_r128_f16"]
    assert [name for name, _ in driver.kernels] == wanted
    assert (len(driver.fatbins), driver.calls["cuKernelGetFunction"], driver.calls["cuKernelSetAttribute"]) == (2, 2, 1)
    assert driver.references == {0: 1}
    assert driver.faults == []


@in_new_process
def test_a_call_runs_in_the_callers_context_and_stream_and_leaves_them():
    driver = Driver(H100, H100)
    arrays = {device: qkv(device) for device in (1, 2)}
    own = driver.new_context(gpu=0)
    GpuArrayKind.queue = lambda *_: (0xBEEF, 0)
    for outer, device, expected in (0, 1, FIRST_CONTEXT), (own, 1, own), (own, 2, FIRST_CONTEXT + 1):
        driver.thread.context, driver.work = outer, []
        both_passes(*arrays[device], Options(backend="sm80"))
        assert "memset" in [work["name"] for work in driver.work]
        assert {(work["context"], work["stream"]) for work in driver.work} == {(expected, 0xBEEF)}
        assert driver.thread.context == outer
    assert driver.faults == []


@in_new_process
def test_a_context_that_the_program_has_reset_is_revived():
    driver = Driver(H100)
    bs.attention(*qkv())
    driver.thread.context, driver.reset, driver.work = FIRST_CONTEXT, {FIRST_CONTEXT}, []
    bs.attention(*qkv())
    assert [work["context"] for work in driver.work] == [FIRST_CONTEXT]
    assert driver.faults == []


@in_new_process
def test_a_first_call_in_a_capture_loads_in_relaxed_mode_and_waits_for_nothing():
    driver = Driver(H100)
    arrays = qkv(queries=9000, keys=9000)
    GpuArrayKind.queue = lambda *_: (0xBEEF, 0)
    driver.is_capturing = True
    bs.video_attention(*arrays, density=0.2)
    assert driver.work[-1]["name"] == "sieve_sm90_forward_d64_video_f16"
    assert driver.thread.capture_mode == 0
    assert driver.faults == []


@pytest.mark.parametrize(("capability", "is_early"), [(90, True), (80, False)])
@in_new_process
def test_a_kernel_starts_early_only_if_its_code_can_wait(capability, is_early):
    driver = Driver(H100 if capability == 90 else A100)
    bs.video_attention(*qkv(queries=9000, keys=9000), density=0.2)
    early = {work["name"] for work in driver.work if work.get("attribute")}
    assert ("sieve_video_list_tail" in early) == bool(early) == is_early
    assert driver.faults == []


@in_new_process
def test_threads_share_what_is_loaded():
    driver = Driver(H100, H100)
    arrays = [qkv(1 + index % 2, queries=3000 + 500 * index, keys=9000) for index in range(8)]
    with ThreadPoolExecutor(len(arrays)) as pool:
        list(pool.map(lambda one: bs.video_attention(*one, density=0.2), arrays))
    assert sorted(work["gpu"] for work in driver.work if "sm90_forward" in work["name"]) == [0] * 4 + [1] * 4
    names = [name for name, _ in driver.kernels]
    assert len(names) == len(set(names))
    assert driver.faults == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@in_new_process
def test_work_on_the_cpu_leaves_the_driver_alone_for_a_forked_child():
    driver = Driver(H100)
    assert_the_cpu_still_works()
    assert "sm90" in library.backend_names()
    assert not driver.calls
    if (child := os.fork()) == 0:
        bs.attention(*qkv())
        os._exit(0 if driver.work and not driver.faults else 1)
    assert os.waitpid(child, 0)[1] == 0


@in_new_process
def test_time_is_taken_between_two_events():
    driver = Driver(H100)
    arrays = qkv()
    assert gpu.seconds(lambda: bs.attention(*arrays)) == 0.25
    assert [work["name"] == "event" for work in driver.work] == [True, False, True]
    assert driver.calls["cuEventDestroy_v2"] == 2
    assert driver.faults == []
