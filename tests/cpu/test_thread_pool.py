"""The CPU's pool of threads: when it starts, what it takes from its caller, and other callers and forks."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import blocksieve as bs
from support.checkout import run_python
from support.problems import assert_same, random_qkv, threads


def run_alone(program):
    """Runs in a fresh process, whose pool has not started, and gives the words that it printed."""
    setup = """
import os, signal, threading
import numpy as np
import blocksieve as bs

q = np.random.default_rng(0).standard_normal((1, 4, 512, 64), np.float32)
"""
    return run_python("-c", setup + program).split()


def test_helpers_flush_denormals_as_the_caller_does():
    q, k, v = random_qkv("cpu", torch.float32, heads=8, queries=512)
    v = v.abs() * 1e-40
    with threads(4):
        assert bs.attention(q, k, v).all()
        if not torch.set_flush_denormal(True):
            pytest.skip("needs a processor that can flush denormals")
        try:
            flushed = bs.attention(q, k, v)
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.any()
        assert bs.attention(q, k, v).all()


def test_calls_from_several_threads_equal_calls_made_alone():
    problems = [random_qkv("cpu", torch.float32, queries=200 + 50 * index, dim=24 + 8 * index) for index in range(6)]

    def attend(problem):
        q, k, v = problem
        return bs.attention(q, k, v, bs.select(q, k, density=0.6))

    with threads(4), ThreadPoolExecutor(len(problems)) as callers:
        alone = [attend(problem) for problem in problems]
        together = list(callers.map(attend, problems * 10))
    assert_same(together, alone * 10)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_threads_start_only_for_work_that_needs_them():
    program = """
before = len(os.listdir("/proc/self/task"))
for tensor in q[:, :1, :8], q, q:
    bs.attention(tensor, tensor, tensor)
    print(len(os.listdir("/proc/self/task")) - before)
"""
    after_small, after_large, after_repeat = map(int, run_alone(program))
    cores = len(os.sched_getaffinity(0))
    assert after_small == 0
    assert min(cores - 1, 1) <= after_large <= cores - 1
    assert after_repeat == after_large


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_a_child_forked_during_a_call_starts_a_pool_of_its_own():
    program = """
wanted = bs.attention(q, q, q)

def keep_the_pool_busy():
    while not finished.is_set():
        bs.attention(q, q, q)

finished = threading.Event()
threading.Thread(target=keep_the_pool_busy).start()
for _ in range(10):
    if os.fork() == 0:
        signal.alarm(120)  # A child that hangs must not outlive the test.
        is_right = np.array_equal(bs.attention(q, q, q), wanted)
        has_pool = len(os.listdir("/proc/self/task")) >= min(len(os.sched_getaffinity(0)), 2)
        os._exit(0 if is_right and has_pool else 1)
    print(os.wait()[1])
finished.set()
"""
    assert run_alone(program) == ["0"] * 10
