"""C and C++ programs against the header and the library."""

import shutil
import subprocess

import pytest

from blocksieve._abi import library
from support.checkout import HEADER, ROOT, run

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
LIBRARY = library.library_path().resolve()


def test_the_abi_keeps_its_promises_and_prints_nothing(tmp_path):
    program = tmp_path / "c_abi"
    flags = "-std=c11", "-pedantic-errors", "-Wall", "-Wextra", "-Werror", f"-I{HEADER.parent}"
    # The library may have been renamed, and a program looks for it by the name that it was built with.
    (tmp_path / f"libblocksieve{LIBRARY.suffix}").symlink_to(LIBRARY)
    run("cc", *flags, ROOT / "tests" / "core" / "c_abi.c", LIBRARY, "-lm", f"-Wl,-rpath,{tmp_path}", "-o", program)
    result = subprocess.run([program], capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("", "", 0)


def test_the_c_and_cxx_examples_build_with_find_package(tmp_path):
    if shutil.which("cmake") is None or not (LIBRARY.parent / "cmake" / "blocksieve").is_dir():
        pytest.skip("needs cmake, and a library that has been installed")
    run("cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={LIBRARY.parent.parent}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "masked_attention").splitlines() == ["query 0: 31.5", "query 64: 95.5", "query 128: 159.5"]
    chosen = [f"block {block} reads block {(block + 1) % 4}" for block in range(4)]
    assert run(tmp_path / "select_and_attend").splitlines() == chosen
