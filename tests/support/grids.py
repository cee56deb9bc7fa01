"""A pytest plugin that runs a sample of a test's grid of parameters, in which every two values meet on each back end.

It does so for the tests marked `pairwise` or `pairwise_on_cpu`, and for every test on the back end `torch`, which is
slow and has no code of its own for any size. A GPU has a kernel for each `dim` with each `block`, so there the two
count as one value, which meets every dtype and every other value. --whole-grids runs all cases.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--whole-grids", action="store_true", help="run every case of each grid, not a sample")


def meetings(item, has_kernels: bool) -> set:
    """What a case proves: its values, alone and in twos. Those that are listed together count as one."""
    values = {name: repr(value) for name, value in item.callspec.params.items() if name != "backend"}
    together = [mark.args[0] for mark in item.iter_markers("parametrize") if not isinstance(mark.args[0], str)]
    for names in together + [("dim", "block")] * has_kernels:
        values[str(names)] = tuple(values.pop(name, None) for name in names)
    return set(itertools.combinations_with_replacement(sorted(values.items()), 2))


def spare_cases(meetings_of: dict) -> list:
    """Those left over when the case that brings the most new meetings is taken, until none brings any."""
    spare = dict(meetings_of)
    unmet = set().union(*spare.values())
    while unmet:
        unmet -= spare.pop(max(spare, key=lambda case: len(spare[case] & unmet)))
    return list(spare)


# A wrapper comes before -k and -m, which would otherwise change the sample.
@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    grids = defaultdict(dict)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        backend = params.get("backend")
        on_torch = getattr(backend, "name", None) == "torch"
        has_kernels = not on_torch and item.get_closest_marker("gpu") is not None
        markers = ["pairwise"] if has_kernels else ["pairwise", "pairwise_on_cpu"]
        if params and (on_torch or any(map(item.get_closest_marker, markers))):
            grids[item.function, backend, has_kernels][item] = meetings(item, has_kernels)
    if not config.getoption("--whole-grids"):
        spare = {item for grid in grids.values() for item in spare_cases(grid)}
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]
    return (yield)
