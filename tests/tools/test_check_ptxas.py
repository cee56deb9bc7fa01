"""The strict build's guard against slow kernels, on kernels written to be slow."""

import shutil
import subprocess

import pytest

from support.checkout import ROOT

pytestmark = pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and cmake")

HOLDS_100_VALUES = """
__global__ void kernel(volatile float* data) {
  float values[100];
  for (int i = 0; i < 100; ++i) values[i] = data[i];
  for (int i = 0; i < 100; ++i) data[i] = values[99 - i];
}
"""
TOUCHES_SUMS_IN_FLIGHT = """
__global__ void kernel(float* data, unsigned long long matrix) {
  float sums[4] = {data[0], data[1], data[2], data[3]};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "l"(matrix));
    sums[0] *= 3;
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  for (int i = 0; i < 4; ++i) data[i] = sums[i];
}
"""


def compile_checked(folder, source, *flags):
    (folder / "kernel.cu").write_text(source)
    nvcc = "nvcc", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", *flags, "kernel.cu"
    command = "cmake", "-P", ROOT / "cmake" / "check_ptxas.cmake", "--", *nvcc
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_kernel_with_room_passes(tmp_path):
    result = compile_checked(tmp_path, HOLDS_100_VALUES)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "kernel.cubin").exists()


@pytest.mark.parametrize(
    ("source", "flags", "finding"),
    [
        pytest.param(HOLDS_100_VALUES, ["-maxrregcount=32"], "bytes spill stores", id="spill"),
        pytest.param(TOUCHES_SUMS_IN_FLIGHT, [], "are serialized", id="serialised"),
    ],
)
def test_a_slow_kernel_fails(tmp_path, source, flags, finding):
    result = compile_checked(tmp_path, source, *flags)
    assert result.returncode != 0
    assert finding in result.stderr
    assert "A tuned kernel spills registers or serialises wgmma" in result.stderr
