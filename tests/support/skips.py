"""A pytest plugin that keeps skips from hiding anything: neither a test that had to run, nor each other."""

import pytest

NO_GPU = "needs a GPU"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless for want of a GPU")


def lacks_gpu(report):
    return report.skipped and NO_GPU in str(report.longrepr)


def refuse_skip(config, report):
    if config.getoption("--no-skips") and report.skipped and not lacks_gpu(report) and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"May not skip: {report.longrepr[2].removeprefix('Skipped: ')}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return refuse_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip(collector.config, (yield))


def pytest_report_teststatus(report):
    """Thousands of these get no letter each, and one line of the summary between them."""
    return ("skipped", "", "SKIPPED") if lacks_gpu(report) else None
