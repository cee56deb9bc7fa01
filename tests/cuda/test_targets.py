"""Nothing that two kernels must agree on depends on the target that each was compiled for.

One call may run kernels of two targets: Hopper's own, and the rest from older machine code or PTX.
So a target may choose between instructions of one effect, within a function, and decide no constant, type or layout.
"""

import re

import pytest

from support.checkout import ROOT

TARGET = r"__CUDA_ARCH(?!_LIST__)|__CUDA_MINIMUM_ARCH|NV_IF_(?:ELSE_)?TARGET|NV_DISPATCH_TARGET"
CONDITIONAL = re.compile(rf"^#\s*if\w* [^\n]*(?:{TARGET})[^\n]*\n(.*?)^#\s*endif", re.MULTILINE | re.DOTALL)
# Each has the same effect on every target. The GPU tests of a build for 8.0 alone run the older forms.
CHOOSERS = {
    "core/host_device.hpp": ["count_bits", "lowest_bit"],
    "cuda/common/backward/gradient.cuh": ["add_four"],
    "cuda/runtime/kernel.cuh": ["let_next_kernel_start", "wait_for_earlier_kernels"],
    "cuda/sm80/common/tile.cuh": ["write"],
}


def choosers(source):
    """For each use of the target: the function whose whole body it chooses, or else the use itself."""
    source = re.sub(r"//.*", "", source)
    names = []
    for found in CONDITIONAL.finditer(source):
        before, after = source[: found.start()].rstrip().rpartition("\n")[2], source[found.end() :].lstrip()
        function = re.fullmatch(r"\s*BLOCKSIEVE_(?:HOST_)?DEVICE (?:void|int) (\w+)\(.*\) \{", before)
        names.append(function[1] if function and after.startswith("}") else found[0])
    return names + re.findall(rf".*(?:{TARGET}).*", CONDITIONAL.sub("", source))


def test_a_target_only_chooses_instructions():
    sources = {path.relative_to(ROOT / "src").as_posix(): path.read_text() for path in (ROOT / "src").rglob("*.*")}
    assert {name: found for name, source in sources.items() if (found := choosers(source))} == CHOOSERS


@pytest.mark.parametrize(
    "source",
    [
        "#if __CUDA_ARCH__ >= 900\ninline constexpr int kRun = 4;\n#else\ninline constexpr int kRun = 1;\n#endif\n",
        "BLOCKSIEVE_DEVICE constexpr int run() {\n#if __CUDA_ARCH__ >= 900\nreturn 4;\n#endif\n}",
        "struct Sums {\n#ifdef __CUDA_ARCH_FEAT_SM90_ALL\nint more;\n#endif\n};",
        "inline constexpr bool kIsNew = __CUDA_ARCH__ >= 900;",
    ],
)
def test_a_layout_that_follows_the_target_is_found(source):
    (found,) = choosers(source)
    assert "__CUDA_ARCH" in found


def test_the_build_gives_no_target_definitions_of_its_own():
    build = "".join(
        path.read_text() for path in (*(ROOT / "src").rglob("CMakeLists.txt"), *(ROOT / "cmake").glob("*.cmake"))
    )
    assert re.findall(r"(?i)compile_definitions|\s-D\w+", build) == []
