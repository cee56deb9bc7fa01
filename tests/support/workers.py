"""A pytest plugin that lets only one of xdist's workers at a time run a test marked `large`."""

import contextlib
from pathlib import Path

import pytest


def turn(item):
    if not (hasattr(item.config, "workerinput") and item.get_closest_marker("large")):
        return contextlib.nullcontext()
    from filelock import FileLock  # Some files run where there is little but pytest.

    # The workers' temporary folders lie side by side.
    return FileLock(Path(item.config.option.basetemp).with_name("large.lock"))


# Outermost, so that the wait does not count toward the test's timeout.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    with turn(item):
        return (yield)
