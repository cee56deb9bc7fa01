"""The walk that every kernel shares, against the header's rules by brute force."""

import shutil

import pytest

from support.checkout import HEADER, ROOT, run

PROBLEMS = 2000


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_ranges_and_walks_follow_the_rules(tmp_path):
    program = tmp_path / "walk_check"
    flags = "-std=c++20", "-O1", "-Wall", "-Wextra", f"-I{HEADER.parent}", f"-I{ROOT / 'src'}"
    run("c++", *flags, ROOT / "tests" / "core" / "walk_check.cpp", "-o", program)
    assert run(program, str(PROBLEMS)) == ""
